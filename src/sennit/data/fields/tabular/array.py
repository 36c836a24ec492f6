"""Any numbers: a list in a cell, several columns, or a .npy file."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

import numpy as np

from sennit.batch import Input
from sennit.data.cells import DecimalMark, parse_number, readings
from sennit.data.fields import defaults
from sennit.data.fields.base import Item
from sennit.data.fields.exporting import OnnxSteps, ready_arrays
from sennit.data.fields.media import MediaField, MediaSettings
from sennit.data.fields.protocols import Survey
from sennit.data.io.media import Media
from sennit.data.io.pickles import load_npy
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.errors import BadSample, Finding, quote

Moments = tuple[list[float], list[float]]
"""The mean and the standard deviation at each place of the last dimension."""

_SURVEYED = 2000
_SMALL, _LARGE = 0.05, 10.0
_NOT_FINITE = ("nan", "inf", "-inf", "infinity", "-infinity")


def require_finite(array: np.ndarray, what: str) -> None:
    if not array.size:
        raise BadSample("features-empty", f"{what} holds no numbers.", "make it again, or remove the row.")
    if not np.isfinite(array).all():
        raise BadSample("features-nonfinite", f"{what} holds NaN or infinity.", "make it again, or remove the row.")


class ArrayField(MediaField):
    """Reads an array of numbers. Its batch key is its own name. Ragged arrays come with `<name>_mask`."""

    class Settings(MediaSettings):
        dtype: Literal["float32", "int64", "bool"] = "float32"
        shape: list[int | None] | None = None
        """With null first for a length that varies. Told from the training split's first rows unless stated."""
        decimal: DecimalMark | None = None
        """Decides a cell such as "1.234" where its source does not. It is the training split's unless stated."""
        standardize: bool | None = None
        """Whether the model standardises the last dimension. Unless stated, it does where values are far from 1."""

    settings: Settings
    _moments: Moments | None = None

    def _read(self, sample: Sample, lists_if_unclear: bool = True) -> np.ndarray:
        """`lists_if_unclear` decides for cells such as "10 200" while the field has no shape that does."""
        what = f"field {quote(self.name)}"
        values = self.values(sample) if self.settings.path else [sample[column] for column in self.columns()]
        columns = [self.name] * len(values) if self.settings.path else self.columns()
        shape = self.settings.shape
        holds_lists = lists_if_unclear if shape is None else len(shape) > (len(values) > 1)
        try:
            with np.errstate(over="ignore"):
                pairs = zip(values, columns, strict=True)
                parts = [np.asarray(self._numbers(value, column, sample, holds_lists)) for value, column in pairs]
                array = (parts[0] if len(parts) == 1 else np.stack(parts)).astype(np.float64)
                require_finite(array.astype(np.float32), what)
                whole = len(parts) == 1 and parts[0].dtype.kind in "iu"
                return (parts[0] if whole else array).astype(self.settings.dtype)
        except (ValueError, TypeError) as error:
            message = f"{what} is {quote(values[0] if len(values) == 1 else values)}, which is no array of numbers."
            raise BadSample("cell-type", message, "write numbers as [1.5, 2], or name a .npy file.") from error

    def _numbers(self, value: Any, column: str, sample: Sample, holds_lists: bool) -> Any:
        if not isinstance(value, str) or _is_file(value):
            is_stored = isinstance(value, str | bytes | Media)
            return load_npy(Media.of(value, sample.folder).read()) if is_stored else value
        text = value.strip()
        if text.startswith("["):  # A program printed it, with decimal points.
            return json.loads(text) if "," in text else [float(word) for word in text.strip("[]").split()]
        words = re.findall(r"[^ \t\r\n]+", text)
        if len(words) > 1 and readings(text) and not (holds_lists and _may_be_either(text, column, sample.source)):
            words = [text]
        numbers = [self._number(word, column, sample.source) for word in words]
        return numbers[0] if len(numbers) == 1 else numbers

    def _number(self, word: str, column: str, source: Source) -> float:
        if word.lower() in _NOT_FINITE:
            return float(word)
        usual = {self.settings.decimal} if self.settings.decimal else set()
        return parse_number(word, column, source.notation.decimal, lambda: source.decimal_marks(column) or usual)

    def file_names(self, sample: Sample) -> list[str]:
        return [name for name in super().file_names(sample) if self.settings.path or _is_file(name)]

    def needs_survey(self) -> bool:
        return self.settings.shape is None or not (self.is_fitted or self.settings.standardize is False)

    def survey(self, samples: Iterable[Sample]) -> Survey:
        """Returns the shapes and the spread of the first rows. Those that may be one number or a list are apart."""
        shapes, unclear_shapes, unclear_rows = [], [], []
        by_width: dict[int, list[np.ndarray]] = {}
        for sample in islice(samples, _SURVEYED):
            with suppress(BadSample):
                if self._is_unclear(sample):
                    array = self._read(sample, not sample.source.notation.decimal)
                    unclear_shapes.append(array.shape)
                    unclear_rows.append(sample.row)
                else:
                    array = self._read(sample)
                    shapes.append(array.shape)
                is_sequence = array.ndim == 1 and self.settings.shape == [None]
                vectors = array.reshape(-1, array.shape[-1] if array.ndim and not is_sequence else 1)
                by_width.setdefault(vectors.shape[1], []).append(vectors[:: len(vectors) // 4 + 1].copy())
        moments = {str(width): _moments(np.concatenate(vectors)) for width, vectors in by_width.items()}
        if shapes and len(shapes[0]) < 2:  # It may turn out to be a sequence of single numbers.
            moments["1"] = _moments(np.concatenate([v.reshape(-1, 1) for found in by_width.values() for v in found]))
        return {"shapes": shapes, "unclear_shapes": unclear_shapes, "unclear_rows": unclear_rows, "moments": moments}

    def _is_unclear(self, sample: Sample) -> bool:
        columns = [] if self.settings.path else self.columns()
        return any(_may_be_either(sample[column], column, sample.source) for column in columns)

    def review(self, survey: Survey, source: Source, training: bool) -> Iterable[Finding]:
        if training and survey["unclear_rows"] and not survey["shapes"] and not source.notation.decimal:
            message = f'field {quote(self.name)} has only cells such as "1 234", which are read as lists of numbers.'
            fix = "if each is one number, set the source's `decimal`. If they are lists, state the field's `shape`."
            yield Finding("number-ambiguous", "warning", message, fix, *source.place(survey["unclear_rows"][0]))

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        if example is not None and not self.settings.decimal and not self.settings.path:
            has_commas = any(map(example.source.has_decimal_commas, self.columns()))
            if mark := "," if has_commas else example.source.notation.decimal:
                self.settings = self.settings.changed(decimal=mark)
        kind = "shapes" if any(survey["shapes"] for survey in surveys) else "unclear_shapes"
        shapes = [tuple(shape) for survey in surveys for shape in survey[kind]]
        if self.settings.shape is None and shapes:
            usual = max(dict.fromkeys(shapes), key=shapes.count)
            # A few rows of another width are mistakes. Many are a length that varies.
            is_ragged = usual and shapes.count(usual) < (0.8 if len(usual) == 1 else 1) * len(shapes)
            self.settings = self.settings.changed(shape=[None, *usual[1:]] if is_ragged else list(usual))
        if surveys and self.settings.shape is not None:
            self._moments = surveys[0].get("moments", {}).get(str((self.settings.shape or [1])[-1] or 1))

    def input(self, example: Item) -> Input:
        described, wanted = defaults.model_input(self, example), self.settings.standardize
        if not self._moments or wanted is False or len(self._moments[0]) != described.width:
            return described
        mean, std = map(np.array, self._moments)
        if not wanted and _can_be_learned_from(mean, std):
            return described
        return replace(described, mean=tuple(mean.tolist()), std=tuple(np.where(std > 0, std, 1).tolist()))

    def settings_without_onnx(self) -> list[str]:
        return []

    def onnx_steps(self) -> OnnxSteps:
        return OnnxSteps({"type": "arrays"}, length_varies=(self.settings.shape or [])[:1] == [None])

    def onnx_row(self, sample: Sample) -> dict[str, object]:
        return ready_arrays(self, sample)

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


def _moments(vectors: np.ndarray) -> Moments:
    return vectors.mean(0, dtype=np.float64).tolist(), vectors.std(0, dtype=np.float64).tolist()


def _can_be_learned_from(mean: np.ndarray, std: np.ndarray) -> bool:
    """A LayerNorm follows the first layer. It takes away the size of large values, and small ones drown in the bias."""
    return bool((np.abs(mean) + std).max() <= _LARGE and not 0 < np.linalg.norm(std) < _SMALL)


def _is_file(cell: str) -> bool:
    return cell.strip().lower().endswith(".npy")


def _may_be_either(cell: object, column: str, source: Source) -> bool:
    """Tells whether a cell may be one number or several, as "10 200" may. "1 234,5" and "12 €" are one."""
    if not isinstance(cell, str) or not re.fullmatch(r"[-+.\deE]+( [-+.\deE]+)+", cell.strip()):
        return False
    return bool(readings(cell)) and not source.has_decimal_commas(column)
