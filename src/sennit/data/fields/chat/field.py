"""Conversations for fine-tuning. Only the answers and their stop tokens are trained."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash
from PIL import Image

from sennit.batch import IGNORE
from sennit.config.settings import NameOrFolder, OneOrMore, Options, as_list
from sennit.data.columns import Template, advice, has_column
from sennit.data.fields.base import Item
from sennit.data.fields.chat import chat_images, chat_template, conversations, export
from sennit.data.fields.chat.conversations import Message
from sennit.data.fields.exporting import Examples, ExportTarget, ProcessorCall
from sennit.data.fields.image.decode import decode
from sennit.data.fields.text import excerpts
from sennit.data.fields.text.tokens import TokenField, TokenSettings, text_of
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import BadSample, ConfigError, Place, SennitError, closest, listing, note, quote, warn

_TOKEN_KEYS = ("input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids")
_LONGEST_BY_DEFAULT = 2048


class _Encoded(NamedTuple):
    """A row before it is cut to `max_length`."""

    ids: np.ndarray
    trained: np.ndarray
    image_arrays: Item
    unread: str
    """The end of a long text, which lies past `max_length` and was not tokenised."""


class ChatField(TokenField):
    """`labels` are unshifted, as transformers takes them. A row of plain `text` is trained whole."""

    class Settings(TokenSettings):
        prompt: OneOrMore | None = None
        """The column of the question. Several are joined by a blank line."""
        response: str | None = None
        """The column of the answer."""
        system: str | None = None
        """A system message for the rows that have none."""
        template: str | None = None
        """A Jinja chat template, in place of the tokenizer's."""
        images: str | None = None
        """The column of a row's images, or a path such as "images/{image}". `images` or `image` unless stated."""
        processor: NameOrFolder | None = None
        """What prepares images. A vision-language model's own unless stated."""
        processor_options: Options = {}
        """Passed to it, such as {do_image_splitting: false}."""

    settings: Settings
    generating = False
    truncation_note = "An answer that is cut loses its stop token."
    _derived = ("cutting", "stop_ids")

    @property
    def max_length(self) -> int:
        return self.settings.max_length or min(self.tokenizer.max_length or _LONGEST_BY_DEFAULT, _LONGEST_BY_DEFAULT)

    def columns(self) -> list[str]:
        response = [] if self.generating else as_list(self.settings.response)
        return as_list(self.settings.column) + as_list(self.settings.prompt) + response

    def messages(self, sample: Sample) -> list[Message] | str:
        """The conversation, or a plain text."""
        settings, record = self.settings, sample.record
        if settings.prompt:
            prompts, column = as_list(settings.prompt), None if self.generating else settings.response or "response"
            found = conversations.from_columns(
                [sample[c] for c in prompts], column and sample[column], prompts[0], column
            )
        elif column := self._column(sample):
            value = sample[column]
            if isinstance(value, str) and not re.match(r"\s*\[\s*\{", value):
                return text_of(value, column)
            found = conversations.from_list(value, column)
        elif not (found := conversations.recognise(record, None if self.generating else settings.response) or []):
            if has_column("text", record):
                return text_of(sample["text"], "text")
            message = f"the row's columns {listing(record)} are no known layout of a conversation."
            raise BadSample("column-missing", message, "set the field's `column`, or its `prompt` and `response`.")
        if settings.system and found[0]["role"] != "system":
            found = [{"role": "system", "content": settings.system}, *found]
        return found

    def _column(self, sample: Sample) -> str | None:
        columns = as_list(self.settings.column)
        if len(columns) > 1:
            message = f'the field "{self.name}" reads conversations from one column, and is given {listing(columns)}.'
            raise ConfigError("config-value", message, "name one, or set the field's `prompt` and `response` instead.")
        return columns[0] if columns else self.name if self.name in sample.record else None

    def variant(self, **changes: Any) -> Self:
        # A source's own layout takes the place of the field's.
        replaced: dict[str, Any] = {"column": None} if changes.get("prompt") else {}
        replaced |= {"prompt": None, "response": None} if changes.get("column") else {}
        other = super().variant(**replaced | changes)
        if changes.keys() & {"processor", "processor_options"}:
            vars(other).pop("_processor", None)
        return other

    def texts(self, sample: Sample) -> list[str]:
        messages = self.messages(sample)
        return [messages] if isinstance(messages, str) else [message["content"] for message in messages]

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
        if example is not None:
            self._check_settings(example)
        if not (self.settings.template or self.tokenizer.full.chat_template or self._processor):
            starts = self.tokenizer.whole.encode("a").ids[0] == self.tokenizer.ids["bos"]
            template = chat_template.plain_template(self._token("bos") if starts else "", self._token("eos"))
            self.settings = self.settings.changed(template=template)
            message = 'the tokenizer has no chat template, so turns are written as "User: ..." and "Assistant: ...".'
            note("chat-template-plain", message, f"for another, set data.fields.{self.name}.template.")

    def _check_settings(self, example: Sample) -> None:
        settings = self.settings
        if settings.prompt:
            self.refuse_idle("column", "beside `prompt`", "keep one of them.")
        elif self._column(example) or conversations.has_messages(example.record):
            self.refuse_idle("response", "without `prompt`", "name the column of the question as `prompt`.")
        if self._processor is None:
            self.refuse_idle("processor_options", "without a `processor`", "use a vision-language model, or remove it.")
        elif settings.processor_options:
            known = self._processor.option_names()
            for option in sorted(settings.processor_options.keys() - known):
                message = f'the processor of "{self.name}" has no option {quote(option)}, so it has no effect.'
                fix = f'did you mean "{near}"?' if (near := closest(option, known)) else "remove it."
                warn("setting-unused", message, fix)
        if settings.images:
            column, names = self._image_column(example), example.source.columns()
            if not has_column(column, names):  # No error, since rows and sources without images may be mixed in.
                message = (
                    f'has no column {quote(column)} in its first rows, so "{self.name}" reads them without images.'
                )
                warn("column-missing", message, advice(column, names), Place(example.source.name))

    def _token(self, role: str) -> str:
        return self.tokenizer.whole.id_to_token(self.tokenizer.ids[role]) or ""

    @cached_property
    def _processor(self) -> chat_images.Processor | None:
        settings = self.settings
        if not settings.processor:
            return None
        return chat_images.Processor(settings.processor, settings.processor_options, settings.add_tokens)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = [token.content for token in self.tokenizer.whole.get_added_tokens_decoder().values()]
        tokens = sorted({*filter(str.strip, added), self._token("eos")}, key=len, reverse=True)
        return re.compile(rf"\s*({'|'.join(map(re.escape, tokens))})")

    def _render(self, messages: list[Message], opening: bool) -> str:
        if self._processor:
            return self._processor.render(messages, opening, self.settings.template)
        return self.tokenizer.full.apply_chat_template(
            messages, chat_template=self.settings.template, tokenize=False, add_generation_prompt=opening
        )

    @cached_property
    def stop_ids(self) -> list[int]:
        """What ends an answer: the tokenizer's end token, and the template's."""
        example = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        rendered = chat_template.locate(self._render, example, self._special, self._token("eos"))
        ids, trained = chat_template.tokenise(self.tokenizer.whole, rendered)
        return list(dict.fromkeys([int(ids[trained][-1]), self.tokenizer.ids["eos"]]))

    def _image_column(self, sample: Sample) -> str:
        where = self.settings.images or next((name for name in ("images", "image") if name in sample.record), "")
        return next(iter(Template(where).columns), where)

    def _image_values(self, sample: Sample) -> list[Any]:
        column, path = self._image_column(sample), Template(self.settings.images or "")
        cell = sample[column] if column and has_column(column, sample.record) else None
        if isinstance(cell, np.ndarray | torch.Tensor):  # Pixels, or a list as pandas holds it.
            values = [cell] if cell.ndim > 1 else as_list(cell.tolist())
        else:
            values = as_list(cell) if cell and cell == cell else []  # An empty cell is NaN in pandas.
        return [path.fill({**sample.record, column: value}) for value in values] if path.columns else values

    @property
    def can_share_files(self) -> bool:
        return True

    def files(self, sample: Sample) -> list[str]:
        names = []
        with suppress(BadSample):  # Loading names the row.
            for value in self._image_values(sample):
                if isinstance(value, Image.Image | np.ndarray | torch.Tensor):
                    names.append(xxhash.xxh3_128_hexdigest(np.asarray(value).tobytes()))
                else:
                    names.append(Media.of(value, sample.folder).name().removeprefix(sample.folder))
        return names

    def _encode_text(self, sample: Sample, text: str) -> _Encoded:
        if self._processor:
            self._processor.refuse_placeholders([text])
        if (self._processor or self.settings.images) and self._image_values(sample):
            message = "the row has images and a plain text, which has no turn to show them in."
            raise BadSample("chat-images", message, "write it as messages, or set the field's `prompt` and `response`.")
        backend, special = self.tokenizer.whole, self.tokenizer.ids
        read = text if self.generating else excerpts.excerpt(backend, text, self.max_length + 1, contiguous=True)
        ids = backend.encode(read).ids
        if not ids:
            raise BadSample("cell-empty", "the row's text gives no tokens.", "fill it in, or remove the row.")
        ids = ids[1:] if ids[:2] == [special["bos"]] * 2 else ids
        ids += [] if self.generating or ids[-1] == special["eos"] else [special["eos"]]
        return _Encoded(np.array(ids, np.int64), np.arange(len(ids)) > 0, {}, text[len(read) :])

    def _encode(self, sample: Sample) -> _Encoded:
        messages, backend = self.messages(sample), self.tokenizer.whole
        if isinstance(messages, str):
            return self._encode_text(sample, messages)
        images = self._image_values(sample)
        if images and not self._processor:
            raise BadSample(
                "chat-images", "the row has images, and the model takes none.", "use a vision-language one."
            )
        if self._processor:
            self._processor.refuse_placeholders(chat_images.plain_texts(messages))
            messages = chat_images.with_placeholders(messages, len(images))
        if self.generating:
            asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
            rendered = chat_template.Rendered(chat_template.checked(self._render, asked, True).rstrip(" "), [])
        else:
            answers = [message for message in messages if message["role"] == "assistant"]
            if not answers or not all(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
                raise BadSample("chat-no-answer", "an answer is missing or empty.", "add it, or remove the row.")
            rendered = chat_template.locate(self._render, messages, self._special, self._token("eos"))
            rendered = chat_template.beginning(backend, rendered, self.max_length)
        ids, trained = chat_template.tokenise(backend, rendered)
        encoded = _Encoded(ids, trained, {}, rendered.unread)
        if not (self._processor and images):
            return encoded
        token = self._processor.image_token
        if rendered.unread and token in rendered.text[1 - len(token) :] + rendered.unread:
            raise self._truncated(encoded, "part of an image")
        pictures = [decode(value, sample.folder) for value in images]
        return _Encoded(*self._processor.expand(rendered.text, pictures, ids, trained), rendered.unread)

    def _length(self, encoded: _Encoded) -> int:
        return len(encoded.ids) + excerpts.estimate_tokens(self.tokenizer.whole, encoded.unread)

    def _truncated(self, encoded: _Encoded, lost: str) -> BadSample:
        length = f"{'about ' if encoded.unread else ''}{self._length(encoded):,}"
        message = f"the row has {length} tokens, and max_length {self.max_length:,} would cut {lost}."
        return BadSample("chat-truncated", message, f"raise data.fields.{self.name}.max_length.")

    def load(self, sample: Sample) -> Item:
        encoded = self._encode(sample)
        ids, trained, extra, _ = encoded
        # An answer that is cut gets no stop token: the model would learn to break off.
        kept = len(ids) if self.generating else self.max_length
        loses_images = self._processor and (ids[kept:] == self._processor.image_id).any()
        if loses_images or not (self.generating or trained[:kept].any()):
            raise self._truncated(encoded, "part of an image" if loses_images else "all of the answer")
        item = self.as_item(ids[:kept]) | {k: v[0, :kept] if k in _TOKEN_KEYS else v for k, v in extra.items()}
        return item if self.generating else item | {"labels": np.where(trained, ids, IGNORE)[:kept]}

    def collate(self, items: Sequence[Item]) -> dict[str, torch.Tensor]:
        keys = list(dict.fromkeys(key for item in items for key in item))
        tokens = [{k: item.get(k, 0 * item["input_ids"]) for k in keys if k in _TOKEN_KEYS} for item in items]
        return super().collate(tokens) | {k: chat_images.collate(items, k) for k in keys if k not in _TOKEN_KEYS}

    def measure(self, samples: Sequence[Sample]) -> list[list[int]]:
        return [[0 if isinstance(item, BadSample) else len(item["input_ids"])] for item in self.load_many(samples)]

    def identity(self, sample: Sample) -> str:
        return "\n".join([*self.texts(sample), *map(str, self._image_values(sample))])

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        is_full = len(item["input_ids"]) >= self.max_length
        return self._length(self._encode(sample)) - len(item["input_ids"]) if is_full else 0

    def pictures(self, sample: Sample, item: Item) -> list[np.ndarray]:
        return [decode(value, sample.folder) for value in self._image_values(sample)]

    def save(self, folder: Path) -> dict[str, Any]:
        if self._processor:
            self._processor.inner.save_pretrained(folder)
        return super().save(folder) | {"processor": folder if self._processor else None}

    def for_prediction(self) -> "ChatField":
        other = self.variant(padding="longest")
        other.generating = other.pads_left = True  # A decoder goes on from the last position, so padding goes first.
        return other

    def write_processor(self, target: ExportTarget) -> list[str]:
        return export.write_processor(self, target.folder)

    def processor_call(self, sample: Sample) -> ProcessorCall:
        return export.processor_call(self, sample)

    def examples(self, folder: Path) -> Examples:
        return export.examples(self)
