import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit.data import Source
from sennit.data.sampling.blocks import Blocks
from sennit.data.sampling.order import Order
from sennit.data.sources import shares


class Numbers(Source):
    def __init__(self, count, blocks=None):
        super().__init__()
        self.count, self.blocks, self.bad_rows = count, blocks, list(range(0, min(count, 500), 7))

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return {"number": row}


def held_by_sorting_all_rows(groups, wanted):
    names, sizes = np.unique(groups, return_counts=True)
    last = int(np.abs(np.cumsum(sizes[:-1]) - wanted).argmin())
    return groups <= names[max(last, int(len(names) > 4))]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 90), min_size=1, max_size=5), st.integers(2, 200), st.integers(1, 60), st.booleans())
def test_a_share_is_that_of_sorting_all_rows(shard_sizes, group_count, wanted, has_ties):
    count = sum(shard_sizes) + 60
    source = Numbers(count, Blocks(np.cumsum([0, *shard_sizes]), count, 4))

    def group_of(row):
        name = f"group {row % group_count}"
        return [name, f"group {row // 9}"] if has_ties and group_count > 40 and row % 13 == 0 else name

    held = held_by_sorting_all_rows(shares.group_numbers(count, group_of), wanted)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shares, "_ROWS_AT_ONCE", 5)
        parts = shares.split_off(source, wanted, group_of, "test")
    for part, rows in zip(parts, (np.flatnonzero(~held), np.flatnonzero(held)), strict=True):
        assert [record["number"] for record in part] == rows.tolist()
        assert [part[row]["number"] for row in part.bad_rows] == [row for row in rows if row % 7 == 0]
        firsts = np.unique(np.searchsorted(rows, source.blocks))
        expected = firsts[firsts < len(rows)].tolist()
        assert list(part.blocks) == expected
        orders = [
            Order(len(part), 0, True, blocks, 3).ids(1, np.arange(len(part))) for blocks in (part.blocks, expected)
        ]
        assert orders[0].tolist() == orders[1].tolist()


def test_a_small_share_needs_no_array_over_all_rows(monkeypatch):
    monkeypatch.setattr(shares, "_ROWS_AT_ONCE", 1000)
    source = Numbers(200_000, Blocks([0, 100_000], 200_000, 32))
    tracemalloc.start()
    try:
        rest, share = shares.split_off(source, 100, str, "test")
        assert (len(rest), len(share), len(rest.blocks)) == (199_900, 100, 6250)
        assert tracemalloc.get_traced_memory()[1] < len(source)
    finally:
        tracemalloc.stop()
