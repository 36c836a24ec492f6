"""Bytes from a disk or a URL. A file that is absent or denied is the data's fault; any other failure is retried."""

import errno
import gzip
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

from sennit.config.settings import is_url
from sennit.data.io import near_matches, similar_names
from sennit.errors import Place, SennitError, first_line, redacted
from sennit.files import display
from sennit.hashing import file_digest

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

RETRY_WAITS = (0.1, 0.5, 2.0, 5.0)
"""Seconds before each new attempt."""
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.ELOOP)
_REMOTE_BLOCK = 4 << 20
_TABLES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather", ".xlsx", ".gz")
_LARGEST_HASHED = 4 << 20


class NotFound(FileNotFoundError):
    """Says that nothing is at a URL."""

    def __init__(self, url: str, cause: str) -> None:
        super().__init__(redacted(url))
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return NotFound, (str(self), self.cause)


class Denied(SennitError):
    """Says that one URL cannot be had, however often it is asked for, though others may."""


def retrying(location: str, action: Callable[[], T]) -> T:
    """Calls `action` until it works. Raises FileNotFoundError if nothing is there, and SennitError on giving up."""
    waits = iter(RETRY_WAITS)
    while True:
        try:
            return action()
        except SennitError:
            raise
        except Exception as error:
            wait = None if isinstance(error, PermissionError) else next(waits, None)
            if not is_url(location):
                if not isinstance(error, OSError):
                    raise
                if isinstance(error, FileNotFoundError) or error.errno in _ABSENT:
                    raise FileNotFoundError(location) from error
            # Nothing is chained to the error for a URL, since the library's own spells out its secrets.
            elif answer := _final_answer(location, error):
                raise answer from None
            if wait is None:
                raise unreadable(location, error) from (None if is_url(location) else error)
            time.sleep(wait)


def unreadable(location: str, error: BaseException) -> SennitError:
    return SennitError(
        "read-failed",
        f"cannot be read: {first_line(error.__cause__ or error)}. No row was left out for this.",
        "check the disk, the connection and your permissions, then run the command again; a run resumes.",
        Place(display(location)),
    )


def damaged(location: str, kind: str, error: Exception) -> SennitError:
    """Returns the error for a file that the reader of its format, `kind`, gave up on."""
    message = f"is not a whole {kind} file: {first_line(error)}."
    return SennitError("file-damaged", message, "save, copy or download it again.", Place(display(location)))


def _final_answer(url: str, error: Exception) -> NotFound | Denied | None:
    from sennit.data.io.remote import status_of

    status = status_of(error)
    if status not in (401, 403, 404, 410):
        return None
    answer = f"the server answered {status} {HTTPStatus(status).phrase}"
    if status in (404, 410):
        return NotFound(url, answer)
    fix = "check your credentials. A signed URL may have expired."
    return Denied("read-failed", f"cannot be read: {answer}.", fix, Place(url))


