"""What every field is: a record in, the arrays of one modality out, and how they make a batch."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from sennit.batch import Batch, Input
from sennit.config.settings import ComponentSettings, OneOrMore, as_list
from sennit.config.validation import validated
from sennit.data.cells import parse_list
from sennit.data.columns import Template
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.errors import BadSample, Finding, SennitError
from sennit.hashing import digest

Item = dict[str, np.ndarray]
"""One sample's arrays from one field."""


class FieldSettings(ComponentSettings):
    column: OneOrMore | None = None
    """The column to read. The field's own key unless stated."""
    prefix: str = ""
    """Goes before the field's batch keys, to tell two fields of a kind apart."""


class Field:
    """A subclass gives `load`. Its arrays are padded to the batch's longest with `pad_values`, or with 0."""

    kind: ClassVar[str] = "field"
    Settings: ClassVar[Any] = FieldSettings
    modality = "array"
    threadsafe = False
    """False runs `load` in worker processes, with the global random generators seeded for each sample."""
    is_target = False
    """A target is no input of the model, and prediction does without it."""
    expands = False
    """Whether a record gives several samples, as many as `measure` says."""
    pad_values: Mapping[str, float] = {}

    def __init__(self, column: Any = None, **settings: Any) -> None:
        if column is not None:
            settings["column"] = str(column) if isinstance(column, int) else column
        self.settings = validated(self.Settings.model_validate, settings, (type(self).__name__,))
        self.name = ""
        self.is_fitted = False

    def load(self, sample: Sample) -> Any:
        """Arrays by batch key, or one array for the field's own key. Raise BadSample to leave the row out."""
        raise NotImplementedError

    def load_many(self, samples: Sequence[Sample]) -> list[Item | BadSample]:
        """Override this where many at once are faster."""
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
        try:
            return {key: pad([item[key] for item in items], self.pad_values.get(key, 0)) for key in items[0]}
        except (KeyError, ValueError, TypeError) as error:
            shapes = {str({key: f"{value.dtype}{list(value.shape)}" for key, value in each.items()}) for each in items}
            raise SennitError(
                "field-shape",
                f'field "{self.name}" gave arrays that cannot share a batch: {"; ".join(sorted(shapes)[:3])}.',
                "return numbers under the same keys, with the same number of dimensions, for every sample.",
            ) from error

    def finish(self, batch: Batch) -> None:
        """Last work on the whole batch, on its device."""

    # What a field reads.

    def columns(self) -> list[str]:
        return as_list(self.settings.column or self.name)

    def key(self, name: str) -> str:
        return self.settings.prefix + name

    def identity(self, sample: Sample) -> str | None:
        """The same for samples that share this content, such as two captions' image."""
        return None

    def version(self, sample: Sample) -> str | None:
        """Changes whenever what `load` gives could. None, as under augmentation, keeps it out of caches."""
        return None

    # What a field learns before the first batch.

    def link(self, fields: Mapping[str, "Field"]) -> None:
        """Agree on shared settings with the other fields."""

    def needs_survey(self) -> bool:
        return False

    def survey(self, samples: Iterable[Sample]) -> Any:
        """Go through a split once, and return JSON. The result is cached."""

    def fit(self, surveys: list[Any], example: Sample | None) -> None:
        """Fill in the settings that come from the training split, given the survey of each of its sources."""

    def fit_as(self, overrides: Mapping[str, Any], surveys: list[Any], example: Sample | None) -> None:
        """`fit` under the settings of the source that `example` is from, which are then taken back."""
        own = self.settings
        self.settings = self.variant(**overrides).settings if overrides else own
        taken_back = {key: value for key, value in own if value != getattr(self.settings, key)}
        self.fit(surveys, example)
        self.settings, self.is_fitted = self.settings.model_copy(update=taken_back), True

    def review(self, survey: Any, source: Source, training: bool) -> Iterable[Finding]:
        """What a split's survey shows to be wrong."""
        return ()

    def unlabelled_rows(self, survey: Any) -> list[int]:
        """The rows that a survey shows the data set itself to mark as having no target."""
        return []

    def measure(self, samples: Sequence[Sample]) -> list[list[int]] | None:
        """For each record, the most tokens that each of its samples can have."""
        return None

    # What others ask of a field.

    def input(self, example: Item) -> Input:
        name, first = next(iter(example.items()))
        fixed = first.shape[1:] if f"{name}_mask" in example else first.shape
        return Input(self.modality, tuple(map(self.key, example)), self.settings.prefix, width=(1, *fixed)[-1])

    def describe(self, sample: Sample, item: Item) -> Any:
        """JSON for `sennit show`."""
        return {key: value.tolist() if value.size <= 16 else {"shape": value.shape} for key, value in item.items()}

    def pictures(self, sample: Sample, item: Item) -> list[np.ndarray]:
        """RGB pictures of an item, as [height, width, 3] bytes."""
        return []

    def save(self, folder: Path) -> dict[str, Any]:
        """Settings that make this fitted field again. Files go into `folder`, and are named by a Path."""
        return self.settings.model_dump(mode="json")

    def for_prediction(self) -> "Field | None":
        return None if self.is_target else self

    def variant_for(self, sample: Sample) -> Self:
        """This field under the `fields` settings of the source that a sample is from."""
        field = sample.fields.get(self.name, self)
        return getattr(field, "inner", field)

    def group(self, sample: Sample) -> str:
        """What keeps rows on one side of a split. It holds no folder, so that moving the data changes nothing."""
        return digest([_plain(sample[column]) for column in self.columns()] or _plain(dict(sample.record)))

    @property
    def can_share_files(self) -> bool:
        """Whether rows of different groups can hold the same file, which `files` then names."""
        return False

    def files(self, sample: Sample) -> list[str]:
        """A name for each file of a row, with no folder in it. Rows that share one stay on one side of a split."""
        return []

    def variant(self, **changes: Any) -> Self:
        """This field, with what it has learned, under some other settings."""
        other = copy.copy(self)
        other.settings = validated(lambda keys: self.settings.changed(**keys), changes, ("fields", self.name))
        return other


