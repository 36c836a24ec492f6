"""Dates and times, as numbers that show a trend and the cycles of the year, the week and the day."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import islice

import numpy as np

from sennit.data.columns import as_text
from sennit.data.fields.base import Item
from sennit.data.fields.exporting import OnnxSteps
from sennit.data.fields.tabular.base import cell_of
from sennit.data.fields.tabular.number import NumberField
from sennit.data.fields.tabular.scaling import Transform
from sennit.data.sample import Sample
from sennit.errors import BadSample, quote

_DAYS = (
    *("%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y"),
)
_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")]
_CYCLES_IN_DAYS = np.array([365.2425, 7, 1])
_START = datetime(1970, 1, 1)


def parse_date(cell: object, stated: str | None) -> datetime | None:
    """Reads a cell in the stated format or in ISO 8601. A time is taken as it is on the clock, whatever its zone."""
    if isinstance(cell, date):
        cell = cell.isoformat()
    if not isinstance(cell, str):
        return None
    if stated:
        with suppress(ValueError):
            return datetime.strptime(as_text(cell), stated).replace(tzinfo=None)
    with suppress(ValueError):
        return datetime.fromisoformat(cell.strip()).replace(tzinfo=None) if "-" in cell else None
    return None


def fitting_formats(cells: Iterable[object]) -> list[str | None]:
    """Lists the formats that read nearly all of these cells, and most of them. None stands for ISO 8601."""
    cells = list(cells)
    counts = {}
    for candidate in (None, *_FORMATS):
        if any(parse_date(cell, candidate) for cell in islice(cells, 3)):
            counts[candidate] = sum(parse_date(cell, candidate) is not None for cell in cells)
    best = max(counts.values(), default=0)
    fitting = [candidate for candidate, count in counts.items() if count == best >= 0.95 * len(cells)]
    return [None] if None in fitting else fitting


class DateField(NumberField):
    """Reads columns of dates.

    Gives the standardised day of each column, and then a sine and a cosine for each cycle of each column.
    """

    class Settings(NumberField.Settings):
        format: str | None = None
        """As Python's `strptime` takes it, such as "%d/%m/%Y". ISO 8601 is always read."""
        scaling: Transform = "none"

    settings: Settings
    modality = "date"

    def number(self, sample: Sample, column: str) -> float:
        """Returns the days since 1970."""
        cell = cell_of(sample, column)
        if self.is_blank(cell):
            return math.nan
        if moment := parse_date(cell, self.settings.format):
            return (moment - _START).total_seconds() / 86_400
        raise BadSample("cell-type", f"column {quote(column)} is {quote(cell)}, which is no date.", self._how_to_read())

    def _how_to_read(self) -> str:
        return f'write it as 2024-12-31, or set data.fields.{self.name}.format, as in "%d/%m/%Y".'

    def load(self, sample: Sample) -> Item:
        item = super().load(sample)
        angles = (2 * np.pi * np.array(self.numbers(sample))[:, None] / _CYCLES_IN_DAYS % (2 * np.pi)).ravel()
        cycles = np.nan_to_num(np.concatenate([np.sin(angles), np.cos(angles)])).round(6).astype(np.float32)
        blank = item[f"{self.name}_blank"]
        return {
            self.name: np.concatenate([item[self.name], cycles]),
            f"{self.name}_blank": np.concatenate([blank, np.zeros_like(cycles)]),
        }

    def onnx_steps(self) -> OnnxSteps:
        of_dates = {"type": "date", "format": self.settings.format, "cycles": _CYCLES_IN_DAYS.tolist()}
        return OnnxSteps(super().onnx_steps().settings | of_dates)

    def as_cell(self, number: float) -> object:
        return (_START + timedelta(number)).isoformat()

    def describe(self, sample: Sample, item: Item) -> object:
        return {column: as_text(cell_of(sample, column)) for column in self.columns()}
