import json
import os
import random
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from sennit.data import ArrayField, Field, ImageField, LabelField, Loader, TextField
from sennit.data.sampling.order import Order, permuted
from sennit.data.sampling.plan import Plan, deal
from tests.helpers import picture, refused, write_rows

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


class Noise(Field):
    threadsafe = True

    def load(self, sample):
        return sample.rng(self.name).random(2)

    def columns(self):
        return []


def numbers(count, stream=False, **options):
    rows = [{"x": [n], "y": [-n]} for n in range(count)]
    fields = {"x": ArrayField(), "y": ArrayField(), "noise": Noise()}
    return Loader((lambda: iter(rows)) if stream else rows, fields, **{"shuffle": True} | options)


def by_id(loader):
    """Each sample's tensors, without the padding."""
    found = {}
    for batch in loader:
        for row, sample in enumerate(batch.ids):
            assert sample not in found
            found[sample] = {
                key: np.trim_zeros(value[row].flatten().numpy(), "b").tolist() for key, value in batch.items()
            }
    return found


@seeded
@given(st.integers(4, 60), st.integers(1, 9), st.integers(1, 4), st.integers(0, 3), st.booleans())
def test_each_sample_comes_once_whole_and_the_same_on_any_ranks(count, size, ranks, workers, stream):
    loaders = [
        numbers(count, stream, batch_size=size, workers=workers, rank=rank, world_size=ranks) for rank in range(ranks)
    ]
    epochs = [list(loader) for loader in loaders]
    assert len({len(batches) for batches in epochs}) == 1
    assert stream or len(epochs[0]) == len(loaders[0])
    batches = [batch for batches in epochs for batch in batches]
    assert all(batch["x"].flatten().tolist() == batch.ids == (-batch["y"]).flatten().tolist() for batch in batches)
    assert by_id(batches) == by_id(numbers(count, batch_size=5, workers=0))


@seeded
@given(st.integers(1, 40), st.integers(1, 7), st.integers(0, 30), st.booleans())
def test_resume_is_exact_at_any_position(count, size, drawn, stream):
    def endless(loader):
        while True:
            yield from ((batch.ids, batch["noise"].tolist()) for batch in loader)

    first, second = (numbers(count, stream, batch_size=size, workers=2) for _ in range(2))
    going = endless(first)
    list(islice(going, drawn))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert list(islice(endless(second), 12)) == list(islice(going, 12))


@seeded
@given(st.integers(1, 20_000), st.integers(0, 2**60))
def test_the_order_is_a_permutation(size, key):
    assert np.array_equal(np.sort(permuted(np.arange(size), size, key)), np.arange(size))


@seeded
@given(st.lists(st.integers(1, 50), min_size=1, max_size=400), st.integers(50, 300), st.booleans())
def test_token_budgets_hold(sizes, budget, grouped):
    plan = Plan(Order(len(sizes), 0, True), None, budget, np.array(sizes), grouped)
    steps = list(plan.steps(1))
    assert sorted(np.concatenate(steps)) == list(range(len(sizes)))
    assert all(np.array(sizes)[step].sum() <= budget for step in steps)
    assert len(steps) <= sum(sizes) / (budget - 49) + 1


def test_grouping_saves_padding_and_ranks_get_like_totals():
    sizes = np.random.default_rng(0).integers(1, 200, 5000)
    plain, grouped = (
        sum(sizes[s].max() * len(s) for s in Plan(Order(5000, 0, True), 16, None, sizes, by).steps(0))
        for by in (False, True)
    )
    assert grouped < 1.1 * sizes.sum() < 0.7 * plain
    totals = [sizes[:64][own].sum() for own in deal(64, 4, sizes[:64])]
    assert max(totals) < 1.02 * min(totals)


def test_dataloader_habits():
    loader = numbers(10, batch_size=4, drop_last=True)
    first = [batch.ids for batch in loader]
    unfinished = next(iter(loader)).ids
    assert [len(ids) for ids in first] == [4, 4]
    assert unfinished != first[0]
    assert next(iter(loader)).ids == unfinished
    loader.set_epoch(0)
    assert [batch.to("cpu").ids for batch in loader] == first
    refused("resume-differs", numbers(11, batch_size=4).load_state_dict, loader.state_dict())
    refused("config-value", numbers, 5, batch_size=0)


def meme_loader(memes, models, **options):
    image = ImageField("img", size=24, augment=["crop", "flip", "color"], **options.pop("image", {}))
    return Loader(
        memes / "train.jsonl",
        {"image": image, "text": TextField(tokenizer=models.bert), "label": LabelField()},
        8,
        shuffle=True,
        **options,
    )


def test_workers_change_nothing_and_epochs_do(memes, models):
    loader = meme_loader(memes, models, workers=0)
    first = by_id(loader)
    assert by_id(meme_loader(memes, models, workers=3)) == first
    assert by_id(loader) != first
    val = loader.like(memes / "val.jsonl")
    assert by_id(val) == by_id(val)
    assert next(iter(val)).ids == list(range(8))


