"""The folder of things that can be made again: safe to delete, to share between processes, and to kill a writer of.

An entry is a folder named by a hash of all that determines its content. Entries that were used longest ago go first
when the folder passes its limit.
"""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import platformdirs

from sennit.errors import ConfigError, Place, SennitError, note, quote
from sennit.files import PARTIAL, atomically, remove, writing
from sennit.hashing import file_digest

T = TypeVar("T")

KINDS = ("index", "survey", "tokenizer", "pixels", "features")
_DEFAULT_LIMIT = "50GB"
_MANIFEST = "manifest.json"
_LARGEST_HASHED = 64 << 20  # Larger files check each record as it is read, so that opening them stays instant.
_IN_USE_SECONDS = 3600


class Entry(NamedTuple):
    kind: str
    path: Path
    size: int
    used: float


def root() -> Path:
    return Path(os.environ.get("SENNIT_CACHE") or platformdirs.user_cache_dir("sennit")).expanduser().absolute()


def limit() -> int:
    text = os.environ.get("SENNIT_CACHE_LIMIT") or _DEFAULT_LIMIT
    match = re.fullmatch(r"(\d*\.?\d+)\s*([KMGT]?)B?", text.strip().upper())
    if not match:
        raise ConfigError("config-value", f"SENNIT_CACHE_LIMIT is {quote(text)}.", "write a size such as 200GB.")
    return int(float(match[1]) * 1000 ** " KMGT".index(match[2] or " "))


def folder(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The entry for `key`. If it is absent or damaged, one process calls `build` while the others wait."""
    path = root() / kind / key
    if not _is_whole(path):
        with _locked(path):
            if not _is_whole(path):
                if path.exists():
                    note("cache-rebuilt", "is damaged, and is being made again.", place=Place(str(path)))
                for leftover in [path, *path.parent.glob(f".{key}.*{PARTIAL}")]:
                    remove(leftover)
                with atomically(path, folder=True, durable=False) as scratch:
                    build(scratch)
                    (scratch / _MANIFEST).write_text(json.dumps(_describe(scratch)))
        trim()
    touch(path)
    return path


def value(key: str | None, compute: Callable[[], T]) -> T:
    """A JSON value, computed once. Without a key it is computed every time."""
    if key is None:
        return compute()
    path = folder("survey", key, lambda scratch: (scratch / "value.json").write_text(json.dumps(compute())))
    return json.loads((path / "value.json").read_text())


def array(key: str | None, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """As `value`, for an array, which is mapped rather than read."""
    if key is None:
        return compute()
    path = folder("survey", key, lambda scratch: np.save(scratch / "array.npy", compute()))
    return np.asarray(np.load(path / "array.npy", mmap_mode="r"))


def damaged(path: Path) -> SennitError:
    """Drop an entry that turned out damaged while in use, and return the error to raise."""
    with suppress(OSError):
        (path / _MANIFEST).unlink()
    return SennitError(
        "cache-damaged",
        "this cache entry is damaged, and has been dropped. Your own files are not affected.",
        "run the same command again.",
        Place(str(path)),
    )


def touch(path: Path) -> None:
    with suppress(OSError):  # A cache that someone else filled may be read-only.
        os.utime(path)


def entries() -> list[Entry]:
    """Every entry, the one used longest ago first."""
    found = []
    for kind in KINDS:
        for path in (root() / kind).glob("*/"):
            with suppress(OSError):  # Another process may be removing it.
                size = sum(file.stat().st_size for file in os.scandir(path))
                found.append(Entry(kind, path, size, path.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def trim(wanted: int = 0) -> int:
    """Remove old entries until `wanted` more bytes fit under the limit, and return the room that is left."""
    present = entries()
    room = limit() - sum(entry.size for entry in present)
    for entry in present:
        if room >= wanted or time.time() - entry.used < _IN_USE_SECONDS:
            break
        remove(entry.path)
        room += entry.size
    return room


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    from filelock import FileLock

    lock = FileLock(root() / "locks" / f"{path.name}.lock")
    with writing(root(), "set SENNIT_CACHE to a folder that you may write to, with space in it."):
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _describe(path: Path) -> dict[str, Any]:
    sizes = {file: file.stat().st_size for file in path.iterdir() if file.name != _MANIFEST and file.is_file()}
    return {file.name: [size, size <= _LARGEST_HASHED and file_digest(file)] for file, size in sizes.items()}


def _is_whole(path: Path) -> bool:
    try:
        return bool(json.loads((path / _MANIFEST).read_text()) == _describe(path))
    except (OSError, ValueError):
        return False
