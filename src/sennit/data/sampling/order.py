"""The order of an epoch, as a function from positions to sample ids that needs no table.

A billion shuffled ids would fill 8 GB. A Feistel network gives any one of them in a few multiplications.
"""

from collections.abc import Sequence

import numpy as np

from sennit.data.sampling.blocks import Blocks, ShuffledBlocks
from sennit.hashing import number

_ROUNDS = 8
_SMALL = 4096  # Below this a Feistel network has too few bits to mix well, and a table costs nothing.


def _mixed(values: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's finaliser. NumPy's own generators may change between its releases; this cannot."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permuted(positions: np.ndarray, size: int, key: int) -> np.ndarray:
    """Returns where `positions` go under the permutation of range(size) that `key` picks."""
    if size <= _SMALL:
        return _table(size, key)[positions]
    return _feistel(positions, size, key, inverse=False)


def unpermuted(values: np.ndarray, size: int, key: int) -> np.ndarray:
    """Returns the positions that `permuted` sends to `values`."""
    if size <= _SMALL:
        return np.argsort(_table(size, key))[values]
    return _feistel(values, size, key, inverse=True)


def _table(size: int, key: int) -> np.ndarray:
    return np.argsort(_mixed(_mixed(np.arange(size, dtype=np.uint64)) ^ np.uint64(key)))


def _feistel(positions: np.ndarray, size: int, key: int, inverse: bool) -> np.ndarray:
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    round_keys = [np.uint64(number(key, turn)) for turn in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):  # The network permutes a power of four. Walking on until in range keeps it a permutation.
        left, right = values[outside] >> half, values[outside] & mask
        if inverse:
            for round_key in reversed(round_keys):
                left, right = right ^ (_mixed(left ^ round_key) & mask), left
        else:
            for round_key in round_keys:
                left, right = right, left ^ (_mixed(right ^ round_key) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


class Order:
    """Gives every sample once an epoch.

    `blocks` holds the first id of each run of samples that are cheap to read together, such as a shard. The runs are
    then shuffled, and samples are shuffled among `mixed_blocks` runs at a time.
    """

    def __init__(
        self, size: int, seed: int, shuffle: bool, blocks: Sequence[int] | None = None, mixed_blocks: int = 16
    ) -> None:
        self.size, self.seed, self.shuffle = size, seed, shuffle
        self._blocks = Blocks.of(blocks, size) if blocks is not None and len(blocks) > mixed_blocks else None
        self._mixed_blocks = mixed_blocks
        self._last_shuffled: tuple[int, ShuffledBlocks] | None = None

    def ids(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Returns the sample at each of some positions of an epoch."""
        if not self.shuffle:
            return positions
        key = number(self.seed, epoch, "order")
        if self._blocks is None:
            return permuted(positions, self.size, key)
        shuffled = self._shuffled(self._blocks, key)
        slots, offsets = shuffled.locate(self._mixed_in_windows(positions, shuffled, key))
        distinct_slots, slot_indices = np.unique(slots, return_inverse=True)
        starts = self._blocks.starts(permuted(distinct_slots, len(self._blocks), key))
        return starts[slot_indices] + offsets

    def _shuffled(self, blocks: Blocks, key: int) -> ShuffledBlocks:
        last = self._last_shuffled
        if last is None or last[0] != key:
            last = self._last_shuffled = (key, ShuffledBlocks(blocks, unpermuted(blocks.short, len(blocks), key)))
        return last[1]

    def _mixed_in_windows(self, positions: np.ndarray, shuffled: ShuffledBlocks, key: int) -> np.ndarray:
        """Shuffles positions within windows of `mixed_blocks` neighbouring slots."""
        slots, _ = shuffled.locate(positions)
        windows = slots // self._mixed_blocks
        mixed = np.empty_like(positions)
        for window in np.unique(windows).tolist():
            first = shuffled.start(window * self._mixed_blocks)
            end = shuffled.start((window + 1) * self._mixed_blocks)
            inside = windows == window
            mixed[inside] = first + permuted(positions[inside] - first, end - first, number(key, window))
        return mixed
