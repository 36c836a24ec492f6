"""The base of the fields whose content is in files."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, ClassVar, Self

from sennit.config.settings import OneOrMore, as_list
from sennit.data.cells import parse_list
from sennit.data.columns import Template
from sennit.data.fields.base import Field, FieldSettings
from sennit.data.fields.defaults import portable
from sennit.data.sample import Sample
from sennit.hashing import digest

_LONGEST_NAME = 1024


class MediaSettings(FieldSettings):
    path: OneOrMore | None = None
    """Builds the file's path from any columns, such as "images/{id}.jpg"."""


class MediaField(Field):
    """Reads files that a column names, or whose paths are built from several columns."""

    Settings: ClassVar[type[FieldSettings]] = MediaSettings
    settings: MediaSettings
    threadsafe = True

    def columns(self) -> list[str]:
        if not self.settings.path:
            return super().columns()
        return [column for path in as_list(self.settings.path) for column in Template(path).columns]

    def values(self, sample: Sample) -> list[Any]:
        """Returns a path, or the content itself, for each of a row's files."""
        if self.settings.path:
            return [Template(path).fill(sample.record) for path in as_list(self.settings.path)]
        return [value for column in self.columns() for value in _one_or_many(sample[column])]

    def file_names(self, sample: Sample) -> list[str]:
        return [name for name in map(_file_name, self.values(sample)) if name]

    @property
    def can_share_files(self) -> bool:
        return len(as_list(self.settings.path) or self.columns()) > 1

    def files(self, sample: Sample) -> list[str]:
        return [digest(portable(value)) for value in self.values(sample)]

    def variant(self, **changes: object) -> Self:
        replaced = {"path": None} if "column" in changes else {}
        return super().variant(**{**replaced, **changes})


def _one_or_many(cell: object) -> list[object]:
    values = parse_list(cell) if isinstance(cell, str) and cell.startswith(("['", '["')) else cell
    return list(values) if isinstance(values, list | tuple) and values else [cell]


def _file_name(value: object) -> str | None:
    """Returns None for media that the cell holds itself."""
    path = value.get("path") if isinstance(value, Mapping) else value
    if not isinstance(path, str | PathLike):
        return None
    name = str(path)
    return None if len(name) > _LONGEST_NAME or name.startswith("data:") else name