def test_a_stock_dataloader_gives_the_same_batches_under_spawn(memes, models):
    loader = meme_loader(memes, models)
    stock = DataLoader(
        **loader.for_dataloader(), num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
    )
    assert len(stock) == len(loader)
    for _ in range(2):
        assert by_id(stock) == by_id(loader)


def test_users_code_runs_in_processes_with_a_seed_for_each_sample():
    class Drawn(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, at):
            return [random.random(), np.random.rand(), torch.rand(1).item()], [os.getpid()]

    here, apart = (
        by_id(Loader(Drawn(), {"x": ArrayField(0, shape=[3]), "pid": ArrayField(1, shape=[1])}, 3, workers=n))
        for n in (0, 2)
    )
    assert {at: each["x"] for at, each in here.items()} == {at: each["x"] for at, each in apart.items()}
    assert len({value for each in here.values() for value in each["x"]}) == 36
    assert all(each["pid"] != [os.getpid()] for each in apart.values())


def test_a_dead_worker_is_an_error():
    class Fatal(Field):
        def load(self, sample):
            os._exit(1)

    assert refused("worker-died", list, Loader([{"x": 1}], {"x": Fatal()}, workers=1)).line == 1


def test_an_exception_in_a_field_names_the_row():
    class Faulty(Field):
        def load(self, sample):
            return [1 / sample["x"]]

    assert refused("load-failed", list, Loader([{"x": 1}, {"x": 0}], {"x": Faulty()}, 2, workers=0)).line == 2


def test_a_bad_row_is_left_out_and_nothing_shifts():
    rows = [{"image": picture(f"{n}.jpg", seed=n)} for n in range(8)]
    write_rows("rows.jsonl", rows)

    def loader(**options):
        return Loader("rows.jsonl", {"image": ImageField(size=8)}, 3, shuffle=True, **options)

    whole = [batch.ids for batch in loader()]
    Path("5.jpg").write_bytes(Path("5.jpg").read_bytes()[:-200])
    damaged = loader()
    assert [batch.ids for batch in damaged] == [[n for n in ids if n != 5] for ids in whole]
    list(damaged)
    assert [(each.file, each.line, each.code) for each in damaged.skipped] == [("rows.jsonl", 6, "media-damaged")]
    refused("too-many-bad-rows", list, loader(max_bad_rows=0))


def test_mistakes_in_the_fields_are_named():
    rows = [{"caption": "a", "label": "x", "other": "y"}]
    assert '"caption"' in refused("column-missing", Loader, rows, {"text": TextField("captoin")}).fix
    assert (
        "prefix" in refused("field-collision", list, Loader(rows, {"label": LabelField(), "other": LabelField()})).fix
    )
    assert set(next(iter(Loader(rows, {"label": LabelField(), "other": LabelField(prefix="b_")})))) == {
        "labels",
        "b_labels",
    }


def test_streams():
    class Counting(IterableDataset):
        def __iter__(self):
            return ({"x": [n]} for n in range(30))

    loader = Loader(Counting(), {"x": ArrayField()}, 7, shuffle=True, workers=3)
    first, second = ([n for batch in loader for n in batch.ids] for _ in range(2))
    assert sorted(first) == list(range(30)) != first != second
    once = Loader(iter(Counting()), {"x": ArrayField()}, 7)
    assert len(by_id(once)) == 30
    refused("stream-used", list, once)


def test_imports_stay_light(models):
    TextField(tokenizer=models.bert).tokenizer  # noqa: B018 - the first use goes through transformers
    script = f"""
import sys, sennit, sennit.cli
assert not {{"torch", "numpy", "pydantic"}} & set(sys.modules)
from sennit.data import Loader, TextField
next(iter(Loader([{{"text": "a"}}], {{"text": TextField(tokenizer={models.bert!r})}})))
assert not {{"transformers", "torchvision", "av", "sennit.models", "sennit.training"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_half_used_loader_ends_quietly():
    script = "from sennit.data import *; left = iter(Loader([{'x': [1]}] * 99, {'x': ArrayField()}, 2)); next(left)"
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stderr == b""


def test_a_kept_part_of_a_batch_is_never_written_over():
    rows = [{"image": picture(f"{n}.png", seed=n)} for n in range(12)]
    loader = Loader(rows, {"image": ImageField(size=600)}, 1, workers=2)
    expected = [batch["pixel_values"][0, 1].clone() for batch in loader]
    kept = [batch["pixel_values"][0, 1].numpy() for batch in loader]
    assert all(map(np.array_equal, kept, expected))
    assert len({batch["pixel_values"].data_ptr() for _ in range(3) for batch in loader}) < 12


@pytest.mark.gpu
def test_batches_on_a_gpu_equal_those_on_the_host(memes, models):
    for moved, plain in zip(meme_loader(memes, models, device="cuda"), meme_loader(memes, models), strict=True):
        torch.testing.assert_close(dict(moved.to("cpu")), dict(plain))
