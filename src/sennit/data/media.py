"""Where a row's image, clip or feature file is, whether a path, a part of an archive or bytes in the row itself."""

import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike, fspath
from typing import IO, Any, TypeVar

import xxhash

from sennit.data import storage
from sennit.data.embedded import embedded_bytes, embedded_kind, unwrapped
from sennit.errors import BadSample, quote
from sennit.files import display

__all__ = ["Media", "embedded_kind"]

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Media:
    location: str = ""
    offset: int = 0
    size: int | None = None
    """With `offset`, the part of the file that is meant."""
    data: bytes | None = None

    @classmethod
    def of(cls, value: Any, folder: str) -> "Media":
        """From a path, a URL, bytes, base64 or a `data:` URI. A relative path starts at `folder`."""
        if isinstance(value, Mapping):  # As the datasets library stores media.
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str | PathLike):
            name = fspath(value).strip()
            if isinstance(value, str) and (data := embedded_bytes(name)) is not None:
                return cls(data=data)
            if name and "\0" not in name:
                return cls(storage.join(folder, name))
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
        if self.data is not None:
            return self.data
        return self._found(lambda location: storage.read_bytes(location, self.offset, self.size))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """For readers that seek, and so need only a part of a large file."""
        if self.data is not None or self.size is not None:
            yield io.BytesIO(self.read())
        else:
            with storage.opened(self.resolved(), unzip=False) as file:
                yield file

    def resolved(self) -> str:
        """The location, spelled as the file system spells it."""
        return self._found(lambda location: storage.stamp(location) and location)

    def name(self) -> str:
        """The same for rows that share the file. It costs no look at the disk."""
        return f"{self.location}@{self.offset}" if self.data is None else xxhash.xxh3_128_hexdigest(self.data)

    def version(self) -> str:
        """As `name`, but it changes when the file does."""
        return self.name() if self.data is not None else f"{self.name()}:{self._found(storage.stamp)}"

    def _found(self, action: Callable[[str], T]) -> T:
        try:
            return action(self.location)
        except FileNotFoundError:
            pass
        # What Windows, macOS and spreadsheets make of a name: backslashes, split accents, and 12.0 for 12.
        plain = self.location.replace("\\", "/")
        spellings = [unicodedata.normalize(form, plain) for form in ("NFC", "NFD")]
        spellings.append(re.sub(r"(?<=\d)\.0(?=\.\w+$)", "", plain))
        for spelling in dict.fromkeys(spellings):
            if spelling != self.location:
                try:
                    return action(spelling)
                except FileNotFoundError:
                    continue
        raise BadSample(
            "media-missing",
            f"{self} does not exist.",
            "a media path starts at the folder of its annotation file. Correct it, or build it with the field's "
            '`path`, such as "images/{id}.jpg".',
        )