def is_http(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def filesystem_of(url: str) -> tuple["AbstractFileSystem", str]:
    from sennit.data.io.remote import filesystem

    try:
        return filesystem(url)
    except (ImportError, ValueError) as error:
        if is_http(url) and isinstance(error, ValueError):
            # The error would quote a password that holds a slash, which it takes for a port.
            message, fix = "is not a valid URL.", "correct it. In a password, write / ? # as %2F %3F %23."
            raise Denied("read-failed", message, fix, Place(url)) from None
        fix = "check the URL, and install what reads it: `pip install s3fs` for s3://, `gcsfs` for gs://."
        raise SennitError("extra-missing", f"cannot be opened: {first_line(error)}.", fix, Place(url)) from error


def read_bytes(location: str, offset: int = 0, size: int | None = None) -> bytes:
    def read() -> bytes:
        if is_url(location):
            system, path = filesystem_of(location)
            if size is None:
                return system.cat_file(path)
            data = system.cat_file(path, start=offset, end=offset + size)
            return data[offset : offset + size] if len(data) > size else data  # Some servers ignore ranges.
        with open(location, "rb", buffering=0) as file:  # noqa: PTH123 - a Path costs as much as the read
            if size is None:
                return file.read()
            file.seek(offset)
            return file.read(size)

    return retrying(location, read)


def stamp(location: str) -> str:
    """Returns what changes when the file does, even if its size and mtime are kept. Only a small table is read."""

    def look() -> str:
        if not is_url(location):
            return _local_stamp(location)
        system, path = filesystem_of(location)
        system.invalidate_cache(path)
        info = system.info(path)
        return ":".join(str(info.get(key)) for key in ("size", "ETag", "mtime", "LastModified", "Last-Modified"))

    return retrying(location, look)


def _local_stamp(path: str) -> str:
    status = os.stat(path)  # noqa: PTH116
    if path.lower().endswith(_TABLES) and status.st_size <= _LARGEST_HASHED and stat.S_ISREG(status.st_mode):
        return file_digest(Path(path))
    # No program can set ctime back. On Windows it is the time of creation, which a file that replaces another inherits,
    # so the inode stands in. Elsewhere that is left out, since FUSE mounts number their files anew each time.
    inode = status.st_ino if os.name == "nt" else 0
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{inode}"


@contextmanager
def opened(location: str, unzip: bool = True) -> Iterator[IO[bytes]]:
    """Opens a seekable file, unzipped if it is gzipped. A remote one is fetched in blocks, which are retried."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(retrying(location, lambda: open_seekable(location)))
            if unzip and is_gzip(file):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))  # type: ignore[arg-type]
            yield file
        except (EOFError, gzip.BadGzipFile, gzip.zlib.error) as error:  # type: ignore[attr-defined]
            message = f"is cut short or damaged: {first_line(error)}."
            raise SennitError(
                "file-damaged", message, "copy or download it again.", Place(display(location))
            ) from error


def is_gzip(file: IO[bytes]) -> bool:
    magic = file.read(2)
    file.seek(0)
    return magic == b"\x1f\x8b"


def open_seekable(location: str) -> IO[bytes]:
    if not is_url(location):
        return Path(location).open("rb")
    from sennit.data.io.remote import open_remote

    system, path = filesystem_of(location)
    return open_remote(system, path, lambda action: retrying(location, action), _REMOTE_BLOCK)


def parent(location: str) -> str:
    return location.split("?")[0].rpartition("/")[0] if is_url(location) else os.path.dirname(location)  # noqa: PTH120


def join(folder: str, name: str) -> str:
    if is_url(name):
        return name
    if is_url(folder) and not name.startswith("/"):
        return f"{folder}/{name.removeprefix('./')}"
    return os.path.join(folder, name)  # noqa: PTH118


def is_folder(location: str) -> bool:
    if not is_url(location):
        return os.path.isdir(location)  # noqa: PTH112 - Path raises for a name that is too long
    if is_http(location):
        return False
    system, path = filesystem_of(location)
    return bool(retrying(location, lambda: system.isdir(path)))


def remote_files(folder: str) -> list[str]:
    """Lists the names of all files beneath a URL, relative to it."""
    system, path = filesystem_of(folder)
    return [name[len(path) :].lstrip("/") for name in retrying(folder, lambda: system.find(path))]


def _is_in_another_project(match: str, location: str) -> bool:
    """Tells whether a near match for a path in the working folder lies in a folder beside that one."""
    here, folder = Path.cwd(), Path(match).absolute().parent
    is_near = folder.is_relative_to(here) or here.is_relative_to(folder)
    return Path(location).absolute().is_relative_to(here) and not is_near


def missing(location: str) -> SennitError:
    cause, fix = "does not exist", "correct the path, or set data.root to the folder that holds the data."
    if not is_url(location):
        cause, match = near_matches.explain(location)
        if match and _is_in_another_project(match, location):
            cause, match = "does not exist", None
        if match := match or similar_names.closest_beside(location):
            fix = f'did you mean "{Path(match).name if parent(match) == parent(location) else display(match)}"?'
    return SennitError("source-missing", f"{cause}.", fix, Place(display(location)))
