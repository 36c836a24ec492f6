"""A store that several machines share.

SQLite relies on file locks, which network file systems often honour only within one machine. So there each machine
writes an index of its own, and reads the others without locks. A read that meets a write is a miss.
"""

import socket
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote

import psutil

from sennit.hashing import digest

Row = tuple[str, str, int, int, str, int]
"""An array's key, segment, offset, size, layout and hash."""

_KEYS_IN_A_QUERY = 500
_NETWORK_TYPES = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "afs", "9p", "fuse.")


def index_name(folder: Path) -> str:
    """Returns the name of the index that this machine writes, for a store in `folder`."""
    return f"index-{digest(socket.gethostname())[:12]}.sqlite" if _is_on_network(folder) else "index.sqlite"


@cache
def _is_on_network(folder: Path) -> bool:
    folder = folder.resolve()
    if folder.drive.startswith("\\\\"):  # A Windows share, which is also what a mapped drive resolves to.
        return True
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))  # Of two at one place, the later hides the earlier.
    return bool(mounts) and mounts[-1].fstype.lower().startswith(_NETWORK_TYPES)


def rows_for(index: sqlite3.Connection, keys: Sequence[str]) -> list[Row]:
    rows = []
    for start in range(0, len(keys), _KEYS_IN_A_QUERY):
        some = keys[start : start + _KEYS_IN_A_QUERY]
        rows += index.execute(f"SELECT * FROM arrays WHERE key IN ({','.join('?' * len(some))})", some).fetchall()
    return rows


class OtherIndexes:
    """Reads the indexes that other machines write in a store's folder."""

    def __init__(self, written_here: Path) -> None:
        self._written_here = written_here
        self._open: dict[Path, tuple[tuple[int, int], sqlite3.Connection]] = {}

    def rows_for(self, keys: Sequence[str]) -> list[Row]:
        rows: list[Row] = []
        for file in self._written_here.parent.glob("index*.sqlite"):
            if keys and file != self._written_here:
                with suppress(OSError, sqlite3.Error):
                    rows += rows_for(self._connect(file), keys)
                found = {row[0] for row in rows}
                keys = [key for key in keys if key not in found]
        return rows

    def _connect(self, file: Path) -> sqlite3.Connection:
        status = file.stat()
        version = status.st_size, status.st_mtime_ns
        if file not in self._open or self._open[file][0] != version:
            # Any other reader that saw the writer's journal, and no lock, would roll the writer's work back.
            uri = f"file:{quote(str(file))}?immutable=1"
            self._open[file] = version, sqlite3.connect(uri, uri=True, check_same_thread=False)
        return self._open[file][1]
