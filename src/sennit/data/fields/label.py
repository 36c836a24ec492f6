"""One class, or several."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
import pydantic

from sennit.batch import IGNORE
from sennit.config.settings import invalid
from sennit.data.columns import as_text, comparable
from sennit.data.fields.base import Field, FieldSettings, Item
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.errors import BadSample, Finding, SennitError, listing, quote

_MOST_LABELS = 1_000_000
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}


def _distinct_names(names: Any) -> Any:
    if not isinstance(names, list | tuple):
        return names
    texts = [as_text(name) for name in names]
    if len(set(texts)) < len(texts):
        raise invalid(f"holds {quote(Counter(texts).most_common(1)[0][0])} twice.", "list each once.")
    return texts


Names = Annotated[list[str], pydantic.BeforeValidator(_distinct_names)]


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, text sorted."""
    names = list(names)
    if all(re.fullmatch(r"[-+]?\d+(\.\d+)?", name) for name in names):
        return sorted(names, key=float)
    return sorted(names, key=lambda name: (comparable(name), name))


class LabelField(Field):
    """Several columns are read as a yes or no for each class. A label that the model lacks becomes -100."""

    class Settings(FieldSettings):
        names: Names | None = None
        """The classes, in the order of the model's outputs. Those of the training split unless stated."""
        multi: bool | None = None
        """Whether a row can have several. True if cells hold lists, or with `separator`."""
        separator: str | None = None
        """What parts the labels in one cell, such as "|"."""
        numbered: bool = True
        """Whether a number in the data may stand for the name at that position."""
        weight: Annotated[float, pydantic.Field(ge=0)] = 1.0
        """Of this label's loss, among several label fields."""

    modality = "label"
    threadsafe = True
    is_target = True

    @property
    def names(self) -> list[str]:
        return self.settings.names

    def values(self, sample: Sample) -> list[str]:
        columns = self.columns()
        if len(columns) > 1:
            return [column for column in columns if _is_true(sample[column], column)]
        value = sample[columns[0]]
        if self.settings.separator and isinstance(value, str):
            value = value.split(self.settings.separator)
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(v, list | dict) for v in value)):
            raise BadSample("cell-type", f"column {quote(columns[0])} is {quote(value)}.", "name a label in it.")
        return [text for each in (value if isinstance(value, list | tuple) else [value]) if (text := as_text(each))]

    def needs_survey(self) -> bool:
        return True

    def survey(self, samples: Iterable[Sample]) -> Any:
        labels: dict[str, list[int]] = {}
        several = rows = 0
        for sample in samples:
            with suppress(BadSample):
                values = self.values(sample)
                several, rows = several + (len(values) > 1), rows + 1
                for value in values:
                    if value in labels or len(labels) < _MOST_LABELS:
                        labels.setdefault(value, [0, sample.row])[0] += 1
        return {"labels": labels, "several": several, "rows": rows}

    def fit(self, surveys: list[Any], example: Sample | None) -> None:
        settings, is_table = self.settings, len(self.columns()) > 1
        if settings.multi is None:
            multi = is_table or bool(settings.separator) or any(survey["several"] for survey in surveys)
            settings = settings.changed(multi=multi)
        if settings.names is None:
            names = self.columns() if is_table else in_order(each[0] for each in _spellings(surveys).values())
            if not names:
                message = f"column {quote(self.columns()[0])} holds no labels in the training split."
                raise SennitError("label-none", message, f"set data.fields.{self.name}.column to one that does.")
            settings = settings.changed(names=names, numbered=False)
        self.settings = settings
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self._loose = {comparable(name): number for number, name in enumerate(self.names)}
        if settings.numbered and not any(name.lstrip("-").isdigit() for name in self.names):
            self._loose |= {str(number): number for number in range(len(self.names))}

    def number(self, label: str) -> int:
        found = self._numbers.get(label)
        return self._loose.get(comparable(label), IGNORE) if found is None else found

    def review(self, survey: Any, source: Source, training: bool) -> Iterator[Finding]:
        labels, column = survey["labels"], quote(self.columns()[0])
        if unknown := [label for label in labels if self.number(label) == IGNORE]:
            outcome = "" if training else " It counts as a miss."
            yield Finding(
                "label-unknown",
                "error" if training else "warning",
                f"column {column} is {quote(unknown[0])}, which is not among the model's labels "
                f"({listing(self.names, 6)}).{outcome}",
                f"correct the rows, or add it to data.fields.{self.name}.names.",
                *source.place(labels[unknown[0]][1]),
                sum(labels[label][0] for label in unknown),
            )
        if not training and not self.settings.multi and len({self.number(label) for label in labels}) == 1:
            message = f"column {column} is {listing(labels)} in every row, so scores on this split say little."
            yield Finding("label-single", "warning", message, "give it rows of each label.", source.name)
        for spellings in _spellings([survey]).values():
            if training and len(spellings) > 1 and len(set(map(self.number, spellings))) == 1:
                message = f"{listing(spellings)} in column {column} are read as one label."
                fix = f"if they differ, list both in data.fields.{self.name}.names."
                yield Finding("label-spellings", "info", message, fix, *source.place(labels[spellings[1]][1]))

    def load(self, sample: Sample) -> Item:
        values, column = self.values(sample), quote(self.columns()[0])
        numbers = [self.number(value) for value in values]
        if sample.training and IGNORE in numbers:  # A stream, of which only the start was surveyed.
            message = f"column {column} is {listing(values)}, which is not among {listing(self.names, 6)}."
            raise BadSample("label-unknown", message, f"list all labels in data.fields.{self.name}.names.")
        if self.settings.multi:
            labels = np.zeros(len(self.names), np.float32)
            labels[[number for number in numbers if number != IGNORE]] = 1
            return {"labels": labels}
        if not values:
            raise BadSample("cell-empty", f"column {column} is empty.", "fill it in, or remove the row.")
        if len(values) > 1:
            raise BadSample("cell-type", f"column {column} holds {listing(values)}.", "set the field's `multi: true`.")
        return {"labels": np.array(numbers[0], np.int64)}

    def describe(self, sample: Sample, item: Item) -> Any:
        names = [self.names[n] if (n := self.number(value)) != IGNORE else value for value in self.values(sample)]
        if self.settings.multi:
            return {"labels": names}
        return {"label": names[0], "number": int(item["labels"])}


def _is_true(value: Any, column: str) -> bool:
    if comparable(value) not in _TRUTHS:
        raise BadSample("cell-type", f"column {quote(column)} is {quote(value)}.", "write 1 or 0.")
    return _TRUTHS[comparable(value)]


def _spellings(surveys: list[Any]) -> dict[str, list[str]]:
    """The spellings of each label, the most frequent first."""
    counts: Counter[str] = Counter()
    for survey in surveys:
        counts.update({label: count for label, (count, _) in survey["labels"].items()})
    groups: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        groups.setdefault(comparable(label), []).append(label)
    return groups
