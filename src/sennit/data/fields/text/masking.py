"""BERT's masking: of the chosen tokens, 80% become the mask token, 10% a random one, and 10% stay."""

from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pydantic
import tokenizers

from sennit.batch import IGNORE
from sennit.data.fields.base import Item
from sennit.data.fields.protocols import Survey
from sennit.data.fields.text.tokens import TokenField, TokenSettings
from sennit.data.sample import Sample
from sennit.errors import SennitError, quote


class Piece(NamedTuple):
    """A sample's tokens before they are masked."""

    ids: np.ndarray
    type_ids: np.ndarray
    is_special: np.ndarray
    words: np.ndarray
    """A number that the tokens of one word share."""

    @classmethod
    def of(cls, encoding: tokenizers.Encoding) -> "Piece":
        owners = zip(encoding.sequence_ids, encoding.word_ids, strict=True)
        words = [2 * (word or 0) + (sequence or 0) for sequence, word in owners]
        return cls(*np.array([encoding.ids, encoding.type_ids, encoding.special_tokens_mask, words], np.int32))

    def pack(self) -> bytes:
        return np.stack(self).tobytes()

    @classmethod
    def unpack(cls, packed: bytes) -> "Piece":
        return cls(*np.frombuffer(packed, np.int32).reshape(len(cls._fields), -1))


class MaskSettings(TokenSettings):
    mask: Literal["token", "word", "none"] = "token"
    """What is masked as a whole."""
    mask_rate: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.15
    """The share of tokens that is trained."""


class MaskingField(TokenField):
    """The base of the fields whose `labels` are tokens that they have hidden."""

    settings: MaskSettings
    masks_tokens = True

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        if example is not None and self.settings.mask == "none":
            self.refuse_idle("mask_rate", "with `mask: none`")
        super().fit(surveys, example)
        if self.settings.mask != "none" and self.tokenizer.ids["mask"] is None:
            message = f"the tokenizer {quote(self.settings.tokenizer)} has no mask token."
            fix = "use a BERT-like model for `mlm` and `pretrain`, and `sft` for a decoder."
            raise SennitError("tokenizer-mask", message, fix)

    def masked(self, piece: Piece, rng: np.random.Generator) -> Item:
        item = self.as_item(piece.ids, piece.type_ids)
        return item | {"labels": self._mask(item["input_ids"], piece, rng)}

    def _mask(self, ids: np.ndarray, piece: Piece, rng: np.random.Generator) -> np.ndarray:
        """Changes `ids` in place, and returns the labels."""
        labels = np.full_like(ids, IGNORE)
        open_ = np.flatnonzero(piece.is_special == 0)
        if self.settings.mask == "none" or not len(open_):
            return labels
        # Rounded at random, so that the rate holds on average for short samples too.
        wanted = max(1, int(self.settings.mask_rate * len(open_) + rng.random()))
        if self.settings.mask == "word":
            words = np.split(open_, np.flatnonzero(np.diff(piece.words[open_])) + 1)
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
