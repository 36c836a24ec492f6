"""What a model's answers on one split show of each target: tables by class, curves, calibration and errors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from sennit.data.fields.protocols import HasClasses
from sennit.metrics.base import Rows
from sennit.metrics.classes import Tally, auroc
from sennit.reporting.charts import Chart, Point, Series, chart
from sennit.tasks import Task

_CLASSES_IN_A_MATRIX, _CLASSES_IN_A_TABLE, _CLASSES_IN_A_CHART = 14, 200, 6
_POINTS_OF_A_CURVE, _MOST_DOTS, _MOST_TARGETS = 150, 1500, 12
_DIAGONAL = Series("", [(0, 0), (1, 1)], style="guide")


@runtime_checkable
class HasThresholds(Protocol):
    def thresholds(self, name: str) -> list[float]: ...


class ClassScores(NamedTuple):
    name: str
    rows: int
    precision: float | None
    """None for a class that the model never said."""
    recall: float | None
    f1: float


@dataclass
class Diagnostics:
    """Holds what is shown of one target. `name` is empty where the task has no other."""

    name: str
    classes: list[ClassScores] = field(default_factory=list)
    class_count: int = 0
    confusion: dict[str, Any] | None = None
    charts: list[Chart] = field(default_factory=list)


def diagnostics(task: Task, rows: Rows) -> Iterator[Diagnostics]:
    """Goes by what the rows hold, and so serves a plugin's task too."""
    labels = {name: field for name, field in task.fields.items() if field.is_target and isinstance(field, HasClasses)}
    names = [name for name in dict.fromkeys(name for row in rows for name in row.parts or ()) if _is_shown(rows, name)]
    for name in names[:_MOST_TARGETS] or [""]:
        of_target = [row.parts[name] for row in rows if row.parts and name in row.parts] if name else rows
        found, first = Diagnostics(name, confusion=_confusion(of_target)), of_target[0]
        label = name or next(iter(labels), "")
        if isinstance(first.prediction, float) and isinstance(first.target, int | float):
            found.charts += _predicted_against_true(of_target)
        elif label in labels and _has_probabilities(of_target, len(labels[label].names)):
            thresholds = task.thresholds(label) if isinstance(task, HasThresholds) else []
            _add_classes(found, of_target, labels[label].names, thresholds)
        else:
            found.charts += _calibration_of_answers(of_target)
        yield found


def _is_shown(rows: Rows, name: str) -> bool:
    return next(row.parts[name] for row in rows if row.parts and name in row.parts).expected is not None


def _has_probabilities(rows: Rows, classes: int) -> bool:
    row = rows[0]
    if not isinstance(row.output, np.ndarray) or row.output.shape != (classes,) or row.output.min() < 0:
        return False
    is_decision = np.asarray(row.prediction).dtype.kind in "biu" and np.shape(row.prediction) == np.shape(row.target)
    return is_decision and row.target is not None and row.output.max() <= 1


def _add_classes(found: Diagnostics, rows: Rows, names: Sequence[str], thresholds: Sequence[float]) -> None:
    tally = Tally(rows)
    occurring = [number for number in sorted(tally.present + tally.claimed) if number >= 0]
    by_size = sorted(occurring, key=lambda number: -tally.present[number])
    found.class_count = len(by_size)
    for number in by_size[:_CLASSES_IN_A_TABLE]:
        hits, claimed, present = tally.hits[number], tally.claimed[number], tally.present[number]
        precision, recall = hits / claimed if claimed else None, hits / present if present else None
        found.classes.append(ClassScores(names[number], present, precision, recall, 2 * hits / (claimed + present)))
    is_binary = len(names) == 2 and not tally.is_multi_label
    drawn = [1] if is_binary else by_size[:_CLASSES_IN_A_CHART]
    scores = np.array([row.output[drawn] for row in rows])
    if tally.is_multi_label:
        truths = np.array([row.target[drawn] for row in rows]) > 0
    else:
        truths = np.array([row.target for row in rows])[:, None] == drawn
    roc, precision_recall = list[Series](), list[Series]()
    for colour, (number, score, truth) in enumerate(zip(drawn, scores.T, truths.T, strict=True)):
        if truth.all() or not truth.any() or not np.isfinite(score).all():
            continue
        hits, claimed, present = tally.hits[number], tally.claimed[number], tally.present[number]
        on_roc, on_precision = _curves(score, truth)
        name = f"{names[number]} from {thresholds[number]:.3g}" if thresholds else names[number]
        marks = [((claimed - hits) / (len(rows) - present), hits / present)]
        roc.append(Series(f"{name} (area {auroc(score, truth):.3f})", on_roc, colour, "curve", marks))
        marks = [(hits / present, hits / claimed)] if claimed else []
        precision_recall.append(Series(name, on_precision, colour, "curve", marks))
    if roc:
        note = "A ring marks what the model decides" + (", at its threshold." if thresholds else ".")
        note += f" These are the {len(roc)} most frequent classes." * (len(by_size) > _CLASSES_IN_A_CHART)
        axes = ("false positive rate", "true positive rate")
        found.charts.append(chart("ROC", axes, [_DIAGONAL, *roc], (0, 1), note))
        found.charts.append(chart("Precision and recall", ("recall", "precision"), precision_recall, (0, 1), note))
    if is_binary or tally.is_multi_label:
        found.charts += _calibration(scores.ravel(), truths.ravel())
    else:
        found.charts += _calibration_of_answers(rows)


