"""Arrays by key on disk, for resized pixels and a frozen encoder's features.

Each writer appends to a file of its own, then names the new arrays in SQLite, so a kill leaves only unnamed bytes.
Reads are views of a mapped file, checked against a hash: a damaged array is a miss, never a wrong value.
"""

import mmap
import os
import sqlite3
import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from sennit.data import cache
from sennit.errors import Place, warn
from sennit.files import remove

_KEYS_IN_A_QUERY = 500
_ROOM_STEP = 256 << 20
_ALIGNMENT = 64


class Store:
    def __init__(self, kind: str, key: str) -> None:
        self.path = cache.root() / kind / key
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._index: sqlite3.Connection | None = None
        self._maps: dict[str, mmap.mmap] = {}
        self._segment = f"{uuid.uuid4().hex[:12]}.bin"
        self._room = 0
        self._writable = True

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.path = state["path"]
        self._start()

    def get(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        """Read-only arrays for those of `keys` that are present and whole."""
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
        """Store all or none. Without room, the work goes on uncached."""
        if not arrays or not self._writable:
            return
        with self._lock:
            try:
                self._reserve(sum(array.nbytes for array in arrays.values()))
                index, rows = self._connect(), []
                with (self.path / self._segment).open("ab") as file:
                    for key, array in arrays.items():
                        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
                        layout = " ".join(map(str, (array.dtype.str, *array.shape)))
                        check = xxhash.xxh3_64_intdigest(data) >> 1
                        rows.append((key, self._segment, file.tell(), len(data), layout, check))
                        file.write(data)
                        file.write(bytes(-len(data) % _ALIGNMENT))
                with index:
                    index.executemany("INSERT OR REPLACE INTO arrays VALUES (?, ?, ?, ?, ?, ?)", rows)
            except (OSError, sqlite3.Error) as error:
                self._writable = False
                warn(
                    "cache-full",
                    f"takes no more ({error}). The results are the same, but the rest is computed each time.",
                    "free some space, move SENNIT_CACHE, or raise SENNIT_CACHE_LIMIT.",
                    Place(str(self.path)),
                )

    def _reserve(self, size: int) -> None:
        if size > self._room:
            cache.touch(self.path)
            self._room = min(cache.trim(size + _ROOM_STEP), size + _ROOM_STEP)
            if size > self._room:
                raise OSError("the cache is at its size limit")
        self._room -= size

    def _look_up(self, keys: Sequence[str]) -> list[tuple[Any, ...]]:
        if self._process != os.getpid():
            self._start()  # A connection must not cross a fork.
        rows = []
        with self._lock:
            try:
                for start in range(0, len(keys), _KEYS_IN_A_QUERY):
                    some = keys[start : start + _KEYS_IN_A_QUERY]
                    query = f"SELECT * FROM arrays WHERE key IN ({','.join('?' * len(some))})"
                    rows += self._connect().execute(query, some).fetchall()
            except (OSError, sqlite3.OperationalError):
                self._index = None
            except sqlite3.DatabaseError:
                self._index = None
                remove(self.path)
        return rows

    def _connect(self) -> sqlite3.Connection:
        if self._index is None:
            self.path.mkdir(parents=True, exist_ok=True)
            cache.touch(self.path)
            index = sqlite3.connect(self.path / "index.sqlite", timeout=60, check_same_thread=False)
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
    """A Store in memory, for a few arrays."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}

    def get(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        return {key: self._arrays[key] for key in self.present(keys)}

    def present(self, keys: Sequence[str]) -> set[str]:
        return self._arrays.keys() & keys

    def put(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays |= arrays


@lru_cache(maxsize=4096)
def _parse_layout(layout: str) -> tuple[np.dtype, tuple[int, ...]]:
    dtype, *shape = layout.split()
    return np.dtype(dtype), tuple(map(int, shape))
