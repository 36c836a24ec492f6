"""Finds the columns that give the target away, as one that was filled in after the outcome does."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sennit.data.columns import comparable
from sennit.scaffold.columns import Columns
from sennit.scaffold.table import Table, numbers_in

_FEWEST_ROWS, _FEWEST_MISSES_OF_A_GUESS = 30, 8
_MISSES_LEFT = 0.03
"""A column leaks if it leaves no more than this share of the misses that the most frequent class makes."""


class Leak(NamedTuple):
    column: str
    is_a_copy: bool
    """Whether it is the target under other names or units. A measurement that tells classes apart may be fair."""


def find_leaks(columns: Columns, table: Table, target: str, is_quantity: bool) -> Iterator[Leak]:
    if len(columns.rows) < _FEWEST_ROWS:
        return
    labels = [comparable(row.get(target)) for row in columns.rows]
    quantities = numbers_in(columns, target) if is_quantity else None
    for column in table.having("number", "category", "date"):
        numbers = numbers_in(columns, column) if table.kinds[column] == "number" else None
        cells = [comparable(row.get(column)) for row in columns.rows]
        if quantities is not None:
            if numbers is not None and (agreement := _rank_agreement(numbers, quantities)) > 0.998:
                yield Leak(column, agreement > 0.9999)
        elif _tells(cells, labels):
            yield Leak(column, numbers is None or len(set(cells)) <= len(set(labels)))
        elif _tells([str(bool(cell)) for cell in cells], labels):
            yield Leak(column, True)
        elif numbers is not None and _neighbours_tell(numbers, labels):
            yield Leak(column, False)


def _rank_agreement(first: np.ndarray, second: np.ndarray) -> float:
    from scipy.stats import spearmanr

    known = ~np.isnan(first + second)
    if known.sum() < _FEWEST_ROWS or not np.ptp(first[known]) or not np.ptp(second[known]):
        return 0.0
    return abs(float(spearmanr(first[known], second[known]).statistic))


def _misses_of_a_guess(labels: list[str]) -> int:
    return len(labels) - max(Counter(labels).values(), default=0)


def _tells(cells: list[str], labels: list[str]) -> bool:
    """Says whether rows with the same cell have the same label. A cell that comes once proves nothing."""
    by_cell: dict[str, list[str]] = defaultdict(list)
    for cell, label in zip(cells, labels, strict=True):
        by_cell[cell].append(label)
    repeated = [found for found in by_cell.values() if len(found) > 1]
    proven = [label for found in repeated for label in found[1:]]
    guessed = _misses_of_a_guess(proven)
    is_enough = 2 * len(proven) >= len(labels) and guessed >= _FEWEST_MISSES_OF_A_GUESS
    return is_enough and sum(map(_misses_of_a_guess, repeated)) <= _MISSES_LEFT * guessed


def _neighbours_tell(numbers: np.ndarray, labels: list[str]) -> bool:
    """Says whether sorting by the numbers sorts the labels into runs. Equal numbers keep no order of the file's."""
    order = np.lexsort([np.random.default_rng(0).random(len(numbers)), numbers])
    ordered, guessed = np.array(labels)[order], _misses_of_a_guess(labels)
    changes = int((ordered[1:] != ordered[:-1]).sum()) - (len(set(labels)) - 1)
    return (
        guessed >= _FEWEST_MISSES_OF_A_GUESS
        and len(set(labels)) < len(labels) / 5
        and changes <= _MISSES_LEFT * guessed
    )
