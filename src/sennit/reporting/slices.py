"""A model's score on the rows that share a value of a column, for each column that has such values."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sennit.data.loading.samples import Samples
from sennit.metrics import intervals
from sennit.metrics.base import Rows
from sennit.metrics.rows import EvaluationRow
from sennit.reporting.cells import cells_of

_MOST_ROWS, _MOST_VALUES, _FEWEST_ROWS, _LONGEST_VALUE = 10_000, 30, 5, 200
_VALUES_OF_A_CODE = 12
"""A column of numbers with more values than this is cut into quarters."""


class Slice(NamedTuple):
    value: str
    rows: int
    score: float
    interval: intervals.Interval | None


class Slices(NamedTuple):
    measure: str
    rows: int
    overall: float
    by_column: dict[str, list[Slice]]
    """The column in which a value stands out most comes first."""


def slices(samples: Samples, rows: Rows) -> Slices | None:
    measure = _measure(rows[0])[0]
    rows = [row for row in rows[:: -(-len(rows) // _MOST_ROWS)] if _measure(row)[0] == measure]
    if not measure or samples.stream:
        return None
    scores = np.array([_measure(row)[1] for row in rows])
    groups = np.array([row.id if row.cluster is None else row.cluster for row in rows])
    columns: dict[str, list[str]] = {}
    for at, (_, cells) in enumerate(cells_of(samples, rows)):
        for column, text in cells.items():
            if column not in columns:
                columns[column] = [""] * len(rows)
            columns[column][at] = text.strip()[:_LONGEST_VALUE]
    by_column = {}
    first_names = {tuple(values): column for column, values in reversed(columns.items())}
    for column in (column for column in columns if column in first_names.values()):  # A copy would say nothing new.
        found = []
        for value, chosen in _parts(columns[column]):
            interval = intervals.of_mean(scores[chosen], groups[chosen], is_share=measure != "mean error")
            interval = interval and (max(0, interval[0]), interval[1])
            found.append(Slice(value, int(chosen.sum()), float(scores[chosen].mean()), interval))
        if len(found) > 1:
            by_column[column] = found
    overall = float(scores.mean())
    surprise = {key: max(abs(one.score - overall) * one.rows**0.5 for one in found) for key, found in by_column.items()}
    by_column = dict(sorted(by_column.items(), key=lambda pair: -surprise[pair[0]]))
    return Slices(measure, len(rows), overall, by_column) if by_column else None


def _measure(row: EvaluationRow) -> tuple[str, float]:
    """Returns what a row is judged by, and its value."""
    if isinstance(row.prediction, float) and isinstance(row.target, int | float):
        return "mean error", abs(row.prediction - row.target)
    if row.score is not None and 0 <= row.score <= 1:
        return "share right", row.score
    if row.tokens and row.hits is not None:
        return "share of a row's tokens right", row.hits / row.tokens
    return "", 0


def _parts(values: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the most frequent values, or ranges of numbers, each with a mask of its rows."""
    counts, texts = Counter(values), np.array(values, object)
    if len(counts) > _VALUES_OF_A_CODE and (numbers := _as_numbers(values)) is not None:
        known = np.isfinite(numbers)
        quarter = np.searchsorted(np.quantile(numbers[known], [0.25, 0.5, 0.75]), numbers)
        for chosen in (known & (quarter == number) for number in np.unique(quarter[known])):
            ends = dict.fromkeys(texts[chosen][[numbers[chosen].argmin(), numbers[chosen].argmax()]])
            yield " to ".join(ends), chosen
        counts = Counter(texts[~known])
    for value, count in counts.most_common(_MOST_VALUES):
        if count >= _FEWEST_ROWS:
            yield value or "(blank)", texts == value


def _as_numbers(values: list[str]) -> np.ndarray | None:
    """Returns NaN for a cell that is no number, and None if over a fifth of those that are filled are not."""
    numbers = np.full(len(values), np.nan)
    for at, text in enumerate(values):
        with suppress(ValueError):
            numbers[at] = float(text.replace("_", " "))  # Python would read the id 4_01 as 401.
    return numbers if np.isfinite(numbers).sum() >= 0.8 * sum(map(bool, values)) else None
