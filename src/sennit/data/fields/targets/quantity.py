"""The quantities that a regression predicts."""

import math
from collections.abc import Mapping
from typing import Annotated

import numpy as np
import pydantic

from sennit.data.fields.base import Field, Item
from sennit.data.fields.protocols import Survey
from sennit.data.fields.tabular.number import ScaledField
from sennit.data.sample import Sample
from sennit.errors import BadSample, listing


class TargetField(ScaledField):
    """Reads the quantities to predict.

    Gives `<name>_values`, the standardised number of each column, and `<name>_known`, which is 0 for a blank.
    """

    class Settings(ScaledField.Settings):
        weight: Annotated[float, pydantic.Field(ge=0)] = 1.0
        """Of this field's loss, among several target fields."""

    settings: Settings
    modality = "number"
    is_target = True
    _is_alone = True

    def link(self, fields: Mapping[str, Field]) -> None:
        self._is_alone = sum(isinstance(field, TargetField) for field in fields.values()) == 1

    def needs_survey(self) -> bool:
        return True

    def unlabelled_rows(self, survey: Survey) -> list[int]:
        """Beside other target fields, a row that lacks this one still teaches those."""
        return survey["empty_rows"] if self._is_alone else []

    def load(self, sample: Sample) -> Item:
        numbers = self.numbers(sample)
        if self._is_alone and all(map(math.isnan, numbers)):  # Only a stream still has such rows.
            message = f"the row has no value for {listing(self.columns())}."
            raise BadSample("cell-empty", message, "fill it in, or drop such rows with `where`.")
        scaled = self.scaled(numbers)
        return {
            f"{self.name}_values": np.nan_to_num(scaled).astype(np.float32),
            f"{self.name}_known": (~np.isnan(scaled)).astype(np.float32),
        }
