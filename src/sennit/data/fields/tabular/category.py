"""Categories in one or more columns, numbered by the training split's vocabulary."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, cast

import numpy as np
import pydantic

from sennit.batch import Input
from sennit.data.columns import as_text, comparable
from sennit.data.fields.base import FieldSettings, Item
from sennit.data.fields.exporting import Examples, OnnxSteps
from sennit.data.fields.protocols import Survey, Tally
from sennit.data.fields.tabular.base import TabularField, cell_of
from sennit.data.sample import Sample
from sennit.errors import BadSample, ConfigError, Finding, listing, quote

UNSEEN = 0
_MOST_COUNTED = 1_000_000


def category_of(cell: object) -> str:
    """Returns one text for all spellings of a category. A spreadsheet drops the zeros before a postcode."""
    text = comparable(cell)
    return text.lstrip("0") or "0" if text.isdigit() else text


class CategoryField(TabularField):
    """Reads columns of categories.

    Gives `<name>`, a number from 1 for each column, or 0 for a value outside the vocabulary. A blank is a value.
    """

    class Settings(FieldSettings):
        max_categories: Annotated[int, pydantic.Field(ge=1)] = 1000
        """The size of a column's vocabulary, at most. The most frequent values are kept."""
        vocabularies: list[list[str]] | None = None
        """The values of each column. Those of the training split unless stated."""

    settings: Settings
    modality = "category"

    @property
    def vocabularies(self) -> list[list[str]]:
        return cast(list[list[str]], self.settings.vocabularies)

    def categories(self, sample: Sample) -> list[str]:
        categories = []
        for column in self.columns():
            cell = cell_of(sample, column)
            if isinstance(cell, list | tuple | dict | bytes):
                message = f"column {quote(column)} is {quote(cell)}, which is not one category."
                raise BadSample("cell-type", message, "give each row one value, or read the column as text.")
            categories.append(category_of(cell))
        return categories

    def needs_survey(self) -> bool:
        return self.settings.vocabularies is None

    def survey(self, samples: Iterable[Sample]) -> Survey:
        counters: list[Counter[str]] = [Counter() for _ in self.columns()]
        for sample in samples:
            with suppress(BadSample):
                for counts, category in zip(counters, self.categories(sample), strict=True):
                    if category in counts or len(counts) < _MOST_COUNTED:
                        counts[category] += 1
        return [dict(counts.most_common(self.settings.max_categories)) for counts in counters]

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        if self.settings.vocabularies is None:
            vocabularies = []
            for by_source in zip(*surveys, strict=True):
                counts: Counter[str] = sum(map(Counter, by_source), Counter())
                vocabularies.append(sorted(value for value, _ in counts.most_common(self.settings.max_categories)))
            self.settings = self.settings.changed(vocabularies=vocabularies)
        if len(self.vocabularies) != len(self.columns()):
            message = (
                f'field "{self.name}" has {len(self.vocabularies)} vocabularies, and reads {listing(self.columns())}.'
            )
            raise ConfigError("config-value", message, "name as many columns as the model was trained with.")
        self._numbers = [
            {category_of(value): number for number, value in enumerate(values, 1)} for values in self.vocabularies
        ]

    def load(self, sample: Sample) -> Item:
        pairs = zip(self._numbers, self.categories(sample), strict=True)
        return {self.name: np.array([numbers.get(category, UNSEEN) for numbers, category in pairs], np.int64)}

    def input(self, example: Item) -> Input:
        sizes = tuple(map(len, self.vocabularies))
        return Input("category", (self.key(self.name),), self.settings.prefix, categories=sizes)

    def onnx_steps(self) -> OnnxSteps:
        return OnnxSteps({"type": "category", "columns": self.columns(), "numbers": self._numbers})

    def examples(self, folder: Path) -> Examples:
        """Gives each column's first value, its last, and a blank."""
        rows: list[dict[str, object]] = [{}, {}, dict.fromkeys(self.columns())]
        for column, values in zip(self.columns(), self.vocabularies, strict=True):
            rows[0][column], rows[1][column] = (values[0], values[-1]) if values else (None, None)
        return Examples(rows, self)

    def identity(self, sample: Sample) -> str:
        return str(self.categories(sample))

    def describe(self, sample: Sample, item: Item) -> object:
        return {column: as_text(cell_of(sample, column)) for column in self.columns()}

    def tally(self, sample: Sample, item: Item, tallies: Mapping[str, Tally]) -> None:
        for column, number in zip(self.columns(), item[self.name], strict=True):
            tallies[column].add(float(number == UNSEEN), sample)

    def review_tallies(self, tallies: Mapping[str, Tally], split: str) -> Iterator[Finding]:
        for column in self.columns():
            if share := tallies[column].share:
                message = (
                    f"column {quote(column)} has a value outside its vocabulary in {share:.0%} of the {split} rows "
                    "that were loaded. For those, the model goes by the other columns."
                )
                fix = f"if it is an id or a number, take it out of data.fields.{self.name}." if share > 0.5 else ""
                yield Finding("category-unseen", "warning" if fix else "info", message, fix, *tallies[column].first)
