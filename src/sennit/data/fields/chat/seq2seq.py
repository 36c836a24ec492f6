"""Conversations for an encoder-decoder, such as T5: the encoder reads the prompt, and the decoder learns the answer."""

from typing import Any

import numpy as np

from sennit.data.fields.base import Item
from sennit.data.fields.chat import chat_template
from sennit.data.fields.chat.conversations import Message
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.exporting import ExportTarget, ProcessorCall
from sennit.data.fields.text import excerpts
from sennit.data.fields.text.export import write_tokenizer
from sennit.data.fields.text.tokens import TokenField
from sennit.data.sample import Sample
from sennit.errors import BadSample, SennitError, quote


class Seq2SeqField(ChatField):
    """`labels` hold the last answer alone, as transformers takes them. `max_length` bounds it and the prompt apart."""

    truncation_note = "A prompt loses its end, and an answer that is cut loses its stop token."

    def fit(self, surveys: list[Any], example: Sample | None) -> None:
        if self.settings.tokenizer is None or self.tokenizer.ids["eos"] is None:
            found = quote(self.settings.tokenizer)
            message = f'field "{self.name}" needs a tokenizer with an end token, and has {found}.'
            raise SennitError("tokenizer-missing", message, "give an encoder-decoder's, as the field's `tokenizer`.")
        for setting in ("images", "processor"):
            self.refuse_idle(setting, "with an encoder-decoder", "remove it, or use a vision-language decoder.")
        if example is not None:
            self._check_settings(example)
        TokenField.fit(self, surveys, example)

    @property
    def stop_ids(self) -> list[int]:
        return [self.tokenizer.ids["eos"]]

    def prompt_and_answer(self, sample: Sample) -> tuple[str, str]:
        """A row of plain text can only be a prompt. The answer is empty when predicting."""
        messages = self.messages(sample)
        if self._image_values(sample):
            message = "the row has images, and the model takes none."
            raise BadSample("chat-images", message, "use a vision-language one.")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        has_answer = messages[-1]["role"] == "assistant"
        asked = messages[:-1] if has_answer else messages
        if not self.generating and not (has_answer and messages[-1]["content"].strip()):
            fix = "end it with an answer, or set the field's `prompt` and `response`."
            raise BadSample("chat-no-answer", "the row has no answer for the decoder to learn.", fix)
        if not asked:
            raise BadSample("cell-empty", "the row has an answer and no prompt.", "add it, or remove the row.")
        if any(message.get("tool_calls") for message in messages):
            fix = "write them into the text, or use a decoder."
            raise BadSample("chat-template", "the row has tool calls, which an encoder-decoder has no form for.", fix)
        return self._prompt(asked), "" if self.generating else messages[-1]["content"]

    @property
    def _has_template(self) -> bool:
        """A template writes the special tokens itself."""
        return bool(self.settings.template or self.tokenizer.full.chat_template)

    def _prompt(self, messages: list[Message]) -> str:
        if self._has_template:
            return chat_template.checked(self._render, messages, opening=True)
        if [message["role"] for message in messages] in (["user"], ["system", "user"]):
            return "\n\n".join(message["content"] for message in messages)
        return "\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)

    def load(self, sample: Sample) -> Item:
        prompt, answer = self.prompt_and_answer(sample)
        item = self.as_item(self.cutting.encode(self.shortened(prompt), add_special_tokens=not self._has_template).ids)
        if self.generating:
            return item
        backend, stop = self.tokenizer.whole, self.tokenizer.ids["eos"]
        labels = backend.encode(excerpts.excerpt(backend, answer, self.max_length + 1)).ids
        labels += [] if stop in labels[-2:] else [stop]
        return item | {"labels": np.array(labels[: self.max_length], np.int64)}

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        return sum(map(self.tokens_over, self.prompt_and_answer(sample)))

    def describe(self, sample: Sample, item: Item) -> Any:
        shown = super().describe(sample, {key: value for key, value in item.items() if key != "labels"})
        if "labels" in item:
            backend, labels = self.tokenizer.whole, item["labels"].tolist()
            shown["labels"] = list(map(backend.id_to_token, labels))
            shown["runs"] += [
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
