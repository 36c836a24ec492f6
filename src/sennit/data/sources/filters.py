"""`where`: keeps the rows that pass, and accounts for those that it could not compare."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np

from sennit.config.settings import as_list
from sennit.data import cache
from sennit.data.cells import readings
from sennit.data.columns import Record, as_text, comparable, find, match
from sennit.data.sources.base import Notation, Source
from sennit.data.sources.views import Chosen, map_records, require_columns
from sennit.errors import BadSample, ConfigError, Finding, Place, SennitError, closest, listing, quote
from sennit.hashing import digest

_MOST_VALUES_NOTED = 10_000


class _Survey(TypedDict):
    uncompared: dict[str, list[int]]
    """By code, the first row that could not be compared and the number of such rows."""
    values: dict[str, list[str]]
    has_local_numbers: bool


class ColumnTest:
    """Tests one column as `where` asks."""

    def __init__(self, column: str, wanted: object) -> None:
        self.column = column
        self.allowed: list[object] | None = None
        self.excluded: ColumnTest | None = None
        self.bounds: tuple[float, float] | None = None
        if not isinstance(wanted, Mapping):
            self.allowed = as_list(wanted) or [None]
            self._texts = set(map(comparable, self.allowed))
            self._numbers = {found["."] for text in self._texts if "." in (found := readings(text))}
            return
        if not wanted or set(wanted) - {"not", "min", "max"}:
            raise self._wrong(wanted)
        if "not" in wanted:
            self.excluded = ColumnTest(column, wanted["not"])
        if set(wanted) != {"not"}:
            self.bounds = self._bound(wanted, "min", -math.inf), self._bound(wanted, "max", math.inf)

    def _bound(self, wanted: Mapping[str, Any], key: str, otherwise: float) -> float:
        value = wanted.get(key, otherwise)
        with suppress(ValueError, TypeError):
            return float(value)
        if len(found := set(readings(str(value)).values())) == 1:
            return found.pop()
        raise self._wrong(wanted)

    def _wrong(self, wanted: object) -> ConfigError:
        fix = "write a value, a list of values, {not: ...}, or numbers as {min: ..., max: ...}."
        return ConfigError("config-value", f"where.{self.column} is {quote(wanted)}.", fix)

    def passes(self, value: object, source: Source) -> bool:
        """Raises BadSample for a value that cannot be compared."""
        if self.allowed is not None:
            return self._is_allowed(value, source)
        if self.excluded and self.excluded.passes(value, source):
            return False
        if not self.bounds:
            return True
        if not as_text(value):
            raise BadSample("cell-empty", f"column {quote(self.column)} is empty.", "fill it in, or remove the row.")
        return self.bounds[0] <= source.number_in(value, self.column) <= self.bounds[1]

    def _is_allowed(self, value: object, source: Source) -> bool:
        text = comparable(value)
        if text in self._texts:
            return True
        if self._numbers and isinstance(value, str) and not text.isdigit() and readings(text):  # 007 is not 7.
            return source.number_in(value, self.column) in self._numbers
        return False


class Condition:
    def __init__(self, where: Mapping[str, Any]) -> None:
        self.tests = [ColumnTest(column, wanted) for column, wanted in where.items()]

    def passes(self, record: Record, source: Source) -> bool:
        """Raises BadSample if no test fails the row, and one cannot compare it."""
        problem = None
        for test in self.tests:
            value = _cell(record, test.column)
            try:
                if not test.passes(value, source):
                    _require_comparable(test, value)
                    return False
            except BadSample as bad:
                problem = problem or bad
        if problem:
            raise problem
        return True


class SeenValues:
    """Collects the distinct values of the columns that a condition tests, up to a limit."""

    def __init__(self, condition: Condition) -> None:
        self._by_column: dict[str, dict[str, None]] = {test.column: {} for test in condition.tests}

    def add(self, record: Record) -> None:
        for column, seen in self._by_column.items():
            if len(seen) < _MOST_VALUES_NOTED:
                seen[as_text(_cell(record, column))[:200]] = None

    def as_lists(self) -> dict[str, list[str]]:
        return {column: list(seen) for column, seen in self._by_column.items()}


def with_class_numbers(where: Mapping[str, Any], notation: Notation) -> dict[str, Any]:
    """Returns `where` with each name of a ClassLabel's class replaced by the number that the cells hold for it."""
    return {column: _numbered(wanted, _class_names(column, notation)) for column, wanted in where.items()}


def _class_names(column: str, notation: Notation) -> list[str]:
    name = match(column, notation.class_names)
    return [] if name is None else notation.class_names[name]


