"""Sources that are Python objects: a list of dicts, a torch Dataset, a `datasets` Dataset."""

from collections.abc import Mapping
from typing import Any

from sennit.data.columns import Record
from sennit.data.sources.base import Notation, Source, SourceSettings
from sennit.errors import BadSample, Place

_PLAIN = SourceSettings()


def as_record(item: object) -> Record:
    """Returns an item as a record. A tuple's columns are "0", "1" and so on, and a bare string is a `text`."""
    if isinstance(item, BadSample):
        raise item
    if isinstance(item, Mapping):
        return item
    if isinstance(item, tuple | list):
        return {str(position): value for position, value in enumerate(item)}
    return {"text" if isinstance(item, str) else "0": item}


class ObjectSource(Source):
    def __init__(self, rows: Any, settings: SourceSettings | None = None) -> None:
        super().__init__(settings)
        self.rows = rows
        self.threadsafe = isinstance(rows, list | tuple)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Record:
        return as_record(self.rows[int(row)])

    @property
    def name(self) -> str:
        return "rows" if self.threadsafe else type(self.rows).__name__


class HeldRows(Source):
    """Holds rows taken out of another source, which still know where they came from."""

    threadsafe = True

    def __init__(self, rows: list[tuple[Any, Place, str]], notation: Notation | None = None) -> None:
        self.settings, self.rows, self._notation = _PLAIN, rows, notation or Notation()

    @property
    def notation(self) -> Notation:
        return self._notation

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Record:
        return as_record(self.rows[row][0])

    @property
    def name(self) -> str:
        return self.rows[0][1].file or "rows"

    def place(self, row: int) -> Place:
        return self.rows[row][1]

    def folder(self, row: int) -> str:
        return self.rows[row][2]
