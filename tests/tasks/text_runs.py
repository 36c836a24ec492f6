"""Tiny text classifiers, and evaluations of them with outputs that a test chooses."""

from functools import partial

import torch

from sennit.models.heads.logits import logit_sizes
from sennit.training.engine import Engine
from sennit.training.evaluation import evaluate
from tests.helpers import EXACT, experiment, merged, write_rows


def text_config(labels, target="label", **changes):
    """Each row's text is a word for its number among the distinct labels."""
    numbers = {}
    rows = [{"text": f"kind{numbers.setdefault(str(label), len(numbers))}", target: label} for label in labels]
    base = {
        "task": "classify" if target == "label" else "vqa",
        "output": "run",
        "data": {
            "train": write_rows("t.jsonl", rows),
            "val": "t.jsonl",
            "workers": 0,
            "fields": {"text": {}, target: {}},
        },
        "model": {"type": "concat", "hidden": 16, "encoders": {"text": {"width": 16, "layers": 1}}},
        "optimizer": {"lr": 1e-2},
        "trainer": {"steps": 2, "batch_size": 32, "check": False, **EXACT},
    }
    return merged(base, **changes)


def evaluator(config, logits):
    """The task, and a function that evaluates on val a model that gives row n `logits[n]`."""
    built, logits = experiment(config), torch.as_tensor(logits, dtype=torch.float32)
    sizes = logit_sizes(built.task.heads)

    def chosen(model, arguments, output):
        return dict(zip(sizes, logits[arguments[0].ids].split(list(sizes.values()), 1), strict=True))

    built.model.register_forward_hook(chosen)
    engine = Engine(built.model, built.compute)
    return built.task, partial(evaluate, engine, built.task, built.prefetcher("val"), built.ledger("val"), None)


def evaluated(config, logits):
    task, run = evaluator(config, logits)
    return task, run()
