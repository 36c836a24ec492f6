"""Sources that parse files. They do so once: after that, rows come from the mapped index."""

import uuid
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from sennit.config.settings import as_list
from sennit.data import cache, storage
from sennit.data.columns import Record
from sennit.data.sources import table
from sennit.data.sources.base import Source, SourceSettings
from sennit.data.sources.table import Row, Table
from sennit.errors import BadSample, ConfigError, Finding, Place, SennitError
from sennit.files import display
from sennit.hashing import code_digest, digest
from sennit.progress import Progress

_PROGRESS_EVERY = 4096


class FileSource(Source):
    """A format. A subclass gives `parse`, and gets globs, URLs, the index, places and streaming."""

    threadsafe = True
    must_stream = False
    """Whether these files cannot be indexed."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        if not settings.path:
            raise ConfigError("config-required", f"the {settings.type} source has no path.", "add `path: FILE`.")
        self.paths = [found for pattern in as_list(settings.path) for found in storage.expand(pattern)]
        self.files = self.find_files()
        if not self.files:
            fix = "check the path, and the source's `type`."
            raise SennitError("source-empty", f"holds no {settings.type} files.", fix, Place(self.name))

    def parse(self, file: str) -> Iterator[Row | Record | Finding]:
        """Yield a record for each row, or a Row to give its line or mark it bad. A Finding is shown to the user."""
        raise NotImplementedError

    def accepts(self, file: str) -> bool:
        """Whether to read a file that was found in a folder."""
        return True

    def also_reads(self) -> list[str]:
        """Other files that the records depend on."""
        return []

    def find_files(self) -> list[str]:
        files: list[str] = []
        for path in self.paths:
            files += filter(self.accepts, storage.walk(path)) if storage.is_folder(path) else [path]
        return files

    def rows(self, file: str) -> Iterator[Row | Finding]:
        try:
            for count, row in enumerate(self.parse(file), 1):
                yield row if isinstance(row, Row | Finding) else Row(row, count)
        except FileNotFoundError as error:
            raise storage.missing(error.filename or str(error)) from error
        except OSError as error:
            raise storage.unreadable(file, error) from error

    @cached_property
    def table(self) -> Table:
        try:
            stamps = [(file, storage.stamp(file)) for file in (*self.files, *self.also_reads())]
        except FileNotFoundError as error:
            raise storage.missing(str(error)) from error
        own = self.settings.model_dump(exclude=set(SourceSettings.model_fields))
        code = code_digest(type(self)) or uuid.uuid4().hex
        key = digest(code, own, self.paths, stamps)
        return Table(cache.folder("index", key, lambda folder: table.write(folder, self._numbered_rows())))

    def _numbered_rows(self) -> Iterator[tuple[int, Row | Finding]]:
        count = 0
        with Progress(f"Indexing {self.name}") as progress:
            for number, file in enumerate(self.files):
                for row in self.rows(file):
                    count += 1
                    if count % _PROGRESS_EVERY == 0:
                        progress.advance(_PROGRESS_EVERY)
                    yield number, row

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> Record:
        try:
            return self.table.record(int(row), self.files)
        except BadSample as bad:
            raise BadSample.of([bad.at(self.place(row))]) from None

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self.table.content

    @property
    def findings(self) -> list[Finding]:  # type: ignore[override]
        return self.table.findings

    @property
    def bad_rows(self) -> list[int]:  # type: ignore[override]
        return self.table.bad_rows

    @property
    def name(self) -> str:
        return display(as_list(self.settings.path)[0])

    def columns(self) -> list[str]:
        return self.table.columns

    def place(self, row: int) -> Place:
        file, line = self.table.origin(int(row))
        return Place(display(self.files[file]), line)

    def folder(self, row: int) -> str:
        return self.folder_of(self.files[0 if len(self.files) == 1 else self.table.origin(int(row))[0]])

    def folder_of(self, file: str) -> str:
        """Where the relative media paths of a file's rows start."""
        return storage.parent(file)
