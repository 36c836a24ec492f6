"""The questions and annotations of VQA v2."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath

from sennit.config.settings import LocalPath
from sennit.data.columns import as_text
from sennit.data.io import storage
from sennit.data.io.media import Media
from sennit.data.sources.datasets.base import Layout, LayoutSettings, lacking, orphan, repeated_key
from sennit.data.sources.table import Guess, Row
from sennit.errors import BadSample, Finding
from sennit.files import display


def _answer_text(answer: object) -> object:
    return answer.get("answer") if isinstance(answer, dict) else answer


class VqaSource(Layout):
    """Gives a row for each question of VQA v2, with its `answers` if there is an annotations file."""

    class Settings(LayoutSettings):
        annotations: LocalPath | None = None
        """Found beside the questions by its name, unless stated."""

    settings: Settings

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
            if not lacking(item, "question_id", "answers"):
                if as_text(item.value["question_id"]) in notes:
                    yield repeated_key(item, "question_id", "only the last answers are read", partner or file)
                answers = list(map(_answer_text, item.value["answers"]))
                # Held as text: 440,000 dicts of lists would take 400 MB.
                notes[as_text(item.value["question_id"])] = (item.line, json.dumps(item.value | {"answers": answers}))
        asked: set[str] = set()
        for item in self.items(file, "questions", findings):
            if bad := lacking(item, "question_id", "image_id", "question"):
                yield bad
                continue
            record = {"image": item.value["image_id"], "text": item.value["question"], **item.value}
            question_id = as_text(record["question_id"])
            if question_id in asked:
                yield repeated_key(item, "question_id", "answers cannot be matched to both", file)
            asked.add(question_id)
            note = notes.pop(question_id, None)
            if partner and not note:
                yield orphan(f"{display(partner)} has no answers to question {record['question_id']}", item.line)
            else:
                yield Row(json.loads(note[1]) | record if note else record, item.line)
        if partner and notes:
            message, fix = f"these answers have no question in {display(file)}.", "check that the files are a pair."
            first = next(iter(notes.values()))[0]
            yield Finding("join-orphan", "warning", message, fix, display(partner), first, len(notes))
        yield from findings
