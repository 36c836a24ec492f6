"""How sure the mean of some runs is, and whether two means differ by more than noise."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

_LEVEL = 0.05


class Score(NamedTuple):
    value: float
    rows: str
    """Names the rows that it was measured on."""
    repeat: tuple[object, int | None]
    """The run's seed and fold."""
    folds: int
    """How many the data was cut into, or 0."""
    interval: Sequence[float] | None
    """The run's own, from the number of its rows."""


def _mean_and_error(values: dict[tuple[object, int | None], float], folds: int) -> tuple[float, float, int] | None:
    """Returns a mean, its standard error and the degrees of freedom, or None for a single value.

    Seeds of one fold count as one value. Folds share most of their training rows, so they vary less than new data
    would, which the term of Nadeau and Bengio (2003) makes up for.
    """
    by_fold: dict[int | None, list[float]] = {}
    for (_, fold), value in values.items():
        by_fold.setdefault(fold, []).append(value)
    units = list(map(fmean, by_fold.values())) if len(by_fold) > 1 else list(values.values())
    if len(units) < 2:
        return None
    overlap = 1 / (folds - 1) if len(by_fold) > 1 else 0
    return fmean(units), math.sqrt(variance(units) * (1 / len(units) + overlap)), len(units) - 1


def _spread(scores: Sequence[Score]) -> tuple[float, float, int] | None:
    return _mean_and_error({score.repeat: score.value for score in scores}, scores[0].folds)


def interval(scores: Sequence[Score]) -> tuple[float, float] | None:
    """Returns the 95% interval of the mean over seeds or folds, or that of a single run over its rows."""
    from scipy.stats import t

    if found := _spread(scores):
        mean, error, freedom = found
        margin = float(t.ppf(1 - _LEVEL / 2, freedom)) * error
        return mean - margin, mean + margin
    return (scores[0].interval[0], scores[0].interval[1]) if scores[0].interval else None


def against_best(scores: Sequence[Score], best: Sequence[Score]) -> tuple[str, float | None]:
    """Returns a verdict, and the p-value of a t-test on the runs that share a seed and a fold, where there are some."""
    from scipy.stats import t

    if not scores:
        return "no score", None
    if scores is best:
        return "best", None
    if {score.rows for score in scores}.isdisjoint(score.rows for score in best):
        return "scored on other rows", None
    of_best = {score.repeat: score.value for score in best}
    gaps = {score.repeat: score.value - of_best[score.repeat] for score in scores if score.repeat in of_best}
    if paired := _mean_and_error(gaps, scores[0].folds):
        gap, error, freedom = paired
        p_value = float(2 * t.sf(abs(gap) / error, freedom)) if error else float(not gap)
        return "worse" if p_value < _LEVEL else "within noise", p_value
    first, second = interval(scores), interval(best)
    if not first or not second:
        return "too few runs to tell", None
    gap = abs(fmean(score.value for score in scores) - fmean(score.value for score in best))
    return "worse" if gap > math.hypot(first[1] - first[0], second[1] - second[0]) / 2 else "within noise", None
