"""What the columns of some rows are: pictures, clips, text or labels."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from sennit.data.cells import as_items
from sennit.data.columns import Record, Template, advice, as_text, comparable, match
from sennit.data.fields.chat import conversations
from sennit.data.io.embedded import embedded_kind
from sennit.data.io.media import Media
from sennit.data.sources.base import Source
from sennit.data.sources.files import MEDIA
from sennit.data.sources.listing import extension
from sennit.doctor.rows import spread
from sennit.errors import BadSample, ConfigError, listing, quote

_ROWS, _PROBED, _CHATS_PROBED, _FOLDERS = 400, 8, 50, 60
_TEXT_NAMES = ("text", "question", "caption", "sentence", "title", "description")
_LABEL_NAMES = ("label", "labels", "class", "target", "category", "sentiment")
_PAIRS = (("premise", "hypothesis"), ("sentence1", "sentence2"), ("question1", "question2"), ("text1", "text2"))


@dataclass
class FoundMedia:
    kind: str
    settings: dict[str, str]
    example: Media | None


class Columns:
    def __init__(self, source: Source) -> None:
        self.source, self.rows = source, []
        self._numbers: list[int] = []
        for row in spread(len(source), _ROWS).tolist():
            with suppress(BadSample):
                self.rows.append(source[row])
                self._numbers.append(row)
        self.names = list(dict.fromkeys(str(name) for row in self.rows for name in row))

    def named(self, *wanted: str) -> str | None:
        return next((found for name in wanted if (found := match(name, self.names))), None)

    def require(self, column: str) -> str:
        if found := self.named(column):
            return found
        raise ConfigError(
            "column-missing", f"--label is {quote(column)}, which is no column.", advice(column, self.names)
        )

    def values(self, column: str) -> list[Any]:
        return [row[column] for row in self.rows if row.get(column) not in (None, "")]

    def is_chat(self) -> bool:
        def has_answer(row: Record) -> bool:
            with suppress(BadSample):
                return any(message["role"] == "assistant" for message in conversations.recognise(row) or ())
            return False

        return 2 * sum(map(has_answer, self.rows)) > len(self.rows)

    def chat_columns(self) -> list[str]:
        """The columns without which a row is another conversation, and those that hold its images."""

        def conversation(row: Record) -> Any:
            with suppress(BadSample):
                return conversations.recognise(row)

        return [
            column
            for column in self.names
            if column in ("image", "images")
            or any(
                conversation(row) != conversation({name: cell for name, cell in row.items() if name != column})
                for row in self.rows[:_CHATS_PROBED]
            )
        ]

    def media(self) -> FoundMedia | None:
        ordered = sorted(self.names, key=lambda name: name not in ("image", "video", "audio"))
        for column in ordered:
            first = next(iter(self.values(column)), None)
            if isinstance(first, bytes | Media) or (isinstance(first, dict) and "bytes" in first):
                return FoundMedia(
                    column if column in ("video", "audio") else "image", {"column": column}, Media.of(first, "")
                )
            if isinstance(first, str) and (kind := embedded_kind(first)):
                return FoundMedia(kind, {"column": column}, Media.of(first, ""))
            if isinstance(first, dict) and {"array", "sampling_rate"} <= first.keys():
                return FoundMedia("audio", {"column": column}, Media(data=b""))
            if (files := as_items(first)) and files != [first] and extension(str(files[0])) in MEDIA:
                return FoundMedia(MEDIA[extension(files[0])], {"column": column}, None)
        named = [
            c
            for c in ordered
            if isinstance(v := next(iter(self.values(c)), None), str) and extension(v.strip()) in MEDIA
        ]
        folders = list(self._folders())
        templates = [f"{folder}{{{column}}}" for column in named for folder in folders]
        templates += [
            f"{folder}{{{column}}}{suffix}"
            for folder in folders
            for suffix in self._suffixes(folder)
            for column in ordered
        ]
        for template in templates:
            if example := self._finds(template):
                column = Template(template).columns[0]
                settings = {"column": column} if template == f"{{{column}}}" else {"path": template}
                return FoundMedia(MEDIA[extension(example.location)], settings, example)
        return (
            FoundMedia(MEDIA[extension(self.values(named[0])[0].strip())], {"column": named[0]}, None)
            if named
            else None
        )

    def _folders(self) -> list[str]:
        """Where media may be: beside or beneath the table, and as MMF has it, beside the table's folder."""
        base = Path(self.source.folder(0))
        if not base.is_dir():
            return [""]
        patterns = ["*/", "*/*/", "../images/", "../images/*/"]
        if base.name == "annotations":
            patterns += ["../*/", "../*/*/"]
        near = [folder for pattern in patterns for folder in sorted(islice(base.glob(pattern), _FOLDERS))]
        names = [f"{folder.relative_to(base).as_posix()}/" for folder in near]
        return list(dict.fromkeys(["", *names, "../"]))

    def _suffixes(self, folder: str) -> list[str]:
        path = Path(self.source.folder(0)) / folder
        files = islice(path.iterdir(), 50) if path.is_dir() else ()
        return list(dict.fromkeys(file.suffix for file in files if extension(file.name) in MEDIA))

    def _finds(self, template: str) -> Media | None:
        found = []
        for number, row in islice(zip(self._numbers, self.rows, strict=True), _PROBED):
            with suppress(BadSample):
                found.append(Media(Media.of(Template(template).fill(row), self.source.folder(number)).resolved()))
        is_distinct = len(set(found)) > 1 or "." not in template.rpartition("}")[2] or len(self.rows) == 1
        return found[0] if 2 * len(found) > min(_PROBED, len(self.rows)) and is_distinct else None

    def text(self, taken: list[str]) -> str | list[str] | None:
        for pair in _PAIRS:
            if len(both := [found for name in pair if (found := self.named(name))]) == 2:
                return both
        lengths = {}
        for column in self.names:
            texts = [value[0] if isinstance(value, list) and value else value for value in self.values(column)]
            if column not in taken and texts and all(isinstance(text, str) for text in texts):
                lengths[column] = sum(
                    len(re.findall(r"[\u3040-\u9fff]|[^\s]+?(?=\s|$|[\u3040-\u9fff])", t[:2000])) for t in texts
                ) / len(texts)
        usual = next((found for name in _TEXT_NAMES if (found := match(name, lengths))), None)
        return usual or max(
            (column for column in lengths if lengths[column] >= 2.5), key=lengths.__getitem__, default=None
        )

    def label(self, taken: list[str]) -> str | None:
        if found := self.named(*_LABEL_NAMES, *self.source.notation.class_names):
            return found
        candidates = []
        for column in self.names:
            values = [
                as_text(value) for value in self.values(column) if not isinstance(value, dict | list | bytes | Media)
            ]
            is_id = re.search(r"(^|_)(q?id|key|split)_*$|[a-z]Id$", column)
            if column not in taken and not is_id and 2 <= len(Counter(values)) <= max(2, len(values) / 3):
                candidates.append(column)
        if len(candidates) > 1:
            message = f"the label could be any of {listing(candidates, 20)}."
            raise ConfigError(
                "init-unclear", message, "say which with --label COLUMN, or learn without one with --task."
            )
        return candidates[0] if candidates else None

    def gives_away(self, text: str, label: str) -> bool:
        pairs = [(comparable(row.get(label)), comparable(row.get(text)).split()) for row in self.rows]
        return sum(own in words for own, words in pairs) > 0.98 * len(pairs)

    def is_mostly_latin(self, columns: list[str]) -> bool:
        text = "".join(str(value)[:300] for column in columns for value in self.values(column))
        return len(text.encode("ascii", "ignore")) > 0.97 * len(text)
