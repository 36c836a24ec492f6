"""Conversations for an encoder-decoder, such as T5: the encoder reads the prompt, and the decoder learns the answer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sennit.data.fields.base import Item
from sennit.data.fields.chat import checks
from sennit.data.fields.chat.conversations import Conversation, Turn, Unused
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.exporting import ExportTarget, ProcessorCall
from sennit.data.fields.protocols import Tally
from sennit.data.fields.text import excerpts
from sennit.data.fields.text.export import write_tokenizer
from sennit.data.fields.text.tokens import TokenField
from sennit.data.sample import Sample
from sennit.errors import BadSample, Finding, SennitError, quote

_MOST_UNWRITABLE = 0.05
_REASONING = Unused("an answer's reasoning is not trained.", "set the field's `reasoning` to inline or to drop.")


class Seq2SeqField(ChatField):
    """Reads a conversation for an encoder-decoder.

    `labels` hold the last answer alone, as transformers takes them. `max_length` bounds it and the prompt apart.
    """

    expands = False
    truncation_note = "A prompt loses its end, and an answer that is cut loses its stop token."

    def fit(self, surveys: list[Any], example: Sample | None) -> None:
        if self.settings.tokenizer is None or self.tokenizer.ids["eos"] is None:
            found = quote(self.settings.tokenizer)
            message = f'field "{self.name}" needs a tokenizer with an end token, and has {found}.'
            raise SennitError("tokenizer-missing", message, "give an encoder-decoder's, as the field's `tokenizer`.")
        for setting in ("images", "processor", "split_answers"):
            self.refuse_idle(setting, "with an encoder-decoder", "remove it, or use a vision-language decoder.")
        if example is not None:
            checks.check_settings(self, example)
        TokenField.fit(self, surveys, example)

    @property
    def stop_ids(self) -> list[int]:
        return [self.tokenizer.ids["eos"]]

    def prompt_and_answer(self, sample: Sample) -> tuple[str, str]:
        """A row of plain text can only be a prompt. The answer is empty when predicting."""
        conversation = self.conversation(sample)
        if isinstance(conversation, str):
            conversation = self.with_images(Conversation((Turn("user", conversation),)), sample)
        asked, answer = conversation.prompt_and_answer()
        if not self.generating and not (answer and answer.trained and not answer.is_empty):
            fix = "end it with an answer, or set the field's `prompt` and `response`."
            raise BadSample("chat-no-answer", "the row has no answer for the decoder to learn.", fix)
        if not asked.turns:
            raise BadSample("cell-empty", "the row has an answer and no prompt.", "add it, or remove the row.")
        if conversation.tools or any(turn.tool_calls for turn in conversation.turns):
            fix = "write them into the text, or use a decoder."
            raise BadSample(
                "chat-template", "the row has tools or calls, which an encoder-decoder has no form for.", fix
            )
        loses_reasoning = bool(answer and answer.reasoning and not answer.inline)
        self._name([*conversation.unused, *[_REASONING] * loses_reasoning], sample)
        return self._prompt(asked), answer.text if answer and not self.generating else ""

    def response(self, ids: Sequence[int]) -> str:
        return self.tokenizer.whole.decode(list(ids)).strip()

    def written(self, prompt: Conversation, answer: Turn) -> str:
        return answer.text.strip()

    @property
    def _has_template(self) -> bool:
        """A template writes the special tokens itself."""
        return bool(self.settings.template or self.tokenizer.full.chat_template)

    def _prompt(self, asked: Conversation) -> str:
        if self._has_template:
            return self.template.render(asked, opening=True)
        if [turn.role for turn in asked.turns] in (["user"], ["system", "user"]):
            return "\n\n".join(turn.text for turn in asked.turns)
        return "\n".join(f"{turn.role.capitalize()}: {turn.text}" for turn in asked.turns)

    def prompt_item(self, prompt: Conversation, sample: Sample | None = None) -> Item:
        return self._encoder_item(self._prompt(prompt.with_system(self.settings.system)))

    def _encoder_item(self, prompt: str) -> Item:
        return self.as_item(self.cutting.encode(self.shortened(prompt), add_special_tokens=not self._has_template).ids)

    def load(self, sample: Sample) -> Item:
        prompt, answer = self.prompt_and_answer(sample)
        item = self._encoder_item(prompt)
        if self.generating:
            return item
        backend, stop = self.tokenizer.whole, self.tokenizer.ids["eos"]
        labels = backend.encode(excerpts.excerpt(backend, answer, self.max_length + 1)).ids
        labels += [] if stop in labels[-2:] else [stop]
        return item | {"labels": np.array(labels[: self.max_length], np.int64)}

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        return sum(map(self.tokens_over, self.prompt_and_answer(sample)))

    def tally(self, sample: Sample, item: Item, tallies: Mapping[str, Tally]) -> None:
        super().tally(sample, item, tallies)
        unknown = self.tokenizer.ids["unk"]
        if "labels" in item and unknown not in (None, self.tokenizer.ids["eos"]):
            tallies["unwritable"].add(float(unknown in item["labels"]), sample)

    def review_tallies(self, tallies: Mapping[str, Tally], split: str) -> Iterator[Finding]:
        yield from super().review_tallies(tallies, split)
        if (unwritable := tallies["unwritable"]).share > _MOST_UNWRITABLE:
            message = (
                f"{unwritable.share:.0%} of the {split} answers hold characters that the tokenizer does not know, "
                "so the model could never write them."
            )
            fix = "see them with `sennit show`, and list them in the field's `add_tokens` or use another model."
            yield Finding("tokens-unknown", "warning", message, fix, *unwritable.first)

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        prompt = {key: value for key, value in item.items() if key != "labels"}
        shown = super().describe(sample, prompt)
        if "labels" in item:
            backend, labels = self.tokenizer.whole, item["labels"].tolist()
            shown["labels"] = list(map(backend.id_to_token, labels))
            shown["runs"] = [
                *self._runs(prompt),
                {"text": " → ", "role": "plain"},
                {"text": backend.decode(labels, False), "role": "trained"},
            ]
        return shown

    def for_prediction(self) -> ChatField:
        other = super().for_prediction()
        other.pads_left = False
        return other

    def write_processor(self, target: ExportTarget) -> list[str]:
        if self._has_template:
            return super().write_processor(target)
        write_tokenizer(self, target.folder, padding_side="right", model_max_length=self.max_length)
        return ["each prompt must begin with the system message and a blank line"] if self.settings.system else []

    def processor_call(self, sample: Sample) -> ProcessorCall:
        if self._has_template:
            return super().processor_call(sample)
        prompt, _ = self.prompt_and_answer(sample)
        return lambda processors: processors.tokenizer(prompt, truncation=True, return_tensors="pt")
