"""Where cache entries lie, and how they are listed and removed.

Entries that were used longest ago go first when the folder passes its limit. The folder may hold a user's files too,
so only what is provably an entry is counted or removed.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import platformdirs

from sennit.data.cache.versions import KINDS, Kind, versioned
from sennit.errors import ConfigError, Place, SennitError, quote
from sennit.files import remove, scratch_for, scratch_target, writing

if TYPE_CHECKING:
    from filelock import BaseFileLock

MANIFEST = "manifest.json"
ATTEMPTS = 20
"""How often an entry is made again if it is removed meanwhile."""
UNWRITABLE = "set SENNIT_CACHE to a folder that you may write to, with space in it."
_DEFAULT_LIMIT = "50GB"
_MARKER = ".sennit-entry"
"""In an entry that grows. One that is built once is known by its manifest."""
_KEY = re.compile(r"[0-9a-f]{32}")
_STORE_SCHEMA = b"CREATE TABLE arrays (key TEXT PRIMARY KEY, segment, offset, size, layout, hash)"
_HEAD_BYTES = 1 << 16
_IN_USE_SECONDS = 3600


class Entry(NamedTuple):
    kind: Kind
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


def entry_path(kind: Kind, key: str) -> Path:
    """Returns the folder of the entry for `key`, which need not exist."""
    return root() / kind / versioned(kind, key)


def claim(path: Path) -> None:
    """Makes the folder of an entry that grows, and marks it as sennit's."""
    path.mkdir(parents=True, exist_ok=True)
    if not (path / _MARKER).exists():
        with suppress(PermissionError):  # A cache that someone else filled may be read-only.
            (path / _MARKER).touch()
    touch(path)


def sheets() -> Path:
    """Returns the entry for pictures that are only to be looked at."""
    return entry_path("sheet", "show")


def last_sheet() -> Path:
    """Returns where `show` draws its pictures, unless it is given a file."""
    with writing(root(), UNWRITABLE):
        claim(sheets())
    return sheets() / "last-step.png"


def damaged(path: Path) -> SennitError:
    """Drops an entry that turned out damaged while in use, and returns the error to raise."""
    discard(path)
    return SennitError(
        "cache-damaged",
        "this cache entry is damaged, and has been dropped. Your own files are not affected.",
        "run the same command again.",
        Place(str(path)),
    )


def discard(path: Path) -> None:
    """Removes an entry. It is renamed first, so that nobody finds half of it."""
    with suppress(OSError):  # It has gone already, or the system keeps files that are open.
        remove(path.rename(scratch_for(path)))


def touch(path: Path) -> None:
    with suppress(OSError):  # A cache that someone else filled may be read-only.
        os.utime(path)


def entries() -> list[Entry]:
    """Lists every entry, the one used longest ago first."""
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
    if (path / MANIFEST).is_file():
        return _is_manifest(path / MANIFEST)
    with (path / "index.sqlite").open("rb") as index:  # The stores of release 0.1 have no marker.
        return _STORE_SCHEMA in index.read(_HEAD_BYTES)


def _is_manifest(file: Path) -> bool:
    """Tells whether a file has the form of an entry's manifest."""
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    described = rb'"[^"]+": \[\d+, (false|"[0-9a-f]{32}")\]'
    return re.fullmatch(rb"\{%b(, %b)*\}" % (described, described), head) is not None


def clear() -> None:
    """Removes every entry, and what killed writers have left. What another process is building stays."""
    from filelock import Timeout

    for entry in entries():
        discard(entry.path)
    for kind in KINDS:
        for key in {scratch_target(path) for path in (root() / kind).glob(".*")}:
            if key and _KEY.fullmatch(key):
                with suppress(Timeout, OSError), lock_for(key).acquire(timeout=0):
                    remove_leftovers(root() / kind / key)


def remove_leftovers(path: Path) -> None:
    for leftover in path.parent.glob(f".{path.name}.*"):
        if scratch_target(leftover) == path.name:
            remove(leftover)


def trim(wanted: int = 0) -> int:
    """Removes old entries until `wanted` more bytes fit under the limit, and returns the room that is left."""
    present = entries()
    room = limit() - sum(entry.size for entry in present)
    for entry in present:
        if room >= wanted or time.time() - entry.used < _IN_USE_SECONDS:
            break
        discard(entry.path)
        room += entry.size
    return room


def lock_for(key: str) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(root() / "locks" / f"{key}.lock")
