"""Sources made of other sources: `where`, `explode`, `join` and a share for validation.

Each is an array of row numbers, made once and mapped. No record is copied.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from sennit.config.settings import as_list, share_of
from sennit.data import cache
from sennit.data.columns import Record, advice, as_text, comparable, find, has_column, match
from sennit.data.sources.base import Join, Source
from sennit.errors import BadSample, ConfigError, Finding, Place, SennitError, listing, plural, quote
from sennit.hashing import code_digest, digest, number

_NO_KEY = 0


def require_columns(source: Source, columns: list[str], user: str) -> None:
    names = source.columns()
    for column in columns:
        if names and not has_column(column, names):
            message = f"has no column {quote(column)}, which {user} reads."
            raise SennitError("column-missing", message, advice(column, names), Place(source.name))


class View(Source):
    """Some rows of `source`, by number, in rising order."""

    def __init__(self, source: Source, about: Any, make_rows: Callable[[], np.ndarray]) -> None:
        self.source, self.settings = source, source.settings
        self.threadsafe, self.findings = source.threadsafe, list(source.findings)
        self.fingerprint = source.fingerprint and about and digest(source.fingerprint, about)
        self.rows = cache.array(self.fingerprint and digest(self.fingerprint, code_digest(View)), make_rows)
        if len(self) and len(source.bad_rows):
            at = np.searchsorted(self._own_rows(), source.bad_rows).clip(max=len(self) - 1)
            self.bad_rows = at[self._own_rows()[at] == source.bad_rows].tolist()
        if source.blocks is not None:
            firsts = np.unique(np.searchsorted(self._own_rows(), source.blocks))
            self.blocks = firsts[firsts < len(self)].tolist()

    def _own_rows(self) -> np.ndarray:
        return self.rows if self.rows.ndim == 1 else self.rows[:, 0]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Record:
        return self.source[int(self._own_rows()[row])]

    @property
    def name(self) -> str:
        return self.source.name

    def place(self, row: int) -> Place:
        return self.source.place(int(self._own_rows()[row]))

    def folder(self, row: int) -> str:
        return self.source.folder(int(self._own_rows()[row]))

    def columns(self) -> list[str]:
        return self.source.columns()


def _each(source: Source, read: Callable[[Record], Any], otherwise: Any) -> Iterator[Any]:
    for row in range(len(source)):
        try:
            yield read(source[row])
        except BadSample:
            yield otherwise


def condition(where: Mapping[str, Any]) -> Callable[[Record], bool]:
    tests = [(column, _test(column, wanted)) for column, wanted in where.items()]

    def value(record: Record, column: str) -> Any:
        try:
            return record[column] if column in record else find(record, column)
        except BadSample:
            return None

    return lambda record: all(test(value(record, column)) for column, test in tests)


def _test(column: str, wanted: Any) -> Callable[[Any], bool]:
    if not isinstance(wanted, Mapping):
        allowed = {comparable(value) for value in as_list(wanted) or [None]}
        return lambda value: comparable(value) in allowed
    try:
        low, high = float(wanted.get("min", "-inf")), float(wanted.get("max", "inf"))
        if not wanted or set(wanted) - {"not", "min", "max"}:
            raise ValueError
    except (ValueError, TypeError):
        fix = "write a value, a list of values, {not: ...}, or numbers as {min: ..., max: ...}."
        raise ConfigError("config-value", f"where.{column} is {quote(wanted)}.", fix) from None
    excluded = _test(column, wanted["not"]) if "not" in wanted else lambda _: False

    def within(value: Any) -> bool:
        try:
            return low <= float(value) <= high
        except (ValueError, TypeError):
            return False

    return lambda value: not excluded(value) and (set(wanted) == {"not"} or within(value))


def filtered(source: Source, where: Mapping[str, Any]) -> Source:
    require_columns(source, list(where), "`where`")
    keep = condition(where)
    # A row that cannot be read stays, so that it is counted.
    view = View(source, ["where", where], lambda: np.flatnonzero(np.fromiter(_each(source, keep, True), bool)))
    if len(source) and not len(view):
        column = next(iter(where))
        seen = dict.fromkeys(_each(source, lambda record: as_text(find(record, column)), ""))
        fix = f"correct it. Column {quote(column)} holds {listing(seen)}."
        raise SennitError("source-empty", f"no row passes `where: {quote(where)}`.", fix, Place(source.name))
    return view


def exploded(record: Record, column: str) -> list[Record]:
    items = find(record, column)
    if items is None or (isinstance(items, list | tuple) and not items):
        raise BadSample("cell-empty", f"the list {quote(column)} is empty.", "add an item, or remove the row.")
    name = match(column, record) or column
    return [{**record, name: item} for item in as_list(items)]


class Exploded(View):
    def __init__(self, source: Source, column: str) -> None:
        require_columns(source, [column], "`explode`")
        self.column = column

        def pairs() -> np.ndarray:
            counts = np.fromiter(_each(source, lambda record: len(exploded(record, column)), 1), np.int64)
            return np.stack([np.repeat(np.arange(len(counts)), counts), _counting_up(counts)], axis=1)

        super().__init__(source, ["explode", column], pairs)

    def __getitem__(self, row: int) -> Record:
        return exploded(super().__getitem__(row), self.column)[self.rows[row, 1]]


def _counting_up(counts: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 1, 0, 1, 2]"""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _keys(source: Source, columns: list[str]) -> np.ndarray:
    def key(record: Record) -> int:
        values = [as_text(record[column] if column in record else find(record, column)) for column in columns]
        return number(*values) if all(values) else _NO_KEY

    return np.fromiter(_each(source, key, _NO_KEY), np.uint64)


