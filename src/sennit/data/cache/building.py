"""Cache entries that are built once, by one process, and checked against a manifest whenever they are opened."""

import errno
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from sennit.data.cache.folders import (
    ATTEMPTS,
    MANIFEST,
    UNWRITABLE,
    discard,
    entry_path,
    lock_for,
    remove_leftovers,
    root,
    touch,
    trim,
)
from sennit.data.cache.versions import Kind
from sennit.errors import Place, SennitError, note, redacted
from sennit.files import atomically, writing
from sennit.hashing import file_digest

T = TypeVar("T")

_LARGEST_HASHED = 64 << 20  # Larger files check each record as it is read, so that opening them stays instant.


def folder(kind: Kind, key: str, build: Callable[[Path], object]) -> Path:
    """Returns the entry for `key`. If it is absent or damaged, one process calls `build` while the others wait."""
    return opened(kind, key, build, lambda path: path)


def opened(kind: Kind, key: str, build: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    """Calls `read` on the entry for `key`. If the cache is cleared before that is done, the entry is built again."""
    path = entry_path(kind, key)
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
    """Builds an entry. Returns False if what was being built was removed on the way."""
    is_lost = False
    try:
        with _locked(path):
            if _is_whole(path):
                return True
            if path.exists():
                note("cache-rebuilt", "is damaged, and is being made again.", place=Place(str(path)))
                discard(path)
            remove_leftovers(path)
            with atomically(path, folder=True, durable=False) as scratch:
                manifest = scratch / MANIFEST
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
    """Tells whether a write failed because its folder went, or because another process built the entry first."""
    is_write = isinstance(error, SennitError) and error.findings[0].code == "write-failed"
    return is_write and getattr(error.__cause__, "errno", None) in (errno.ENOENT, errno.ENOTEMPTY)


def value(key: str | None, compute: Callable[[], T]) -> T:
    """Computes a JSON value once. Without a key it is computed every time."""
    if key is None:
        return compute()

    def write(scratch: Path) -> None:
        text = json.dumps(compute())
        (scratch / "value.json").touch(0o666 if redacted(text) == text else 0o600)  # It may quote a signed URL.
        (scratch / "value.json").write_text(text)

    return opened("survey", key, write, lambda path: json.loads((path / "value.json").read_text()))


def array(key: str | None, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Computes an array once, and maps it rather than reading it. Without a key it is computed every time."""
    if key is None:
        return compute()
    return opened(
        "survey",
        key,
        lambda scratch: np.save(scratch / "array.npy", compute()),
        lambda path: np.asarray(np.load(path / "array.npy", mmap_mode="r")),
    )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = lock_for(path.name)
    with writing(root(), UNWRITABLE):
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _describe(path: Path) -> dict[str, list[int | str]]:
    sizes = {file: file.stat().st_size for file in path.iterdir() if file.name != MANIFEST and file.is_file()}
    return {file.name: [size, size <= _LARGEST_HASHED and file_digest(file)] for file, size in sizes.items()}


def _is_whole(path: Path) -> bool:
    try:
        return bool(json.loads((path / MANIFEST).read_text()) == _describe(path))
    except (OSError, ValueError):
        return False
