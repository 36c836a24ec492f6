"""What the fields that tokenise have in common."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic
import tokenizers
import torch

from sennit.batch import IGNORE, Input
from sennit.config.settings import NameOrFolder, as_list
from sennit.data.fields import defaults
from sennit.data.fields.base import Field, FieldSettings, Item, pad
from sennit.data.fields.protocols import Survey, Tally
from sennit.data.fields.text import excerpts
from sennit.data.fields.text.tokenizer import Tokenizer, count_words
from sennit.data.sample import Sample
from sennit.errors import BadSample, ConfigError, Finding, note, quote

_OWN_VOCABULARY = 30_000
_DEFAULT_LIMIT = 512
_MOST_UNKNOWN = 0.05


class TokenSettings(FieldSettings):
    tokenizer: NameOrFolder | Any = None
    """A hub name or folder. The model's unless stated; with neither, one is made from the training split's words."""
    max_length: Annotated[int, pydantic.Field(ge=4)] | None = None
    """The most tokens in a sample. As many as the model takes, unless stated."""
    padding: Literal["longest", "max_length"] = "longest"
    add_tokens: list[str] = []
    """New tokens. The model's embedding table grows to hold them."""


class TokenField(Field):
    Settings: ClassVar[type[FieldSettings]] = TokenSettings
    settings: TokenSettings
    modality = "text"
    threadsafe = True
    pads_left = False
    masks_tokens = False
    """Whether `labels` hold tokens that were hidden in the input."""
    _derived: ClassVar[tuple[str, ...]] = ("cutting",)
    """What is worked out from the settings, and must be again under others."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.settings.tokenizer, self.settings.add_tokens)
        for repair in tokenizer.repairs:
            note("padding-aligned", f"{repair}. Padding is masked by position, so the end token is still learned.")
        return tokenizer

    @property
    def max_length(self) -> int:
        return self.settings.max_length or self.tokenizer.max_length or _DEFAULT_LIMIT

    @property
    def truncation_side(self) -> excerpts.Side:
        return "right"

    @cached_property
    def cutting(self) -> tokenizers.Tokenizer:
        """The backend that cuts to `max_length`."""
        return self.tokenizer.backend(self.max_length, self.truncation_side)

    def shortened(self, texts: str | tuple[str, str]) -> str | tuple[str, str]:
        """Returns as much of a text or a pair as `cutting` needs to give the same tokens as for the whole."""
        backend, side = self.tokenizer.whole, self.truncation_side
        if isinstance(texts, str):
            return excerpts.excerpt(backend, texts, self.max_length, side)
        return excerpts.pair_excerpts(backend, *texts, self.max_length, side)

    def tokens_over(self, texts: str | tuple[str, str]) -> int:
        """Returns by how many tokens a text or a pair passes `max_length`. For a very long text it is an estimate."""
        backend = self.tokenizer.whole
        special = backend.num_special_tokens_to_add(is_pair=not isinstance(texts, str))
        tokens = sum(excerpts.estimate_tokens(backend, text) for text in as_list(texts))
        return max(0, special + tokens - self.max_length)

    def variant(self, **changes: object) -> Self:
        other = super().variant(**changes)
        other._forget_derived()
        if "tokenizer" in vars(self) and changes.keys() & {"tokenizer", "add_tokens"}:
            wanted = Tokenizer.load(other.settings.tokenizer, other.settings.add_tokens)
            if wanted.whole.get_vocab() != self.tokenizer.whole.get_vocab():
                message = (
                    f'a source gives "{self.name}" other tokens than the rest have, and a model has one vocabulary.'
                )
                fix = f"set `tokenizer` and `add_tokens` in data.fields.{self.name}, and not for a source."
                raise ConfigError("config-value", message, fix)
        return other

    def fit_as(self, overrides: Mapping[str, object], surveys: list[Survey], example: Sample | None) -> None:
        defaults.fit_as(self, overrides, surveys, example)
        if overrides:
            self._forget_derived()

    def _forget_derived(self) -> None:
        for name in self._derived:
            vars(self).pop(name, None)

    def refuse_idle(self, setting: str, reason: str, fix: str = "remove it.") -> None:
        """Raises if a setting differs from its default, where the other settings leave it nothing to act on."""
        if getattr(self.settings, setting) != type(self.settings).model_fields[setting].default:
            raise ConfigError("config-value", f'`{setting}` of the field "{self.name}" has no effect {reason}.', fix)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "cutting"}

    def needs_survey(self) -> bool:
        return self.settings.tokenizer is None

    def texts(self, sample: Sample) -> Any:
        """Returns the sample's text, or several."""
        return [text_of(sample[column], column) for column in self.columns()]

    def survey(self, samples: Iterable[Sample]) -> Survey:
        def all_texts() -> Iterable[str]:
            for sample in samples:
                with suppress(BadSample):
                    yield from as_list(self.texts(sample))

        return dict(count_words(all_texts()).most_common(10 * _OWN_VOCABULARY))

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        if self.settings.tokenizer is None:
            made = Tokenizer.of_words(sum(map(Counter, surveys), Counter()), _OWN_VOCABULARY)
            self.settings = self.settings.changed(tokenizer=str(made.folder))
            if not self.settings.add_tokens:
                self.tokenizer = made
        self.cutting, self.tokenizer.whole  # noqa: B018 - made now, not by several threads at once

    def as_item(self, ids: Sequence[int] | np.ndarray, type_ids: Sequence[int] | np.ndarray | None = None) -> Item:
        item = {"input_ids": np.array(ids, np.int64), "attention_mask": np.ones(len(ids), np.int64)}
        if type_ids is not None and self.tokenizer.has_type_ids:
            item["token_type_ids"] = np.array(type_ids, np.int64)
        return item

    def collate(self, items: Sequence[Item]) -> dict[str, torch.Tensor]:
        # Mask by position, not by id: many tokenizers pad with their end token, and the model must learn to stop.
        fill = {"input_ids": self.tokenizer.pad_id, "labels": IGNORE}
        length = self.max_length if self.settings.padding == "max_length" else 0
        return {
            key: pad([item[key] for item in items], fill.get(key, 0), length if first.ndim else 0, self.pads_left)
            for key, first in items[0].items()
        }

    def input(self, example: Item) -> Input:
        keys = [key for key in ("input_ids", "attention_mask", "token_type_ids") if key in example]
        return Input(
            "text",
            tuple(map(self.key, keys)),
            self.settings.prefix,
            vocab_size=self.tokenizer.vocab_size,
            pad_id=self.tokenizer.pad_id,
            max_length=self.max_length,
            added_ids=tuple(self.tokenizer.whole.token_to_id(token) or 0 for token in self.settings.add_tokens),
        )

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        ids, backend = item["input_ids"].tolist(), self.tokenizer.whole
        shown = {"text": backend.decode(ids, False), "tokens": list(map(backend.id_to_token, ids)), "ids": ids}
        if "labels" in item:
            shown["labels"] = [None if n == IGNORE else backend.id_to_token(n) for n in item["labels"].tolist()]
        return shown | {"runs": list(self._runs(item)), "cut": self.tokens_cut(sample, item)}

    def _runs(self, item: Item) -> Iterator[dict[str, str]]:
        """Yields the text in stretches that are `plain`, `trained` or `masked`."""
        ids, decode = item["input_ids"].tolist(), self.tokenizer.whole.decode
        labels = item["labels"].tolist() if "labels" in item else [IGNORE] * len(ids)
        start = 0
        for is_plain, run in groupby(labels, lambda label: label == IGNORE):
            run_labels = list(run)
            # Decoded with what comes before, since the spaces depend on it.
            text = decode(ids[max(0, start - 1) : start + len(run_labels)], False)
            text = text.removeprefix(decode(ids[max(0, start - 1) : start], False))
            if is_plain or not self.masks_tokens:
                yield {"text": text, "role": "plain" if is_plain else "trained"}
            else:
                yield {"text": f"{text} → {decode(run_labels, False)}", "role": "masked"}
            start += len(run_labels)

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        """Returns how many tokens `max_length` took from a sample."""
        return 0

    @property
    def tokenizer_name(self) -> str | None:
        return self.settings.tokenizer if isinstance(self.settings.tokenizer, str) else None

    def vocabulary(self) -> dict[str, int]:
        return self.tokenizer.whole.get_vocab()

    def tally(self, sample: Sample, item: Item, tallies: Mapping[str, Tally]) -> None:
        unknown = self.tokenizer.ids["unk"]
        if unknown not in (None, self.tokenizer.ids["eos"], self.tokenizer.pad_id):
            tallies["unknown"].add(float((item["input_ids"] == unknown).mean()), sample)

    def review_tallies(self, tallies: Mapping[str, Tally], split: str) -> Iterator[Finding]:
        unknown = tallies["unknown"]
        if unknown.mean > _MOST_UNKNOWN:
            message = f'{unknown.mean:.0%} of the tokens of "{self.name}" are unknown to its tokenizer.'
            fix = "use a model for this language, or check the source's `encoding`."
            yield Finding("tokens-unknown", "warning", message, fix, *unknown.first)

    def save(self, folder: Path) -> dict[str, Any]:
        self.tokenizer.save(folder)
        saved = self.settings.model_dump(mode="json", exclude={"tokenizer", "add_tokens"})
        return saved | {"tokenizer": folder, "max_length": self.max_length}


def text_of(value: Any, column: str, allow_empty: bool = False) -> str:
    """Returns a cell as text. "None" and "NA" are words like any other; a missing value never becomes "nan"."""
    if not isinstance(value, str):
        if value is not None and not isinstance(value, int | float | np.number):
            message = f"column {quote(column)} is {quote(value)}, not text."
            raise BadSample("cell-type", message, f"name the part that is, as in `{column}.text`, or `explode` it.")
        value = "" if value is None or value != value else str(value)
    if not allow_empty and not value.strip():
        fix = "fill it in or remove the row. A `text` field takes such rows with `allow_empty: true`."
        raise BadSample("cell-empty", f"column {quote(column)} is empty.", fix)
    return well_formed(value)


def well_formed(text: str) -> str:
    """Half an emoji, as a cut tweet leaves in JSON, is not text that a tokenizer takes."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
