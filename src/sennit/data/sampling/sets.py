"""How many samples each of several data sets gives to a step.

The sets take turns in one endless sequence, each at its own even pace. A step is a stretch of that sequence, so no set
is ever more than about one sample from its share, and any step is reached without the ones before it.
"""

from collections.abc import Mapping
from fractions import Fraction

_PERIOD = 1_000_000
"""Shares are rounded to this many parts."""


class SetMix:
    """An epoch has as many samples as all sets together. Without `weights` it holds each of them exactly once."""

    def __init__(self, sizes: Mapping[str, int], batch_size: int, weights: Mapping[str, float] | None = None) -> None:
        self.sizes, self.batch_size, self.total = dict(sizes), batch_size, sum(sizes.values())
        self._quotas = dict(sizes)
        if weights:
            self._quotas = {name: max(1, round(weights[name] / sum(weights.values()) * _PERIOD)) for name in sizes}

    @property
    def shares(self) -> dict[str, float]:
        """Gives each set's part of the samples."""
        return {name: quota / sum(self._quotas.values()) for name, quota in self._quotas.items()}

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.total // self.batch_size)

    def draws(self, epoch: int, step: int) -> dict[str, range]:
        """Returns each set's draws in a step of an epoch. A set's draws are numbered from the start of the run."""
        start = step * self.batch_size
        end = min(start + self.batch_size, self.total)
        before, after = (self._drawn_before(epoch * self.total + position) for position in (start, end))
        return {name: range(before[name], after[name]) for name in self.sizes}

    def _drawn_before(self, position: int) -> dict[str, int]:
        """Draw n of a set falls at the time (n + 1/2) / quota, and the earlier set wins a tie."""
        period, earlier = sum(self._quotas.values()), max(0, position - len(self._quotas))
        counts = {name: (2 * earlier * quota + period) // (2 * period) for name, quota in self._quotas.items()}
        for _ in range(position - sum(counts.values())):
            counts[min(counts, key=lambda name: Fraction(2 * counts[name] + 1, self._quotas[name]))] += 1
        return counts
