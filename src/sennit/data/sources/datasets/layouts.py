"""The annotation layouts of well-known data sets. All name their columns image, text, label and answers."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from typing import Any, ClassVar

from sennit.config.settings import LocalPath
from sennit.data.columns import Record, Template, as_text
from sennit.data.io import storage
from sennit.data.io.media import Media
from sennit.data.io.pickles import load_npy
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats import decoding
from sennit.data.sources.formats.json_files import JsonLinesSource, walk
from sennit.data.sources.formats.json_walk import Item
from sennit.data.sources.table import Guess, Row
from sennit.errors import BadSample, ConfigError, Finding, Place, SennitError, plural, quote
from sennit.files import display

_ROWS_PROBED = 10


class LayoutSettings(decoding.TextSettings):
    images: LocalPath | None = None
    """The folder of images. The usual places beside the annotations are tried unless it is stated."""


class Layout(FileSource):
    """Annotations that name their images, but do not say where they are."""

    Settings: ClassVar[Any] = LayoutSettings
    image_columns: tuple[str, ...] = ("image",)
    usual_folders: tuple[str, ...] = ("images", ".", "../images")

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        if settings.stream:
            message = f"{settings.type} annotations cannot be a stream, since their images are found through the index."
            raise ConfigError("config-value", message, "remove `stream`.", Place(self.name))

    def image_names(self) -> list[str]:
        """Templates for an image's file name, where {column} is the one that names it."""
        return ["{column}"]

    def __getitem__(self, row: int) -> Record:
        return self._with_images(super().__getitem__(row), self._template)

    def _with_images(self, record: Record, template: str) -> Record:
        named = [column for column in self.image_columns if record.get(column) is not None]
        return {**record, **{name: Template(template.replace("{column", f"{{{name}")).fill(record) for name in named}}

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
        found = False
        for item in walk(file, self.settings.encoding, findings):
            if item.key == key and item.listed:
                found = True
                yield item
        if not found:
            fix = f"check that it is a {self.settings.type} file, or set the source's `type`."
            raise SennitError("json-layout", f"has no list {quote(key)}.", fix, Place(display(file)))


def _lacking(item: Item, *keys: str) -> Row | None:
    for key in keys:
        if not isinstance(item.value, dict) or key not in item.value:
            message = f"an item of {quote(item.key)} has no {quote(key)}: {quote(item.value)}."
            return Row(BadSample("column-missing", message, "add it, or remove the item."), item.line)
    return None


def _orphan(what: str, line: int) -> Row:
    return Row(BadSample("join-orphan", f"{what}.", "add it, or remove this row."), line)


def _repeated(item: Item, key: str, outcome: str, file: str) -> Finding:
    message = f"{quote(item.key)} has the {key} {quote(item.value[key])} again, and {outcome}."
    return Finding("key-repeated", "warning", message, f"give each its own {key}.", display(file), item.line)


class CocoSource(Layout):
    """A row for each caption."""

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        findings: list[Finding | Guess] = []
        names: dict[str, str] = {}
        for item in self.items(file, "images", findings):
            if not _lacking(item, "id", "file_name"):
                image_id, name = as_text(item.value["id"]), item.value["file_name"]
                if names.get(image_id, name) != name:
                    yield _repeated(item, "id", f"its captions go to {quote(name)} alone", file)
                names[image_id] = name
        uncaptioned = dict(names)
        for item in self.items(file, "annotations", findings):
            if bad := _lacking(item, "image_id", "caption"):
                yield bad
            elif (name := names.get(as_text(item.value["image_id"]))) is None:
                yield _orphan(f'"images" has no id {quote(item.value["image_id"])}', item.line)
            else:
                uncaptioned.pop(as_text(item.value["image_id"]), None)
                yield Row({"image": name, "text": item.value["caption"], **item.value}, item.line)
        if uncaptioned:
            first = quote(next(iter(uncaptioned.values())))
            message = f"lists {plural(len(uncaptioned), 'image')} with no caption and so no row, such as {first}."
            yield Finding("images-uncaptioned", "info", message, "", display(file))
        yield from findings


class KarpathySource(Layout):
    """A row for each caption, with its `split` for `where`."""

    usual_folders = (*Layout.usual_folders, "..", "flickr30k-images", "Flicker8k_Dataset")

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        findings: list[Finding | Guess] = []
        for item in self.items(file, "images", findings):
            if bad := _lacking(item, "filename", "sentences"):
                yield bad
                continue
            image = "/".join(filter(None, [item.value.get("filepath"), item.value["filename"]]))
            about = {key: value for key, value in item.value.items() if key not in ("sentences", "sentids")}
            for sentence in item.value["sentences"] or [{}]:
                text = sentence.get("raw") if isinstance(sentence, dict) else sentence
                yield Row({"image": image, "text": text, **about}, item.line)
        yield from findings


