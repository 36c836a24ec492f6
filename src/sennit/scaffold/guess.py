"""Decides on the task and the fields from what the columns hold."""

import re
from collections import Counter
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from sennit.config.settings import as_list
from sennit.data.columns import Record, Template, as_text, comparable
from sennit.data.fields.targets.label import in_order
from sennit.data.sources.formats.folders import FolderSource
from sennit.errors import ConfigError, Place, listing, quote, warn
from sennit.scaffold.columns import Columns, words_in
from sennit.scaffold.media import (
    FoundMedia,
    find_media,
    has_sound,
    more_pictures,
    path_for_split,
    segment_columns,
)
from sennit.scaffold.table import Table, is_quantity
from sennit.scaffold.table_fields import TABLE_FIELDS, GuessedField, picture_settings, table_fields, target_fields

_MEDIA_SETTINGS: dict[str, dict[str, Any]] = {"video": {"frames": 4, "size": 128}, "image": {"fit": "pad"}}
_ROLE_FOLDER = re.compile(r"(jpeg)?images?|imgs?|labels?|masks?|annotations?|segmentation\w*", re.IGNORECASE)
_SUPERVISED = ("classify", "regress")
_REASONS = {"id": "an id", "constant": "always the same", "leak": "gives the target away"}
_WORDS_OF_A_SHORT_TEXT, _RARE, _ROWS_COMPARED = 45, 0.15, 200_000


