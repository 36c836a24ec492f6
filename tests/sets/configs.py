"""Configs with several sets on the small pictures and captions, and the gradient of one of their steps."""

from pathlib import Path

from sennit.data.loading.prefetcher import Position
from sennit.data.loading.sets import mixed_steps
from sennit.training.engine import Engine
from sennit.training.sets import backward
from tests.helpers import EXACT, merged, read_rows, write_rows

IMAGE = {"column": "img", "size": 32}
SGD = {"optimizer": {"type": "sgd", "lr": 0.05, "momentum": 0.9}}


def rows_of(memes, split, start, count):
    rows = read_rows(Path(memes) / f"{split}.jsonl")[start : start + count]
    extra = ({"img": str(memes / row["img"]), "words": len(row["text"].split()) + row["id"] / 100} for row in rows)
    return [row | more for row, more in zip(rows, extra, strict=True)]


def a_set(memes, name, task, fields, start, count, **more):
    """Writes the set's files into the working folder, unless they are there."""
    for split, rows in (
        ("train", rows_of(memes, "train", start, count)),
        ("val", rows_of(memes, "val", start // 4, 7)),
    ):
        if not Path(f"{name}-{split}.jsonl").exists():
            write_rows(f"{name}-{split}.jsonl", rows)
    return {
        "task": task,
        "data": {"train": f"{name}-train.jsonl", "val": f"{name}-val.jsonl", "fields": fields},
        **more,
    }


def with_sets(sets, model, **changes):
    base = {
        "sets": sets,
        "output": "run",
        "data": {"workers": 0},
        "model": {"dropout": 0, **model},
        "optimizer": {"lr": 3e-3},
        "trainer": {"steps": 4, "batch_size": 8, "log_every": 1, "check": False, **EXACT},
    }
    return merged(base, **changes)


def small_model(kind="concat", **more):
    return {"type": kind, "encoders": {"image": {"width": 16}, "text": {"width": 16, "layers": 1}}, **more}


def two_sets(memes, model=None, **changes):
    """Both call their target `label`, with different classes."""
    both = {"image": IMAGE, "text": {}}
    sets = {
        "match": a_set(memes, "match", "classify", both | {"label": {}}, 0, 20),
        "colour": a_set(memes, "colour", "classify", both | {"label": {"column": "colour"}}, 20, 11, weight=0.5),
    }
    return with_sets(sets, model or small_model(hidden=16), **changes)


def three_tasks(memes, model=None, **changes):
    """One set has no text, and one has no image and too few rows to be in every step."""
    sets = {
        "match": a_set(memes, "match", "classify", {"image": IMAGE, "text": {}, "label": {}}, 0, 20),
        "answer": a_set(memes, "answer", "vqa", {"image": IMAGE, "answers": {"column": "colour"}}, 20, 11, weight=0.5),
        "length": a_set(memes, "length", "regress", {"text": {}, "label": {"column": "words"}}, 40, 3, weight=2),
    }
    return with_sets(sets, model or small_model(hidden=16), **changes)


def alone(config, name, **changes):
    """The config of one of the sets, with the encoders of its own fields."""
    of_set = config["sets"][name]
    single = {key: value for key, value in config.items() if key not in ("sets", "mix")}
    single = merged(single | {"task": of_set["task"], "data": config["data"] | of_set["data"]}, **changes)
    encoders = single["model"].get("encoders", {})
    single["model"]["encoders"] = {key: encoders[key] for key in encoders if key in of_set["data"]["fields"]}
    return single


def first_step(built, micro=None):
    prefetchers = {name: built.prefetcher(f"{name}/train") for name in built.sets}
    return prefetchers, next(mixed_steps(prefetchers, Position(), micro))


def step_gradients(built, micro=None):
    built.model.train().zero_grad()
    shares = backward(Engine(built.model, built.compute), built.task, *first_step(built, micro))
    found = {name: weight.grad.clone() for name, weight in built.model.named_parameters() if weight.grad is not None}
    return {term: float(share) for term, share in shares.items()}, found
