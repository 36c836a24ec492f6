"""Runs of samples that are cheap to read together, described without a table of them.

A billion samples in runs of 32 make 31 million blocks. Only the last block of each shard is short, so the shards'
edges say where every block lies, and memory grows with the shards alone.
"""

from collections.abc import Sequence
from typing import overload

import numpy as np
from numpy.typing import DTypeLike


class Blocks(Sequence[int]):
    """Gives the first sample of each block, where each shard is cut into blocks of `length` samples and a rest."""

    def __init__(self, shard_starts: Sequence[int] | np.ndarray, size: int, length: int) -> None:
        self.length = length
        self.shard_starts = np.asarray(shard_starts, np.int64)
        shard_sizes = np.diff(self.shard_starts, append=size)
        counts = np.maximum(1, -(-shard_sizes // length))
        self._first_blocks = np.concatenate([[0], np.cumsum(counts)])
        shortfalls = counts * length - shard_sizes
        self.short: np.ndarray = self._first_blocks[1:][shortfalls > 0] - 1
        """The blocks that have fewer than `length` samples."""
        self.shortfalls: np.ndarray = shortfalls[shortfalls > 0]
        """How many samples each of those lacks."""

    @classmethod
    def of(cls, starts: Sequence[int] | np.ndarray, size: int) -> "Blocks":
        """Describes any blocks of `size` samples, given the first sample of each."""
        if isinstance(starts, Blocks):
            return starts
        return cls(starts, size, int(np.diff(starts, append=size).max()))

    def __len__(self) -> int:
        return int(self._first_blocks[-1])

    @overload
    def __getitem__(self, block: int) -> int: ...

    @overload
    def __getitem__(self, block: slice) -> list[int]: ...

    def __getitem__(self, block: int | slice) -> int | list[int]:
        return self.starts(np.asarray(range(len(self))[block], np.int64)).tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.starts(np.arange(len(self))), dtype)

    def starts(self, blocks: np.ndarray) -> np.ndarray:
        """Returns the first sample of each of some blocks."""
        shards = np.searchsorted(self._first_blocks, blocks, side="right") - 1
        return self.shard_starts[shards] + (blocks - self._first_blocks[shards]) * self.length

    def containing(self, samples: np.ndarray) -> np.ndarray:
        """Returns the block that each of some samples lies in."""
        shards = np.searchsorted(self.shard_starts, samples, side="right") - 1
        return self._first_blocks[shards] + (samples - self.shard_starts[shards]) // self.length


class ShuffledBlocks:
    """Blocks laid end to end in a new order. A block's place in that order is its slot."""

    def __init__(self, blocks: Blocks, short_slots: np.ndarray) -> None:
        """`short_slots` holds the slot of each of `blocks.short`."""
        by_slot = np.argsort(short_slots)
        self._length, self._count = blocks.length, len(blocks)
        self._short_slots = short_slots[by_slot]
        self._lacking = np.concatenate([[0], np.cumsum(blocks.shortfalls[by_slot])])
        """How many samples the first 0, 1, 2, ... short blocks lack together."""
        self._short_ends = (self._short_slots + 1) * self._length - self._lacking[1:]

    def start(self, slot: int) -> int:
        """Returns the position at which a slot begins. Past the last slot, that is the number of samples."""
        slot = min(slot, self._count)
        return slot * self._length - int(self._lacking[np.searchsorted(self._short_slots, slot)])

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slot that each position lies in, and how far into it."""
        short_before = np.searchsorted(self._short_ends, positions, side="right")
        return np.divmod(positions + self._lacking[short_before], self._length)
