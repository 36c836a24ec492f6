"""A field turns a record into arrays, and the arrays of several samples into a batch.

All else that it can do is optional, and is declared in protocols.py.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch

from sennit.batch import Batch
from sennit.config.settings import ComponentSettings, OneOrMore, as_list
from sennit.config.validation import validated
from sennit.data.sample import Sample
from sennit.errors import BadSample, SennitError

Item = dict[str, np.ndarray]
"""One sample's arrays from one field."""


class FieldSettings(ComponentSettings):
    column: OneOrMore | None = None
    """The column to read. The field's own key unless stated."""
    prefix: str = ""
    """Goes before the field's batch keys, to tell two fields of a kind apart."""


class Field:
    """Turns records into tensors. A subclass gives `load`, whose arrays are padded with `pad_values`, or with 0."""

    kind: ClassVar[str] = "field"
    Settings: ClassVar[type[FieldSettings]] = FieldSettings
    settings: FieldSettings
    modality = "array"
    threadsafe = False
    """False runs `load` in worker processes, with the global random generators seeded for each sample."""
    is_target = False
    """A target is no input of the model, and prediction does without it."""
    expands = False
    """Whether a record gives several samples, as many as `measure` says."""
    pad_values: Mapping[str, float] = {}

    def __init__(self, column: str | int | Sequence[str] | None = None, **settings: object) -> None:
        if column is not None:
            settings["column"] = str(column) if isinstance(column, int) else column
        self.settings = validated(self.Settings.model_validate, settings, (type(self).__name__,))
        self.name = ""
        self.is_fitted = False

    def load(self, sample: Sample) -> Any:
        """Returns arrays by batch key, or one array for the field's own key. BadSample leaves the row out."""
        raise NotImplementedError

    def load_many(self, samples: Sequence[Sample]) -> list[Item | BadSample]:
        """Loads each sample. A field overrides it where many at once are faster."""
        items: list[Item | BadSample] = []
        for sample in samples:
            try:
                loaded = self.load(sample)
            except BadSample as bad:
                items.append(bad)
            else:
                pairs = loaded.items() if isinstance(loaded, Mapping) else [(self.name, loaded)]
                items.append({key: as_array(value) for key, value in pairs})
        return items

    def collate(self, items: Sequence[Item]) -> dict[str, torch.Tensor]:
        """Pads and stacks the items of a batch."""
        try:
            return {key: pad([item[key] for item in items], self.pad_values.get(key, 0)) for key in items[0]}
        except (KeyError, ValueError, TypeError) as error:
            shapes = {str({key: f"{value.dtype}{list(value.shape)}" for key, value in item.items()}) for item in items}
            raise SennitError(
                "field-shape",
                f'field "{self.name}" gave arrays that cannot share a batch: {"; ".join(sorted(shapes)[:3])}.',
                "return numbers under the same keys, with the same number of dimensions, for every sample.",
            ) from error

    def finish(self, batch: Batch) -> None:
        """Does the last work on a whole batch, on its device."""

    def columns(self) -> list[str]:
        """Returns the columns that every source must have."""
        return as_list(self.settings.column or self.name)

    def key(self, name: str) -> str:
        """Returns the batch key of one of the field's arrays."""
        return self.settings.prefix + name

    def variant(self, **changes: object) -> Self:
        """Returns this field, with what it has learned, under some other settings."""
        variant = copy.copy(self)
        variant.settings = validated(lambda keys: self.settings.changed(**keys), changes, ("fields", self.name))
        return variant

    def variant_for(self, sample: Sample) -> Self:
        """Returns this field under the `fields` settings of the source that a sample is from."""
        field = sample.fields.get(self.name, self)
        return getattr(field, "inner", field)


def as_array(value: object) -> np.ndarray:
    array = value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def pad(arrays: Sequence[np.ndarray], value: float = 0, length: int = 0, left: bool = False) -> torch.Tensor:
    """Stacks arrays, filling up to the largest in every dimension, and to at least `length` in the first."""
    first = arrays[0]
    if all(array.shape == first.shape for array in arrays) and (not length or len(first) >= length):
        return torch.from_numpy(np.array(arrays))
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    shape[0] = max(shape[0], length)
    padded = np.full((len(arrays), *shape), value, first.dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[slice(len(row) - len(array), None) if left else tuple(map(slice, array.shape))] = array
    return torch.from_numpy(padded)
