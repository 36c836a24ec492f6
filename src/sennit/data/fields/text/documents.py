"""Keeps the sentences or pieces of long documents, so that each is split once and not once for each of its samples.

Shuffled samples come back to every document all through an epoch, so the parts of a whole corpus must stay at hand.
They go into a temporary SQLite database, which holds 2 MB in memory and vanishes with its process.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterable

import xxhash

from sennit.errors import SennitError, first_line

LONG = 4096
"""Characters. A shorter document is quicker to split again."""
_MOST_BYTES = 4 << 30
"""With this much on disk, the database starts afresh."""


class _Database:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._connection = sqlite3.connect("", check_same_thread=False)
        self._connection.executescript(
            "CREATE TABLE parts (document INTEGER, number INTEGER, digest BLOB, content BLOB);"
            "CREATE INDEX by_number ON parts (document, number);"
            "CREATE INDEX by_digest ON parts (document, digest);"
        )
        self._documents: dict[str, int] = {}
        self._bytes = 0

    def __contains__(self, key: str) -> bool:
        return key in self._documents

    def select(self, document: "Parts", query: str, *values: int | bytes) -> tuple[int | bytes | None, ...] | None:
        """Returns the first row that `query` finds. Its first parameter is the document's number."""
        parts = None if document.key in self._documents else list(document.split())  # Other threads need not wait.
        with self._lock:
            try:
                if document.key not in self._documents:
                    self._add(document.key, parts or list(document.split()))
                return self._connection.execute(query, (self._documents[document.key], *values)).fetchone()
            except sqlite3.OperationalError as error:
                message = f"the parts of long documents cannot be kept in a temporary file: {first_line(error)}."
                raise SennitError("write-failed", message, "set TMPDIR to a folder with 6 GB free.") from error

    def _add(self, key: str, parts: list[bytes]) -> None:
        if self._bytes > _MOST_BYTES:
            self._connection.close()
            self._start()
        document = len(self._documents)
        rows = ((document, number, xxhash.xxh3_128_digest(part), part) for number, part in enumerate(parts))
        with self._connection:
            self._connection.executemany("INSERT INTO parts VALUES (?, ?, ?, ?)", rows)
        self._documents[key] = document
        self._bytes += sum(map(len, parts))


_databases: dict[int, _Database] = {}
"""By process id, since a connection must not cross a fork."""


def _database() -> _Database:
    process = os.getpid()
    return _databases.get(process) or _databases.setdefault(process, _Database())


def holds(key: str) -> bool:
    return key in _database()


class Parts:
    """The parts of one document. `key` names its content and how it is split, and `split` runs if they are not kept."""

    def __init__(self, key: str, split: Callable[[], Iterable[bytes]]) -> None:
        self.key, self.split = key, split

    def __len__(self) -> int:
        row = _database().select(self, "SELECT max(number) FROM parts WHERE document = ?")
        return 0 if row is None or row[0] is None else int(row[0]) + 1

    def __getitem__(self, number: int) -> bytes:
        row = _database().select(self, "SELECT content FROM parts WHERE document = ? AND number = ?", number)
        if row is None:
            raise IndexError(number)
        assert isinstance(row[0], bytes)
        return row[0]

    def __contains__(self, part: bytes) -> bool:
        query = "SELECT 1 FROM parts WHERE document = ? AND digest = ?"
        return _database().select(self, query, xxhash.xxh3_128_digest(part)) is not None


class Sentences:
    """`Parts` that are texts."""

    def __init__(self, key: str, split: Callable[[], Iterable[str]]) -> None:
        self._parts = Parts(key, lambda: map(str.encode, split()))

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, number: int) -> str:
        return self._parts[number].decode()

    def __contains__(self, sentence: str) -> bool:
        return sentence.encode() in self._parts
