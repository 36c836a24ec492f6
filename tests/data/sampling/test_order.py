"""The order of an epoch at any size, with and without blocks."""

import io
import tarfile
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from sennit.data import read
from sennit.data.sampling.blocks import Blocks
from sennit.data.sampling.order import Order, permuted, unpermuted
from sennit.data.sampling.plan import Plan
from sennit.hashing import number

BILLION = 10**9


def with_peak_memory(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_billion_samples_need_no_table():
    ids, peak = with_peak_memory(lambda: Plan(Order(BILLION, 0, True), 1024).step(3, 900_000))
    assert len(set(ids)) == 1024
    assert ids.max() - ids.min() > 0.9e9
    assert peak < 5e6


def test_a_billion_samples_in_shards_need_no_table_of_their_blocks(monkeypatch):
    with tarfile.open("0.tar", "w") as shard:
        shard.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    source = read("0.tar")
    monkeypatch.setattr(source.table, "file_starts", np.arange(0, BILLION, 50_000))
    monkeypatch.setattr(type(source), "__len__", lambda source: BILLION)
    ids, peak = with_peak_memory(lambda: Plan(Order(BILLION, 0, True, source.blocks, 64), 1024).step(3, 900_000))
    assert len(set(ids)) == 1024
    assert ids.max() - ids.min() > 0.9e9
    assert len({(sample // 50_000, sample % 50_000 // 32) for sample in ids.tolist()}) <= 2 * 64
    assert peak < 5e6


def order_from_a_table(starts, size, key, mixed_blocks):
    blocks = [np.arange(start, end) for start, end in pairwise([*starts, size])]
    shuffled = [blocks[block] for block in permuted(np.arange(len(blocks)), len(blocks), key)]
    windows = []
    for window, first in enumerate(range(0, len(blocks), mixed_blocks)):
        ids = np.concatenate(shuffled[first : first + mixed_blocks])
        windows.append(ids[permuted(np.arange(len(ids)), len(ids), number(key, window))])
    return np.concatenate(windows)


@pytest.mark.parametrize(("shards", "length"), [(1, 1), (9, 4), (200, 3), (40, 32), (70, 500)])
def test_blocks_are_shuffled_as_a_table_of_them_would_be(shards, length):
    edges = np.cumsum([0, *np.random.default_rng(0).integers(1, 200, shards)]).tolist()
    size = edges[-1]
    starts = [start for first, end in pairwise(edges) for start in range(first, end, length)]
    blocks = Blocks(edges[:-1], size, length)
    assert np.asarray(blocks).tolist() == blocks[:] == starts
    for described in (blocks, starts):
        order = Order(size, 7, True, described, 16)
        for epoch in (0, 1):
            expected = order_from_a_table(starts, size, number(7, epoch, "order"), 16)
            assert np.array_equal(order.ids(epoch, np.arange(size)), expected)
            assert np.array_equal(order.ids(epoch, np.arange(5, size, 97)), expected[5::97])


@pytest.mark.parametrize("size", [1, 4096, 4097, 70_000])
def test_a_permutation_can_be_undone(size):
    positions = np.arange(size)
    assert np.array_equal(unpermuted(permuted(positions, size, 5), size, 5), positions)
