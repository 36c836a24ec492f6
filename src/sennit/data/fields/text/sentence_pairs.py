"""BERT's pretraining samples from raw documents: sentence pairs, half of them true successors, with masked tokens."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import tokenizers
import xxhash

from sennit.config.settings import as_list
from sennit.data.columns import as_text
from sennit.data.fields.base import Item
from sennit.data.fields.text import documents, sentences
from sennit.data.fields.text.field import TextField
from sennit.data.fields.text.masking import MaskingField, MaskSettings, Piece
from sennit.data.fields.text.tokens import text_of
from sennit.data.sample import Sample
from sennit.errors import BadSample, ConfigError, SennitError, listing, quote
from sennit.hashing import digest

NEXT, NOT_NEXT = 0, 1
"""As transformers has them."""
_LABELS = {"0": NEXT, "false": NEXT, "1": NOT_NEXT, "true": NOT_NEXT}
_TRIES_FOR_A_NEGATIVE = 100

Document = tuple[str, ...] | documents.Sentences
_split_short = lru_cache(maxsize=256)(sentences.split)


class Pair(NamedTuple):
    first: str
    second: str
    next_sentence_label: int


class SentencePairsField(MaskingField):
    """Reads documents, as masked sentence pairs.

    A document of n sentences gives n - 1 samples. A row that `prepare --pairs` wrote is one sample, as it stands.
    """

    class Settings(MaskSettings):
        next_sentence: bool = True
        """False gives no pairs: a document is cut into pieces of `max_length` tokens."""
        resample: bool = True
        """Draw new negatives and masks in each epoch."""

    settings: Settings
    expands = True

    def columns(self) -> list[str]:
        return super().columns() if self.settings.column else []

    def _column(self, sample: Sample) -> str:
        columns = as_list(self.settings.column) or [self.name if self.name in sample.record else "text"]
        if len(columns) > 1:
            message = f'the field "{self.name}" reads documents from one column, and is given {listing(columns)}.'
            raise ConfigError("config-value", message, "name one, or use a `text` field for a pair of columns.")
        return columns[0]

    def _sentences(self, sample: Sample) -> tuple[str, ...]:
        column = self._column(sample)
        value = sample[column]
        if isinstance(value, list | tuple):
            return tuple(text_of(sentence, column) for sentence in value)
        text = text_of(value, column)
        return _split_short(text) if len(text) < documents.LONG else sentences.split(text)

    def _key_if_long(self, sample: Sample, *purpose: str | int) -> str | None:
        """Names what is made of a long document. The row of a file is not even read once that is kept."""
        fingerprint = sample.source.fingerprint
        key = fingerprint and digest(fingerprint, sample.row, self.settings.column, self.name, purpose)
        if key and documents.holds(key):
            return key
        value = None if _is_pair(sample) else sample[self._column(sample)]
        text = "\0".join(map(str, value)) if isinstance(value, list | tuple) else value
        if not isinstance(text, str) or len(text) < documents.LONG:
            return None
        return key or digest(xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass")), purpose)

    def _document(self, sample: Sample) -> Document:
        key = self._key_if_long(sample, "sentences")
        return documents.Sentences(key, lambda: self._sentences(sample)) if key else self._sentences(sample)

    def texts(self, sample: Sample) -> tuple[str, ...]:
        return _written_pair(sample)[:2] if _is_pair(sample) else self._sentences(sample)

    def measure(self, samples: Sequence[Sample]) -> list[list[int]]:
        return list(map(self._sizes, samples))

    def _sizes(self, sample: Sample) -> list[int]:
        # A bad row has one sample, which fails, so that it is counted. A lone sentence serves only as a negative.
        try:
            if self.settings.next_sentence:
                return [self.max_length] * (1 if _is_pair(sample) else max(0, len(self._document(sample)) - 1))
            if (parts := self._long_pieces(sample)) is not None:
                return [len(Piece.unpack(parts[number]).ids) for number in range(len(parts))]
            return [len(piece) for piece in self._pieces(sample)]
        except BadSample:
            return [0]

    def _pieces(self, sample: Sample) -> list[tokenizers.Encoding]:
        encoding = self.cutting.encode(" ".join(self.texts(sample)))
        return [encoding, *encoding.overflowing]

    def _long_pieces(self, sample: Sample) -> documents.Parts | None:
        key = self._key_if_long(sample, "pieces", self.tokenizer.fingerprint, self.max_length)
        if key is None:
            return None
        return documents.Parts(key, lambda: (Piece.of(piece).pack() for piece in self._pieces(sample)))

    def _piece(self, sample: Sample) -> Piece:
        parts = self._long_pieces(sample)
        return Piece.of(self._pieces(sample)[sample.part]) if parts is None else Piece.unpack(parts[sample.part])

    def pair(self, sample: Sample) -> Pair:
        if sample.part == 0 and _is_pair(sample):
            return _written_pair(sample)
        document, rng = self._document(sample), self._rng(sample, "pair")
        if rng.random() < 0.5:
            return Pair(document[sample.part], document[sample.part + 1], NEXT)
        return Pair(document[sample.part], self._negative(sample, rng, document), NOT_NEXT)

    @property
    def makes_pairs(self) -> bool:
        return self.settings.next_sentence

    def pair_row(self, sample: Sample) -> dict[str, object]:
        return self.pair(sample)._asdict()

    def _negative(self, sample: Sample, rng: np.random.Generator, document: Document) -> str:
        for _ in range(_TRIES_FOR_A_NEGATIVE):
            with suppress(BadSample):
                other = self._document(Sample(0, sample.source, int(rng.integers(len(sample.source)))))
                if other and (sentence := other[int(rng.integers(len(other)))]) not in document:
                    return sentence
        message = "next-sentence prediction needs at least two different documents, and no other was found."
        fix = "give a row to each document (see the text source's `document`), or set `next_sentence: false`."
        raise SennitError("documents-too-few", message, fix, sample.place)

    def _rng(self, sample: Sample, purpose: str) -> np.random.Generator:
        return (sample if self.settings.resample else replace(sample, epoch=0)).rng(f"{self.name} {purpose}")

    def load(self, sample: Sample) -> Item:
        if self.settings.next_sentence:
            pair = self.pair(sample)
            piece = Piece.of(self.cutting.encode(*self.shortened((pair.first, pair.second))))
            more = {"next_sentence_label": np.array(pair.next_sentence_label, np.int64)}
        else:
            piece, more = self._piece(sample), {}
        return self.masked(piece, self._rng(sample, "mask")) | more

    def identity(self, sample: Sample) -> str:
        def content() -> list[str]:
            return [digest(" ".join(self.texts(sample)))]

        key = self._key_if_long(sample, "identity")
        return documents.Sentences(key, content)[0] if key else content()[0]

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        if not self.settings.next_sentence:
            return super().describe(sample, item)
        is_next = int(item["next_sentence_label"]) == NEXT
        return super().describe(sample, item) | {"is_next": is_next, "written": list(self.pair(sample)[:2])}

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        if not self.settings.next_sentence or len(item["input_ids"]) < self.max_length:
            return 0
        return self.tokens_over(self.pair(sample)[:2])

    def for_prediction(self) -> TextField:
        return self.as_text_field(TextField)

    def as_text_field(self, field_class: type[TextField]) -> TextField:
        """Returns a field that reads plain texts with the same tokens."""
        shared = {key: getattr(self.settings, key) for key in ("tokenizer", "add_tokens", "prefix")}
        field = field_class(self.settings.column or "text", max_length=self.max_length, **shared)
        field.name, field.tokenizer = self.name, self.tokenizer
        return field


def _is_pair(sample: Sample) -> bool:
    return "next_sentence_label" in sample.record


def _written_pair(sample: Sample) -> Pair:
    label = as_text(sample["next_sentence_label"])
    if label not in _LABELS:
        message = f'column "next_sentence_label" is {quote(sample["next_sentence_label"])}.'
        raise BadSample("cell-type", message, "write 0 for a true successor, and 1 for any other sentence.")
    first, second = (text_of(sample[column], column, allow_empty=True) for column in ("first", "second"))
    return Pair(first, second, _LABELS[label])
