"""Why a model gave its answer: each part of a row is hidden in turn, and the model is asked again.

That needs no gradients and no knowledge of the model, so it also works through an ensemble. It costs a pass for each
word and area, and where two parts say the same, neither seems to matter.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from sennit.api.answering import Question, Result
from sennit.api.explained_scores import Score, padded_right, score_of, score_of_answer
from sennit.api.occluding import Entry, Occluder, Occlusions
from sennit.api.reading import ListedSamples
from sennit.batch import Batch
from sennit.data.fields.base import Field, Item
from sennit.data.fields.chat.field import ChatField
from sennit.data.sample import Sample
from sennit.errors import BadSample, ConfigError, quote
from sennit.files import display
from sennit.reporting.explanation import write_explanation
from sennit.tasks.sft import Sft

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

_LARGEST_GRID = 32
_ALL_CLASSES, _GUESSES_FOR_A_MASK = 10**9, 500


@dataclass(frozen=True)
class Explain:
    """Says how predictions are explained."""

    target: str | None = None
    """The class, label field, quantity or written answer to explain. The model's own answer unless stated."""
    grid: int = 7
    """A picture is cut into this many areas along each side."""
    pictures: str | os.PathLike[str] | None = None
    """A folder that gets a picture of each explanation."""

    def __post_init__(self) -> None:
        if not isinstance(self.grid, int) or not 1 <= self.grid <= _LARGEST_GRID:
            message = f"the grid of an explanation is {quote(self.grid)}."
            raise ConfigError("config-value", message, f"give a whole number from 1 to {_LARGEST_GRID}.")


def explained(
    predictor: "Predictor", question: Question, with_top_k: Callable[[int], Question], settings: Explain
) -> Question:
    """Adds an `explanation` to each prediction. `with_top_k` gives the same question with more classes listed."""
    scoring = question
    if any(key.endswith("probabilities") for key in question.keys):
        scoring = with_top_k(_ALL_CLASSES)
    elif "masks" in question.keys:
        scoring = with_top_k(_GUESSES_FOR_A_MASK)
    explainer = _Explainer(predictor, scoring, settings)

    def predict(batch: Batch) -> list[Result]:
        pairs = zip(batch.samples, question.predict(batch), strict=True)
        return [prediction | {"explanation": explainer.explain(sample, prediction)} for sample, prediction in pairs]

    return replace(question, predict=predict, title="Explaining")


class _Explainer:
    def __init__(self, predictor: "Predictor", scoring: Question, settings: Explain) -> None:
        self._predictor, self._scoring, self._settings = predictor, scoring, settings
        self._occluder = Occluder(settings.grid)

    def explain(self, sample: Sample, prediction: Result) -> Result:
        """An `importance` is the score of the whole row, less its score without that part."""
        fields: dict[str, Field] = {name: getattr(field, "inner", field) for name, field in sample.fields.items()}
        occlusions = {name: self._occluder.of(field, sample) for name, field in fields.items()}
        whole = {name: found.whole for name, found in occlusions.items()}
        held = [(sample.record, sample.place, sample.folder)]
        samples = ListedSamples(held, {name: padded_right(field) for name, field in fields.items()}, {})

        def batch_of(rows: list[dict[str, Item]]) -> Batch:
            return samples.finish(samples.collate([sample] * len(rows), rows).to(self._predictor._compute.device))

        score = self._score(fields, prediction, lambda: batch_of([whole]))

        def scores(rows: list[dict[str, Item]]) -> list[float | None]:
            return score.of_batch(
                batch_of([{name: score.complete(item) for name, item in row.items()} for row in rows])
            )

        (baseline,) = scores([whole])
        for entries, rows in self._batches(occlusions, whole):
            for entry, value in zip(entries, scores(rows), strict=True):
                entry["importance"] = None if value is None or baseline is None else baseline - value
        reports = {name: found.report for name, found in occlusions.items()}
        explanation = {"target": score.target, "unit": score.unit, "score": baseline, "fields": reports}
        if self._settings.pictures is not None:
            number = sample.place.line if sample.place.file == "rows" else sample.id + 1
            path = Path(self._settings.pictures) / f"row-{number}.png"
            write_explanation(path, explanation, {name: found.pictures for name, found in occlusions.items()})
            explanation["picture"] = display(path)
        return explanation

    def _score(self, fields: Mapping[str, Field], prediction: Result, whole: Callable[[], Batch]) -> Score:
        target = None if self._settings.target is None else str(self._settings.target)
        if isinstance(self._predictor._task, Sft):
            (chat,) = (field for field in fields.values() if isinstance(field, ChatField))
            answer, stopped = (prediction["response"], prediction["stopped"]) if target is None else (target, False)
            return score_of_answer(self._predictor, chat, answer, stopped)
        (listed,) = self._scoring.predict(whole())
        answers = {key: value for key, value in prediction.items() if isinstance(value, str | int)}
        return score_of(listed | answers, target, self._scoring.predict)

    def _batches(
        self, occlusions: Mapping[str, Occlusions], whole: dict[str, Item]
    ) -> Iterator[tuple[list[Entry], list[dict[str, Item]]]]:
        """A part without which the field cannot be read keeps an importance of None."""
        entries, rows = list[Entry](), list[dict[str, Item]]()
        for name, found in occlusions.items():
            for entry, load in found.parts:
                entry["importance"] = None
                with suppress(BadSample):
                    rows.append(whole | {name: load()})
                    entries.append(entry)
                if len(rows) == self._scoring.batch_size:
                    yield entries, rows
                    entries, rows = [], []
        if rows:
            yield entries, rows
