"""Numbers in one or more columns, scaled as the training split's were."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np

from sennit.batch import Input
from sennit.data.cells import DecimalMark, parse_number
from sennit.data.columns import comparable
from sennit.data.fields.base import FieldSettings, Item
from sennit.data.fields.exporting import Examples, OnnxSteps
from sennit.data.fields.protocols import Survey, Tally
from sennit.data.fields.tabular.base import NO_VALUE, TabularField, cell_of, is_blank
from sennit.data.fields.tabular.notation import marks_of, without_unit
from sennit.data.fields.tabular.scaling import Scale, Transform
from sennit.data.sample import Sample
from sennit.errors import BadSample, ConfigError, Finding, SennitError, listing, quote

_VALUES_KEPT = 20_000
_MOST_DEVIATIONS = 8.0
"""An input further than this from the mean is held there, so that one typing error cannot decide a step."""


class ScaledField(TabularField):
    """Learns a Scale for each of its columns."""

    class Settings(FieldSettings):
        scaling: Transform = "auto"
        """`log` puts a column on a log scale before it is standardised. `auto` does so where it has a long tail."""
        blanks: list[str] = []
        """Words that stand for no value, such as "unknown", beside the usual ones."""
        units: list[str] = []
        """Words before or after a number that are passed over, such as "km"."""
        decimals: list[DecimalMark | None] | None = None
        """Each column's mark, for a cell such as "1.234" whose own file cannot tell. Those of train unless stated."""
        scales: list[Scale] | None = None
        """The `mean`, `std` and `log_unit` of each column. Those of the training split unless stated."""

    settings: Settings

    @property
    def scales(self) -> list[Scale]:
        return cast(list[Scale], self.settings.scales)

    def is_blank(self, cell: object) -> bool:
        return is_blank(cell) or any(comparable(cell) == comparable(word) for word in self.settings.blanks)

    def number(self, sample: Sample, column: str) -> float:
        """Returns a cell's number in the user's units, which is NaN for a blank."""
        cell, source = cell_of(sample, column), sample.source
        if self.is_blank(cell):
            return math.nan

        def likely_mark() -> set[DecimalMark]:
            own, of_table = marks_of(source if source.is_one_table else sample.detached().source, column)
            trained = dict(zip(self.columns(), self.settings.decimals or (), strict=False)).get(column)
            return {mark} if (mark := own or trained or of_table) else set()

        bare = without_unit(cell, self.settings.units) if isinstance(cell, str) else cell
        value = parse_number(bare, column, source.notation.decimal, likely_mark)
        if not abs(value) < 1e100:
            message = f"column {quote(column)} is {quote(cell)}, which is no finite number."
            raise BadSample("cell-type", message, "correct the cell, or leave it blank.")
        return value

    def numbers(self, sample: Sample) -> list[float]:
        return [self.number(sample, column) for column in self.columns()]

    def scaled(self, numbers: list[float]) -> np.ndarray:
        return np.array([scale.apply(number) for scale, number in zip(self.scales, numbers, strict=True)])

    def needs_survey(self) -> bool:
        return self.settings.scales is None

    def survey(self, samples: Iterable[Sample]) -> Survey:
        """Returns each column's numbers, or an even sample of them, and a target's rows that are all blank."""
        columns, generator = self.columns(), random.Random(0)
        kept: list[list[float]] = [[] for _ in columns]
        seen, empty_rows = [0] * len(columns), []
        for sample in samples:
            blanks = 0
            for at, column in enumerate(columns):
                with suppress(BadSample):
                    if math.isnan(value := self.number(sample, column)):
                        blanks += 1
                        continue
                    seen[at] += 1
                    if seen[at] <= _VALUES_KEPT:
                        kept[at].append(value)
                    elif (slot := int(generator.random() * seen[at])) < _VALUES_KEPT:
                        kept[at][slot] = value
            empty_rows += [sample.row] * (blanks == len(columns))
        return {"values": kept, "empty_rows": empty_rows if self.is_target else []}

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        columns = self.columns()
        if example is not None and self.settings.decimals is None:
            source = example.source
            marks = [source.notation.decimal or next(filter(None, marks_of(source, name)), None) for name in columns]
            self.settings = self.settings.changed(decimals=marks)
        if self.settings.scales is None:
            scales = []
            for at, column in enumerate(columns):
                values = [value for survey in surveys for value in survey["values"][at]]
                if not values:
                    raise self._no_values(column, example)
                scales.append(Scale.of(values, self.settings.scaling))
            self.settings = self.settings.changed(scales=scales)
        if len(self.scales) != len(columns):
            message = f'field "{self.name}" has scales for {len(self.scales)} columns, and reads {listing(columns)}.'
            raise ConfigError("config-value", message, "name as many columns as the model was trained with.")

    def _no_values(self, column: str, example: Sample | None) -> SennitError:
        try:
            if example:
                self.number(example, column)
        except BadSample as bad:
            if bad.findings[0].code == "number-ambiguous" or self.modality == "date":
                return SennitError.of([bad.at(example.place)] if example else bad.findings)
        first = f", and begins with {quote(cell_of(example, column))}" if example else ""
        message = f"column {quote(column)} holds no {self.modality} in the training split{first}."
        fix = f"name its unit in data.fields.{self.name}.units, or take it out of that field."
        return SennitError("column-empty", message, fix)

    def describe(self, sample: Sample, item: Item) -> object:
        pairs = zip(self.columns(), self.numbers(sample), strict=True)
        return {column: None if math.isnan(number) else number for column, number in pairs}


