"""Deals whole groups of rows to folds or to a held-out share, so that each stratum is spread evenly.

`groups` and `strata` have a number for each row. Groups are taken in the order of their numbers, which are hashes.
"""

from collections.abc import Iterator

import numpy as np

_ALWAYS_HELD_FROM = 5
"""A stratum of this many groups has one in any share."""


def _by_stratum(groups: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray, Iterator[np.ndarray]]:
    """Returns each row's group from 0, the groups' sizes, and the groups of each stratum, the rarest stratum first.

    A group whose rows differ belongs to the rarest of their strata.
    """
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _, stratum_of, counts = np.unique(strata, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(counts, kind="stable"))
    rarest = np.full(len(sizes), len(counts))
    np.minimum.at(rarest, group_of, rarity[stratum_of])
    order = np.argsort(rarest, kind="stable")
    return group_of, sizes, iter(np.split(order, np.flatnonzero(np.diff(rarest[order])) + 1))


def folds_of(groups: np.ndarray, strata: np.ndarray, count: int) -> np.ndarray:
    """Returns each row's fold, from 0. A group goes to the fold with the fewest rows of its stratum."""
    group_of, sizes, members = _by_stratum(groups, strata)
    folds, totals = np.zeros(len(sizes), np.int64), [0] * count
    for stratum in members:
        filled = [0] * count
        for group in stratum[np.argsort(-sizes[stratum], kind="stable")].tolist():
            _, _, fold = min(zip(filled, totals, range(count), strict=True))
            folds[group] = fold
            filled[fold] += int(sizes[group])
            totals[fold] += int(sizes[group])
    return folds[group_of]


def share_of_each(groups: np.ndarray, strata: np.ndarray, share: float) -> np.ndarray:
    """Marks about that share of each stratum's rows. Every stratum keeps a group that is not marked."""
    group_of, sizes, members = _by_stratum(groups, strata)
    held, owed = np.zeros(len(sizes), bool), 0.0
    for stratum in members:
        if len(stratum) > 1:
            taken_rows = np.cumsum([0, *sizes[stratum[:-1]]])
            owed += share * sizes[stratum].sum()
            taken = max(int(np.abs(taken_rows - owed).argmin()), int(len(stratum) >= _ALWAYS_HELD_FROM))
            held[stratum[:taken]] = True
            # A debt is not passed on, or many rare classes would leave none of a frequent one to hold out.
            owed = max(owed - taken_rows[taken], -0.5)
    return held[group_of]


def quantile_strata(values: np.ndarray, count: int = 10) -> np.ndarray:
    """Returns the tenth that each value lies in. NaN is a stratum of its own."""
    known = values[~np.isnan(values)]
    edges = np.quantile(known, np.linspace(0, 1, count + 1)[1:-1]) if len(known) else known
    return np.where(np.isnan(values), -1, np.searchsorted(edges, values))
