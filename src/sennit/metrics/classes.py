"""Accuracy, F1 and AUROC over a whole split.

Rows are read a block at a time, so memory grows with the rows and with the classes, and not with their product.
A label that the model lacks is a miss. Among single labels it counts as one more class, which is never predicted.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

import numpy as np

from sennit.metrics.base import Metric, Rows, is_binary
from sennit.metrics.rows import EvaluationRow
from sennit.metrics.spool import Columns

_SCORES_AT_ONCE, _ROWS_AT_ONCE = 1 << 20, 1 << 14


class Tally:
    """Counts for each class the rows where it was rightly predicted, where it was predicted, and where it is true."""

    def __init__(self, rows: Iterable[EvaluationRow]) -> None:
        self.hits: Counter[int] = Counter()
        self.claimed: Counter[int] = Counter()
        self.present: Counter[int] = Counter()
        self.rows = self.right = self.unknown = 0
        self.is_multi_label = False
        for predictions, targets, has_unknown in _blocks(rows, "prediction", "target", "has_unknown_label"):
            self.is_multi_label = targets.ndim > 1
            add = self._add_label_sets if self.is_multi_label else self._add_classes
            is_right = add(predictions, targets)
            self.rows += len(targets)
            self.right += int((is_right & ~has_unknown).sum())
            self.unknown += int(has_unknown.sum())

    def _add_classes(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        is_right = predictions == targets
        self.hits.update(predictions[is_right].tolist())
        self.claimed.update(predictions.tolist())
        self.present.update(targets.tolist())
        return is_right

    def _add_label_sets(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        claimed, present = predictions > 0, targets > 0
        for counter, marks in ((self.hits, claimed & present), (self.claimed, claimed), (self.present, present)):
            counter.update(dict(enumerate(marks.sum(0).tolist())))
        return (claimed == present).all(1)

    def accuracy(self) -> float:
        return self.right / self.rows

    def positives(self) -> tuple[int, int, int]:
        """Returns the hits, claims and truths of the second of two classes, or of all multi-label decisions."""
        if self.is_multi_label:
            return self.hits.total(), self.claimed.total(), self.present.total() + self.unknown
        return self.hits[1], self.claimed[1], self.present[1]

    def f1(self) -> float:
        hits, claimed, present = self.positives()
        return 2 * hits / max(1, claimed + present)

    def macro_f1(self) -> float:
        occurrences = self.claimed + self.present  # The sum drops a class that neither occurs nor is predicted.
        scores = [2 * self.hits[label] / occurrences[label] for label in sorted(occurrences)]
        return float(np.mean(scores)) if scores else 0.0


class _OfDecisions(Metric):
    bounds = (0, 1)
    needs = ("prediction", "target")

    def misfit(self, row: EvaluationRow) -> str | None:
        if lacking := super().misfit(row):
            return lacking
        if np.asarray(row.prediction).dtype.kind == "f" or np.shape(row.prediction) != np.shape(row.target):
            return "a class, or a boolean for each label, as both `prediction` and `target`"
        return None


class Accuracy(_OfDecisions):
    """Measures the share of rows with every label right."""

    interval = "wilson"

    def compute(self, rows: Rows) -> float:
        return Tally(rows).accuracy()


class F1(_OfDecisions):
    """Measures the F1 of the second of two classes, or of all multi-label decisions together."""

    def misfit(self, row: EvaluationRow) -> str | None:
        if lacking := super().misfit(row):
            return lacking
        return None if is_binary(row) or np.ndim(row.target) else "two classes or many labels (macro_f1 takes more)"

    def compute(self, rows: Rows) -> float:
        return Tally(rows).f1()


class Precision(F1):
    """Measures how often a yes is right."""

    interval = "wilson"

    def count(self, rows: Rows) -> int:
        return Tally(rows).positives()[1]

    def compute(self, rows: Rows) -> float:
        hits, claimed, _ = Tally(rows).positives()
        return hits / claimed


class Recall(F1):
    """Measures how often the model says yes where that is right."""

    interval = "wilson"

    def count(self, rows: Rows) -> int:
        return Tally(rows).positives()[2]

    def compute(self, rows: Rows) -> float:
        hits, _, present = Tally(rows).positives()
        return hits / present


class CalibrationError(Metric):
    """Measures how far a probability is from the share of rows that bear it out, over ten bins of equal width.

    It is that of the second of two classes, of the likeliest of more, or of each multi-label decision.
    """

    higher_is_better = False
    bounds = (0, 1)
    needs = ("output", "target")

    def compute(self, rows: Rows) -> float:
        gaps, count = np.zeros(10), 0
        for scores, targets in _blocks(rows, "output", "target"):
            if targets.ndim > 1:
                claims, truths = scores.ravel(), targets.ravel()
            elif scores.shape[1] == 2:
                claims, truths = scores[:, 1], targets == 1
            else:
                claims, truths = scores.max(1), scores.argmax(1) == targets
            gaps += np.bincount((claims * 10).astype(int).clip(max=9), claims - truths, 10)
            count += len(claims)
        return float(np.abs(gaps).sum() / count)


class MacroF1(_OfDecisions):
    """Measures the mean F1 of the classes that occur or are predicted."""

    def compute(self, rows: Rows) -> float:
        return Tally(rows).macro_f1()


class Auroc(Metric):
    """Measures the area under the ROC curve: of the second of two classes, or the mean over all that define one."""

    bounds = (0, 1)
    interval = "hanley-mcneil"
    needs = ("output", "target")

    def misfit(self, row: EvaluationRow) -> str | None:
        if lacking := super().misfit(row):
            return lacking
        return "a score for each class as `output`" if np.ndim(row.output) > 1 else None

    def compute(self, rows: Rows) -> float | None:
        all_scores, all_truths = Columns(), Columns()
        for scores, targets in _blocks(rows, "output", "target"):
            scores = scores.reshape(len(scores), -1)
            if targets.ndim > 1:
                truths = targets > 0
            elif scores.shape[1] <= 2:
                scores, truths = scores[:, -1:], targets[:, None] == 1
            else:
                truths = targets[:, None] == np.arange(scores.shape[1])
            all_scores.add_rows(scores)
            all_truths.add_rows(truths)
        areas = []
        for scores, truths in zip(all_scores.read(_SCORES_AT_ONCE), all_truths.read(_SCORES_AT_ONCE), strict=True):
            if truths.any() and not truths.all():
                areas.append(auroc(scores, truths))
        return float(np.mean(areas)) if areas else None


def auroc(scores: np.ndarray, true: np.ndarray) -> float:
    """Returns the chance that a positive outscores a negative, with a tie as a half."""
    negatives = np.sort(scores[~true])
    below = np.searchsorted(negatives, scores[true], side="left")
    not_above = np.searchsorted(negatives, scores[true], side="right")
    return float((below + not_above).mean() / 2 / len(negatives))


def majority(rows: Rows) -> tuple[list[int], dict[str, float]]:
    """Returns the most frequent class or set of classes, and the best metrics that one answer for all rows can earn."""
    answers: Counter[tuple[int, ...]] = Counter()
    present: Counter[int] = Counter()
    is_multi_label = np.ndim(rows[0].target) > 0
    for row in rows:
        classes = np.flatnonzero(row.target).tolist() if is_multi_label else [int(row.target)]
        present.update(classes)
        answers[tuple(classes)] += not row.has_unknown_label
    ((answer, count),) = answers.most_common(1)
    best = {"accuracy": count / len(rows)}
    if is_multi_label and present:
        hits = np.cumsum(sorted(present.values(), reverse=True))  # Of always saying the 1, 2, ... most frequent labels.
        claimed = len(rows) * np.arange(1, len(hits) + 1)
        unknown = sum(row.has_unknown_label for row in rows)
        best["f1"] = float((2 * hits / (claimed + present.total() + unknown)).max())
    return list(answer) if count else [], best


def _blocks(rows: Iterable[EvaluationRow], *names: str) -> Iterator[list[np.ndarray]]:
    """Yields an array of each named field, for as many rows as the size of the first field allows."""
    records = map(attrgetter(*names), rows)
    for first in records:
        block = [first, *islice(records, min(_ROWS_AT_ONCE, _SCORES_AT_ONCE // np.size(first[0])))]
        yield [np.array(values) for values in zip(*block, strict=True)]
