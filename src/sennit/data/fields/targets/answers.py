"""Answers to a question, as a score for each word of an answer vocabulary."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, cast

import numpy as np
import pydantic

from sennit.data.cells import as_items, listed_items
from sennit.data.columns import as_text, comparable
from sennit.data.fields.base import Field, FieldSettings, Item
from sennit.data.fields.protocols import Survey, Tally
from sennit.data.fields.targets import vqa_scoring
from sennit.data.fields.targets.label import Names
from sennit.data.sample import Sample
from sennit.errors import BadSample, Finding, SennitError, quote


class AnswersField(Field):
    """One answer scores 1. Among ten, an answer scores what predicting it would earn."""

    class Settings(FieldSettings):
        names: Names | None = None
        """The vocabulary. The training split's most frequent answers unless stated."""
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
        return self.settings.names is None

    def survey(self, samples: Iterable[Sample]) -> Survey:
        counts: Counter[str] = Counter()
        for sample in samples:
            with suppress(BadSample):
                counts.update(vqa_scoring.canonical(self.values(sample)))
        return dict(counts)

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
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

    def load(self, sample: Sample) -> Item:
        answers = vqa_scoring.canonical(self.values(sample))
        scores = np.zeros(len(self.names), np.float32)
        for answer, matches in Counter(answers).items():
            if answer in self._numbers:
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
