"""Conversations for fine-tuning. Only the answers and their stop tokens are trained."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sennit.batch import IGNORE
from sennit.config.settings import NameOrFolder, OneOrMore, Options, as_list
from sennit.data.columns import Template, has_column
from sennit.data.fields import chat_images, chat_template, conversations
from sennit.data.fields.base import Item
from sennit.data.fields.conversations import Message
from sennit.data.fields.decode import decode
from sennit.data.fields.tokens import TokenField, TokenSettings, text_of
from sennit.data.sample import Sample
from sennit.errors import BadSample, SennitError, listing, note, quote

_TOKEN_KEYS = ("input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids")
_LONGEST_BY_DEFAULT = 2048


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

    generating = False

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
        elif column := settings.column or (self.name in record and self.name):
            value = sample[column]
            if isinstance(value, str) and not re.match(r"\s*\[\s*\{", value):
                return text_of(value, column)
            found = conversations.from_list(value, column)
        elif not (found := conversations.recognise(record) or []):
            if has_column("text", record):
                return text_of(sample["text"], "text")
            message = f"the row's columns {listing(record)} are no known layout of a conversation."
            raise BadSample("column-missing", message, "set the field's `column`, or its `prompt` and `response`.")
        if settings.system and found[0]["role"] != "system":
            found = [{"role": "system", "content": settings.system}, *found]
        return found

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
        if not (self.settings.template or self.tokenizer.full.chat_template or self._processor):
            starts = self.tokenizer.whole.encode("a").ids[0] == self.tokenizer.ids["bos"]
            template = chat_template.plain_template(self._token("bos") if starts else "", self._token("eos"))
            self.settings = self.settings.changed(template=template)
            message = 'the tokenizer has no chat template, so turns are written as "User: ..." and "Assistant: ...".'
            note("chat-template-plain", message, f"for another, set data.fields.{self.name}.template.")

    def _token(self, role: str) -> str:
        return self.tokenizer.whole.id_to_token(self.tokenizer.ids[role]) or ""

    @cached_property
    def _processor(self) -> chat_images.Processor | None:
        name = self.settings.processor
        return chat_images.Processor(name, self.settings.processor_options) if name else None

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

    def _image_values(self, sample: Sample) -> list[Any]:
        where = self.settings.images or next((name for name in ("images", "image") if name in sample.record), "")
        column = next(iter(Template(where).columns), where)
        values = as_list(sample[column] or None) if column and has_column(column, sample.record) else []
        return [Template(where).fill({**sample.record, column: v}) for v in values] if column != where else values

    def _whole(self, sample: Sample) -> tuple[np.ndarray, np.ndarray, Item]:
        """Ids, whether each is trained, and image arrays, before anything is cut."""
        messages, backend = self.messages(sample), self.tokenizer.whole
        if isinstance(messages, str):
            own, special = backend.encode(messages).ids, self.tokenizer.ids
            own = own[1:] if own[:2] == [special["bos"]] * 2 else own
            own += [] if self.generating or own[-1] == special["eos"] else [special["eos"]]
            return np.array(own, np.int64), np.arange(len(own)) > 0, {}
        images = self._image_values(sample)
        if images and not self._processor:
            raise BadSample(
                "chat-images", "the row has images, and the model takes none.", "use a vision-language one."
            )
        messages = chat_images.with_placeholders(messages, len(images)) if self._processor else messages
        if self.generating:
            asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
            rendered = chat_template.Rendered(chat_template.checked(self._render, asked, True).rstrip(" "), [])
        else:
            answers = [message for message in messages if message["role"] == "assistant"]
            if not answers or not all(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
                raise BadSample("chat-no-answer", "an answer is missing or empty.", "add it, or remove the row.")
            rendered = chat_template.locate(self._render, messages, self._special, self._token("eos"))
        ids, trained = chat_template.tokenise(backend, rendered)
        if not (self._processor and images):
            return ids, trained, {}
        return self._processor.expand(rendered.text, [decode(v, sample.folder) for v in images], ids, trained)

    def load(self, sample: Sample) -> Item:
        ids, trained, extra = self._whole(sample)
        # An answer that is cut gets no stop token: the model would learn to break off.
        kept = len(ids) if self.generating else self.max_length
        loses_images = self._processor and (ids[kept:] == self._processor.image_id).any()
        if loses_images or not (self.generating or trained[:kept].any()):
            lost = "part of an image" if loses_images else "all of the answer"
            message = f"the row has {len(ids):,} tokens, and max_length {self.max_length:,} would cut {lost}."
            raise BadSample("chat-truncated", message, f"raise data.fields.{self.name}.max_length.")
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
        return len(self._whole(sample)[0]) - len(item["input_ids"]) if is_full else 0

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
