"""Brings a column's numbers to a mean of 0 and a spread of 1, on a log scale where they have a long tail."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
import pydantic

from sennit.config.settings import Settings

Transform = Literal["auto", "log", "none"]

_SKEWED = 1.0
LARGEST_EXPONENT = 80.0


class Scale(Settings):
    mean: float = 0.0
    std: Annotated[float, pydantic.Field(gt=0)] = 1.0
    log_unit: Annotated[float, pydantic.Field(gt=0)] | None = None
    """If stated, x first becomes asinh(x / log_unit): a logarithm above that unit, which also takes 0 and less."""

    @classmethod
    def of(cls, numbers: Sequence[float], transform: Transform) -> Self:
        """Fits the scale to some of a column's numbers."""
        values = np.asarray(numbers, np.float64)
        if not len(values) or values.min() == values.max():
            return cls(mean=float(values[0]) if len(values) else 0.0)
        unit = float(np.quantile(np.abs(values[values != 0]), 0.01)) / 2
        logs = np.arcsinh(values / unit)
        has_tail = abs(_skewness(values)) > _SKEWED and abs(_skewness(logs)) < 0.75 * abs(_skewness(values))
        if transform == "log" or (transform == "auto" and has_tail):
            return cls(mean=float(logs.mean()), std=float(logs.std()), log_unit=unit)
        return cls(mean=float(values.mean()), std=float(values.std()))

    def apply(self, value: float) -> float:
        return ((float(np.arcsinh(value / self.log_unit)) if self.log_unit else value) - self.mean) / self.std

    def invert(self, scaled: np.ndarray) -> np.ndarray:
        values = np.asarray(scaled, np.float64) * self.std + self.mean
        if self.log_unit:
            return np.sinh(values.clip(-LARGEST_EXPONENT, LARGEST_EXPONENT)) * self.log_unit
        return values


def _skewness(values: np.ndarray) -> float:
    return float(np.mean(((values - values.mean()) / (values.std() or 1)) ** 3))
