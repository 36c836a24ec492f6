"""The order of an epoch, as a function from positions to sample ids that needs no table.

A billion shuffled ids would fill 8 GB. A Feistel network gives any one of them in a few multiplications.
"""

from collections.abc import Sequence

import numpy as np

from sennit.hashing import number

_ROUNDS = 8
_SMALL = 4096  # Below this a Feistel network has too few bits to mix well, and a table costs nothing.
_MIX_PERIOD = 10_000


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser. NumPy's own generators may change between its releases; this cannot."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permuted(positions: np.ndarray, size: int, key: int) -> np.ndarray:
    """Where `positions` go under the permutation of range(size) that `key` picks."""
    if size <= _SMALL:
        return np.argsort(_mixed(_mixed(np.arange(size, dtype=np.uint64)) ^ np.uint64(key)))[positions]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    round_keys = [np.uint64(number(key, turn)) for turn in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):  # The network permutes a power of four. Walking on until in range keeps it a permutation.
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_mixed(right ^ round_key) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


class Order:
    """Every sample once an epoch.

    `blocks` holds the first id of each run of samples that are cheap to read together, such as a shard. The runs are
    then shuffled, and samples are shuffled among `mixed_blocks` runs at a time.
    """

    def __init__(
        self, size: int, seed: int, shuffle: bool, blocks: Sequence[int] | None = None, mixed_blocks: int = 16
    ) -> None:
        self.size, self.seed, self.shuffle = size, seed, shuffle
        self._edges = np.array([*blocks, size]) if blocks is not None and len(blocks) > mixed_blocks else None
        self._mixed_blocks = mixed_blocks

    def ids(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not self.shuffle:
            return positions
        key = number(self.seed, epoch, "order")
        if self._edges is None:
            return permuted(positions, self.size, key)
        count = len(self._edges) - 1
        blocks = permuted(np.arange(count), count, key)
        starts = np.concatenate([[0], np.cumsum(np.diff(self._edges)[blocks])])
        windows = np.append(starts[: -1 : self._mixed_blocks], self.size)
        window_of = np.searchsorted(windows, positions, side="right") - 1
        shuffled = np.empty_like(positions)
        for window in np.unique(window_of):
            first, end, inside = windows[window], windows[window + 1], window_of == window
            shuffled[inside] = first + permuted(positions[inside] - first, int(end - first), number(key, window))
        slot = np.searchsorted(starts, shuffled, side="right") - 1
        return self._edges[blocks[slot]] + shuffled - starts[slot]


class WeightedOrder(Order):
    """Sources in fixed shares, spread evenly. Each goes through all of its samples before it repeats one.

    It gives `id + size * passes`, where `passes` counts how often the sample's source has been gone through.
    """

    def __init__(self, orders: Sequence[Order], weights: Sequence[float]) -> None:
        super().__init__(sum(order.size for order in orders), orders[0].seed, orders[0].shuffle)
        self._orders = orders
        self._firsts = np.cumsum([0, *(order.size for order in orders)])
        self._quotas = [max(1, round(weight / sum(weights) * _MIX_PERIOD)) for weight in weights]
        turns = sorted(
            ((draw + 0.5) / quota, source, draw) for source, quota in enumerate(self._quotas) for draw in range(quota)
        )
        self._sources, self._draws = (np.array([turn[column] for turn in turns]) for column in (1, 2))

    def ids(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        periods, turns = np.divmod(positions + epoch * self.size, len(self._sources))
        ids = np.empty_like(positions)
        for source, order in enumerate(self._orders):
            passes, inner = np.divmod(periods * self._quotas[source] + self._draws[turns], order.size)
            own = self._sources[turns] == source
            for each in np.unique(passes[own]):
                chosen = own & (passes == each)
                ids[chosen] = self._firsts[source] + order.ids(int(each), inner[chosen]) + each * self.size
        return ids
