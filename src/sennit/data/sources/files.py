"""Sources that parse files. They do so once: after that, rows come from the mapped index."""

import re
import uuid
from collections.abc import Iterator
from functools import cached_property

from sennit.config.settings import as_list
from sennit.data import cache
from sennit.data.columns import Record
from sennit.data.io import storage
from sennit.data.sources import listing, table
from sennit.data.sources.base import Source, SourceSettings
from sennit.data.sources.table import Guess, Row, Table
from sennit.errors import BadSample, ConfigError, Finding, Place, SennitError
from sennit.files import display
from sennit.hashing import code_digest, digest
from sennit.progress import Progress

MEDIA = {
    **dict.fromkeys(["jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "ppm"], "image"),
    **dict.fromkeys(["mp4", "m4v", "mov", "avi", "mkv", "webm", "mpg", "mpeg"], "video"),
    **dict.fromkeys(["wav", "mp3", "flac", "ogg", "opus", "m4a"], "audio"),
}
TABLES = ("csv", "tsv", "json", "jsonl", "ndjson", "parquet", "pq", "arrow", "feather", "xlsx", "tar", "tgz")
_NAMED_BY_ROWS = (*MEDIA, "npy", "h5", "hdf5", "mdb", "heic", "heif")
_PAPERWORK = re.compile(
    r"[/\\]((readme|licen[cs]e|copying|notice|citation|changelog|dataset_infos?|\w+sums|_success)\b[^/\\]*"
    r"|[^/\\]*(\.(md|rst|pdf|html|ya?ml|toml|py|sh|ipynb|log|md5|sha\d+|crc|idx)|_stats\.json))$",
    re.IGNORECASE,
)
_PROGRESS_EVERY = 4096


class FileSource(Source):
    """Reads files of one format. A subclass gives `parse`, and gets globs, URLs, the index, places and streaming."""

    threadsafe = True
    must_stream = False
    """Whether these files cannot be indexed."""

    def __init__(self, settings: SourceSettings) -> None:
        super().__init__(settings)
        if not settings.path:
            raise ConfigError("config-required", f"the {settings.type} source has no path.", "add `path: FILE`.")
        named = listing.expand(as_list(settings.path))
        self.paths = named.paths
        self._folders = {path: listing.walk(path) for path in self.paths if storage.is_folder(path)}
        self.files = self.find_files()
        passed_over = [finding for folder in self._folders.values() for finding in folder.findings]
        repeated = listing.repeated(self.files) if len(self.paths) > 1 else []
        self.file_findings = [*named.findings, *passed_over, *self._unread(), *repeated]
        """What was offered and is not read, or is read twice."""
        if not self.files:
            fix = "check the path, and the source's `type`."
            empty = Finding("source-empty", "error", f"holds no {settings.type} files.", fix, self.name)
            raise SennitError.of([empty, *self.file_findings])

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the index. Another process opens it itself, and so makes it again if the cache was cleared."""
        return {name: value for name, value in vars(self).items() if name not in ("table", "_folders")}

    def parse(self, file: str) -> Iterator[Row | Record | Finding | Guess]:
        """Yields a record for each row, or a Row to give its line or mark it bad. A Finding is shown to the user."""
        raise NotImplementedError

    def accepts(self, file: str) -> bool:
        """Tells whether to read a file that was found in a folder."""
        return True

    def also_reads(self) -> list[str]:
        """Lists other files that the records depend on."""
        return []

    def offered(self, path: str) -> list[str]:
        """Lists the files in one of `paths`."""
        return self._folders[path].paths if path in self._folders else [path]

    def find_files(self) -> list[str]:
        """Lists the files to read, in order."""
        return [file for path in self.paths for file in self.offered(path) if file == path or self.accepts(file)]

    def is_aside(self, file: str) -> bool:
        """Tells whether a file that is not read is plainly no data, as a readme is."""
        return bool(_PAPERWORK.search(file))

    def unread_findings(self, files: list[str]) -> list[Finding]:
        """Returns what to say of files that may be data, and are not read."""
        files = [file for file in files if listing.extension(file) not in _NAMED_BY_ROWS]
        fix = "if it holds rows, list it as a source of its own. If not, name the files to read with a glob."
        return listing.unread(files, "warning", f"this source reads {self.settings.type} files", fix)

    def _unread(self) -> list[Finding]:
        read = {*self.files, *self.also_reads()}
        left = [file for path in self.paths for file in self.offered(path) if file not in read]
        aside = [file for file in left if self.is_aside(file)]
        others = [file for file in left if not self.is_aside(file)]
        return [
            *self.unread_findings(others),
            *listing.unread(aside, "info", "it does not look like data", code="files-aside"),
        ]

    def rows(self, file: str) -> Iterator[Row | Finding]:
        return (row for row in self._parsed(file) if not isinstance(row, Guess))

    def _parsed(self, file: str) -> Iterator[Row | Finding | Guess]:
        try:
            for count, row in enumerate(self.parse(file), 1):
                yield row if isinstance(row, Row | Finding | Guess) else Row(row, count)
        except FileNotFoundError as error:
            raise storage.missing(error.filename or str(error)) from error
        except OSError as error:
            raise storage.unreadable(file, error) from error

    @cached_property
    def table(self) -> Table:
        return cache.opened("index", self._index_key, lambda folder: table.write(folder, self._numbered_rows()), Table)

    @cached_property
    def _index_key(self) -> str:
        try:
            stamps = [(file, storage.stamp(file)) for file in (*self.files, *self.also_reads())]
        except FileNotFoundError as error:
            raise storage.missing(str(error)) from error
        format_settings = self.settings.model_dump(exclude=set(SourceSettings.model_fields))
        code = code_digest(type(self)) or uuid.uuid4().hex
        return digest(code, format_settings, self.paths, stamps)

    def _numbered_rows(self) -> Iterator[tuple[int, Row | Finding | Guess]]:
        count = 0
        with Progress(f"Indexing {self.name}") as progress:
            for number, file in enumerate(self.files):
                for row in self._parsed(file):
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
        return [*self.file_findings, *self.table.findings, *listing.without_rows(self._files_without_rows())]

    def _files_without_rows(self) -> list[str]:
        """Lists them only where other files have rows, since a source without any is an error of its own."""
        starts = self.table.file_starts
        if len(starts) in (0, len(self.files)):
            return []
        with_rows = {self.table.origin(int(start))[0] for start in starts}
        return [file for number, file in enumerate(self.files) if number not in with_rows]

    def guessed_settings(self) -> dict[str, str | int]:
        """Returns the settings that were told from the content, where all files agree on an unusual answer."""
        answers: dict[str, list[str | int | None]] = {}
        for setting, value in self.table.guesses:
            answers.setdefault(setting, []).append(value)
        return {setting: values[0] for setting, values in answers.items() if len(values) == 1 and values[0]}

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
        """Returns where the relative media paths of a file's rows start."""
        return storage.parent(file)
