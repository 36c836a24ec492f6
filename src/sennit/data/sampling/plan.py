"""Which samples make up each step, from integers alone: no sample is loaded to reach a later one."""

from collections.abc import Iterator

import numpy as np

from sennit.data.sampling.order import Order, permuted
from sennit.hashing import number

_CHUNK = 8192
_GROUPED_STEPS = 50


class Plan:
    """A step is the next `batch_size` ids of the order, or as many as fit `batch_tokens` by their `sizes`.

    With `group_by_length`, samples are sorted within windows of about 50 steps, and those steps are shuffled.
    No step has fewer than `least` samples, if the data has that many.
    """

    def __init__(
        self,
        order: Order,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
        sizes: np.ndarray | None = None,
        group_by_length: bool = False,
        drop_last: bool = False,
        least: int = 1,
    ) -> None:
        self.order, self.batch_size, self.batch_tokens, self.sizes = order, batch_size, batch_tokens, sizes
        self.group_by_length, self.drop_last, self.least = group_by_length, drop_last, least
        self._window = _CHUNK
        if group_by_length:
            assert sizes is not None
            typical = batch_size or max(1, int((batch_tokens or 1) / max(sizes[:_CHUNK].mean(), 1)))
            self._window = _GROUPED_STEPS * typical
        self._ends: tuple[int, np.ndarray] | None = None
        self._held: tuple[tuple[int, int], np.ndarray] | None = None

    def count(self, epoch: int) -> int:
        """Returns the number of steps in an epoch."""
        if self.batch_tokens:
            return len(self._token_ends(epoch))
        assert self.batch_size
        whole, rest = divmod(self.order.size, self.batch_size)
        if self.drop_last or not rest:
            return whole
        return whole if whole and rest < self.least and self.batch_size + rest < 2 * self.least else whole + 1

    def steps(self, epoch: int, first: int = 0) -> Iterator[np.ndarray]:
        """Yields the ids of each step of an epoch, from step `first`."""
        for index in range(first, self.count(epoch)):
            yield self.step(epoch, index)

    def step(self, epoch: int, index: int) -> np.ndarray:
        """Returns the ids of one step."""
        count = self.count(epoch)
        if self.group_by_length and self.order.shuffle and index < count - 1:
            block, inside = divmod(index, _GROUPED_STEPS)
            span = min(_GROUPED_STEPS, count - 1 - block * _GROUPED_STEPS)
            key = number(self.order.seed, epoch, block, "steps")
            index += int(permuted(np.array([inside]), span, key)[0]) - inside
        return self._ids(epoch, self._end(epoch, index - 1, count), self._end(epoch, index, count))

    def _end(self, epoch: int, index: int, count: int) -> int:
        if index < 0:
            return 0
        if self.batch_tokens:
            return int(self._token_ends(epoch)[index])
        assert self.batch_size
        end = (index + 1) * self.batch_size
        if self.drop_last:
            return end
        return self.order.size if index == count - 1 else min(end, self.order.size - self.least)

    def _ids(self, epoch: int, start: int, end: int) -> np.ndarray:
        windows = range(start // self._window, (end - 1) // self._window + 1)
        pieces = [self._window_ids(epoch, window) for window in windows]
        ids = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return ids[start - windows[0] * self._window :][: end - start]

    def _window_ids(self, epoch: int, window: int) -> np.ndarray:
        held = self._held
        if held is None or held[0] != (epoch, window):
            start = window * self._window
            ids = self.order.ids(epoch, np.arange(start, min(start + self._window, self.order.size)))
            if self.group_by_length and self.sizes is not None:
                # Up and down by turns, so that a step across two windows also holds like lengths.
                ids = ids[np.argsort(self.sizes[ids % len(self.sizes)] * (1 if window % 2 else -1), kind="stable")]
            held = self._held = ((epoch, window), ids)
        return held[1]

    def _token_ends(self, epoch: int) -> np.ndarray:
        if self._ends is None or self._ends[0] != epoch:
            assert self.sizes is not None and self.batch_tokens
            ends, start, waiting = [], 0, np.empty(0, np.int64)
            for window in range(-(-self.order.size // self._window)):
                waiting = np.concatenate([waiting, self.sizes[self._window_ids(epoch, window) % len(self.sizes)]])
                totals, taken = np.concatenate([[0], np.cumsum(waiting)]), 0
                while True:
                    fitting = int(np.searchsorted(totals, totals[taken] + self.batch_tokens, side="right")) - 1
                    end = max(fitting, taken + self.least)
                    if end >= len(waiting):
                        break
                    ends.append(start + end)
                    taken = end
                start, waiting = start + taken, waiting[taken:]
            if len(waiting) and not self.drop_last:
                ends = [*(ends if len(waiting) >= self.least else ends[:-1]), self.order.size]
            self._ends = (epoch, np.array(ends, np.int64))
        return self._ends[1]


def deal(count: int, ranks: int, sizes: np.ndarray | None = None) -> list[np.ndarray]:
    """Shares a step's positions among ranks: equally many, give or take one, and with `sizes` to like totals."""
    if sizes is None or ranks == 1:
        return np.array_split(np.arange(count), ranks)
    largest_first = np.argsort(-sizes.astype(np.int64), kind="stable")
    totals, owner = np.zeros(ranks, np.int64), np.empty(count, np.int64)
    for start in range(0, count, ranks):
        hand = largest_first[start : start + ranks]
        takers = np.argsort(totals, kind="stable")[: len(hand)]
        owner[hand] = takers
        totals[takers] += sizes[hand]
    return [np.flatnonzero(owner == rank) for rank in range(ranks)]
