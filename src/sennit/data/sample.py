"""One sample on its way from a source to the fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sennit.data.columns import Record, find
from sennit.data.sources.base import Source
from sennit.data.sources.objects import HeldRows
from sennit.errors import Place
from sennit.hashing import number


@dataclass(slots=True, repr=False)
class Sample:
    """What a field loads from. `sample["column"]` is a value of its record."""

    id: int
    source: Source
    row: int
    part: int = 0
    """Which of the record's samples this is, where a record gives several."""
    seed: int = 0
    epoch: int = 0
    training: bool = False
    """Whether to augment."""
    origin: int = 0
    """Which source of a mix it comes from."""
    loaded: Record | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The fields that loaded it."""
    repeat: int = 0
    """How often its source has been gone through before, where a weight makes that more than once an epoch."""

    @property
    def record(self) -> Record:
        """The whole row."""
        if self.loaded is None:
            self.loaded = self.source[self.row]
        return self.loaded

    def __getitem__(self, column: str) -> Any:
        """Returns one cell."""
        record = self.record
        return record[column] if column in record else find(record, column)

    def __repr__(self) -> str:
        return f"Sample({self.id} at {self.place})"

    @property
    def place(self) -> Place:
        """The row's file and line."""
        return self.source.place(self.row)

    @property
    def folder(self) -> str:
        """Where the record's relative paths start."""
        return self.source.folder(self.row)

    def detached(self) -> "Sample":
        """A copy that holds its own record and no source, and so is cheap to send to another process."""
        held = HeldRows([(self.record, self.place, self.folder)], self.source.notation)
        return replace(self, source=held, row=0, fields={})

    def seed_for(self, purpose: str) -> int:
        """Outside training it is the same in every epoch, so that evaluations can be compared."""
        repeat = [self.repeat] if self.repeat and self.training else []
        return number(self.seed, self.epoch if self.training else 0, self.id, purpose, *repeat)

    def rng(self, purpose: str) -> np.random.Generator:
        """Random numbers that depend on the seed, the epoch, this draw of the sample and `purpose` alone."""
        return np.random.default_rng(self.seed_for(purpose))
