"""A remote file that can seek, and whose every request is retried on its own."""

import io
import shutil
import tempfile
from collections.abc import Callable
from typing import IO, Any


def open_remote(system: Any, path: str, retry: Callable[[Callable[[], Any]], Any], block: int) -> IO[bytes]:
    size = system.info(path).get("size")
    if size and _serves_ranges(system, path):
        return io.BufferedReader(_Ranges(system, path, size, retry), block)
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    with system.open(path, "rb", block_size=0) as remote:
        shutil.copyfileobj(remote, copy)
    copy.seek(0)
    return copy


def _serves_ranges(system: Any, path: str) -> bool:
    return not path.startswith("http") or len(system.cat_file(path, start=0, end=1)) == 1


class _Ranges(io.RawIOBase):
    def __init__(self, system: Any, path: str, size: int, retry: Callable[[Callable[[], Any]], Any]) -> None:
        self._system, self._path, self._size, self._retry = system, path, size, retry
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        if end <= self._position:
            return 0
        data = self._retry(lambda: self._system.cat_file(self._path, start=self._position, end=end))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
