"""Holds out a share of a source's rows, in whole groups. No seed enters, so all runs validate on the same rows."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from sennit.config.settings import share_of
from sennit.data import cache
from sennit.data.sampling.strata import folds_of, share_of_each
from sennit.data.sources.base import Source
from sennit.data.sources.views import View
from sennit.errors import BadSample, Place, SennitError, plural
from sennit.hashing import digest, number

GroupOf = Callable[[int], str | Sequence[str]]
"""A row's group. Rows that name several, such as a chat's images, tie those together."""


FOLD = re.compile(r"\s*fold\s*(\d+)\s*(?:/|of)\s*(\d+)\s*")
"""As in "fold 2/5"."""


def rows_in(amount: int | str, total: int) -> int:
    """Returns about how many rows a count, a share or a fold stands for."""
    fold = FOLD.fullmatch(str(amount))
    return total // int(fold[2]) if fold else share_of(amount, total)


def split_off(
    source: Source, amount: int | str, group_of: GroupOf, about: object, strata: np.ndarray | None = None
) -> tuple[Source, Source]:
    """Returns the rest, and about `amount` rows, which may be a fold. With `strata`, each is spread over both.

    `about` describes `group_of` and `strata`, and enters the fingerprints.
    """

    def held_out() -> np.ndarray:
        groups = group_numbers(len(source), group_of)
        names, sizes = np.unique(groups, return_counts=True)
        fold = FOLD.fullmatch(str(amount))
        if len(names) < (int(fold[2]) if fold else 2):
            cause = f"too few for {fold[2]} folds" if fold else "so no share of it can be held out"
            message = f"has {plural(len(names), 'group')} of rows, {cause}."
            fix = "give data.val a file of its own, or name other groups with data.group_by."
            raise SennitError("split-impossible", message, fix, Place(source.name))
        if fold:
            return (
                folds_of(groups, np.zeros(len(groups)) if strata is None else strata, int(fold[2])) == int(fold[1]) - 1
            )
        if strata is not None and (held := share_of_each(groups, strata, share_of(amount, 10**6) / 10**6)).any():
            return held
        last = int(np.abs(np.cumsum(sizes[:-1]) - share_of(amount, len(source))).argmin())
        return groups <= names[max(last, int(len(names) > 4))]  # Two at least, so that they can be told apart.

    key = source.fingerprint and digest(source.fingerprint, amount, about, "held out")
    chosen = cache.array(key, held_out)
    rest = View(source, ["rest", amount, about], lambda: np.flatnonzero(~chosen))
    share = View(source, ["share", amount, about], lambda: np.flatnonzero(chosen))
    share.findings = []
    return rest, share


def group_numbers(rows: int, group_of: GroupOf) -> np.ndarray:
    """Returns a number for each row, which is the same for all rows that are tied together."""
    parents: dict[int, int] = {}

    def root(group: int) -> int:
        while (parent := parents.get(group, group)) != group:
            parents[group] = group = parents.get(parent, parent)
        return group

    def first_group(row: int) -> int:
        try:
            named = group_of(row)
        except BadSample:
            return number("row", row)
        if isinstance(named, str):
            return number(named)
        first, *others = map(number, named)
        for other in others:
            if root(other) != root(first):
                parents[root(other)] = root(first)
        return first

    groups = np.fromiter(map(first_group, range(rows)), np.uint64, rows)
    return np.fromiter(map(root, groups.tolist()), np.uint64, rows) if parents else groups
