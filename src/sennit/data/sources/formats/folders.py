"""Data without a table: plain text, a folder for each class, and media with caption files beside them."""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import islice, takewhile
from typing import Annotated, Literal

from pydantic import BeforeValidator

from sennit.config.settings import as_list
from sennit.data.io import storage
from sennit.data.io import text as text_io
from sennit.data.sources import listing
from sennit.data.sources.files import MEDIA, TABLES, FileSource
from sennit.data.sources.formats import decoding
from sennit.data.sources.listing import extension
from sennit.data.sources.table import Guess, Row
from sennit.errors import BadSample, Finding, Place, SennitError, plural
from sennit.files import display

_TEXT = ("txt", "text", "md", "caption")
_SNIFFED_LINES = 1000
_FEW_PARAGRAPHS = 4
_SHORT_PARAGRAPH, _LONG_PARAGRAPH = 5, 100


def _whole_text(file: str, encoding: str | None) -> tuple[str | BadSample, list[Finding | Guess]]:
    try:
        with decoding.open_text(file, encoding) as (stream, noticed):
            text = stream.read(text_io.MAX_LINE + 1)
    except SennitError as error:
        if error.findings[0].code != "encoding":
            raise
        return BadSample.of(error.findings), []
    if len(text) > text_io.MAX_LINE:
        raise text_io.too_long(Place(display(file)))
    return text_io.undecoded(text) or text.replace("\r\n", "\n").strip(), noticed


class TextSource(FileSource):
    """Gives a row with a `text` for each document."""

    class Settings(decoding.TextSettings):
        document: Literal["auto", "line", "paragraph", "file"] = "auto"
        """What a document is. `auto` takes blank lines as borders if they part groups of lines, else each line."""

    settings: Settings

    def accepts(self, file: str) -> bool:
        return extension(file) in _TEXT

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        if self.settings.document == "file":
            text, findings = _whole_text(file, self.settings.encoding)
            yield from findings
            yield Row(text if isinstance(text, BadSample) else {"text": text})
            return
        by_paragraph = self.settings.document == "paragraph"
        if self.settings.document == "auto":
            by_paragraph, doubts = self._has_paragraphs(file)
            yield Guess("document", "paragraph" if by_paragraph else None)
            yield from doubts
        with decoding.open_text(file, self.settings.encoding) as (stream, findings):
            yield from findings
            held: list[str] = []
            first = size = 0
            for number, line in text_io.lines(stream, file):
                if line := line.strip():
                    first, size = first if held else number, size + len(line)
                    held.append(line)
                if size > text_io.MAX_LINE:
                    raise text_io.too_long(Place(display(file), first))
                if held and not (line and by_paragraph):
                    yield _document(held, first)
                    held, size = [], 0
            if held:
                yield _document(held, first)

    def _has_paragraphs(self, file: str) -> tuple[bool, list[Finding]]:
        with decoding.open_text(file, self.settings.encoding) as (stream, _):
            filled = "".join(
                "x" if line.strip() else " " for _, line in islice(text_io.lines(stream, file), _SNIFFED_LINES)
            )
        groups, lines = len(filled.split()), filled.count("x")
        if groups < 2 or lines <= _SHORT_PARAGRAPH * groups:
            return groups > 1, []
        are_borders = groups > _FEW_PARAGRAPHS
        if are_borders and lines <= _LONG_PARAGRAPH * groups:
            return True, []
        reading = "each group" if are_borders else "each line"
        message = f"blank lines part its first {plural(lines, 'line')} into {groups} groups, and {reading} is read"
        fix = "set the source's `document` to line or paragraph."
        doubt = Finding("documents-unclear", "warning", f"{message} as a document.", fix, display(file))
        return are_borders, [doubt]


def _document(lines: list[str], line: int) -> Row:
    text = "\n".join(lines)
    return Row(text_io.undecoded(text) or {"text": text}, line)


class FolderSource(FileSource):
    """Gives a row for each file: its `image`, `video`, `audio` or `text`, and as `label` the folder that it is in.

    A text file named as a media file is that file's `text`.
    """

    class Settings(decoding.TextSettings):
        image_extensions: Annotated[list[str], BeforeValidator(as_list)] = []
        """Extensions to read as images beside the usual ones, such as heic."""

    settings: Settings

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return MEDIA | {suffix.lower().lstrip("."): "image" for suffix in self.settings.image_extensions}

    def find_files(self) -> list[str]:
        found = [file for path in self.paths for file in self.offered(path)]
        media = [file for file in found if extension(file) in self._kinds]
        texts = [file for file in found if extension(file) in _TEXT]
        stems = {file.rpartition(".")[0] for file in media}
        self._captions = {stem: file for file in texts if (stem := file.rpartition(".")[0]) in stems}
        self._stray = [file for file in texts if file.rpartition(".")[0] not in stems] if self._captions else []
        if len(media) >= len(texts) - len(self._captions):
            return media
        # Beside class folders lie lists and readmes, which are no documents. aclImdb keeps unlabelled ones in unsup.
        in_classes = [file for file in texts if self._label(file) not in (None, "unsup")]
        return in_classes if len({self._label(file) for file in in_classes}) > 1 else texts

    def also_reads(self) -> list[str]:
        return [*self._captions.values(), *self._stray]

    def is_aside(self, file: str) -> bool:
        if super().is_aside(file) or (self._label(file) == "unsup" and extension(file) in _TEXT):
            return True
        is_beside_classes = self.files and self._label(self.files[0]) and not self._label(file)
        return bool(is_beside_classes) and extension(file) not in (*self._kinds, *TABLES)

    def unread_findings(self, files: list[str]) -> list[Finding]:
        tables = [file for file in files if extension(file) in TABLES]
        others = [file for file in files if extension(file) not in TABLES]
        kind = self._kinds.get(extension(self.files[0]), "text") if self.files else "media or text"
        suffix = next((extension(file) for file in others if extension(file) not in (*self._kinds, *_TEXT, "")), "")
        fix = f"if these are images, set the source's `image_extensions: [{suffix}]`. If not, " * bool(suffix)
        fix += "move them away, or name the files to read with a glob."
        table_fix = "if it holds the labels or the captions, give that file as the source."
        return [
            *listing.unread(others, "warning", f"the rows here are the {kind} files", fix),
            *listing.unread(tables, "warning", f"the rows here are the {kind} files", table_fix, "table-unread"),
        ]

    @cached_property
    def _root(self) -> str:
        folders = [path if storage.is_folder(path) else storage.parent(path) for path in self.paths]
        levels = zip(*(folder.replace(os.sep, "/").rstrip("/").split("/") for folder in set(folders)), strict=False)
        return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))

    def _relative(self, file: str) -> str:
        return file[len(self._root) + 1 :].replace(os.sep, "/")

    def _label(self, file: str) -> str | None:
        folder, slash, _ = self._relative(file).partition("/")
        return folder if slash else None

    def folder_of(self, file: str) -> str:
        return self._root

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        name, kind = self._relative(file), self._kinds.get(extension(file))
        record = {kind or "file": name} | ({"label": label} if (label := self._label(file)) else {})
        if text_file := self._captions.get(file.rpartition(".")[0]) if kind else file:
            text, findings = _whole_text(text_file, self.settings.encoding)
            yield from findings
            yield Row(text if isinstance(text, BadSample) else record | {"text": text})
        else:
            yield Row(record)
        if self._stray and file == self.files[0]:
            message, fix = "this caption has no media file of its name.", "add the file, or remove the caption."
            yield Finding("sample-incomplete", "warning", message, fix, display(self._stray[0]), None, len(self._stray))