class MediaSettings(FieldSettings):
    path: OneOrMore | None = None
    """Builds the file's path from any columns, such as "images/{id}.jpg"."""


class MediaField(Field):
    """A field whose content is in files, named by a column or built from several."""

    Settings: ClassVar[Any] = MediaSettings
    threadsafe = True

    def columns(self) -> list[str]:
        if not self.settings.path:
            return super().columns()
        return [column for path in as_list(self.settings.path) for column in Template(path).columns]

    def values(self, sample: Sample) -> list[Any]:
        if self.settings.path:
            return [Template(path).fill(sample.record) for path in as_list(self.settings.path)]
        return [value for column in self.columns() for value in _one_or_many(sample[column])]

    @property
    def can_share_files(self) -> bool:
        return len(as_list(self.settings.path) or self.columns()) > 1

    def files(self, sample: Sample) -> list[str]:
        return [digest(_plain(value)) for value in self.values(sample)]

    def variant(self, **changes: Any) -> Self:
        return super().variant(**({"path": None} if "column" in changes else {}) | changes)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return [value.offset, value.size] if isinstance(value, Media) else value


def _one_or_many(value: Any) -> list[Any]:
    items = parse_list(value) if isinstance(value, str) and value.startswith(("['", '["')) else value
    return list(items) if isinstance(items, list | tuple) and items else [value]


def as_array(value: Any) -> np.ndarray:
    array = value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def pad(arrays: Sequence[np.ndarray], value: float = 0, length: int = 0, left: bool = False) -> torch.Tensor:
    """Stack arrays, filling up to the largest in every dimension, and to at least `length` in the first."""
    first = arrays[0]
    if all(array.shape == first.shape for array in arrays) and (not length or len(first) >= length):
        return torch.from_numpy(np.array(arrays))
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    shape[0] = max(shape[0], length)
    padded = np.full((len(arrays), *shape), value, first.dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[slice(len(row) - len(array), None) if left else tuple(map(slice, array.shape))] = array
    return torch.from_numpy(padded)
