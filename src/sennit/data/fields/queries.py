"""Asks any field a question: through its protocol if it has it, and otherwise by the default."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sennit.batch import Input
from sennit.data.fields import defaults, protocols
from sennit.data.fields.base import Field, Item
from sennit.data.fields.protocols import Survey
from sennit.data.sample import Sample
from sennit.errors import BadSample


def fit(field: Field, overrides: Mapping[str, object], surveys: list[Survey], example: Sample | None) -> None:
    if isinstance(field, protocols.FitsUnderOverrides):
        field.fit_as(overrides, surveys, example)
    else:
        defaults.fit_as(field, overrides, surveys, example)


def lengths(field: Field, samples: Sequence[Sample]) -> list[list[int]] | None:
    return field.measure(samples) if isinstance(field, protocols.HasLengths) else None


def identity(field: Field, sample: Sample) -> str | None:
    return field.identity(sample) if isinstance(field, protocols.HasIdentity) else None


def version(field: Field, sample: Sample) -> str | None:
    return field.version(sample) if isinstance(field, protocols.HasVersion) else None


def is_built_in(field: Field) -> bool:
    return type(field).__module__.startswith("sennit.")


def content(field: Field, sample: Sample) -> str | None:
    """A plugin's `load` may depend on more than the content of the files that its base class knows of."""
    with suppress(BadSample):  # Loading it says why.
        if isinstance(field, protocols.HasContent) and is_built_in(field):
            return field.content(sample)
    return None


def group(field: Field, sample: Sample) -> str:
    return field.group(sample) if isinstance(field, protocols.HasGroups) else defaults.group(field, sample)


def model_input(field: Field, example: Item) -> Input:
    return field.input(example) if isinstance(field, protocols.DescribesInput) else defaults.model_input(field, example)


def batch_rows(field: Field, items: Sequence[Item]) -> Sequence[Item]:
    return (
        [row for item in items for row in field.batch_rows(item)] if isinstance(field, protocols.GivesRows) else items
    )


def save(field: Field, folder: Path) -> dict[str, Any]:
    return field.save(folder) if isinstance(field, protocols.Saves) else defaults.saved_settings(field)


def for_prediction(field: Field) -> Field | None:
    if isinstance(field, protocols.ChangesForPrediction):
        return field.for_prediction()
    return None if field.is_target else field


def describe(field: Field, sample: Sample, item: Item) -> object:
    return field.describe(sample, item) if isinstance(field, protocols.Describes) else defaults.description(item)


def pictures(field: Field, sample: Sample, item: Item) -> list[np.ndarray]:
    return field.pictures(sample, item) if isinstance(field, protocols.HasPictures) else []
