"""Bytes from a disk or a URL. A file that is not there is the data's fault; any other failure is retried."""

import errno
import glob
import gzip
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from sennit.config.settings import is_url
from sennit.errors import Place, SennitError, closest, first_line
from sennit.files import display

T = TypeVar("T")

RETRY_WAITS = (0.1, 0.5, 2.0, 5.0)
"""Seconds before each new attempt."""
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.ELOOP)
_REMOTE_BLOCK = 4 << 20


def retrying(location: str, action: Callable[[], T]) -> T:
    """Raises FileNotFoundError if nothing is at `location`, and SennitError if it stays unreadable."""
    waits = iter(RETRY_WAITS)
    while True:
        try:
            return action()
        except SennitError:
            raise
        except Exception as error:
            if _is_absent(error):
                raise FileNotFoundError(location) from error
            if not isinstance(error, OSError) and not is_url(location):
                raise
            wait = None if isinstance(error, PermissionError) else next(waits, None)
            if wait is None:
                raise unreadable(location, error) from error
            time.sleep(wait)


def unreadable(location: str, error: BaseException) -> SennitError:
    return SennitError(
        "read-failed",
        f"cannot be read: {first_line(error.__cause__ or error)}. No row was left out for this.",
        "check the disk, the connection and your permissions, then run the command again; a run resumes.",
        Place(display(location)),
    )


def _is_absent(error: BaseException) -> bool:
    # fsspec reports a refused connection and a status 503 as "not found", with the truth as the cause.
    cause = error.__cause__ or error
    if hasattr(cause, "status"):
        return cause.status in (404, 410)
    if isinstance(error, FileNotFoundError):
        return isinstance(cause, FileNotFoundError) or not isinstance(cause, OSError | TimeoutError)
    return isinstance(error, OSError) and error.errno in _ABSENT


def _remote(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        fix = "check the URL, and install what reads it: `pip install s3fs` for s3://, `gcsfs` for gs://."
        raise SennitError("extra-missing", f"cannot be opened: {first_line(error)}.", fix, Place(url)) from error


def read_bytes(location: str, offset: int = 0, size: int | None = None) -> bytes:
    def read() -> bytes:
        if is_url(location):
            system, path = _remote(location)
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
    """What changes when the file does."""

    def look() -> str:
        if not is_url(location):
            status = os.stat(location)  # noqa: PTH116
            return f"{status.st_size}:{status.st_mtime_ns}"
        system, path = _remote(location)
        system.invalidate_cache(path)
        info = system.info(path)
        return ":".join(str(info.get(key)) for key in ("size", "ETag", "mtime", "LastModified", "Last-Modified"))

    return retrying(location, look)


@contextmanager
def opened(location: str, unzip: bool = True) -> Iterator[IO[bytes]]:
    """A seekable file, unzipped if it is gzipped. A remote one is fetched in blocks, each of them retried."""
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
    from sennit.data.remote import open_remote

    system, path = _remote(location)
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
        return Path(location).is_dir()
    if location.startswith("http"):
        return False
    system, path = _remote(location)
    return bool(retrying(location, lambda: system.isdir(path)))


def walk(folder: str) -> list[str]:
    """The files beneath a folder in a fixed order, without hidden ones and what file managers leave behind."""
    if is_url(folder):
        system, path = _remote(folder)
        names = [name[len(path) :].lstrip("/") for name in retrying(folder, lambda: system.find(path))]
    else:
        names = [
            f"{inside}{os.sep}{name}"[len(folder) :].lstrip(os.sep)
            for inside, _, files in os.walk(folder, followlinks=True)
            for name in files
        ]
    clutter = re.compile(r"(^|[/\\])(\.|__MACOSX|Thumbs\.db$|desktop\.ini$|~\$)")
    kept = sorted((name for name in names if not clutter.search(name)), key=lambda name: name.replace("\\", "/"))
    return [join(folder.rstrip("/"), name) for name in kept]


def expand(pattern: str) -> list[str]:
    """The files and folders that a path, a glob or a list in braces such as `{00..15}.tar` names."""
    if not is_url(pattern) and os.path.lexists(pattern):
        return [pattern]
    if re.search(r"\{[^{}]*(\.\.|,)[^{}]*\}", pattern):
        from braceexpand import braceexpand

        return [found for each in braceexpand(pattern, escape=False) for found in expand(each)]
    if not is_url(pattern):
        matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    elif "*" in pattern:
        system, path = _remote(pattern)
        matches = [system.unstrip_protocol(name) for name in sorted(retrying(pattern, lambda: system.glob(path)))]
    else:
        matches = [pattern]
    if not matches:
        raise missing(pattern)
    return matches


def missing(location: str) -> SennitError:
    folder = Path(location).parent
    near = not is_url(location) and folder.is_dir() and closest(Path(location).name, (p.name for p in folder.iterdir()))
    fix = f'did you mean "{near}"?' if near else "correct the path, or set data.root to the folder that holds the data."
    return SennitError("source-missing", "does not exist.", fix, Place(display(location)))
