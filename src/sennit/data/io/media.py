"""Where a row's image, clip or feature file is, whether a path, a part of an archive or bytes in the row itself."""

import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from os import PathLike, fspath
from typing import IO, TypeVar

import xxhash

from sennit.config.settings import is_url
from sennit.data.io import confinement, near_matches, storage
from sennit.data.io.embedded import embedded_bytes, embedded_kind, unwrapped
from sennit.errors import BadSample, quote, redacted, shortened
from sennit.files import display
from sennit.hashing import digest

__all__ = ["Media", "embedded_kind"]

T = TypeVar("T")

_LONGEST_SHOWN, _LONGEST_PATH = 200, 4096
_HASHED_AT_ONCE = 1 << 20
_PATH_FIX = (
    "a media path starts at the folder of its annotation file. Correct it, or build it with the field's `path`, "
    'such as "images/{id}.jpg". In a chat field that setting is `images`.'
)
_URL_FIX = "correct the URL, or remove the row."
_CASE_FIX = "write the name in the case that it has on disk, or rename the file."


@dataclass(frozen=True, slots=True)
class Media:
    """Names a file, a part of one, or bytes in memory, and reads it when asked."""

    location: str = ""
    offset: int = 0
    size: int | None = None
    """With `offset`, the part of the file that is meant."""
    data: bytes | None = None
    folder: str = field(default="", compare=False, repr=False)
    """Where the path started, and so where to look for the file if it is missing."""

    @classmethod
    def of(cls, value: object, folder: str) -> "Media":
        """Takes a path, a URL, bytes, base64 or a `data:` URI. A relative path starts at `folder`."""
        if isinstance(value, Mapping):  # As the datasets library stores media.
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str | PathLike):
            name = fspath(value).strip()
            if isinstance(value, str) and (data := embedded_bytes(name)) is not None:
                return cls(data=data)
            if name and "\0" not in name:
                return cls(storage.join(folder, name), folder=folder)
        elif isinstance(value, Media):
            return value
        elif isinstance(value, bytes | bytearray | memoryview):
            return cls(data=unwrapped(bytes(value)))
        raise BadSample("media-missing", f"{quote(value)} names no file.", "give the row a file, or remove it.")

    def __str__(self) -> str:
        if self.data is not None:
            return "the embedded file"
        return display(self.location) + (f" at byte {self.offset}" if self.size is not None else "")

    def read(self) -> bytes:
        """Returns the bytes. Raises BadSample if the file is missing."""
        if self.data is not None:
            return self.data
        return self._found(lambda location: storage.read_bytes(location, self.offset, self.size))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file for readers that seek, and so need only a part of a large file."""
        if self.data is not None or self.size is not None:
            yield io.BytesIO(self.read())
        else:
            with self._found(_open) as file:
                yield file

    def resolved(self) -> str:
        """Returns the location as the file system spells it. A miss is not explained, so it suits trying paths."""
        return self._found(lambda location: storage.stamp(location) and location, explain=False)

    def name(self) -> str:
        """Returns a name that is the same for rows that share the file. It costs no look at the disk."""
        return f"{self.location}@{self.offset}" if self.data is None else xxhash.xxh3_128_hexdigest(self.data)

    def version(self) -> str:
        """Returns a name that changes when the file does. Caches store it, so it spells out no URL's secret."""
        name = self.name()
        if self.data is not None:
            return name
        return f"{name if redacted(self.location) == self.location else digest(name)}:{self._found(storage.stamp)}"

    def content(self) -> str:
        """Returns a name that stays the same when the file is moved or copied. A URL is not fetched for it."""
        if self.data is not None or is_url(self.location):
            return self.version()
        return _content(self, self.version())

    def _found(self, action: Callable[[str], T], explain: bool = True) -> T:
        confinement.require_allowed(self.location)
        try:
            return action(self.location)
        except (FileNotFoundError, storage.Denied) as error:
            if isinstance(error, storage.Denied) and self.size is not None:
                raise  # The archive is denied, and with it every row in it.
            failure = error
        for spelling in self._other_spellings():
            confinement.require_allowed(spelling)
            with suppress(FileNotFoundError, storage.Denied):
                return action(spelling)
        raise self._missing(failure, explain and not confinement.current())

    def _other_spellings(self) -> list[str]:
        """Lists what Windows, macOS and spreadsheets make of a name: backslashes, split accents, and 12.0 for 12."""
        plain = self.location.replace("\\", "/")
        spellings = near_matches.spellings(plain) + near_matches.spellings(re.sub(r"(?<=\d)\.0(?=\.\w+$)", "", plain))
        return [spelling for spelling in dict.fromkeys(spellings) if spelling != self.location]

    def _missing(self, failure: FileNotFoundError | storage.Denied, explain: bool) -> BadSample:
        name = shortened(redacted(str(self)), _LONGEST_SHOWN).replace("\n", " ")
        if isinstance(failure, storage.Denied):
            finding = failure.findings[0]
            return BadSample("media-missing", f"{name} {finding.message}", finding.fix)
        cause, fix = "does not exist", _PATH_FIX
        if isinstance(failure, storage.NotFound):
            cause += f": {failure.cause}"
            if not (is_url(self.folder) and self.location.startswith(self.folder)):
                fix = _URL_FIX
        elif explain and not is_url(self.location) and len(self.location) <= _LONGEST_PATH:
            path = self.location.replace("\\", "/")
            cause, match = near_matches.explain(path, self.folder)
            if match and match.casefold() == path.casefold():
                fix = _CASE_FIX
        return BadSample("media-missing", f"{name} {cause}.", fix)


@lru_cache(maxsize=64)  # The segments of one long clip follow each other.
def _content(media: Media, version: str) -> str:
    state = xxhash.xxh3_128()
    with media.open() as file:
        while block := file.read(_HASHED_AT_ONCE):
            state.update(block)
    return state.hexdigest()


def _open(location: str) -> IO[bytes]:
    return storage.retrying(location, lambda: storage.open_seekable(location))
