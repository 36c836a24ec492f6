"""Answers to a question, as a score for each word of an answer vocabulary."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import cycle, islice
from typing import Annotated, Any, Literal, cast

import numpy as np
import pydantic

from sennit.config.settings import LocalPath
from sennit.data.cells import as_items, listed_items
from sennit.data.columns import as_text, comparable
from sennit.data.fields.base import Field, FieldSettings, Item
from sennit.data.fields.protocols import Survey, Tally
from sennit.data.fields.targets import vqa_scoring
from sennit.data.fields.targets.label import Names
from sennit.data.io import storage
from sennit.data.sample import Sample
from sennit.errors import BadSample, Finding, Place, SennitError, first_line, quote
from sennit.files import display

_UNKNOWN, _VOTES_IN_MMF = "<unk>", 10


class AnswersField(Field):
    """Reads the answers to a question.

    One answer scores 1. Among ten, an answer scores what predicting it would earn.
    """

    class Settings(FieldSettings):
        names: Names | None = None
        """The vocabulary. The training split's most frequent answers unless stated."""
        file: LocalPath | None = None
        """In place of `names`, a file with an answer on each line. As in MMF, <unk> goes first if it is not there."""
        targets: Literal["vqa", "mmf"] = "vqa"
        """`mmf` spells the answers as MMF's vocabulary does, repeats fewer than ten, and gives <unk> no score."""
        literal: bool = False
        """Take a cell of text as one answer, even if it looks like a printed list."""
        max_answers: Annotated[int, pydantic.Field(ge=2)] = 3129
        """The size of the vocabulary, at most."""
        min_count: Annotated[int, pydantic.Field(ge=1)] = 1
        """How often an answer must occur to be in the vocabulary."""

    settings: Settings
    modality = "label"
    threadsafe = True
    is_target = True

    @property
    def names(self) -> list[str]:
        """The classes, which are known once the field is fitted."""
        return cast(list[str], self.settings.names)

    def values(self, sample: Sample) -> list[str]:
        entries = [entry for column in self.columns() for entry in self._answers_in(sample[column])]
        texts = [as_text(entry.get("answer") if isinstance(entry, dict) else entry) for entry in entries]
        answers = [text for text in texts if text]
        if not answers:
            raise BadSample("cell-empty", f"column {quote(self.columns()[0])} holds no answer.", "add one.")
        return answers

    def _answers_in(self, cell: Any) -> list[Any]:
        is_known = isinstance(cell, str) and (self.settings.literal or (self.is_fitted and cell in self._numbers))
        if is_known:
            return [cell]
        return (
            listed_items(cell) if isinstance(cell, str) and cell.startswith("[") else as_items(cell)
        )  # "(3, 4)" is one answer.

    def needs_survey(self) -> bool:
        return self.settings.names is None and not self.settings.file

    def survey(self, samples: Iterable[Sample]) -> Survey:
        counts: Counter[str] = Counter()
        for sample in samples:
            with suppress(BadSample):
                counts.update(self._votes(sample))
        return dict(counts)

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        if self.settings.names is None and self.settings.file:
            self.settings = self.settings.changed(names=read_answers(self.settings.file))
        if self.settings.names is None:
            counts: Counter[str] = sum(map(Counter, surveys), Counter())
            frequent = sorted(counts, key=lambda answer: (-counts[answer], answer))[: self.settings.max_answers]
            names = {as_text(answer) for answer in frequent if counts[answer] >= self.settings.min_count} - {""}
            if not names:
                message = f"no answer in column {quote(self.columns()[0])} of the training split is frequent enough."
                raise SennitError("label-none", message, f"check data.fields.{self.name}.column and min_count.")
            self.settings = self.settings.changed(names=sorted(names))
        self._numbers = {comparable(name): number for number, name in enumerate(self.names)}
        self._numbers |= {name: number for number, name in enumerate(self.names)}

    def _votes(self, sample: Sample) -> list[str]:
        answers = self.values(sample)
        if self.settings.targets == "vqa":
            return vqa_scoring.canonical(answers)
        spelled = [re.sub("[,?]", "", answer.lower()).replace("'s", " 's").strip() for answer in answers]
        return list(islice(cycle(spelled), max(len(spelled), _VOTES_IN_MMF)))

    def load(self, sample: Sample) -> Item:
        answers = self._votes(sample)
        scores = np.zeros(len(self.names), np.float32)
        for answer, matches in Counter(answers).items():
            if answer in self._numbers and (answer, self.settings.targets) != (_UNKNOWN, "mmf"):
                scores[self._numbers[answer]] = vqa_scoring.score(matches, len(answers))
        return {"labels": scores}

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        scores = {self.names[n]: round(float(item["labels"][n]), 2) for n in np.flatnonzero(item["labels"])}
        return {"answers": list(dict.fromkeys(self.values(sample))), "scores": scores}

    def tally(self, sample: Sample, item: Item, tallies: Mapping[str, Tally]) -> None:
        tallies["unanswerable"].add(float(not item["labels"].any()), sample)

    def review_tallies(self, tallies: Mapping[str, Tally], split: str) -> Iterator[Finding]:
        unanswerable, key = tallies["unanswerable"], f"data.fields.{self.name}"
        if share := unanswerable.share:
            questions = f"{share:.0%} of the {split} questions that were loaded"
            message = f"{questions} have no answer in the vocabulary, and count as misses."
            fix = f"raise {key}.max_answers or lower its min_count, if the training split has these answers."
            yield Finding("answers-unknown", "warning" if share > 0.5 else "info", message, fix, *unanswerable.first)


def read_answers(path: str, with_unknown: bool = True) -> list[str]:
    """Reads a vocabulary with an answer on each line. A blank line is an answer too, since it has an output."""
    place = Place(display(path))
    try:
        names = [line.decode().strip() for line in storage.read_bytes(path).removeprefix(BOM_UTF8).splitlines()]
    except FileNotFoundError:
        raise storage.missing(path) from None
    except UnicodeDecodeError as error:
        raise SennitError("file-damaged", f"is not UTF-8: {first_line(error)}.", "save it so.", place) from error
    if len(set(names)) < len(names):
        message = f"holds {quote(Counter(names).most_common(1)[0][0])} twice."
        raise SennitError("config-value", message, "list each answer once, and remove blank lines at its end.", place)
    return [_UNKNOWN, *names] if with_unknown and _UNKNOWN not in names else names
