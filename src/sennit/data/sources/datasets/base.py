"""What the layouts of well-known data sets share. All name their columns image, text, label and answers."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import PurePath
from typing import ClassVar

from sennit.config.settings import LocalPath
from sennit.data.columns import Record, Template
from sennit.data.io.media import Media
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats import decoding
from sennit.data.sources.formats.json_files import walk
from sennit.data.sources.formats.json_walk import Item
from sennit.data.sources.table import Guess, Row
from sennit.errors import BadSample, ConfigError, Finding, Place, SennitError, quote
from sennit.files import display

_ROWS_PROBED = 10


class LayoutSettings(decoding.TextSettings):
    images: LocalPath | None = None
    """The folder of images. The usual places beside the annotations are tried unless it is stated."""


class Layout(FileSource):
    """Reads annotations that name their images, but do not say where they are."""

    Settings: ClassVar[type[LayoutSettings]] = LayoutSettings
    settings: LayoutSettings
    image_columns: tuple[str, ...] = ("image",)
    usual_folders: tuple[str, ...] = ("images", ".", "../images")

    def __init__(self, settings: LayoutSettings) -> None:
        super().__init__(settings)
        if settings.stream:
            message = f"{settings.type} annotations cannot be a stream, since their images are found through the index."
            raise ConfigError("config-value", message, "remove `stream`.", Place(self.name))

    def image_names(self) -> list[str]:
        """Lists templates for an image's file name, where {column} is the one that names it."""
        return ["{column}"]

    def __getitem__(self, row: int) -> Record:
        return self._with_images(super().__getitem__(row), self._template)

    def _with_images(self, record: Record, template: str) -> Record:
        paths = {}
        for column in self.image_columns:
            if record.get(column) is not None:
                paths[column] = Template(template.replace("{column", f"{{{column}")).fill(record)
        return {**record, **paths}

    @cached_property
    def _template(self) -> str:
        name = PurePath(self.files[0]).name.replace("test-dev", "test")  # Its images are among those of test.
        splits = re.findall(r"(?:train|val|test)\d{4}|train|dev|test1?", name)
        nearby = [f"{up}{inside}{split}" for split in splits for up in ("", "../") for inside in ("", "images/")]
        folders = [self.settings.images] if self.settings.images else [*self.usual_folders, *nearby]
        templates = [f"{folder}/{name}".removeprefix("./") for folder in folders for name in self.image_names()]
        for row in range(min(len(self), _ROWS_PROBED)):
            for template in templates:
                try:
                    record = self._with_images(super().__getitem__(row), template)
                    Media.of(record.get(self.image_columns[0]), self.folder(row)).resolved()
                except (BadSample, SennitError):
                    continue
                return template
        return templates[0]

    def items(self, file: str, key: str, findings: list[Finding | Guess]) -> Iterator[Item]:
        """Yields the items of one of a document's top-level lists, which must exist."""
        found = False
        for item in walk(file, self.settings.encoding, findings):
            if item.key == key and item.listed:
                found = True
                yield item
        if not found:
            fix = f"check that it is a {self.settings.type} file, or set the source's `type`."
            raise SennitError("json-layout", f"has no list {quote(key)}.", fix, Place(display(file)))


def lacking(item: Item, *keys: str) -> Row | None:
    """Returns a bad row if the item lacks one of the keys."""
    for key in keys:
        if not isinstance(item.value, dict) or key not in item.value:
            message = f"an item of {quote(item.key)} has no {quote(key)}: {quote(item.value)}."
            return Row(BadSample("column-missing", message, "add it, or remove the item."), item.line)
    return None


def orphan(what: str, line: int) -> Row:
    """Returns a bad row for an item that refers to something absent."""
    return Row(BadSample("join-orphan", f"{what}.", "add it, or remove this row."), line)


def repeated_key(item: Item, key: str, outcome: str, file: str) -> Finding:
    """Returns a warning that an item has the id of an earlier one."""
    message = f"{quote(item.key)} has the {key} {quote(item.value[key])} again, and {outcome}."
    return Finding("key-repeated", "warning", message, f"give each its own {key}.", display(file), item.line)
