"""BERT's pretraining samples from raw documents: sentence pairs, half of them true successors, with masked tokens."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic

from sennit.batch import IGNORE
from sennit.data.fields import sentences
from sennit.data.fields.base import Item
from sennit.data.fields.text import TextField
from sennit.data.fields.tokens import TokenField, TokenSettings, text_of
from sennit.data.sample import Sample
from sennit.errors import BadSample, SennitError, quote

NEXT, NOT_NEXT = 0, 1
"""As transformers has them."""
_TRIES_FOR_A_NEGATIVE = 100


class Pair(NamedTuple):
    first: str
    second: str
    next_sentence_label: int


class SentencePairsField(TokenField):
    """A document of n sentences gives n - 1 samples. A row that `prepare --pairs` wrote is one sample, as it stands."""

    class Settings(TokenSettings):
        next_sentence: bool = True
        """False gives no pairs: a document is cut into pieces of `max_length` tokens."""
        resample: bool = True
        """Draw new negatives and masks in each epoch."""
        mask: Literal["token", "word", "none"] = "token"
        """What is masked as a whole."""
        mask_rate: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.15
        """The share of tokens that is trained."""

    expands = True

    def columns(self) -> list[str]:
        return super().columns() if self.settings.column else []

    def _document(self, sample: Sample) -> tuple[str, ...]:
        column = self.settings.column or (self.name if self.name in sample.record else "text")
        value = sample[column]
        if isinstance(value, list | tuple):
            return tuple(text_of(sentence, column) for sentence in value)
        return sentences.split(text_of(value, column))

    def texts(self, sample: Sample) -> tuple[str, ...]:
        return (sample["first"], sample["second"]) if _is_pair(sample) else self._document(sample)

    def fit(self, surveys: list[Any], example: Sample | None) -> None:
        super().fit(surveys, example)
        if self.settings.mask != "none" and self.tokenizer.ids["mask"] is None:
            message = f"the tokenizer {quote(self.settings.tokenizer)} has no mask token."
            raise SennitError("tokenizer-mask", message, "use a BERT-like model for `mlm`, and `sft` for a decoder.")

    def measure(self, samples: Sequence[Sample]) -> list[list[int]]:
        return list(map(self._sizes, samples))

    def _sizes(self, sample: Sample) -> list[int]:
        # A bad row has one sample, which fails, so that it is counted. A lone sentence serves only as a negative.
        try:
            if self.settings.next_sentence:
                return [self.max_length] * (1 if _is_pair(sample) else max(0, len(self._document(sample)) - 1))
            return [len(piece) for piece in self._pieces(sample)]
        except BadSample:
            return [0]

    def _pieces(self, sample: Sample) -> list[Any]:
        encoding = self.cutting.encode(" ".join(self.texts(sample)))
        return [encoding, *encoding.overflowing]

    def pair(self, sample: Sample) -> Pair:
        if _is_pair(sample):
            return Pair(sample["first"], sample["second"], int(sample["next_sentence_label"]))
        own, rng = self._document(sample), self._rng(sample, "pair")
        if rng.random() < 0.5:
            return Pair(own[sample.part], own[sample.part + 1], NEXT)
        return Pair(own[sample.part], self._negative(sample, rng, own), NOT_NEXT)

    def _negative(self, sample: Sample, rng: np.random.Generator, own: tuple[str, ...]) -> str:
        for _ in range(_TRIES_FOR_A_NEGATIVE):
            with suppress(BadSample):
                other = self._document(Sample(0, sample.source, int(rng.integers(len(sample.source)))))
                if other and (sentence := other[rng.integers(len(other))]) not in own:
                    return sentence
        message = "next-sentence prediction needs at least two different documents, and no other was found."
        fix = "give a row to each document (see the text source's `document`), or set `next_sentence: false`."
        raise SennitError("documents-too-few", message, fix, sample.place)

    def _rng(self, sample: Sample, purpose: str) -> np.random.Generator:
        return (sample if self.settings.resample else replace(sample, epoch=0)).rng(f"{self.name} {purpose}")

    def load(self, sample: Sample) -> Item:
        if self.settings.next_sentence:
            pair = self.pair(sample)
            encoding = self.cutting.encode(pair.first, pair.second)
            more = {"next_sentence_label": np.array(pair.next_sentence_label, np.int64)}
        else:
            encoding, more = self._pieces(sample)[sample.part], {}
        item = self.as_item(encoding.ids, encoding.type_ids)
        return item | {"labels": self._mask(item["input_ids"], encoding, self._rng(sample, "mask"))} | more

    def _mask(self, ids: np.ndarray, encoding: Any, rng: np.random.Generator) -> np.ndarray:
        """Change `ids` in place, and return the labels."""
        labels = np.full_like(ids, IGNORE)
        open_ = np.flatnonzero(np.array(encoding.special_tokens_mask) == 0)
        if self.settings.mask == "none" or not len(open_):
            return labels
        # Rounded at random, so that the rate holds on average for short samples too.
        wanted = max(1, int(self.settings.mask_rate * len(open_) + rng.random()))
        if self.settings.mask == "word":
            owners = list(zip(encoding.sequence_ids, encoding.word_ids, strict=True))
            starts = [at for at in range(1, len(open_)) if owners[open_[at]] != owners[open_[at - 1]]]
            words = np.split(open_, starts)
            words = [words[at] for at in rng.permutation(len(words))]
            chosen = np.concatenate(words[: 1 + int(np.abs(np.cumsum(list(map(len, words))) - wanted).argmin())])
        else:
            chosen = rng.permutation(open_)[:wanted]
        labels[chosen] = ids[chosen]
        fate, others = rng.random(len(chosen)), rng.choice(self._ordinary_ids, len(chosen))
        ids[chosen] = np.where(fate < 0.8, self.tokenizer.ids["mask"] or 0, np.where(fate < 0.9, others, ids[chosen]))
        return labels

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.tokenizer.vocab_size), list(self.tokenizer.special_ids))

    def identity(self, sample: Sample) -> str:
        return " ".join(self.texts(sample))

    def describe(self, sample: Sample, item: Item) -> Any:
        is_next = {"is_next": int(item["next_sentence_label"]) == NEXT} if self.settings.next_sentence else {}
        return super().describe(sample, item) | is_next

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        if not self.settings.next_sentence or len(item["input_ids"]) < self.max_length:
            return 0
        return len(self.tokenizer.whole.encode(*self.pair(sample)[:2])) - len(item["input_ids"])

    def for_prediction(self) -> Any:
        field = TextField(self.settings.column or "text", tokenizer=self.settings.tokenizer, max_length=self.max_length)
        field.name = self.name
        return field


def _is_pair(sample: Sample) -> bool:
    return "next_sentence_label" in sample.record
