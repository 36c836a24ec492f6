"""Accuracy, F1 and AUROC over a whole split. A metric that the split cannot define is left out, not made up.

Rows are read a block at a time, so memory grows with the rows and with the classes, and not with their product.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from sennit.batch import IGNORE
from sennit.tasks.spool import Columns

EVEN_ODDS = 0.5
_SCORES_AT_ONCE, _ROWS_AT_ONCE = 1 << 20, 1 << 14


def single_label(
    probabilities: Iterable[np.ndarray], labels: Iterable[Any], threshold: float = EVEN_ODDS
) -> dict[str, float]:
    """A label that the model lacks is a miss, and counts as one more class, which is never predicted."""
    tally = _Tally()
    for scores, numbers in _blocks(probabilities, labels):
        classes = np.arange(scores.shape[1])
        said, true = chosen(scores, threshold)[:, None] == classes, numbers[:, None] == classes
        tally.add(said, true, numbers == IGNORE)
        ranked = slice(1 if len(classes) == 2 else 0, None)
        tally.add_scores(scores[:, ranked], true[:, ranked])
    f1 = np.append(tally.f1(), 0 if tally.unknown else np.nan)
    metrics = {"accuracy": tally.right / tally.rows, "macro_f1": float(np.nanmean(f1))}
    if len(classes) == 2:
        metrics["f1"] = float(np.nan_to_num(f1[1]))
    return metrics | tally.mean_auroc()


def multi_label(
    probabilities: Iterable[np.ndarray], labels: Iterable[np.ndarray], unknown: Iterable[bool], threshold: float
) -> dict[str, float]:
    """Accuracy is the share of rows with every label right, and F1 is over all decisions together."""
    tally = _Tally()
    for scores, targets, has_unknown in _blocks(probabilities, labels, unknown):
        tally.add(scores >= threshold, targets > 0, has_unknown)
        tally.add_scores(scores, targets > 0)
    f1 = tally.f1()
    return {
        "accuracy": tally.right / tally.rows,
        "f1": float(2 * tally.hits.sum() / max(1, tally.claimed.sum() + tally.present.sum() + tally.unknown)),
        "macro_f1": 0.0 if np.isnan(f1).all() else float(np.nanmean(f1)),
    } | tally.mean_auroc()


def chosen(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Each row's one class. Of two it is the second from `threshold` on, but a tie at even odds goes to the first."""
    if probabilities.shape[1] == 2 and threshold != EVEN_ODDS:
        return (probabilities[:, 1] >= threshold).astype(np.int64)
    return probabilities.argmax(1)


def majority(labels: Iterable[np.ndarray], unknown: Iterable[bool]) -> tuple[list[int], dict[str, float]]:
    """The most frequent class or set of classes, and the best metrics that one answer for all rows can earn."""
    answers: Counter[tuple[int, ...]] = Counter()
    present: Counter[int] = Counter()
    rows = unknown_rows = 0
    for label, has_unknown in zip(labels, unknown, strict=True):
        classes = np.flatnonzero(label).tolist() if label.ndim else [int(label)]
        present.update(classes)
        answers[tuple(classes)] += not has_unknown
        rows, unknown_rows = rows + 1, unknown_rows + has_unknown
    ((answer, count),) = answers.most_common(1)
    best = {"accuracy": count / rows}
    if label.ndim and present:
        hits = np.cumsum(sorted(present.values(), reverse=True))  # Of always saying the 1, 2, ... most frequent labels.
        claimed = rows * np.arange(1, len(hits) + 1)
        best["f1"] = float((2 * hits / (claimed + present.total() + unknown_rows)).max())
    return list(answer) if count else [], best


def _blocks(probabilities: Iterable[np.ndarray], *others: Iterable[Any]) -> Iterator[list[np.ndarray]]:
    rows = zip(probabilities, *others, strict=True)
    for first in rows:
        block = [first, *islice(rows, min(_ROWS_AT_ONCE, _SCORES_AT_ONCE // len(first[0])))]
        yield [np.array(values) for values in zip(*block, strict=True)]


class _Tally:
    """For each class, the rows where it was rightly said, where it was said, and where it is true."""

    def __init__(self) -> None:
        self.hits = self.claimed = self.present = np.zeros(1, np.int64)
        self.rows = self.right = self.unknown = 0
        self._scores, self._truths = Columns(), Columns()

    def add(self, said: np.ndarray, true: np.ndarray, unknown: np.ndarray) -> None:
        self.hits = self.hits + (said & true).sum(0)
        self.claimed = self.claimed + said.sum(0)
        self.present = self.present + true.sum(0)
        self.rows += len(true)
        self.right += int(((said == true).all(1) & ~unknown).sum())
        self.unknown += int(unknown.sum())

    def add_scores(self, scores: np.ndarray, true: np.ndarray) -> None:
        self._scores.add_rows(scores)
        self._truths.add_rows(true)

    def f1(self) -> np.ndarray:
        """For each class. NaN for one that neither occurs nor is predicted."""
        with np.errstate(invalid="ignore"):
            return 2 * self.hits / (self.claimed + self.present)

    def mean_auroc(self) -> dict[str, float]:
        classes = zip(self._scores.read(_SCORES_AT_ONCE), self._truths.read(_SCORES_AT_ONCE), strict=True)
        areas = [auroc(scores, true) for scores, true in classes if true.any() and not true.all()]
        return {"auroc": float(np.mean(areas))} if areas else {}


def auroc(scores: np.ndarray, true: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with a tie as a half."""
    negatives = np.sort(scores[~true])
    below, not_above = (np.searchsorted(negatives, scores[true], side=side) for side in ("left", "right"))
    return float((below + not_above).mean() / 2 / len(negatives))
