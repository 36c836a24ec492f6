"""Conversations for fine-tuning. Only the answers and their stop tokens are trained."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import xxhash
from PIL import Image

from sennit.batch import IGNORE
from sennit.config.settings import as_list
from sennit.data.fields.base import Item
from sennit.data.fields.chat import chat_images, chat_template, checks, export, prompting, rows
from sennit.data.fields.chat.conversations import Conversation, Message, Turn, Unused
from sennit.data.fields.chat.dialect import ANSWER, QUESTION, Dialect
from sennit.data.fields.chat.doubts import CONTINUED_TEXT, doubts
from sennit.data.fields.chat.encoding import ChatEncoder, Draft, Encoded
from sennit.data.fields.chat.serving import ChatTemplate
from sennit.data.fields.exporting import Examples, ExportTarget, ProcessorCall
from sennit.data.fields.image.decode import decode
from sennit.data.fields.text import excerpts
from sennit.data.fields.text.tokens import TokenField
from sennit.data.io import confinement
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import NOWHERE, BadSample, Finding, SennitError, announce, note, quote

_TOKEN_KEYS = ("input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids")
_QUESTION_SETTINGS = ("column", "prompt", "prompt_template")
_LONGEST_BY_DEFAULT = 2048
_MOST_OMISSIONS_NAMED = 20


class ChatField(TokenField):
    """Reads a conversation.

    `labels` are unshifted, as transformers takes them. A row of plain `text` is trained whole.
    """

    Settings = rows.ChatSettings
    settings: rows.ChatSettings
    generating = False
    truncation_note = "An answer that is cut loses its stop token."
    _derived: ClassVar[tuple[str, ...]] = ("cutting", "template", "_encoder", "expands", "stop_ids", "_hidden_ids")

    def __init__(self, column: str | int | Sequence[str] | None = None, **settings: object) -> None:
        super().__init__(column, **settings)
        self._named: set[Unused] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._derived}

    @property
    def max_length(self) -> int:
        return self.settings.max_length or min(self.tokenizer.max_length or _LONGEST_BY_DEFAULT, _LONGEST_BY_DEFAULT)

    def columns(self) -> list[str]:
        response = [] if self.generating else as_list(self.settings.response)
        prompt = as_list(self.settings.prompt) + prompting.columns_of(self.settings.prompt_template)
        return as_list(self.settings.column) + prompt + response

    def variant(self, **changes: Any) -> Self:
        # A source's own layout takes the place of the field's.
        replaced: dict[str, Any] = {}
        if any(changes.get(key) for key in _QUESTION_SETTINGS):
            replaced = dict.fromkeys(_QUESTION_SETTINGS) | ({"response": None} if changes.get("column") else {})
        other = super().variant(**replaced | changes)
        if changes.keys() & {"processor", "processor_options"}:
            vars(other).pop("processor", None)
        return other

    def for_prediction(self) -> "ChatField":
        other = self.variant(padding="longest")
        other.generating = other.pads_left = True  # A decoder goes on from the last position, so padding goes first.
        return other

    def needs_survey(self) -> bool:
        return False

    def fit(self, surveys: list[Any], example: Sample | None) -> None:
        if self.settings.tokenizer is None or self.tokenizer.ids["eos"] is None:
            message = (
                f'field "{self.name}" needs a tokenizer with an end token, and has {quote(self.settings.tokenizer)}.'
            )
            raise SennitError(
                "tokenizer-missing", message, "give a decoder's, as the model or the field's `tokenizer`."
            )
        if not (self.settings.template or self.tokenizer.full.chat_template or self.processor):
            starts = self.tokenizer.whole.encode("a").ids[0] == self.tokenizer.ids["bos"]
            template = chat_template.plain_template(self._token("bos") if starts else "", self._token("eos"))
            self.settings = self.settings.changed(template=template)
            message = 'the tokenizer has no chat template, so turns are written as "User: ..." and "Assistant: ...".'
            note("chat-template-plain", message, f"for another, set data.fields.{self.name}.template.")
        if example is not None:
            checks.check_settings(self, example)

    # The template and the processor.

    def _token(self, role: str) -> str:
        return self.tokenizer.whole.id_to_token(self.tokenizer.ids[role]) or ""

    @cached_property
    def processor(self) -> chat_images.Processor | None:
        name, settings = self.settings.processor, self.settings
        return chat_images.Processor(name, settings.processor_options, settings.add_tokens) if name else None

    @cached_property
    def template(self) -> ChatTemplate:
        owner = self.processor.inner if self.processor else self.tokenizer.full
        added = [token.content for token in self.tokenizer.whole.get_added_tokens_decoder().values()]
        tokens = sorted({*filter(str.strip, added), self._token("eos")}, key=len, reverse=True)
        source = self.settings.template or owner.chat_template
        return ChatTemplate(
            partial(owner.apply_chat_template, chat_template=self.settings.template),
            " ".join(source.values()) if isinstance(source, dict) else source or "",
            self.settings.template_arguments,
            re.compile(rf"\s*({'|'.join(map(re.escape, tokens))})"),
            self._token("eos"),
            parts=self.processor is not None,
        )

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self.template, self.tokenizer.whole, self.max_length, self.processor)

    @cached_property
    def expands(self) -> bool:  # type: ignore[override]
        if self.generating or self.settings.literal:
            return False
        return self.settings.split_answers or self._encoder.splitter.rewrites_turns

    @cached_property
    def stop_ids(self) -> list[int]:
        """What ends an answer: the template's tokens for that, and the tokenizer's end token."""
        backend = self.tokenizer.whole
        if self.settings.literal:
            ids, trained = chat_template.tokenise(backend, self.template.whole(Conversation((QUESTION, ANSWER))))
            return list(dict.fromkeys([int(ids[trained][-1]), self.tokenizer.ids["eos"]]))
        return [found for token in self.template.stop_tokens if (found := backend.token_to_id(token)) is not None]

    @cached_property
    def _hidden_ids(self) -> set[int]:
        added = self.tokenizer.whole.get_added_tokens_decoder()
        return {
            number for number, token in added.items() if token.special and token.content not in self.template.markup
        }

    def response(self, ids: Sequence[int]) -> str:
        """Returns generated tokens as text. Of the special ones, those that mark reasoning and tool calls stay."""
        text = self.tokenizer.whole.decode([number for number in ids if number not in self._hidden_ids], False).strip()
        return text if self.settings.literal else text.removeprefix(self.template.filler.strip()).lstrip()

    def written(self, prompt: Conversation, answer: Turn) -> str:
        """Returns the `response` of a model that gives exactly this answer to this prompt."""
        conversation = rows.under_settings(prompt.followed_by(answer), self.settings)
        text = self.template.served(conversation, len(conversation.turns) - 1).answer
        ids = self.tokenizer.whole.encode(text, add_special_tokens=False).ids
        return self.response(ids[:-1] if ids[-1] in self.stop_ids else ids)

    # Rows.

    def conversation(self, sample: Sample) -> Conversation | str:
        """Returns a row's conversation with its images and the field's system message, or its plain text."""
        found = rows.read(sample, self.settings, self.name, with_answer=not self.generating)
        return found if isinstance(found, str) else self.with_images(found, sample)

    def answered(self, sample: Sample) -> Conversation | str:
        """Returns the conversation whose trained answers are the references for generated ones."""
        return self.conversation(sample)

    def with_images(self, conversation: Conversation, sample: Sample) -> Conversation:
        """Completes a conversation that was read from a row, with the row's images and under the field's settings."""
        conversation = rows.under_settings(conversation, self.settings)
        column = rows.image_values(sample, self.settings)
        if not (column or conversation.images):
            prompting.require_row_specific(self.settings.prompt_template)
            return conversation
        if self.settings.processor:
            return replace(conversation.with_images(column), folder=sample.folder)
        if column or any(image is not None for image in conversation.images):
            message = "the row has images, and the model takes none."
            raise BadSample("chat-images", message, "use a vision-language one.")
        return replace(conversation, turns=tuple(replace(turn, images=()) for turn in conversation.turns))

    def listed_answers(self, sample: Sample) -> list[str]:
        """Returns the answers of a row whose `response` is a list of them, and otherwise none."""
        return prompting.listed_answers(sample, self.settings.response) if self.settings.response else []

    def messages(self, sample: Sample) -> list[Message] | str:
        """Returns a row's conversation as OpenAI's messages, or its plain text."""
        found = rows.read(sample, self.settings, self.name, with_answer=not self.generating)
        return found if isinstance(found, str) else Dialect().messages(rows.under_settings(found, self.settings))

    def texts(self, sample: Sample) -> list[str]:
        messages = self.messages(sample)
        if isinstance(messages, str):
            return [messages]
        return [message["content"] + str(message.get("tool_calls", "")) for message in messages]

    def images(self, sample: Sample) -> list[object]:
        """Returns the paths or pictures of a row, from its column or else from its content parts."""
        if (column := rows.image_values(sample, self.settings)) or not self.settings.processor:
            return column
        found = self.conversation(sample)
        return [] if isinstance(found, str) else found.images

    @property
    def can_share_files(self) -> bool:
        return True

    def files(self, sample: Sample) -> list[str]:
        names = []
        with suppress(BadSample):  # Loading names the row.
            for value in self.images(sample):
                if isinstance(value, Image.Image | np.ndarray | torch.Tensor):
                    names.append(xxhash.xxh3_128_hexdigest(np.asarray(value).tobytes()))
                else:
                    names.append(Media.of(value, sample.folder).name().removeprefix(sample.folder))
        return names

    def identity(self, sample: Sample) -> str:
        return "\n".join([*self.texts(sample), *map(str, self.images(sample))])

    def pictures(self, sample: Sample, item: Item) -> list[np.ndarray]:
        return [decode(value, sample.folder) for value in self.images(sample)]

    # Items.

    def load(self, sample: Sample) -> Item:
        return self._item(self._encode(sample), is_prompt=self.generating)

    def prompt_item(self, prompt: Conversation, sample: Sample | None = None) -> Item:
        """Returns what the model goes on from to answer a conversation. It is never cut. `sample` places findings."""
        draft = self._encoder.prompt(rows.under_settings(prompt, self.settings))
        return self._item(self._encoded(draft, sample), is_prompt=True)

    def answer_item(self, prompt: Conversation, answer: Turn, sample: Sample | None = None) -> Item:
        """Returns the sample that trains this one answer after this prompt, cut to `max_length`."""
        conversation = rows.under_settings(prompt.followed_by(answer), self.settings)
        draft = self._encoder.answer(conversation, len(conversation.turns) - 1)
        return self._item(self._encoded(draft, sample), is_prompt=False)

    def _encode(self, sample: Sample) -> Encoded:
        conversation, encoder = self.conversation(sample), self._encoder
        if isinstance(conversation, str) or not conversation.images:
            self._name(prompting.unread_media(sample.record, self.settings.ignore, bool(self.processor)), sample)
        if isinstance(conversation, str):
            return self._encode_text(sample, conversation)
        if self.generating:
            return self._encoded(encoder.prompt(conversation.prompt_and_answer()[0]), sample)
        if self.settings.literal:
            return self._encoded(encoder.literal(conversation), sample)
        if self.expands:
            return self._encoded(encoder.part(conversation, sample.part, self.settings.split_answers), sample)
        return self._encoded(encoder.single(conversation), sample)

    def _encoded(self, draft: Draft, sample: Sample | None) -> Encoded:
        self._name([*draft.shown.unused, *draft.unused, *doubts(self.template, draft.shown)], sample)
        return self._encoder.encode(draft)

    def _name(self, omissions: Iterable[Unused], sample: Sample | None) -> None:
        """Says each kind of omission once, at the first row that is seen to have it."""
        for unused in omissions:
            if unused not in self._named and len(self._named) < _MOST_OMISSIONS_NAMED:
                self._named.add(unused)
                place = sample.place if sample else NOWHERE
                announce(Finding(unused.code, unused.severity, unused.message, unused.fix, *place))

    def _encode_text(self, sample: Sample, text: str) -> Encoded:
        if self.processor:
            self.processor.refuse_placeholders([text])
        if (self.processor or self.settings.images) and rows.image_values(sample, self.settings):
            message = "the row has images and a plain text, which has no turn to show them in."
            raise BadSample("chat-images", message, prompting.CAPTION_FIX)
        self._name([CONTINUED_TEXT] * self.generating, sample)
        backend, special = self.tokenizer.whole, self.tokenizer.ids
        read = text if self.generating else excerpts.excerpt(backend, text, self.max_length + 1, contiguous=True)
        ids = backend.encode(read).ids
        if not ids:
            raise BadSample("cell-empty", "the row's text gives no tokens.", "fill it in, or remove the row.")
        ids = ids[1:] if ids[:2] == [special["bos"]] * 2 else ids
        ids += [] if self.generating or ids[-1] == special["eos"] else [special["eos"]]
        return Encoded(np.array(ids, np.int64), np.arange(len(ids)) > 0, {}, text[len(read) :])

    def _item(self, encoded: Encoded, is_prompt: bool) -> Item:
        ids, trained = encoded.ids, encoded.trained
        if is_prompt and (confined := confinement.current()) and len(ids) > confined.max_prompt_tokens:
            message = f"the prompt has {len(ids):,} tokens, and the limit is {confined.max_prompt_tokens:,}."
            raise BadSample("limit-tokens", message, "shorten it, or raise the server's --max-tokens.")
        # An answer that is cut gets no stop token: the model would learn to break off.
        kept = len(ids) if is_prompt else self.max_length
        loses_images = encoded.has_unread_image or (self.processor and (ids[kept:] == self.processor.image_id).any())
        if loses_images or not (is_prompt or trained[:kept].any()):
            length = f"{'about ' if encoded.unread else ''}{self._length(encoded):,}"
            lost = "part of an image" if loses_images else "all of the answer"
            message = f"the row has {length} tokens, and max_length {self.max_length:,} would cut {lost}."
            raise BadSample("chat-truncated", message, f"raise data.fields.{self.name}.max_length.")
        item = self.as_item(ids[:kept])
        item |= {key: array[0, :kept] if key in _TOKEN_KEYS else array for key, array in encoded.image_arrays.items()}
        return item if is_prompt else item | {"labels": np.where(trained, ids, IGNORE)[:kept]}

    def _length(self, encoded: Encoded) -> int:
        return len(encoded.ids) + excerpts.estimate_tokens(self.tokenizer.whole, encoded.unread)

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        is_full = len(item["input_ids"]) >= self.max_length
        return self._length(self._encode(sample)) - len(item["input_ids"]) if is_full else 0

    def count_samples(self, sample: Sample) -> int:
        """A row that cannot be used is one sample, which is named when it is loaded."""
        with suppress(BadSample):
            if self.expands and not isinstance(conversation := self.conversation(sample), str):
                return self._encoder.count(conversation, self.settings.split_answers)
        return 1

    def measure(self, samples: Sequence[Sample]) -> list[list[int]]:
        sizes = []
        for sample in samples:
            items = self.load_many([replace(sample, part=part) for part in range(self.count_samples(sample))])
            sizes.append([0 if isinstance(item, BadSample) else len(item["input_ids"]) for item in items])
        return sizes

    def collate(self, items: Sequence[Item]) -> dict[str, torch.Tensor]:
        keys = list(dict.fromkeys(key for item in items for key in item))
        tokens = [{key: item.get(key, 0 * item["input_ids"]) for key in keys if key in _TOKEN_KEYS} for item in items]
        return super().collate(tokens) | {
            key: chat_images.collate(items, key) for key in keys if key not in _TOKEN_KEYS
        }

    # Saving and exporting.

    def save(self, folder: Path) -> dict[str, Any]:
        if self.processor:
            self.processor.inner.save_pretrained(folder)
        return super().save(folder) | {"processor": folder if self.processor else None}

    def write_processor(self, target: ExportTarget) -> list[str]:
        return export.write_processor(self, target.folder)

    def processor_call(self, sample: Sample) -> ProcessorCall:
        return export.processor_call(self, sample)

    def examples(self, folder: Path) -> Examples:
        return export.examples(self)
