"""Arrays by key on disk, for resized pixels and a frozen encoder's features.

Each writer appends to a file of its own, then names the new arrays in SQLite, so a kill leaves only unnamed bytes.
Reads are views of a mapped file, checked against a hash: a damaged array is a miss, never a wrong value.
If the cache is cleared meanwhile, a store starts again, empty.
"""

import mmap
import os
import sqlite3
import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash

from sennit.data.cache import folders, machines
from sennit.data.cache.versions import Kind
from sennit.errors import Place, warn

_ROOM_STEP = 256 << 20
_ALIGNMENT = 64
_INSERT = "INSERT OR REPLACE INTO arrays VALUES (?, ?, ?, ?, ?, ?)"


class Store:
    def __init__(self, kind: Kind, key: str) -> None:
        self.path = folders.entry_path(kind, key)
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._writable = True
        self._index_path = self.path / machines.index_name(self.path.parent)
        self._forget()

    def _forget(self) -> None:
        self._index: sqlite3.Connection | None = None
        self._index_file: int | None = None
        self._others = machines.OtherIndexes(self._index_path)
        self._maps: dict[str, mmap.mmap] = {}
        self._segment = f"{uuid.uuid4().hex[:12]}.bin"
        self._room = 0

    def __getstate__(self) -> dict[str, Path]:
        return {"path": self.path}

    def __setstate__(self, state: dict[str, Path]) -> None:
        self.path = state["path"]
        self._start()

    def get(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns read-only arrays for those of `keys` that are present and whole."""
        found = {}
        for key, segment, offset, size, layout, check in self._look_up(keys):
            with suppress(OSError, ValueError, TypeError):
                data = self._read(segment, offset, size)
                if xxhash.xxh3_64_intdigest(data) >> 1 == check:
                    dtype, shape = _parse_layout(layout)
                    found[key] = np.ndarray(shape, dtype, data)
        return found

    def present(self, keys: Sequence[str]) -> set[str]:
        return {row[0] for row in self._look_up(keys)}

    def put(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Stores all or none. Without room, the work goes on uncached."""
        if not arrays or not self._writable:
            return
        with self._held():
            for attempt in range(1, folders.ATTEMPTS + 1):
                try:
                    self._append(arrays)
                    return
                except (OSError, sqlite3.Error) as error:
                    if attempt < folders.ATTEMPTS and (isinstance(error, FileNotFoundError) or self._is_gone()):
                        self._forget()
                        continue
                    self._writable = False
                    warn(
                        "cache-full",
                        f"takes no more ({error}). The results are the same, but the rest is computed each time.",
                        "free some space, move SENNIT_CACHE, or raise SENNIT_CACHE_LIMIT.",
                        Place(str(self.path)),
                    )
                    return

    def alias(self, keys: Mapping[str, str]) -> None:
        """Makes each key a second name for the array that its value names. One that cannot be written is left out."""
        rows = {row[0]: row for row in self._look_up(list(keys.values()))} if keys and self._writable else {}
        if rows:
            with self._held(), suppress(OSError, sqlite3.Error), self._connect() as index:
                index.executemany(_INSERT, [(key, *rows[known][1:]) for key, known in keys.items() if known in rows])

    def _append(self, arrays: Mapping[str, np.ndarray]) -> None:
        index, rows = self._connect(), []
        self._reserve(sum(array.nbytes for array in arrays.values()))
        with (self.path / self._segment).open("ab") as file:
            for key, array in arrays.items():
                data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
                layout = " ".join(map(str, (array.dtype.str, *array.shape)))
                check = xxhash.xxh3_64_intdigest(data) >> 1
                rows.append((key, self._segment, file.tell(), len(data), layout, check))
                file.write(data)
                file.write(bytes(-len(data) % _ALIGNMENT))
        with index:
            index.executemany(_INSERT, rows)

    def _held(self) -> AbstractContextManager[bool]:
        if self._process != os.getpid():
            self._start()  # A connection must not cross a fork.
        return self._lock

    def _is_gone(self) -> bool:
        """Tells whether the index on disk is not the one that is open."""
        try:
            return self._index_path.stat().st_ino != self._index_file
        except OSError:
            return True

    def _reserve(self, size: int) -> None:
        if size > self._room:
            folders.touch(self.path)
            self._room = min(folders.trim(size + _ROOM_STEP), size + _ROOM_STEP)
            if size > self._room:
                raise OSError("the cache is at its size limit")
        self._room -= size

    def _look_up(self, keys: Sequence[str]) -> list[machines.Row]:
        rows = []
        with self._held():
            try:
                rows = machines.rows_for(self._connect(), keys) if keys else []
            except (OSError, sqlite3.OperationalError):
                self._index = None
            except sqlite3.DatabaseError:
                self._forget()
                folders.discard(self.path)
            found = {row[0] for row in rows}
            if missing := [key for key in keys if key not in found]:
                rows += self._others.rows_for(missing)
        return rows

    def _connect(self) -> sqlite3.Connection:
        if self._index is not None and self._is_gone():
            self._forget()
        if self._index is None:
            folders.claim(self.path)
            index = sqlite3.connect(self._index_path, timeout=60, check_same_thread=False)
            self._index_file = self._index_path.stat().st_ino
            index.execute("PRAGMA synchronous = OFF")
            index.execute(
                "CREATE TABLE IF NOT EXISTS arrays "
                "(key TEXT PRIMARY KEY, segment, offset, size, layout, hash) WITHOUT ROWID"
            )
            self._index = index
        return self._index

    def _read(self, segment: str, offset: int, size: int) -> memoryview:
        mapped = self._maps.get(segment)
        if mapped is None or len(mapped) < offset + size:
            with (self.path / segment).open("rb") as file:
                mapped = self._maps[segment] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(mapped)[offset : offset + size]


class HeldStore:
    """Holds a few arrays in memory, with the methods of a Store."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}

    def get(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        return {key: self._arrays[key] for key in self.present(keys)}

    def present(self, keys: Sequence[str]) -> set[str]:
        return self._arrays.keys() & keys

    def put(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays |= arrays

    def alias(self, keys: Mapping[str, str]) -> None:
        self._arrays |= {key: self._arrays[known] for key, known in keys.items() if known in self._arrays}


@lru_cache(maxsize=4096)
def _parse_layout(layout: str) -> tuple[np.dtype, tuple[int, ...]]:
    dtype, *shape = layout.split()
    return np.dtype(dtype), tuple(map(int, shape))
