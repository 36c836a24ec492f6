"""Holds out a share of a source's rows, in whole groups. No seed enters, so all runs validate on the same rows."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sennit.config.settings import share_of
from sennit.data import cache
from sennit.data.sampling.strata import folds_of, share_of_each
from sennit.data.sources.base import Source
from sennit.data.sources.views import Chosen, Without
from sennit.errors import BadSample, Place, SennitError, plural
from sennit.hashing import digest, number

GroupOf = Callable[[int], str | Sequence[str]]
"""A row's group. Rows that name several, such as a chat's images, tie those together."""


_ROWS_AT_ONCE = 1 << 16
_FEWEST_GROUPS_KEPT = 6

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
        if fold := FOLD.fullmatch(str(amount)):
            groups, folds = group_numbers(len(source), group_of), int(fold[2])
            _require_groups(source, len(np.unique(groups)), folds, f"too few for {folds} folds")
            dealt = folds_of(groups, np.zeros(len(groups)) if strata is None else strata, folds)
            return np.flatnonzero(dealt == int(fold[1]) - 1)
        if strata is not None:
            groups = group_numbers(len(source), group_of)
            _require_groups(source, len(np.unique(groups)))
            if (held := share_of_each(groups, strata, share_of(amount, 10**6) / 10**6)).any():
                return np.flatnonzero(held)
        return _first_groups(source, share_of(amount, len(source)), group_of)

    key = source.fingerprint and digest(source.fingerprint, amount, about, "rows held out")
    rows = cache.array(key, held_out)
    share = Chosen(source, ["share", amount, about], lambda: rows)
    share.findings = []
    return Without(source, ["rest", amount, about], rows), share


def _require_groups(
    source: Source, count: int, least: int = 2, cause: str = "so no share of it can be held out"
) -> None:
    if count < least:
        fix = "give data.val a file of its own, or name other groups with data.group_by."
        raise SennitError(
            "split-impossible", f"has {plural(count, 'group')} of rows, {cause}.", fix, Place(source.name)
        )


def _first_groups(source: Source, wanted: int, group_of: GroupOf) -> np.ndarray:
    """Returns the rows of the groups with the lowest numbers, as near to `wanted` rows as whole groups come."""
    numbering = _Groups(group_of)
    groups, rows = _lowest(numbering.chunks(len(source)), wanted)
    if numbering.has_ties:  # They changed the numbers of groups that had gone by.
        groups, rows = _lowest(map(numbering.tied, numbering.chunks(len(source))), wanted)
    names, sizes = np.unique(groups, return_counts=True)
    _require_groups(source, len(names))
    last = int(np.abs(np.cumsum(sizes[:-1]) - wanted).argmin())
    return rows[groups <= names[max(last, int(len(names) > 4))]]  # Two at least, so that they can be told apart.


def _lowest(chunks: Iterator[np.ndarray], wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the group and number of each row in the lowest groups: enough for `wanted` rows, and a few more.

    It forgets the other rows as it goes, so memory grows with `wanted` and not with the source.
    """
    groups: list[np.ndarray] = []
    rows: list[np.ndarray] = []
    highest, first_row, held, most_held = np.uint64(2**64 - 1), 0, 0, 2 * wanted + _ROWS_AT_ONCE
    for chunk in chunks:
        low = np.flatnonzero(chunk <= highest)
        groups.append(chunk[low])
        rows.append(first_row + low)
        first_row, held = first_row + len(chunk), held + len(low)
        if held > most_held:
            all_groups, all_rows = np.concatenate(groups), np.concatenate(rows)
            names, sizes = np.unique(all_groups, return_counts=True)
            needed = max(int(np.searchsorted(np.cumsum(sizes), wanted)) + 3, _FEWEST_GROUPS_KEPT)
            highest = names[needed - 1] if needed <= len(names) else highest
            groups, rows = [all_groups[all_groups <= highest]], [all_rows[all_groups <= highest]]
            held = len(rows[0])
            most_held = 2 * held + _ROWS_AT_ONCE
    return np.concatenate([np.empty(0, np.uint64), *groups]), np.concatenate([np.empty(0, np.int64), *rows])


def group_numbers(rows: int, group_of: GroupOf) -> np.ndarray:
    """Returns a number for each row, which is the same for all rows that are tied together."""
    numbering = _Groups(group_of)
    return numbering.tied(np.concatenate([np.empty(0, np.uint64), *numbering.chunks(rows)]))


class _Groups:
    """Numbers rows by a hash of their first group, and learns on the way which groups are tied together."""

    def __init__(self, group_of: GroupOf) -> None:
        self._group_of = group_of
        self._parents: dict[int, int] = {}

    @property
    def has_ties(self) -> bool:
        return bool(self._parents)

    def chunks(self, rows: int) -> Iterator[np.ndarray]:
        for start in range(0, rows, _ROWS_AT_ONCE):
            yield np.fromiter(map(self._first_group, range(start, min(start + _ROWS_AT_ONCE, rows))), np.uint64)

    def tied(self, groups: np.ndarray) -> np.ndarray:
        """Gives tied groups one number. All rows must have gone by."""
        return np.fromiter(map(self._root, groups.tolist()), np.uint64, len(groups)) if self.has_ties else groups

    def _root(self, group: int) -> int:
        parents = self._parents
        while (parent := parents.get(group, group)) != group:
            parents[group] = group = parents.get(parent, parent)
        return group

    def _first_group(self, row: int) -> int:
        try:
            named = self._group_of(row)
        except BadSample:
            return number("row", row)
        if isinstance(named, str):
            return number(named)
        first, *others = map(number, named)
        for other in others:
            if self._root(other) != self._root(first):
                self._parents[self._root(other)] = self._root(first)
        return first