class NumberField(ScaledField):
    """Reads columns of numbers.

    Gives `<name>`, the standardised numbers with 0 for a blank, and `<name>_blank`, which marks the blanks.
    """

    modality = "number"

    def load(self, sample: Sample) -> Item:
        scaled = self.scaled(self.numbers(sample))
        values = np.nan_to_num(scaled).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return {self.name: values.astype(np.float32), f"{self.name}_blank": np.isnan(scaled).astype(np.float32)}

    def input(self, example: Item) -> Input:
        return Input("number", tuple(map(self.key, example)), self.settings.prefix, width=len(example[self.name]))

    def identity(self, sample: Sample) -> str:
        return str(self.numbers(sample))

    def onnx_steps(self) -> OnnxSteps:
        blanks = sorted(NO_VALUE | set(map(comparable, self.settings.blanks)))
        scaling = {"scales": [scale.model_dump() for scale in self.scales], "limit": _MOST_DEVIATIONS}
        return OnnxSteps({"type": "number", "columns": self.columns(), "blanks": blanks, **scaling})

    def examples(self, folder: Path) -> Examples:
        """Gives a low value, a high one and a blank."""
        rows: list[dict[str, object]] = [{}, {}, dict.fromkeys(self.columns())]
        for column, scale in zip(self.columns(), self.scales, strict=True):
            rows[0][column], rows[1][column] = map(self.as_cell, scale.invert(np.array([-0.7, 1.2])).tolist())
        return Examples(rows, self)

    def as_cell(self, number: float) -> object:
        return number

    def tally(self, sample: Sample, item: Item, tallies: Mapping[str, Tally]) -> None:
        for column, value in zip(self.columns(), item[self.name], strict=False):
            tallies[column].add(float(abs(value) >= _MOST_DEVIATIONS), sample)

    def review_tallies(self, tallies: Mapping[str, Tally], split: str) -> Iterator[Finding]:
        for column in self.columns():
            if (far := tallies[column]).share > 0.2:
                message = (
                    f"column {quote(column)} is far outside the training split's range in {far.share:.0%} of the "
                    f"{split} rows that were loaded."
                )
                yield Finding("number-far", "warning", message, "check that its unit is the same.", *far.first)
