"""95% intervals, which say how far a metric could be from its value on much more data of the same kind."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")
Interval = tuple[float, float]

_Z = 1.96
_RESAMPLES = 1000
_MOST_ROWS_DRAWN, _FEWEST_RESAMPLES = 2_000_000, 100
_JACKKNIFE_BLOCKS, _SLIGHT_WIDENING = 50, 1.05


def wilson(share: float, count: float) -> Interval | None:
    """Returns Wilson's interval for a share of `count` trials."""
    if not count or not 0 <= share <= 1:
        return None
    centre = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    divisor = 1 + _Z**2 / count
    return (centre - spread) / divisor, (centre + spread) / divisor


def hanley_mcneil(area: float, positives: int, negatives: int) -> Interval | None:
    """Returns the interval of an area under the ROC curve, after Hanley and McNeil, 1982."""
    if not positives or not negatives:
        return None
    if area in (0, 1):  # Their variance is then 0. This many pairs of a positive and a negative are independent.
        return wilson(area, min(positives, negatives))
    among_positives = (positives - 1) * (area / (2 - area) - area**2)
    among_negatives = (negatives - 1) * (2 * area**2 / (1 + area) - area**2)
    variance = max(0, area * (1 - area) + (among_positives + among_negatives)) / (positives * negatives)
    spread = _Z * math.sqrt(variance)
    return area - spread, area + spread


def bootstrap(statistic: Callable[[Sequence[T]], float | None], rows: Sequence[T]) -> Interval | None:
    """Returns the percentile interval of a seeded bootstrap, or None if most resamples do not define the statistic.

    There are 1,000 resamples. Past 2,000 rows there are fewer, down to 100.
    """
    if len(rows) < 2:
        return None
    resamples = min(_RESAMPLES, max(_FEWEST_RESAMPLES, _MOST_ROWS_DRAWN // len(rows)))
    generator = np.random.default_rng(0)
    values = []
    for _ in range(resamples):
        drawn = generator.integers(len(rows), size=len(rows)).tolist()
        value = statistic([rows[index] for index in drawn])
        if value is not None and math.isfinite(value):
            values.append(value)
    if 2 * len(values) < resamples:
        return None
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def widening(
    groups: np.ndarray, statistic: Callable[[np.ndarray], float | None], plain: Interval, trials: float = 0
) -> float:
    """Returns how many times wider an interval gets because the rows of a group tend to be right or wrong together.

    `plain` is the interval for independent rows, or `trials` such as tokens. `statistic` takes some rows' numbers.
    Its standard error comes from leaving out each of up to 50 blocks of groups, with Student's t for so few. The result
    is at most what wholly alike rows would give, which is also the answer where the blocks show no spread.
    """
    from scipy.special import stdtrit

    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    most = math.sqrt(np.square(sizes).sum() / len(groups) * max(1, trials / len(groups)))
    blocks, plain_error = min(len(sizes), _JACKKNIFE_BLOCKS), (plain[1] - plain[0]) / (2 * _Z)
    if most < _SLIGHT_WIDENING or blocks < 2 or not plain_error:
        return most
    block_of = np.random.default_rng(0).permutation(len(sizes))[group_of] % blocks
    values = np.array([statistic(np.flatnonzero(block_of != block)) for block in range(blocks)], float)
    error = math.sqrt((blocks - 1) * values.var())
    if not error > 0:
        return most
    return min(most, max(1, error / plain_error) * float(stdtrit(blocks - 1, 0.975)) / _Z)


def of_mean(values: np.ndarray, groups: np.ndarray, is_share: bool = False) -> Interval | None:
    """Returns the interval of a mean over rows, allowing for their groups. One group alone gives none."""
    if len(np.unique(groups)) < 2:
        return None
    mean, margin = float(values.mean()), _Z * float(values.std(ddof=1)) / math.sqrt(len(values))
    plain = (is_share and wilson(mean, len(values))) or (mean - margin, mean + margin)
    factor = widening(groups, lambda kept: float(values[kept].mean()), plain)
    return wilson(mean, len(values) / factor**2) if is_share else (mean - factor * margin, mean + factor * margin)