def _numbered(wanted: object, class_names: list[str]) -> object:
    if not class_names:
        return wanted
    if isinstance(wanted, Mapping):
        return {key: _numbered(value, class_names) if key == "not" else value for key, value in wanted.items()}
    if isinstance(wanted, list | tuple):
        return [_numbered(value, class_names) for value in wanted]
    text, names = comparable(wanted), list(map(comparable, class_names))
    if text in names and not readings(text):  # A number stays the cell's number, even where a class is named "1".
        return names.index(text)
    return wanted


def _cell(record: Record, column: str) -> object:
    try:
        return record[column] if column in record else find(record, column)
    except BadSample:
        return None


def _require_comparable(test: ColumnTest, value: object) -> None:
    if test.allowed is not None and isinstance(value, list | dict):
        fix = "name a single value in it, as in `a.b`, or `explode` it."
        raise BadSample("cell-type", f"column {quote(test.column)} is {quote(value)}.", fix)
    if test.allowed is not None and not as_text(value):
        raise BadSample("cell-empty", f"column {quote(test.column)} is empty.", "fill it in, or remove the row.")


def uncompared(bad: BadSample, place: Place, count: int = 1) -> Finding:
    cause = bad.findings[0]
    message = f"{cause.message} `where` cannot compare the row, and drops it."
    if cause.code == "cell-empty":
        return Finding("where-empty", "info", message, "", *place, count)
    return Finding("where-uncompared", "warning", message, cause.fix, *place, count)


def filtered(source: Source, where: Mapping[str, Any]) -> Source:
    """Returns the rows that pass `where`. Raises if none does."""
    require_columns(source, list(where), "`where`")
    stated, where = where, with_class_numbers(where, source.notation)
    condition = Condition(where)
    key = source.fingerprint and digest(source.fingerprint, where, source.notation.decimal)
    survey = cache.value(key and digest(key, "survey"), lambda: _survey(source, condition))
    about = ["where", where, *([source.notation.decimal] if survey["has_local_numbers"] else [])]
    view = Chosen(source, about, lambda: np.flatnonzero(np.fromiter(_kept(source, condition), bool, len(source))))
    noticed = []
    for row, count in survey["uncompared"].values():
        try:
            condition.passes(source[row], source)
        except BadSample as bad:
            noticed.append(uncompared(bad, source.place(row), count))
    if len(source) and not len(view):
        column = next(iter(where))
        values = _class_names(column, source.notation) or survey["values"][column]
        fix = f"correct it. Column {quote(column)} holds {listing(values)}."
        empty = Finding("source-empty", "error", f"no row passes `where: {quote(stated)}`.", fix, source.name)
        raise SennitError.of([empty, *noticed])
    view.findings = [*view.findings, *noticed, *unmatched(condition, survey["values"], source.notation, source.name)]
    return view


def _kept(source: Source, condition: Condition) -> Iterator[bool]:
    def keep(record: Record) -> bool:
        try:
            return condition.passes(record, source)
        except BadSample:
            return False

    return map_records(source, keep, True)  # A row that cannot be read stays, so that it is counted.


def _survey(source: Source, condition: Condition) -> _Survey:
    """Finds each column's values, and the first row and the count for each cause that rows cannot be compared."""
    causes: dict[str, list[int]] = {}
    values, has_local_numbers = SeenValues(condition), False
    for row, record in source.readable():
        values.add(record)
        for test in condition.tests:
            has_local_numbers = has_local_numbers or _is_local_number(_cell(record, test.column))
        try:
            condition.passes(record, source)
        except BadSample as bad:
            causes.setdefault(bad.findings[0].code, [row, 0])[1] += 1
    return {"uncompared": causes, "values": values.as_lists(), "has_local_numbers": has_local_numbers}


def _is_local_number(cell: object) -> bool:
    """Runs of format 1 dropped such cells. Only where there are any does the view get another fingerprint."""
    return isinstance(cell, str) and not re.fullmatch(r"[-+.\deE]*", cell.strip()) and bool(readings(cell))


def unmatched(condition: Condition, values: Mapping[str, list[str]], notation: Notation, file: str) -> list[Finding]:
    """Reports values that `where` names and no row has. One with a near match is most likely a typo."""
    findings = []
    for test in condition.tests:
        named, seen = (test.excluded or test).allowed or [], values[test.column]
        known = set(map(comparable, [*seen, *_class_names(test.column, notation)]))
        for text in map(comparable, named if len(seen) < _MOST_VALUES_NOTED else ()):
            if text and text not in known and not readings(text):
                message = f"`where` names {quote(text)}, which no row has in column {quote(test.column)}."
                near = closest(text, known - set(map(comparable, named)))
                fix = f"did you mean {quote(near)}?" if near else ""
                findings.append(Finding("where-unmatched", "warning" if near else "info", message, fix, file))
    return findings