class Joined(View):
    """A row for each match. A row without a match is a bad row, and a column in both files keeps its own value."""

    def __init__(self, source: Source, other: Source, join: Join) -> None:
        self.other, self.on, to = other, as_list(join.on), as_list(join.to or join.on)
        require_columns(source, self.on, "`join`")
        require_columns(other, to, "`join`")

        def pairs() -> np.ndarray:
            own, theirs = _keys(source, self.on), _keys(other, to)
            order = np.argsort(theirs, kind="stable")
            first, end = (np.searchsorted(theirs[order], own, side=side) for side in ("left", "right"))
            found = np.where(own == _NO_KEY, 0, end - first)
            counts = np.maximum(found, 1)
            at = np.where(np.repeat(found, counts) > 0, np.repeat(first, counts) + _counting_up(counts), len(order))
            return np.stack([np.repeat(np.arange(len(own)), counts), np.append(order, -1)[at]], axis=1)

        super().__init__(source, other.fingerprint and ["join", other.fingerprint, self.on, to], pairs)
        self.threadsafe = source.threadsafe and other.threadsafe
        self.findings = [*self.findings, *other.findings, *self._orphans()]

    def _orphans(self) -> Iterator[Finding]:
        def count() -> list[list[int]]:
            alone = np.flatnonzero(self.rows[:, 1] < 0), np.setdiff1d(np.arange(len(self.other)), self.rows[:, 1])
            return [[len(rows), *rows[:1].tolist()] for rows in alone]

        sides = (self, self.other), (self.other, self)
        counts = cache.value(self.fingerprint and digest(self.fingerprint, "orphans"), count)
        for (side, partner), (total, *first) in zip(sides, counts, strict=True):
            if total:
                message = f"the row has no partner in {partner.name} by {listing(self.on)}."
                fix = "check that both files spell their keys alike."
                yield Finding("join-orphan", "warning", message, fix, *side.place(first[0]), total)

    def __getitem__(self, row: int) -> Record:
        record, partner = super().__getitem__(row), int(self.rows[row, 1])
        if partner < 0:
            key = listing(find(record, column) for column in self.on)
            raise BadSample("join-orphan", f"{self.other.name} has no row for {key}.", "add it, or remove this row.")
        return {**self.other[partner], **record}

    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.source.columns(), *self.other.columns()]))


def split_off(source: Source, amount: int | str, group_of: Callable[[int], str], about: Any) -> tuple[Source, Source]:
    """The rest, and about `amount` rows in whole groups. No seed enters, so all runs validate on the same rows."""

    def group(row: int) -> int:
        try:
            return number(group_of(row))
        except BadSample:
            return number("row", row)

    def held_out() -> np.ndarray:
        groups = np.fromiter(map(group, range(len(source))), np.uint64)
        names, sizes = np.unique(groups, return_counts=True)
        if len(names) < 2:
            message = f"has {plural(len(names), 'group')} of rows, so no share of it can be held out."
            raise SennitError("split-impossible", message, "give data.val a file of its own.", Place(source.name))
        last = int(np.abs(np.cumsum(sizes[:-1]) - share_of(amount, len(source))).argmin())
        return groups <= names[max(last, int(len(names) > 4))]  # Two at least, so that they can be told apart.

    key = source.fingerprint and digest(source.fingerprint, amount, about, code_digest(View))
    chosen = cache.array(key, held_out)
    rest = View(source, ["rest", amount, about], lambda: np.flatnonzero(~chosen))
    share = View(source, ["share", amount, about], lambda: np.flatnonzero(chosen))
    share.findings = []
    return rest, share
