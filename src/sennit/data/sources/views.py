"""Sources made of other sources: `explode`, and the base of `where`, `join` and shares.

Each holds an array of row numbers, which is made once and mapped. No record is copied.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeVar

import numpy as np

from sennit.data import cache
from sennit.data.cells import DecimalMark, listed_items
from sennit.data.columns import Record, advice, find, has_column, match
from sennit.data.sampling.blocks import Blocks
from sennit.data.sources.base import Notation, Source
from sennit.errors import BadSample, Place, SennitError, quote
from sennit.hashing import digest

T = TypeVar("T")


def require_columns(source: Source, columns: list[str], user: str) -> None:
    """Raises if the source lacks one of the columns. `user` says what reads them."""
    names = source.columns()
    for column in columns:
        if names and not has_column(column, names):
            message = f"has no column {quote(column)}, which {user} reads."
            raise SennitError("column-missing", message, advice(column, names), Place(source.name))


class View(Source):
    """Gives some rows of `source`, by number, in rising order. `about` says which, and enters the fingerprint."""

    def __init__(self, source: Source, about: object) -> None:
        self.source, self.settings, self._about = source, source.settings, about
        self.threadsafe, self.findings = source.threadsafe, list(source.findings)
        self.announced = source.announced
        self.fingerprint = digest(source.fingerprint, about) if source.fingerprint and about else None

    def source_row(self, row: int) -> int:
        """Returns the number that a row has in `source`."""
        raise NotImplementedError

    def fingerprint_in(self, version: int) -> str | None:
        return self.fingerprint and digest(self.source.fingerprint_in(version), self._about)

    def __getitem__(self, row: int) -> Record:
        return self.source[self.source_row(row)]

    @property
    def name(self) -> str:
        return self.source.name

    def place(self, row: int) -> Place:
        return self.source.place(self.source_row(row))

    def folder(self, row: int) -> str:
        return self.source.folder(self.source_row(row))

    def columns(self) -> list[str]:
        return self.source.columns()

    @property
    def notation(self) -> Notation:
        return self.source.notation

    def decimal_marks(self, column: str) -> set[DecimalMark]:
        """Returns those of the whole source, so that a cell means the same in each of its parts."""
        return self.source.decimal_marks(column) or super().decimal_marks(column)


class Chosen(View):
    """Gives the rows that an array lists. If it has two columns, the first lists them."""

    def __init__(self, source: Source, about: object, make_rows: Callable[[], np.ndarray]) -> None:
        super().__init__(source, about)
        self.rows = cache.array(self.fingerprint and digest(self.fingerprint, "rows"), make_rows)
        if len(self) and len(source.bad_rows):
            at = np.searchsorted(self._source_rows(), source.bad_rows).clip(max=len(self) - 1)
            self.bad_rows = at[self._source_rows()[at] == source.bad_rows].tolist()

    @cached_property
    def blocks(self) -> Blocks | None:  # type: ignore[override]
        if self.source.blocks is None or not len(self):
            return None
        blocks = Blocks.of(self.source.blocks, len(self.source)).containing(self._source_rows())
        return Blocks.of(np.flatnonzero(np.diff(blocks, prepend=-1)), len(self))

    def _source_rows(self) -> np.ndarray:
        return self.rows if self.rows.ndim == 1 else self.rows[:, 0]

    def source_row(self, row: int) -> int:
        return int(self._source_rows()[row])

    def __len__(self) -> int:
        return len(self.rows)


class Without(View):
    """Gives all rows but those that a rising array lists. Its memory grows with that array, not with the source."""

    def __init__(self, source: Source, about: object, left_out: np.ndarray) -> None:
        super().__init__(source, about)
        self._left_out = left_out
        self._kept_before = left_out - np.arange(len(left_out))
        self._length = len(source) - len(left_out)
        self.bad_rows = self._own_rows(np.setdiff1d(np.asarray(source.bad_rows, np.int64), left_out)).tolist()

    @cached_property
    def blocks(self) -> Blocks | None:  # type: ignore[override]
        """Are those of the source. One that has lost a row is short, so the next is counted as a shard's first."""
        if self.source.blocks is None:
            return None
        blocks = Blocks.of(self.source.blocks, len(self.source))
        following = np.unique(blocks.containing(self._left_out)) + 1
        firsts = np.concatenate([blocks.shard_starts, blocks.starts(following[following < len(blocks)])])
        firsts = np.unique(self._own_rows(firsts))
        return Blocks(firsts[firsts < len(self)], len(self), blocks.length)

    def _own_rows(self, source_rows: np.ndarray) -> np.ndarray:
        return source_rows - np.searchsorted(self._left_out, source_rows)

    def source_row(self, row: int) -> int:
        row = range(self._length)[row]
        return row + int(self._kept_before.searchsorted(row, side="right"))

    def __len__(self) -> int:
        return self._length


def map_records(source: Source, read: Callable[[Record], T], otherwise: T) -> Iterator[T]:
    """Yields what `read` makes of each row, or `otherwise` for a bad one."""
    for row in range(len(source)):
        try:
            yield read(source[row])
        except BadSample:
            yield otherwise


def exploded(record: Record, column: str) -> list[Record]:
    """Returns a record for each item of a list column."""
    items = listed_items(find(record, column))
    if not items:
        raise BadSample("cell-empty", f"the list {quote(column)} is empty.", "add an item, or remove the row.")
    name = match(column, record) or column
    return [{**record, name: item} for item in items]


class Exploded(Chosen):
    def __init__(self, source: Source, column: str) -> None:
        require_columns(source, [column], "`explode`")
        self.column = column

        def pairs() -> np.ndarray:
            counts = np.fromiter(map_records(source, lambda record: len(exploded(record, column)), 1), np.int64)
            return np.stack([np.repeat(np.arange(len(counts)), counts), counting_up(counts)], axis=1)

        super().__init__(source, ["explode", column], pairs)

    def __getitem__(self, row: int) -> Record:
        return exploded(super().__getitem__(row), self.column)[self.rows[row, 1]]


def counting_up(counts: np.ndarray) -> np.ndarray:
    """Counts from 0 up to each number in turn, so that [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