class FlickrSource(Layout):
    """Lines of `name.jpg#0<TAB>caption`."""

    class Settings(LayoutSettings):
        names: LocalPath | None = None
        """A list of image names, one on each line, that makes up a split."""

    usual_folders = (*Layout.usual_folders, "Images", "Flicker8k_Dataset", "../Flicker8k_Dataset", "flickr30k-images")

    def also_reads(self) -> list[str]:
        return [self.settings.names] if self.settings.names else []

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        wanted, captioned = None, set()
        if self.settings.names:
            with decoding.open_text(self.settings.names, None) as (text, _):
                wanted = {line.strip() for line in text}
        with decoding.open_text(file, self.settings.encoding) as (text, findings):
            yield from findings
            for number, line in decoding.lines(text, file):
                if parts := re.fullmatch(r"(.+?)#\d+\t(.*)", line.strip("\r\n")):
                    if wanted is None or parts[1] in wanted:
                        captioned.add(parts[1])
                        yield Row(decoding.undecoded(line) or {"image": parts[1], "text": parts[2]}, number)
                elif line.strip():
                    fix = "write it as name.jpg#0, a tab, and the caption."
                    yield Row(BadSample("row-type", f"the line is {quote(line.strip())}.", fix), number)
        if wanted and len(self.files) == 1 and (absent := sorted(wanted - captioned - {""})):
            message, fix = f"{quote(absent[0])} has no caption in {display(file)}.", "add one, or remove the name."
            yield Finding("join-orphan", "warning", message, fix, display(self.settings.names), None, len(absent))


class VqaSource(Layout):
    """VQA v2: a row for each question, with its `answers` if there is an annotations file."""

    class Settings(LayoutSettings):
        annotations: LocalPath | None = None
        """Found beside the questions by its name, unless stated."""

    def _annotations(self, file: str) -> str | None:
        if self.settings.annotations:
            return self.settings.annotations
        folder, name = storage.parent(file), PurePath(file).name
        partner = name.replace("OpenEnded_", "").replace("questions", "annotations")
        try:
            return Media.of(partner, folder).resolved() if partner != name else None
        except BadSample:
            return None

    def also_reads(self) -> list[str]:
        return [partner for file in self.files if (partner := self._annotations(file))]

    def image_names(self) -> list[str]:
        splits = re.findall(r"(?:train|val|test)\d{4}", self.files[0].replace("-dev", ""))[-1:]
        prefixes = [f"COCO_{split}_" for split in splits or ("val2014", "train2014", "test2015")]
        return [*(f"{prefix}{{column:012d}}.jpg" for prefix in (*prefixes, "")), "{column}.jpg"]

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        findings: list[Finding | Guess] = []
        partner, notes = self._annotations(file), {}
        for item in self.items(partner, "annotations", findings) if partner else ():
            if not _lacking(item, "question_id", "answers"):
                if as_text(item.value["question_id"]) in notes:
                    yield _repeated(item, "question_id", "only the last answers are read", partner or file)
                answers = [each.get("answer") if isinstance(each, dict) else each for each in item.value["answers"]]
                # Held as text: 440,000 dicts of lists would take 400 MB.
                notes[as_text(item.value["question_id"])] = (item.line, json.dumps(item.value | {"answers": answers}))
        asked: set[str] = set()
        for item in self.items(file, "questions", findings):
            if bad := _lacking(item, "question_id", "image_id", "question"):
                yield bad
                continue
            record = {"image": item.value["image_id"], "text": item.value["question"], **item.value}
            question_id = as_text(record["question_id"])
            if question_id in asked:
                yield _repeated(item, "question_id", "answers cannot be matched to both", file)
            asked.add(question_id)
            note = notes.pop(question_id, None)
            if partner and not note:
                yield _orphan(f"{display(partner)} has no answers to question {record['question_id']}", item.line)
            else:
                yield Row(json.loads(note[1]) | record if note else record, item.line)
        if partner and notes:
            message, fix = f"these answers have no question in {display(file)}.", "check that the files are a pair."
            first = next(iter(notes.values()))[0]
            yield Finding("join-orphan", "warning", message, fix, display(partner), first, len(notes))
        yield from findings


class Nlvr2Source(Layout):
    """A sentence about `image0` and `image1`. `image` holds both."""

    image_columns = ("image0", "image1")

    def image_names(self) -> list[str]:
        return ["{column}", "{directory}/{column}"]

    def __getitem__(self, row: int) -> Record:
        record = super().__getitem__(row)
        return {**record, "image": [record["image0"], record["image1"]]}

    def columns(self) -> list[str]:
        return ["image", *super().columns()]

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        for row in JsonLinesSource.parse(self, file):  # type: ignore[arg-type]
            if not isinstance(row, Row) or isinstance(row.record, BadSample):
                yield row
            elif bad := _lacking(Item("the file", row.record, row.line or 0, "", True), "identifier", "sentence"):
                yield bad
            else:
                pair = str(row.record["identifier"]).rpartition("-")[0]
                images = {f"image{side}": f"{pair}-img{side}.png" for side in (0, 1)}
                yield Row({**images, "text": row.record["sentence"], **row.record}, row.line)


class MmfImdbSource(FileSource):
    """MMF's pickled array of dicts. `regions` is its `feature_path`."""

    def parse(self, file: str) -> Iterator[Row]:
        with storage.opened(file) as binary:
            try:
                rows = load_npy(binary)
            except BadSample as bad:
                raise SennitError.of([bad.at(Place(display(file)))]) from bad
        rows = rows.get("data", []) if isinstance(rows, dict) else rows
        if not len(rows) or not isinstance(rows[0], dict):
            fix = "give annotations as the source, and name feature files in a `regions` or `array` field."
            raise SennitError("format-unknown", "holds an array of numbers, not rows.", fix, Place(display(file)))
        for number, row in islice(enumerate(rows, 1), "image_id" not in rows[0], None):
            ours = {
                "text": ("question_str", "caption_str"),
                "answers": ("answers", "valid_answers", "all_answers"),
                "regions": ("feature_path",),
            }
            named = {name: row[key] for name, keys in ours.items() for key in reversed(keys) if key in row}
            yield Row({**row, **named}, number)
