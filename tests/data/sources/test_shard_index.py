import shutil
from pathlib import Path

import pytest

from sennit.data import cache, read
from sennit.data.sources.formats import shard_table
from tests.helpers import refused, write_shards

pytestmark = pytest.mark.usefixtures("cold_cache")


@pytest.fixture
def indexed(monkeypatch):
    """The shards that this process has read to index them."""
    names, original = [], shard_table.index_shard
    monkeypatch.setattr(
        shard_table, "index_shard", lambda file, *more: names.append(Path(file).name) or original(file, *more)
    )
    return names


@pytest.mark.parametrize("keep_text", [False, True])
def test_indexed_rows_equal_streamed_ones(keep_text):
    shards = write_shards("shards", [33, 0, 64, 1, 31])
    source = read(shards, keep_text=keep_text)
    assert list(source) == list(read(shards, stream=True))
    assert (len(source), source[-1]["json"]["number"]) == (129, 128)
    assert source.place(97) == (str(Path("shards/000097-1.tar")), 1)
    assert [finding.code for finding in source.findings] == ["source-empty"]
    assert source.fingerprint == read(shards, keep_text=not keep_text).fingerprint


def test_the_index_takes_under_50_bytes_a_sample():
    source = read(write_shards("shards", [1000, 1000]))
    assert sum(entry.size for entry in cache.entries()) < 50 * len(source)


def test_only_new_and_changed_shards_are_read_again(indexed):
    shards = write_shards("shards", [5, 5])
    before = read(shards).fingerprint
    write_shards("shards", [5], start=10)
    assert read(shards).fingerprint != before
    write_shards("shards", [5], start=5)
    assert len(read(shards)) == 15
    assert indexed == ["000000-5.tar", "000005-5.tar", "000010-5.tar", "000005-5.tar"]


def test_an_index_that_was_cut_off_goes_on_where_it_stopped(indexed):
    shards = write_shards("shards", [5, 5, 5])
    whole = Path("shards/000010-5.tar").read_bytes()
    Path("shards/000010-5.tar").write_bytes(whole[:2100])
    refused("file-damaged", read, shards)
    Path("shards/000010-5.tar").write_bytes(whole)
    indexed.clear()
    assert len(read(shards)) == 15
    assert indexed == ["000010-5.tar"]


def test_a_rank_takes_its_own_shards_first_and_leaves_those_that_another_finishes(indexed, monkeypatch):
    shards, counting = write_shards("shards", [2] * 6), shard_table.index_shard

    def while_the_other_rank_works(file, *more):
        if file.endswith("000010-2.tar"):
            read(["shards/000000-2.tar", "shards/000004-2.tar"])
            del indexed[-2:]
        return counting(file, *more)

    monkeypatch.setattr(shard_table, "index_shard", while_the_other_rank_works)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [row["json"]["number"] for row in read(shards)] == list(range(12))
    assert [int(name[:6]) for name in indexed] == [2, 6, 10, 8]


@pytest.mark.slow
def test_processes_make_the_same_index_and_pass_on_an_error(monkeypatch):
    shards = write_shards("shards", [40] * 5)
    alone = read(shards)
    rows, fingerprint = list(alone), alone.fingerprint
    cache.clear()
    pools, original = [], shard_table.process_pool
    monkeypatch.setattr(shard_table, "process_pool", lambda count: pools.append(count) or original(count))
    monkeypatch.setattr(shard_table, "_SECONDS_WORTH_PROCESSES", 0)
    monkeypatch.setattr(shard_table, "cores_of_rank", lambda: 2)
    assert (list(read(shards)), read(shards).fingerprint, pools) == (rows, fingerprint, [2])
    cache.clear()
    Path("shards/000120-40.tar").write_bytes(Path("shards/000120-40.tar").read_bytes()[:2100])
    assert refused("file-damaged", read, shards).file.endswith("000120-40.tar")


def test_rows_come_though_the_cache_is_cleared_or_damaged():
    shards = write_shards("shards", [5, 5, 5])
    rows, source = list(read(shards)), read(shards)
    cache.clear()
    assert list(source) == rows
    for segment in cache.root().glob("index/*/*.bin"):
        segment.write_bytes(bytes(segment.stat().st_size))
    assert list(read(shards)) == rows


def test_a_shard_that_goes_during_a_run_is_an_error_and_no_bad_row():
    source = read(write_shards("shards", [5]))
    shutil.rmtree("shards")
    refused("source-missing", source.__getitem__, 2)
