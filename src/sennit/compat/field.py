"""`sennit.Field`: the core Field, with a default for each method that the first release's had."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sennit.batch import Input
from sennit.data.fields import base, defaults
from sennit.data.fields.base import Item
from sennit.data.fields.protocols import Survey
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.errors import Finding


class Field(base.Field):
    """Turns a record into arrays. A subclass gives `load`, and any methods of `sennit.protocols`."""

    def link(self, fields: Mapping[str, base.Field]) -> None:
        pass

    def needs_survey(self) -> bool:
        return type(self).survey is not Field.survey

    def survey(self, samples: Iterable[Sample]) -> Survey:
        return None

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        pass

    def fit_as(self, overrides: Mapping[str, object], surveys: list[Survey], example: Sample | None) -> None:
        defaults.fit_as(self, overrides, surveys, example)

    def review(self, survey: Survey, source: Source, training: bool) -> Iterable[Finding]:
        return ()

    def measure(self, samples: Sequence[Sample]) -> list[list[int]] | None:
        return None

    def identity(self, sample: Sample) -> str | None:
        return None

    def version(self, sample: Sample) -> str | None:
        return None

    def group(self, sample: Sample) -> str:
        return defaults.group(self, sample)

    def input(self, example: Item) -> Input:
        return defaults.model_input(self, example)

    def save(self, folder: Path) -> dict[str, Any]:
        return defaults.saved_settings(self)

    def for_prediction(self) -> base.Field | None:
        return None if self.is_target else self

    def describe(self, sample: Sample, item: Item) -> object:
        return defaults.description(item)

    def pictures(self, sample: Sample, item: Item) -> list[np.ndarray]:
        return []
