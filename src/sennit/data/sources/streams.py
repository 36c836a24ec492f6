"""Rows without an index, which can only be read from front to back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from sennit.data.columns import Record
from sennit.data.sources import filters, listing, views
from sennit.data.sources.base import Notation, SourceSettings
from sennit.data.sources.files import FileSource
from sennit.data.sources.objects import HeldRows, as_record
from sennit.errors import BadSample, ConfigError, Finding, Place, SennitError, announce
from sennit.files import display

Placed = tuple[Any, Place, str]


class Stream:
    """Gives rows from front to back, starting again for each pass."""

    def __init__(
        self,
        read: Callable[[], Iterator[Placed]],
        name: str,
        settings: SourceSettings | None = None,
        notation: Notation | None = None,
    ) -> None:
        self.name, self.settings = name, settings or SourceSettings()
        self.notation = notation or Notation(self.settings.decimal)
        self._condition = filters.Condition(filters.with_class_numbers(self.settings.where, self.notation))
        self._uncompared: set[str] = set()
        self._has_ended = False
        if self.settings.join:
            raise ConfigError("config-value", "a stream cannot be joined.", "drop `stream` or `join`.", Place(name))
        self._read = read
        self.files: Sequence[str] = ()
        """Its files, if it has any. Each can be read alone."""
        self._read_files: Callable[[Sequence[str]], Iterator[Placed]] | None = None
        self._begun: tuple[list[Placed], Iterator[Placed]] | None = None

    @classmethod
    def of_files(cls, source: FileSource) -> "Stream":
        announced: set[Finding] = set()

        def announce_once(findings: Iterable[Finding]) -> None:
            for finding in findings:
                if finding not in announced:
                    announced.add(finding)
                    announce(finding)

        announce_once(source.file_findings)

        def read(files: Sequence[str] = source.files) -> Iterator[Placed]:
            for file in files:
                name, folder, has_rows = display(file), source.folder_of(file), False
                for row in source.rows(file):
                    if isinstance(row, Finding):
                        announce_once([row])
                    else:
                        has_rows = True
                        yield row.record, Place(name, row.line), folder
                if not has_rows and len(source.files) > 1:
                    announce_once(listing.without_rows([file]))

        stream = cls(read, source.name, source.settings, source.notation)
        stream.files, stream._read_files = source.files, read
        return stream

    @classmethod
    def of(
        cls,
        rows: Iterable[Any] | Callable[[], Iterable[Any]],
        settings: SourceSettings | None = None,
        notation: Notation | None = None,
    ) -> "Stream":
        name, is_used = getattr(rows, "__name__", type(rows).__name__), False

        def read() -> Iterator[Placed]:
            nonlocal is_used
            if is_used and isinstance(rows, Iterator):
                fix = "pass the function that makes the generator, so that each epoch can start it again."
                raise SennitError("stream-used", "this generator has been read to its end.", fix, Place(name))
            is_used, folder = True, str(Path.cwd())
            for number, item in enumerate(rows if isinstance(rows, Iterable) else rows(), 1):
                yield item, Place(name, number), folder

        return cls(read, name, settings, notation)

    def head(self, count: int) -> HeldRows:
        """Returns the first rows. They are kept for the next pass, since a generator gives them only once."""
        held, rest = self._begun or ([], self._rows())
        held += islice(rest, max(0, count - len(held)))
        self._begun = (held, rest)
        return HeldRows(held[:count], self.notation)

    def placed(self) -> Iterator[Placed]:
        (held, rest), self._begun = self._begun or ([], self._rows()), None
        yield from held
        yield from rest

    def placed_in(self, files: Sequence[str]) -> Iterator[Placed]:
        """Yields the rows of some of its files."""
        assert self._read_files
        return self._kept(self._read_files(files))

    def __iter__(self) -> Iterator[Record]:
        return (as_record(item) for item, _, _ in self.placed())

    def _rows(self) -> Iterator[Placed]:
        values = None if self._has_ended else filters.SeenValues(self._condition)
        yield from self._kept(self._read(), values)
        if values is not None and not self._has_ended:
            self._has_ended = True
            for finding in filters.unmatched(self._condition, values.as_lists(), self.notation, self.name):
                announce(finding)

    def _kept(self, rows: Iterator[Placed], values: filters.SeenValues | None = None) -> Iterator[Placed]:
        """Applies `explode` and `where`, and tells `values` of each row."""
        column, reader = self.settings.explode, HeldRows([], self.notation)

        def keep(record: Record, place: Place) -> bool:
            if values is not None:
                values.add(record)
            try:
                return self._condition.passes(record, reader)
            except BadSample as bad:
                if bad.findings[0].code not in self._uncompared:
                    self._uncompared.add(bad.findings[0].code)
                    announce(filters.uncompared(bad, place))
                return False

        for item, place, folder in rows:
            try:
                records = views.exploded(as_record(item), column) if column else [as_record(item)]
            except BadSample as bad:
                yield bad, place, folder
            else:
                yield from ((record, place, folder) for record in records if keep(record, place))