def _curves(scores: np.ndarray, truths: np.ndarray) -> tuple[list[Point], list[Point]]:
    """Returns the points of the ROC curve, and those of precision against recall. Equal scores make one point."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    hits, claimed = np.cumsum(truths[order])[ends], ends + 1
    recall, false_rate = hits / truths.sum(), (claimed - hits) / (~truths).sum()
    # Even steps along the curve, since with a rare class all of its bend lies among the first rows.
    steps = np.linspace(0, 2, _POINTS_OF_A_CURVE)
    kept = np.unique(np.searchsorted(recall + false_rate, steps).clip(max=len(ends) - 1))
    roc = [(0.0, 0.0), *zip(false_rate[kept].tolist(), recall[kept].tolist(), strict=True)]
    return roc, list(zip(recall[kept].tolist(), (hits / claimed)[kept].tolist(), strict=True))


def _calibration_of_answers(rows: Rows) -> list[Chart]:
    pairs = np.array([(row.confidence, row.score) for row in rows if None not in (row.confidence, row.score)])
    return _calibration(*pairs.T) if len(pairs) and rows[0].predicted is not None else []


def _calibration(claims: np.ndarray, truths: np.ndarray) -> list[Chart]:
    """Cuts the rows into up to ten bins of equal size, so that no point stands on a row or two."""
    if not ((claims >= 0) & (claims <= 1)).all():
        return []
    bins = np.array_split(np.argsort(claims, kind="stable"), min(10, max(1, len(claims) // 10)))
    points = [(float(claims[rows].mean()), float(truths[rows].mean())) for rows in bins]
    note = f"Each point is about {len(bins[0]):,} answers. Below the dashed line, the model claims too much."
    axes = ("the model's probability", "how often it was so")
    return [chart("Calibration", axes, [_DIAGONAL, Series("", points)], (0, 1), note)]


def _predicted_against_true(rows: Rows) -> list[Chart]:
    drawn = rows[:: -(-len(rows) // _MOST_DOTS)]
    points = [(row.target, row.prediction) for row in drawn if np.isfinite([row.target, row.prediction]).all()]
    if not points:
        return []
    low, high = float(np.min(points)), float(np.max(points))
    series = [Series("", [(low, low), (high, high)], style="guide"), Series("", points, style="dots")]
    note = "On the dashed line, the model is right." + f" These are {len(drawn):,} of the rows." * (drawn != rows)
    return [chart("Predicted against true", ("true", "predicted"), series, (low, high), note)]


def _confusion(rows: Rows) -> dict[str, Any] | None:
    decisions = [
        (row.expected, row.predicted) for row in rows if row.expected is not None and row.predicted is not None
    ]
    if not decisions or isinstance(rows[0].prediction, float):
        return None
    true_first = [name for side in zip(*decisions, strict=True) for name, _ in Counter(side).most_common()]
    frequent = list(dict.fromkeys(true_first))[:_CLASSES_IN_A_MATRIX]
    pairs: Counter[tuple[str | None, ...]] = Counter()
    for decision in decisions:
        pairs[tuple(name if name in frequent else None for name in decision)] += 1
    names = [*sorted(frequent), *([None] if any(None in pair for pair in pairs) else [])]
    counts = [[pairs[expected, predicted] for predicted in names] for expected in names]
    return {"names": ["(others)" if name is None else name for name in names], "counts": counts}
