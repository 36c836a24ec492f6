from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import sennit
from sennit.data import ArrayField, Loader, read
from sennit.data.sources.formats import tar_samples
from tests.helpers import classify_config, curve, interrupted, refused, write_shards


@pytest.fixture
def shards():
    return write_shards("shards", [12] * 8)


def loader(shards, size=8, rank=0, ranks=1, lanes=4, **options):
    stream = read(shards, stream=True, interleave=lanes, shuffle_buffer=16)
    fields = {"number": ArrayField(column="json.number")}
    return Loader(stream, fields, size and size // ranks, rank=rank, world_size=ranks, **{"shuffle": True} | options)


def numbers(batches, count):
    return [batch["number"].flatten().int().tolist() for batch in islice(batches, count)]


def test_a_pass_has_each_sample_once_and_the_next_another_order(shards):
    steps = numbers(loader(shards), 24)
    first, second = ([number for step in part for number in step] for part in (steps[:12], steps[12:]))
    assert sorted(first) == sorted(second) == list(range(96))
    assert first != second
    assert all(len({number // 12 for number in step}) >= 4 for step in steps)
    assert numbers(loader(shards, seed=1), 2) != steps[:2]


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_steps_are_the_same_on_any_number_of_ranks(shards, ranks):
    parts = [numbers(loader(shards, rank=rank, ranks=ranks), 30) for rank in range(ranks)]
    joined = [[number for part in step for number in part] for step in zip(*parts, strict=True)]
    assert joined == numbers(loader(shards, workers=0), 30)


def test_each_file_is_read_by_one_rank_in_a_pass(shards, monkeypatch):
    loaders = [loader(shards, rank=rank, ranks=4, workers=0) for rank in range(4)]
    opened, original = Counter(), tar_samples.rows
    monkeypatch.setattr(tar_samples, "rows", lambda file: opened.update([Path(file).name]) or original(file))
    for batches in loaders:
        numbers(batches, 12)
    assert list(opened.values()) == [1] * 8


def test_a_state_resumes_and_is_refused_under_other_lanes(shards):
    first, second = loader(shards), loader(shards)
    numbers(first, 15)
    second.load_state_dict(first.state_dict())
    assert numbers(second, 5) == numbers(loader(shards), 20)[15:]
    refused("resume-differs", loader(shards, lanes=2).load_state_dict, first.state_dict())


def test_without_shuffling_it_is_read_once_in_order(shards):
    assert [number for step in numbers(loader(shards, shuffle=False), 99) for number in step] == list(range(96))


def test_lanes_that_do_not_fit_are_refused(shards):
    assert "8 files" in refused("config-value", loader, shards, 18, lanes=9).message
    assert "8 samples" in refused("config-value", loader, shards, lanes=3).message
    assert "batch_tokens" in refused("config-value", loader, shards, None, batch_tokens=50).message
    assert "stream" in refused("config-value", read, shards, interleave=2).message


def test_ranks_that_each_read_all_files_are_told_of_lanes(shards, caplog):
    caplog.set_level("INFO", "sennit")
    loader(shards, ranks=2)
    assert "stream-undivided" not in caplog.text
    loader(shards, ranks=2, lanes=None)
    assert "interleave: 2" in caplog.text


def test_a_run_on_lanes_resumes_exactly(shards, memes):
    data = {"train": {"path": shards, "stream": True, "interleave": 4}, "fields": {"text": {}, "label": {}}}
    config = classify_config(memes, data=data, model__encoders={"text": {"width": 16}}, trainer__steps=12)
    whole = sennit.train(config, "output=whole", "trainer.check=true")
    interrupted(config, 5)
    assert curve(sennit.train(config)) == curve(whole)
    assert len(sennit.show(config, step=10)["samples"]) == 12
