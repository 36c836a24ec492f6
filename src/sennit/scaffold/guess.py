"""Decides on the task and the fields from what the columns hold."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sennit.config.settings import as_list
from sennit.data.columns import Template
from sennit.data.sources.formats.folders import FolderSource
from sennit.errors import ConfigError, Place, listing, quote, warn
from sennit.scaffold.columns import Columns
from sennit.scaffold.media import FoundMedia, find_media, has_sound, segment_columns

_MEDIA_SETTINGS: dict[str, dict[str, Any]] = {"video": {"frames": 4, "size": 128}, "image": {"fit": "pad"}}
_ROLE_FOLDER = re.compile(r"(jpeg)?images?|imgs?|labels?|masks?|annotations?|segmentation\w*", re.IGNORECASE)


@dataclass
class GuessedField:
    settings: dict[str, Any]
    comment: str
    is_left_out: bool = False


class Guess:
    """Takes `label` and `task` as given, and guesses the rest. `taken` are columns that serve another purpose."""

    def __init__(self, columns: Columns, label: str | None, task: str | None, taken: list[str]) -> None:
        self._columns, self._taken = columns, taken
        self.media = media = find_media(columns)
        self._segment = segment_columns(columns) if media and media.kind != "image" else {}
        stated_label = columns.require(label) if label else None
        taken = [*taken, *as_list(stated_label), *(media.columns if media else ()), *self._segment.values()]
        answers = columns.named("answers", "answer")
        self._text = text = columns.text(taken + as_list(answers))
        self.has_tool_calls = columns.has_tool_calls()
        self.is_latin = columns.is_mostly_latin(as_list(text))

        if not task and not stated_label:
            if columns.has_pairs():
                task = "dpo"
            elif media and text and answers:
                task = "vqa"
            elif columns.is_chat():
                task = "sft"
        self._label = stated_label
        if not stated_label and (task == "classify" or (not task and not self._has_captions())):
            self._label = columns.label(taken + as_list(text))
        self.task = task or ("classify" if self._label else "contrastive" if media else "mlm")
        target = self._label or answers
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
        if self.task in ("classify", "vqa"):
            name = "label" if self.task == "classify" else "answers"
            self.fields[name] = GuessedField({"column": target}, "" if stated_label else "guess")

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
                    read.update(Template(field.settings.get(key, "")).columns)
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
            "classify": [self._label, self.media or text],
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
        self.fields[media.kind] = GuessedField(settings | _MEDIA_SETTINGS.get(media.kind, {}), comment)
        if media.kind == "video" and self.task != "contrastive" and has_sound(media):
            self.fields["audio"] = GuessedField(media.settings | {"mels": 64}, "the clips have sound")

    def _add_text(self, text: str | list[str]) -> None:
        if self.media and self._label and isinstance(text, str) and self._columns.gives_away(text, self._label):
            comment = "left out, since it always holds the label"
            self.fields["text"] = GuessedField({"column": text}, comment, is_left_out=True)
        else:
            self.fields["text"] = GuessedField({"column": text, "max_length": 256}, "guess")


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
