"""Holds out a share of a source's rows, in whole groups. No seed enters, so all runs validate on the same rows."""

from collections.abc import Callable, Sequence

import numpy as np

from sennit.config.settings import share_of
from sennit.data import cache
from sennit.data.sources.base import Source
from sennit.data.sources.views import View
from sennit.errors import BadSample, Place, SennitError, plural
from sennit.hashing import digest, number

GroupOf = Callable[[int], str | Sequence[str]]
"""A row's group. Rows that name several, such as a chat's images, tie those together."""


def split_off(source: Source, amount: int | str, group_of: GroupOf, about: object) -> tuple[Source, Source]:
    """Returns the rest, and about `amount` rows. `about` describes `group_of`, and enters the fingerprints."""

    def held_out() -> np.ndarray:
        groups = _groups(len(source), group_of)
        names, sizes = np.unique(groups, return_counts=True)
        if len(names) < 2:
            message = f"has {plural(len(names), 'group')} of rows, so no share of it can be held out."
            fix = "give data.val a file of its own, or name other groups with data.group_by."
            raise SennitError("split-impossible", message, fix, Place(source.name))
        last = int(np.abs(np.cumsum(sizes[:-1]) - share_of(amount, len(source))).argmin())
        return groups <= names[max(last, int(len(names) > 4))]  # Two at least, so that they can be told apart.

    key = source.fingerprint and digest(source.fingerprint, amount, about, "held out")
    chosen = cache.array(key, held_out)
    rest = View(source, ["rest", amount, about], lambda: np.flatnonzero(~chosen))
    share = View(source, ["share", amount, about], lambda: np.flatnonzero(chosen))
    share.findings = []
    return rest, share


def _groups(rows: int, group_of: GroupOf) -> np.ndarray:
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
