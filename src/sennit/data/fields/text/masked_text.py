"""A picture's caption with masked words. Some samples get the caption of another picture, for the model to notice."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pydantic

from sennit.batch import IGNORE
from sennit.config.settings import as_list, invalid_at
from sennit.data import cache
from sennit.data.fields import queries
from sennit.data.fields.base import Field, Item
from sennit.data.fields.text.field import TextField, plain_text
from sennit.data.fields.text.masking import MaskingField, MaskSettings, Piece
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.errors import BadSample, SennitError
from sennit.hashing import code_digest, digest, number

MATCHES, DIFFERS = 0, 1
"""As BERT's head for the next sentence has them."""
PICTURES = ("image", "video", "regions")
_TRIES_FOR_A_NEGATIVE = 200

Caption = str | tuple[str, str]


class MaskedTextField(MaskingField, TextField):
    """Reads a caption, with masked words.

    A caption that is swapped in is never one that the picture has in any row of its source.
    """

    class Settings(MaskSettings, TextField.Settings):
        mismatch_rate: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.5
        """The share of samples that get another picture's caption. 0 trains no matching."""
        has_learned_matching: bool | None = None
        """Set in a saved model, which then refuses a `mismatch_rate` if it was trained without one."""

        @pydantic.model_validator(mode="after")
        def _matching_was_learned(self) -> Self:
            if self.mismatch_rate and self.has_learned_matching is False:
                fix = "leave it at 0, or train another run with it."
                raise invalid_at(("mismatch_rate",), "is above 0, and the model was trained without matching.", fix)
            return self

    settings: Settings
    _picture: Field | None = None

    def link(self, fields: Mapping[str, Field]) -> None:
        self._picture = next((field for field in fields.values() if field.modality in PICTURES), None)

    def _caption(self, sample: Sample) -> tuple[Caption, bool]:
        """Returns the caption that the model gets, and whether it is another picture's."""
        caption, rng = self.texts(sample), sample.rng(f"{self.name} pair")
        differs = rng.random() < self.settings.mismatch_rate
        if differs:
            caption = self._negative(sample, rng)
        return caption, differs

    def load(self, sample: Sample) -> Item:
        caption, differs = self._caption(sample)
        piece = Piece.of(self.cutting.encode(*as_list(self.shortened(caption))))
        item = self.masked(piece, sample.rng(f"{self.name} mask"))
        if differs:  # It is masked like any other, or the masks would give the answer away. Its words are not trained.
            item["labels"][:] = IGNORE
        return item | {"matching_label": np.array(DIFFERS if differs else MATCHES, np.int64)}

    def _negative(self, sample: Sample, rng: np.random.Generator) -> Caption:
        source, picture = sample.source, self._picture and self._picture.variant_for(sample)
        pairs, own = self._true_pairs(source, picture), _identity(picture, sample)
        for _ in range(_TRIES_FOR_A_NEGATIVE):
            with suppress(BadSample):
                captions = self._captions(Sample(0, source, int(rng.integers(len(source)))))
                caption = captions[int(rng.integers(len(captions)))]
                pair = np.uint64(number(own, plain_text(caption)))
                if pairs[min(int(pairs.searchsorted(pair)), len(pairs) - 1)] != pair:
                    return caption
        message = "image-text matching needs a caption that this picture does not have, and none was found."
        fix = f"use indexed data with several pictures and captions, or set data.fields.{self.name}.mismatch_rate=0."
        raise SennitError("captions-too-few", message, fix, sample.place)

    def _captions(self, sample: Sample) -> list[Caption]:
        """Lists every text that a row can give."""
        cells = [sample[column] for column in self.columns()]
        count = max(len(cell) if isinstance(cell, list | tuple) else 1 for cell in cells)
        return [self.chosen_texts(sample, choice) for choice in range(max(count, 1))]

    @cached_property
    def _pairs_by_source(self) -> WeakKeyDictionary[Source, np.ndarray]:
        return WeakKeyDictionary()

    def _true_pairs(self, source: Source, picture: Field | None) -> np.ndarray:
        """Gives a sorted hash of each picture with each of its captions, which is 8 bytes for a pair."""

        def hashes() -> Iterator[int]:
            for row in range(len(source)):
                with suppress(BadSample):
                    sample = Sample(0, source, row)
                    own = _identity(picture, sample)
                    yield from (number(own, plain_text(caption)) for caption in self._captions(sample))

        if source not in self._pairs_by_source:
            about = picture and (picture.name, code_digest(type(picture)), picture.settings.model_dump_json())
            key = digest(code_digest(type(self)), source.fingerprint, source.folder(0), self.columns(), about)
            pairs = cache.array(source.fingerprint and key, lambda: np.unique(np.fromiter(hashes(), np.uint64)))
            self._pairs_by_source[source] = pairs
        return self._pairs_by_source[source]

    def variant(self, **changes: object) -> "MaskedTextField":
        other = super().variant(**changes)
        vars(other).pop("_pairs_by_source", None)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_pairs_by_source"}

    def measure(self, samples: Sequence[Sample]) -> list[list[int]]:
        if self.settings.mismatch_rate:
            return [[self.max_length] for _ in samples]
        return super().measure(samples)

    def version(self, sample: Sample) -> None:  # type: ignore[override]
        return None

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        caption, differs = self._caption(sample)
        return super().describe(sample, item) | {"written": list(as_list(caption)), "matches": not differs}

    def save(self, folder: Path) -> dict[str, Any]:
        return super().save(folder) | {"has_learned_matching": self.settings.mismatch_rate > 0}

    def for_prediction(self) -> TextField:
        shared = {key: getattr(self.settings, key) for key in TextField.Settings.model_fields if key != "type"}
        field = TextField(**shared)
        field.name, field.tokenizer = self.name, self.tokenizer
        return field


def _identity(picture: Field | None, sample: Sample) -> str:
    return (picture and queries.identity(picture, sample)) or f"\0{sample.row}"
