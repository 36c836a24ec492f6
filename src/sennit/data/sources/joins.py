"""`join`: the columns of another source, by key."""

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from sennit.config.settings import as_list
from sennit.data import cache
from sennit.data.columns import Record, as_text, comparable, find, match
from sennit.data.sources.base import Join, Notation, Source
from sennit.data.sources.views import Chosen, counting_up, map_records, require_columns
from sennit.errors import BadSample, Finding, Severity, listing, plural, quote
from sennit.hashing import digest, number

_NO_KEY = 0
_ROWS_COMPARED = 100_000


def _keys(source: Source, columns: list[str]) -> np.ndarray:
    def key(record: Record) -> int:
        values = [as_text(record[column] if column in record else find(record, column)) for column in columns]
        return number(*values) if all(values) else _NO_KEY

    return np.fromiter(map_records(source, key, _NO_KEY), np.uint64)


class Joined(Chosen):
    """Gives a row for each match. A row without one is bad, and a column in both files keeps the first's value."""

    def __init__(self, source: Source, other: Source, join: Join) -> None:
        self.other, self.on, to = other, as_list(join.on), as_list(join.to or join.on)
        require_columns(source, self.on, "`join`")
        require_columns(other, to, "`join`")

        def pairs() -> np.ndarray:
            keys, other_keys = _keys(source, self.on), _keys(other, to)
            order = np.argsort(other_keys, kind="stable")
            first = np.searchsorted(other_keys[order], keys, side="left")
            end = np.searchsorted(other_keys[order], keys, side="right")
            matches = np.where(keys == _NO_KEY, 0, end - first)
            counts = np.maximum(matches, 1)  # A row without a match stays, with -1 for its partner.
            has_match = np.repeat(matches, counts) > 0
            sorted_partners = np.where(has_match, np.repeat(first, counts) + counting_up(counts), len(order))
            partners = np.append(order, -1)[sorted_partners]
            return np.stack([np.repeat(np.arange(len(keys)), counts), partners], axis=1)

        super().__init__(source, other.fingerprint and ["join", other.fingerprint, self.on, to], pairs)
        self.threadsafe = source.threadsafe and other.threadsafe
        self._to = to
        key = self.fingerprint and digest(self.fingerprint, self.name, other.name, "findings")
        noticed = cache.value(key, lambda: list(map(asdict, (*self._orphans(), *self._repeats(), *self._clashes()))))
        self.findings = [*self.findings, *other.findings, *(Finding(**finding) for finding in noticed)]

    def fingerprint_in(self, version: int) -> str | None:
        about = ["join", self.other.fingerprint_in(version), self.on, self._to]
        return self.fingerprint and digest(self.source.fingerprint_in(version), about)

    def _orphans(self) -> Iterator[Finding]:
        unmatched = np.flatnonzero(self.rows[:, 1] < 0)
        other_unmatched = np.setdiff1d(np.arange(len(self.other)), self.rows[:, 1])
        for side, partner, rows in (self, self.other, unmatched), (self.other, self, other_unmatched):
            if len(rows):
                message = f"the row has no partner in {partner.name} by {listing(self.on)}."
                fix = "check that both files spell their keys alike."
                yield Finding("join-orphan", "warning", message, fix, *side.place(int(rows[0])), len(rows))

    def _repeats(self) -> Iterator[Finding]:
        pairs = self.rows[self.rows[:, 1] >= 0]
        partners, uses = np.bincount(pairs[:, 0]), np.bincount(pairs[:, 1])
        multiplied = pairs[partners[pairs[:, 0]] > 1]
        if not len(multiplied):
            return
        crossed = multiplied[uses[multiplied[:, 1]] > 1]
        row, partner = (crossed if len(crossed) else multiplied)[1].tolist()
        key = listing(find(self.source[row], column) for column in self.on)
        where = f"in this file and in {self.name}, so each row gets every other's partner" if len(crossed) else "here"
        growth = f"The join makes {plural(len(self), 'row')} of {len(self.source):,}."
        # Most rows have several partners where that is meant, as with five captions for each image.
        is_meant = not len(crossed) and 2 * (partners > 1).sum() > (partners > 0).sum()
        severity: Severity = "info" if is_meant else "warning"
        fix = "if each row should have one partner, remove the repeats, or add a column to `on`."
        message = f"the key {key} stands more than once {where}. {growth}"
        yield Finding("join-repeated", severity, message, fix, *self.other.place(partner))

    def _shared_columns(self) -> list[tuple[str, str]]:
        """Pairs the columns that both files have, be it in another case, apart from the key."""
        names, other_names = self.source.columns(), self.other.columns()
        key_names = [match(column, other_names) for column in self._to]
        shared = []
        for other_name in other_names:
            name = match(other_name, names)
            if name is not None and other_name not in key_names:
                shared.append((name, other_name))
        return shared

    def _clashes(self) -> Iterator[Finding]:
        shared = self._shared_columns()
        for row, partner in self.rows[:_ROWS_COMPARED].tolist() if shared else ():
            try:
                record = self.source[row]
                other_record = self.other[partner] if partner >= 0 else {}
            except BadSample:
                continue
            for name, other_name in list(shared):
                if name not in record or other_name not in other_record:
                    continue
                if comparable(record[name]) != comparable(other_record[other_name]):
                    shared.remove((name, other_name))
                    yield self._clash(row, name, record[name], other_name, other_record[other_name])

    def _clash(self, row: int, name: str, value: object, other_name: str, other_value: object) -> Finding:
        here = f"column {quote(name)} is {quote(value, 40)} here"
        there = f"{quote(other_value, 40)} in {self.other.name}"
        if name == other_name:
            message = f"{here} and {there}, which is not read."
        else:
            message = f"{here} and {quote(other_name)} is {there}. A field reads only the one that it spells exactly."
        fix = "rename the column in one of the files, or remove it."
        severity: Severity = "info" if comparable(name) == "id" else "warning"  # Each file numbers its own rows.
        return Finding("join-clash", severity, message, fix, *self.source.place(row))

    @property
    def notation(self) -> Notation:
        first, second = self.source.notation, self.other.notation
        return Notation(first.decimal or second.decimal, {**second.class_names, **first.class_names})

    def __getitem__(self, row: int) -> Record:
        record, partner = super().__getitem__(row), int(self.rows[row, 1])
        if partner < 0:
            key = listing(find(record, column) for column in self.on)
            raise BadSample("join-orphan", f"{self.other.name} has no row for {key}.", "add it, or remove this row.")
        return {**self.other[partner], **record}

    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.source.columns(), *self.other.columns()]))