class Guess:
    """Takes `label` and `task` as given, and guesses the rest. `taken` are columns that serve another purpose."""

    def __init__(self, columns: Columns, label: str | None, task: str | None, taken: list[str]) -> None:
        self._columns, self._taken = columns, taken
        self.media = media = find_media(columns)
        self._segment = segment_columns(columns) if media and media.kind != "image" else {}
        self.pictures = [media, *more_pictures(columns, media)] if media else []
        """The first media, and any further columns of pictures."""
        names = label.split(",") if label and not columns.named(label) else as_list(label)
        stated_labels = [columns.require(name.strip()) for name in names]
        stated_label = stated_labels[0] if stated_labels else None
        media_columns = [column for found in self.pictures for column in found.columns]
        taken = [*taken, *stated_labels, *media_columns, *self._segment.values()]
        answers = columns.named("answers", "answer")
        self._table = table = Table.of(columns, taken)
        self._text = text = columns.text([*taken, *as_list(answers), *table.having("date", "number")])
        self.has_tool_calls = columns.has_tool_calls()

        if not task and not stated_label:
            if columns.has_pairs():
                task = "dpo"
            elif media and text and answers:
                task = "vqa"
            elif columns.is_chat():
                task = "sft"
        self._label = stated_label
        if not stated_label and (task in _SUPERVISED or (not task and not self._has_captions())):
            self._label = columns.label(taken + as_list(text))
        if not task and self._label:
            task = "regress" if is_quantity(columns, self._label) else "classify"
        self.task = task or ("contrastive" if media else "mlm")
        target = self._label or answers
        self._targets = stated_labels or as_list(target)
        for column in (*self._targets, *as_list(text)):
            table.kinds.pop(column, None)
        if self.task in _SUPERVISED and (others := table.having("text")):
            texts = [*as_list(text), *others]
            self._text = text = texts if len(texts) > 1 else texts[0]
        self._report_verdicts()
        self._require_something_to_learn(target)

        self.fields: dict[str, GuessedField] = {}
        if self.task == "sft":
            self._add_chat(answers)
        elif self.task == "dpo":
            self.fields["pair"] = GuessedField({"max_length": 1024}, "the layout of the rows is recognised")
        elif self.task == "mlm":
            self.fields["text"] = GuessedField({"type": "sentence_pairs", "column": text, "max_length": 128}, "guess")
        else:
            if media:
                self._add_media(media)
            if text:
                self._add_text(text)
        if self.task in _SUPERVISED:
            self.fields |= table_fields(columns, table, self._targets, self.task == "regress", bool(self.inputs))
        if self.task in (*_SUPERVISED, "vqa"):
            self.fields |= target_fields(
                columns, self._targets, self.task, "" if stated_label else "guess", self.fields
            )

    @cached_property
    def is_english(self) -> bool:
        return self._columns.is_english(as_list(self._text))

    @property
    def has_short_texts(self) -> bool:
        """Tells whether nearly all fit the 64 tokens of SigLIP."""
        rows, columns = self._columns.rows, as_list(self._text)
        lengths = sorted(sum(words_in(as_text(row.get(column))) for column in columns) for row in rows)
        return lengths[int(0.9 * len(lengths))] <= _WORDS_OF_A_SHORT_TEXT

    @property
    def has_table(self) -> bool:
        return any(field.settings.get("type", name) in TABLE_FIELDS for name, field in self.fields.items())

    def has_rare_second_class(self) -> bool:
        """Tells whether there are two classes, and the one that F1 is about is rare."""
        if self.task != "classify" or len(self._targets) != 1:
            return False
        counts = Counter(map(comparable, self._columns.values(self._targets[0])))
        return len(counts) == 2 and counts[in_order(counts)[1]] < _RARE * counts.total()

    def groups_like(self, test: Columns) -> list[str]:
        """Returns the columns to group val by, if most rows of test are new questions on pictures of train."""
        if not (self.media and self._text and self.media.example and self.task in (*_SUPERVISED, "vqa")):
            return []
        if path_for_split(test, "test", self.media):  # Its pictures have a folder of their own.
            return []
        columns = self.media.columns

        def name(row: Record) -> str:
            return str([row.get(column) for column in columns])

        trained = {name(row) for _, row in islice(self._columns.source.readable(), _ROWS_COMPARED)}
        is_shared = 2 * sum(name(row) in trained for row in test.rows) > len(test.rows)
        return [*columns, *as_list(self._text)] if is_shared else []

    def why_left_out(self, column: str) -> str:
        return _REASONS.get(self._table.kinds.get(column, ""), "") if self.task in _SUPERVISED else ""

    @property
    def inputs(self) -> list[str]:
        """The names of the fields that get an encoder."""
        names = [name for name in self.fields if name in ("image", "video", "audio", "text")]
        return [name for name in names if not self.fields[name].is_left_out]

    def columns_left_out(self) -> list[str]:
        read = {*self._taken}
        if self.task == "sft" and self._columns.is_chat():
            read.update(self._columns.chat_columns())
        if self.task == "dpo":
            read.update(self._columns.chat_columns(), map(str, map(self._columns.named, ("chosen", "rejected"))))
        for field in self.fields.values():
            if not field.is_left_out:
                for key in ("path", "images", "prompt_template"):
                    read.update(name for text in as_list(field.settings.get(key)) for name in Template(text).columns)
                for key in ("column", "start", "end", "response", "images"):
                    read.update(as_list(field.settings.get(key)))
        return [column for column in self._columns.names if column not in read]

    def _has_captions(self) -> bool:
        columns = self._columns
        if not self.media or self.media.kind != "image" or columns.named("label", "labels") or len(columns.names) > 8:
            return False
        return self._text in ("text", "caption") or bool(columns.named("caption"))

    def _report_verdicts(self) -> None:
        verdict = self._columns.verdict() if self.task in ("sft", "dpo") else None
        if not verdict or len(set(map(str, self._columns.values(verdict)))) < 2:
            return
        message = (
            f"each row is one answer that {quote(verdict)} marks as good or bad, as for KTO, and so it is no pair."
        )
        place, where = Place(self._columns.source.name), f"`where: {{{verdict}: true}}`"
        if self.task == "dpo":
            fix = f"give two answers to each prompt, or train the good ones with --task sft and {where}."
            raise ConfigError("pair-missing", message, fix, place)
        warn("pair-missing", f"{message} `sft` would learn the bad ones too.", f"give the source {where}.", place)

    def _require_something_to_learn(self, target: str | None) -> None:
        columns, text = self._columns, self._text
        needs: dict[str, list[object]] = {
            "classify": [self._label, self.media or text or self._table.having(*TABLE_FIELDS)],
            "regress": [self._label, self.media or text or self._table.having(*TABLE_FIELDS)],
            "vqa": [text, target],
            "contrastive": [self.media, text],
            "mlm": [text],
            "dpo": [columns.named("chosen"), columns.named("rejected")],
        }
        if not all(needs.get(self.task, [columns.is_chat() or text])):
            message = f"the columns {listing(columns.names, 20)} do not show what `{self.task}` would learn from."
            fix = (
                'call the answers "chosen" and "rejected"'
                if self.task == "dpo"
                else "name the label with --label COLUMN"
            )
            raise ConfigError("init-unclear", message, f"{fix}, or choose another --task.")
        if self.task == "classify" and isinstance(columns.source, FolderSource):
            _require_class_folders(columns.source)

    def _add_chat(self, answers: str | None) -> None:
        media, text = self.media, self._text
        settings: dict[str, Any] = {}
        comment = "the layout of the rows is recognised"
        if not self._columns.is_chat():
            settings = {"column": text}
            if media and media.kind == "image" and isinstance(text, str):
                prompt = f"{{{text}}}" if answers else "Describe the picture in one short sentence."
                settings = {"prompt_template": prompt, "response": answers or text}
                settings["images"], comment = media.settings.get("path") or media.settings["column"], "guess"
        self.fields["chat"] = GuessedField(settings | {"max_length": 1024}, comment)

    def _add_media(self, media: FoundMedia) -> None:
        settings = media.settings | self._segment
        comment = "guess" if media.example else "guess: say where the files are, as in path: 'images/{id}.jpg'"
        if self.task in _SUPERVISED and media.kind == "image":
            has_more = bool(self._text or self._table.having(*TABLE_FIELDS))
            settings = picture_settings(self._columns, self.pictures, has_more)
        self.fields[media.kind] = GuessedField(settings | _MEDIA_SETTINGS.get(media.kind, {}), comment)
        if media.kind == "video" and self.task != "contrastive" and has_sound(media):
            self.fields["audio"] = GuessedField(media.settings | {"mels": 64}, "the clips have sound")

    def _add_text(self, text: str | list[str]) -> None:
        if self.media and self._label and isinstance(text, str) and self._columns.gives_away(text, self._label):
            comment = "left out, since it always holds the label"
            self.fields["text"] = GuessedField({"column": text}, comment, is_left_out=True)
        else:
            has_more = self.media or isinstance(text, list) or self._table.having(*TABLE_FIELDS)
            allows_empty = self.task in _SUPERVISED and has_more and self._columns.has_blanks(as_list(text))
            settings = {"column": text, "max_length": 256} | ({"allow_empty": True} if allows_empty else {})
            self.fields["text"] = GuessedField(settings, "guess")


def _require_class_folders(source: FolderSource) -> None:
    """Refuses folders that sort files by their role, as images/ beside labels/ or masks/ do."""
    folders = list(dict.fromkeys(row["label"] for _, row in source.readable() if "label" in row))
    if len(folders) > 1 and not all(_ROLE_FOLDER.fullmatch(folder) for folder in folders):
        return
    message = f"has all its files under {listing(folders)}, so its folders are no classes."
    fix = "give the table that labels the files as DATA, or put each class in a folder of its own."
    if any((Path(path) / "labels").is_dir() for path in source.paths):
        fix = f"the files in labels/ are not read, since sennit trains no detector. To classify, {fix}"
    raise ConfigError("init-unclear", message if folders else "has no folders of classes.", fix, Place(source.name))
