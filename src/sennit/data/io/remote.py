"""How fsspec is set up for a URL, and what its errors mean."""

import io
import posixpath
import re
import tempfile
from collections.abc import Callable
from typing import IO
from urllib.parse import quote

import fsspec
from fsspec.spec import AbstractBufferedFile

Retry = Callable[[Callable[[], bytes]], bytes]

_HTTP = re.compile(r"(https?://[^/?#]*)([^?#]*)([^#]*)", re.IGNORECASE)
# trust_env reads HTTP_PROXY, HTTPS_PROXY and NO_PROXY. A signature covers the URL as written, so it is not requoted.
_HTTP_OPTIONS = {"encoded": True, "client_kwargs": {"trust_env": True, "requote_redirect_url": False}}
_PUNCTUATION = "%/?:@!$&'()*+,;=[]{}|^`"
_ABSENT = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_DENIED_BY_S3 = ("403", "AccessDenied")
"""Not `ExpiredToken` and the like, which are no fault of one file."""


def filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns a URL's file system, and its path in it. Raises ValueError if the URL is malformed."""
    parts = _HTTP.match(url)
    if not parts:
        return fsspec.core.url_to_fs(url)
    from yarl import URL

    origin, path, query = parts.groups()
    if not URL(origin).host:
        raise ValueError("the URL has no host")
    if "/../" in path or "/./" in path:
        path = posixpath.normpath(path)
    escaped = quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", path + query), _PUNCTUATION, errors="surrogateescape")
    return fsspec.filesystem("http", **_HTTP_OPTIONS), f"{URL(origin)}{escaped}"


def status_of(error: BaseException) -> int | None:
    """Returns what the file's server answered as an HTTP status, or None if no answer came from it."""
    from aiohttp import ClientError, ClientHttpProxyError, ClientResponseError

    # fsspec reports any failure to get a file's size as "not found", with the truth as the cause.
    cause = error.__cause__ or error
    if isinstance(cause, ClientResponseError):
        return None if isinstance(cause, ClientHttpProxyError) else cause.status
    if isinstance(error, PermissionError) and hasattr(cause, "response"):
        return 403 if cause.response["Error"].get("Code") in _DENIED_BY_S3 else None
    is_absent = isinstance(error, _ABSENT)
    is_outage = isinstance(cause, ClientError | OSError) and not isinstance(cause, _ABSENT)
    return 404 if is_absent and not is_outage else None


def open_remote(system: fsspec.AbstractFileSystem, path: str, retry: Retry, block: int) -> IO[bytes]:
    """Opens a seekable file. A large one is fetched in blocks, or copied to disk if its server ignores ranges."""
    size = system.info(path).get("size")
    if size is not None and size <= block:
        return io.BytesIO(system.cat_file(path))
    if size is not None and (not _HTTP.match(path) or _serves_ranges(system, path)):
        return io.BufferedReader(_RetriedFile(system, path, size, retry, block))
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    with system.open(path, "rb", block_size=0) as remote:
        while data := remote.read(block):
            copy.write(data)
    copy.seek(0)
    return copy


def _serves_ranges(system: fsspec.AbstractFileSystem, path: str) -> bool:
    with system.open(path, "rb", cache_type="none") as file:
        try:
            file.seek(1)
            file.read(1)
        except ValueError:  # What fsspec raises when the whole file is sent instead, before it reads that.
            return False
    return True


class _RetriedFile(AbstractBufferedFile):
    """Makes a failed request again on its own, so that a long read does not start over."""

    def __init__(self, system: fsspec.AbstractFileSystem, path: str, size: int, retry: Retry, block: int) -> None:
        super().__init__(system, path, block_size=block, size=size)
        self._retry = retry

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._retry(lambda: self.fs.cat_file(self.path, start=start, end=end))
