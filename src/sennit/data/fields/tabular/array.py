"""Any numbers: a list in a cell, several columns, or a .npy file."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from sennit.data.cells import readings
from sennit.data.fields.base import Item
from sennit.data.fields.media import MediaField, MediaSettings
from sennit.data.fields.protocols import Survey
from sennit.data.io.media import Media
from sennit.data.io.pickles import load_npy
from sennit.data.sample import Sample
from sennit.errors import BadSample, quote

_SURVEYED = 2000
_NOT_FINITE = ("nan", "inf", "-inf", "infinity", "-infinity")


def require_finite(array: np.ndarray, what: str) -> None:
    if not array.size:
        raise BadSample("features-empty", f"{what} holds no numbers.", "make it again, or remove the row.")
    if not np.isfinite(array).all():
        raise BadSample("features-nonfinite", f"{what} holds NaN or infinity.", "make it again, or remove the row.")


class ArrayField(MediaField):
    """Its batch key is its own name. Ragged arrays come with `<name>_mask`."""

    class Settings(MediaSettings):
        dtype: Literal["float32", "int64", "bool"] = "float32"
        shape: list[int | None] | None = None
        """With null first for a length that varies. Told from the training split's first rows unless stated."""

    settings: Settings

    def _read(self, sample: Sample) -> np.ndarray:
        what = f"field {quote(self.name)}"
        values = self.values(sample) if self.settings.path else [sample[column] for column in self.columns()]
        columns = [self.name] * len(values) if self.settings.path else self.columns()
        try:
            with np.errstate(over="ignore"):
                parts = [
                    np.asarray(_numbers(value, column, sample)) for value, column in zip(values, columns, strict=True)
                ]
                array = (parts[0] if len(parts) == 1 else np.stack(parts)).astype(np.float64)
                require_finite(array.astype(np.float32), what)
                whole = len(parts) == 1 and parts[0].dtype.kind in "iu"
                return (parts[0] if whole else array).astype(self.settings.dtype)
        except (ValueError, TypeError) as error:
            message = f"{what} is {quote(values[0] if len(values) == 1 else values)}, which is no array of numbers."
            raise BadSample("cell-type", message, "write numbers as [1.5, 2], or name a .npy file.") from error

    def needs_survey(self) -> bool:
        return self.settings.shape is None

    def survey(self, samples: Iterable[Sample]) -> Survey:
        shapes = []
        for sample, _ in zip(samples, range(_SURVEYED), strict=False):
            with suppress(BadSample):
                shapes.append(self._read(sample).shape)
        return shapes

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        shapes = [tuple(shape) for survey in surveys for shape in survey]
        if self.settings.shape is None and shapes:
            usual = max(dict.fromkeys(shapes), key=shapes.count)
            # A few rows of another width are mistakes. Many are a length that varies.
            is_ragged = usual and shapes.count(usual) < (0.8 if len(usual) == 1 else 1) * len(shapes)
            self.settings = self.settings.changed(shape=[None, *usual[1:]] if is_ragged else list(usual))

    def load(self, sample: Sample) -> Item:
        array, shape = self._read(sample), self.settings.shape
        if shape is None:
            return {self.name: array}
        if array.ndim != len(shape) or any(
            want not in (None, have) for want, have in zip(shape, array.shape, strict=True)
        ):
            message = f"field {quote(self.name)} has the shape {list(array.shape)}, and other rows have {quote(shape)}."
            raise BadSample("features-width", message, "correct the row, or set the field's `shape: [null]`.")
        mask = {f"{self.name}_mask": np.ones(len(array), np.int64)} if shape[:1] == [None] else {}
        return {self.name: array, **mask}


def _numbers(value: Any, column: str, sample: Sample) -> Any:
    if not isinstance(value, str) or value.strip().lower().endswith(".npy"):
        return load_npy(Media.of(value, sample.folder).read()) if isinstance(value, str | bytes | Media) else value
    text = value.strip()
    if text.startswith("["):  # A program printed it, with decimal points.
        return json.loads(text) if "," in text else [float(word) for word in text.strip("[]").split()]
    words = re.findall(r"[^ \t\r\n]+", text)
    # "1 234,5" and "12 €" are one number. "10 200" is two, unless the column writes decimal commas.
    is_list = all(re.fullmatch(r"[-+.\deE]+", word) for word in words)
    if len(words) > 1 and readings(text) and (not is_list or sample.source.has_decimal_commas(column)):
        words = [text]
    numbers = [float(word) if word.lower() in _NOT_FINITE else sample.source.number_in(word, column) for word in words]
    return numbers[0] if len(numbers) == 1 else numbers
