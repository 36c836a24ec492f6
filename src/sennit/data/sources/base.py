"""What every source is: records by number, each with its place."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PlainValidator

from sennit.config.settings import ComponentSettings, OneOrMore, absolute, as_list, component
from sennit.config.settings import Settings as BaseSettings
from sennit.data.cells import DecimalMark, decimal_marks, parse_number
from sennit.data.columns import Record, find
from sennit.errors import BadSample, Finding, Place

_ROWS_FOR_COLUMNS = 20
_ROWS_FOR_DECIMAL_MARK = 2000


def _paths(value: Any) -> Any:
    return [absolute(path) for path in value] if isinstance(value, list | tuple) else absolute(value)


def source_settings(value: object) -> "SourceSettings":
    """Validates a path or a mapping. Without a `type`, the format is told from the content when it is opened."""
    node = {"path": value} if isinstance(value, str | Path) else value
    if isinstance(node, dict) and node.get("type", "auto") in ("auto", None):
        return AnyFormat.model_validate({**node, "type": "auto"})
    return component("source", node)


class Join(BaseSettings):
    source: Annotated[Any, PlainValidator(source_settings)]
    on: OneOrMore
    """The columns that hold the key."""
    to: OneOrMore | None = None
    """The other file's key columns, if they have other names."""


def _joins(value: object) -> list[object]:
    """Expands `{path: b.csv, on: id}` to `{source: {path: b.csv}, on: id}`."""
    joins = []
    for join in as_list(value):
        if isinstance(join, dict) and "source" not in join:
            keys = {key: join[key] for key in ("on", "to") if key in join}
            join = {"source": {key: item for key, item in join.items() if key not in keys}, **keys}
        joins.append(join)
    return joins


class SourceSettings(ComponentSettings):
    path: Annotated[OneOrMore | None, BeforeValidator(_paths)] = None
    """A file, folder, glob or URL, or a list of them."""
    where: dict[str, Any] = {}
    """Keep rows whose columns have these values: a value, a list of them, or `{not: ..., min: ..., max: ...}`."""
    explode: str | None = None
    """Make a row of each item of this list column."""
    join: Annotated[list[Join], BeforeValidator(_joins)] = []
    """Add the columns of another file, by key: `{path: labels.csv, on: id}`."""
    fields: dict[str, dict[str, Any]] = {}
    """Field settings that hold for this source alone."""
    weight: Annotated[float, Field(gt=0)] | None = None
    """This source's share of a mix."""
    decimal: DecimalMark | None = None
    """The decimal mark of numbers that are written as text. Told from each column unless stated."""
    stream: bool = False
    """Read from front to back in each epoch, and make no index."""
    shuffle_buffer: Annotated[int, Field(ge=1)] = 10_000
    """How many samples of a stream are held to shuffle among."""
    interleave: Annotated[int, Field(ge=1)] | None = None
    """Train on this many of a stream's files at once. Each rank then reads only its own."""


class AnyFormat(SourceSettings, extra="allow"):
    """Keys of the format itself are checked once it is known."""


@dataclass(frozen=True)
class Notation:
    """Holds what is needed, beyond a cell itself, to know what it means."""

    decimal: DecimalMark | None = None
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    """By column, the names that its numbers stand for, as a `datasets` ClassLabel has them."""


class Source:
    """Gives records by number. A subclass has `__len__` and `__getitem__`, or derives from FileSource."""

    kind: ClassVar[str] = "source"
    Settings: ClassVar[type[SourceSettings]] = SourceSettings
    settings: SourceSettings
    threadsafe = False
    """False runs `__getitem__` in worker processes, with the global random generators seeded for each sample."""
    fingerprint: str | None = None
    """Changes whenever a record does. Without one, nothing about the source is cached."""
    findings: Sequence[Finding] = ()
    """What was noticed while it was read."""
    announced: Sequence[Finding] = ()
    """Those of `findings` that the user has been shown already."""
    bad_rows: Sequence[int] = ()
    """Rows that are already known to be unreadable."""
    blocks: Sequence[int] | None = None
    """The first rows of runs that are cheaper to read together."""
    is_one_table = True
    """Whether the way in which one row writes its numbers says anything about another's."""

    def __init__(self, settings: SourceSettings | None = None) -> None:
        self.settings = settings or self.Settings()

    def __len__(self) -> int:
        """Counts the rows."""
        raise NotImplementedError

    def __getitem__(self, row: int) -> Record:
        """Returns a row's record. Raises BadSample for a row that cannot be read."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Record]:
        return (self[row] for row in range(len(self)))

    @property
    def name(self) -> str:
        """What messages call it."""
        return type(self).__name__

    def fingerprint_in(self, version: int) -> str | None:
        """Returns the fingerprint as a run or a Loader's state of that format stores it."""
        return self.fingerprint

    def place(self, row: int) -> Place:
        """Returns a row's file and line."""
        return Place(self.name, row + 1)

    def folder(self, row: int) -> str:
        """Returns where the relative media paths of a row start."""
        return str(Path.cwd())

    def columns(self) -> list[str]:
        """Lists the columns' names."""
        names: dict[str, None] = {}
        for _, record in islice(self.readable(), _ROWS_FOR_COLUMNS):
            names.update(dict.fromkeys(record))
        return list(names)

    @property
    def notation(self) -> Notation:
        return Notation(self.settings.decimal)

    def number_in(self, value: object, column: str) -> float:
        """Reads the number in a cell of `column`. Raises BadSample if there is none, or if it could be two."""
        return parse_number(value, column, self.notation.decimal, lambda: self.decimal_marks(column))

    def has_decimal_commas(self, column: str) -> bool:
        return self.notation.decimal == "," or (not self.notation.decimal and "," in self.decimal_marks(column))

    def decimal_marks(self, column: str) -> set[DecimalMark]:
        """Returns the marks that the first rows of a column prove to be in use."""
        if not self.is_one_table:
            return set()
        if column not in self._marks_by_column:
            cells = []
            for _, record in islice(self.readable(), _ROWS_FOR_DECIMAL_MARK):
                with suppress(BadSample):
                    cells.append(find(record, column))
            self._marks_by_column[column] = decimal_marks(cells)
        return self._marks_by_column[column]

    @cached_property
    def _marks_by_column(self) -> dict[str, set[DecimalMark]]:
        return {}

    def readable(self) -> Iterator[tuple[int, Record]]:
        """Yields each row that can be read, with its number."""
        for row in range(len(self)):
            try:
                yield row, self[row]
            except BadSample:
                continue
