"""The folder of things that can be made again: safe to delete, to share between processes, and to kill a writer of.

An entry is a folder named by a hash of all that determines its content. Entries that were used longest ago go first
when the folder passes its limit. The folder may hold a user's files too, so only what is provably an entry is counted
or removed. An entry can go at any moment: a reader must hold what it needs of it, in memory or as an open file.
"""

import errno
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import platformdirs

from sennit.errors import ConfigError, Place, SennitError, note, quote
from sennit.files import atomically, remove, scratch_for, scratch_target, writing
from sennit.hashing import digest, file_digest

if TYPE_CHECKING:
    from filelock import BaseFileLock

T = TypeVar("T")

KINDS = ("index", "survey", "tokenizer", "pixels", "features", "sheet")
_DEFAULT_LIMIT = "50GB"
_MANIFEST = "manifest.json"
_MARKER = ".sennit-entry"
"""In an entry that grows. One that is built once is known by its manifest."""
_KEY = re.compile(r"[0-9a-f]{32}")
_STORE_SCHEMA = b"CREATE TABLE arrays (key TEXT PRIMARY KEY, segment, offset, size, layout, hash)"
_HEAD_BYTES = 1 << 16
ATTEMPTS = 20
"""How often an entry is made again if it is removed meanwhile."""
_LARGEST_HASHED = 64 << 20  # Larger files check each record as it is read, so that opening them stays instant.
_IN_USE_SECONDS = 3600
_UNWRITABLE = "set SENNIT_CACHE to a folder that you may write to, with space in it."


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
    return opened(kind, key, build, lambda path: path)


def opened(kind: str, key: str, build: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    """`read` of the entry for `key`. If the cache is cleared before that is done, the entry is built again."""
    path = root() / kind / key
    for _ in range(ATTEMPTS):
        if _is_whole(path) or _built(path, build):
            touch(path)
            try:
                return read(path)
            except FileNotFoundError:
                discard(path)
    fix = "stop what keeps deleting from it, or set SENNIT_CACHE to another folder."
    raise SennitError("write-failed", "loses each entry as soon as it is made.", fix, Place(str(root())))


def _built(path: Path, build: Callable[[Path], object]) -> bool:
    """False if what was being built was removed on the way."""
    is_lost = False
    try:
        with _locked(path):
            if _is_whole(path):
                return True
            if path.exists():
                note("cache-rebuilt", "is damaged, and is being made again.", place=Place(str(path)))
                discard(path)
            _remove_leftovers(path)
            with atomically(path, folder=True, durable=False) as scratch:
                manifest = scratch / _MANIFEST
                manifest.touch()  # A writer may make the folder again, but not this file.
                try:
                    build(scratch)
                finally:
                    is_lost = not manifest.exists()
                if is_lost:
                    raise FileNotFoundError(errno.ENOENT, "removed while it was built")
                manifest.write_text(json.dumps(_describe(scratch)))
    except Exception as error:
        if is_lost or _is_race(error):
            return False
        raise
    trim()
    return True


def _is_race(error: Exception) -> bool:
    """Whether a write failed because its folder went, or because the lock did and another process got there first."""
    is_write = isinstance(error, SennitError) and error.findings[0].code == "write-failed"
    return is_write and getattr(error.__cause__, "errno", None) in (errno.ENOENT, errno.ENOTEMPTY)


def claim(path: Path) -> None:
    """Make the folder of an entry that grows, and mark it as sennit's."""
    path.mkdir(parents=True, exist_ok=True)
    if not (path / _MARKER).exists():
        with suppress(PermissionError):  # A cache that someone else filled may be read-only.
            (path / _MARKER).touch()
    touch(path)


def sheets() -> Path:
    """The entry for pictures that are only to be looked at."""
    return root() / "sheet" / digest("show")


def last_sheet() -> Path:
    """Where `show` draws its pictures, unless it is given a file."""
    with writing(root(), _UNWRITABLE):
        claim(sheets())
    return sheets() / "last-step.png"


def value(key: str | None, compute: Callable[[], T]) -> T:
    """A JSON value, computed once. Without a key it is computed every time."""
    if key is None:
        return compute()
    return opened(
        "survey",
        key,
        lambda scratch: (scratch / "value.json").write_text(json.dumps(compute())),
        lambda path: json.loads((path / "value.json").read_text()),
    )


def array(key: str | None, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """As `value`, for an array, which is mapped rather than read."""
    if key is None:
        return compute()
    return opened(
        "survey",
        key,
        lambda scratch: np.save(scratch / "array.npy", compute()),
        lambda path: np.asarray(np.load(path / "array.npy", mmap_mode="r")),
    )


def damaged(path: Path) -> SennitError:
    """Drop an entry that turned out damaged while in use, and return the error to raise."""
    discard(path)
    return SennitError(
        "cache-damaged",
        "this cache entry is damaged, and has been dropped. Your own files are not affected.",
        "run the same command again.",
        Place(str(path)),
    )


def discard(path: Path) -> None:
    """Remove an entry. It is renamed first, so that nobody finds half of it."""
    with suppress(OSError):  # It has gone already, or the system keeps files that are open.
        remove(path.rename(scratch_for(path)))


def touch(path: Path) -> None:
    with suppress(OSError):  # A cache that someone else filled may be read-only.
        os.utime(path)


def entries() -> list[Entry]:
    """Every entry, the one used longest ago first."""
    found = []
    for kind in KINDS:
        for path in (root() / kind).glob("*/"):
            with suppress(OSError):  # Another process may be removing it.
                if _is_entry(path):
                    size = sum(file.stat().st_size for file in path.iterdir())
                    found.append(Entry(kind, path, size, path.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def _is_entry(path: Path) -> bool:
    if not _KEY.fullmatch(path.name) or path.is_symlink():
        return False
    if (path / _MARKER).is_file():
        return True
    if (path / _MANIFEST).is_file():
        return _is_manifest(path / _MANIFEST)
    with (path / "index.sqlite").open("rb") as index:  # The stores of release 0.1 have no marker.
        return _STORE_SCHEMA in index.read(_HEAD_BYTES)


def _is_manifest(file: Path) -> bool:
    """Whether it has the form that `_describe` gives."""
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    described = rb'"[^"]+": \[\d+, (false|"[0-9a-f]{32}")\]'
    return re.fullmatch(rb"\{%b(, %b)*\}" % (described, described), head) is not None


def clear() -> None:
    """Remove every entry, and what killed writers have left. What another process is building stays."""
    from filelock import Timeout

    for entry in entries():
        discard(entry.path)
    for kind in KINDS:
        for key in {scratch_target(path) for path in (root() / kind).glob(".*")}:
            if key and _KEY.fullmatch(key):
                with suppress(Timeout, OSError), _lock(key).acquire(timeout=0):
                    _remove_leftovers(root() / kind / key)


def _remove_leftovers(path: Path) -> None:
    for leftover in path.parent.glob(f".{path.name}.*"):
        if scratch_target(leftover) == path.name:
            remove(leftover)


def trim(wanted: int = 0) -> int:
    """Remove old entries until `wanted` more bytes fit under the limit, and return the room that is left."""
    present = entries()
    room = limit() - sum(entry.size for entry in present)
    for entry in present:
        if room >= wanted or time.time() - entry.used < _IN_USE_SECONDS:
            break
        discard(entry.path)
        room += entry.size
    return room


def _lock(key: str) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(root() / "locks" / f"{key}.lock")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = _lock(path.name)
    with writing(root(), _UNWRITABLE):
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
