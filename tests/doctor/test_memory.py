"""`check` says what a run will need, before it loads the weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import sennit
from sennit.training.optimizer import build_optimizer
from tests.helpers import experiment, gradients, language_config, write_chats, write_rows


@pytest.mark.parametrize(
    "changes",
    [{}, {"model__lora": {"r": 2}, "model__quantize": "4bit", "optimizer": {"type": "sgd", "momentum": 0.9}}],
)
def test_it_counts_what_a_step_holds(models, changes):
    rows = write_rows("rows.jsonl", [{"prompt": f"{n} cat " * 20, "completion": "a dog " * 20} for n in range(6)])
    config = language_config("sft", models.qwen2, rows, data__layout="padded", **changes)
    need = sennit.check(config).coverage["memory"]
    built, kept = experiment(config), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        _, found = gradients(built, training=True)
    optimizer = build_optimizer(built.settings.optimizer, built.model)
    optimizer.step()
    state = [value for values in optimizer.state.values() for value in values.values() if value.ndim]
    assert need["weights"] == sum(weight.nbytes for weight in built.model.parameters())
    assert need["gradients"] == sum(gradient.nbytes for gradient in found.values())
    assert need["optimizer"] == sum(value.nbytes for value in state)
    assert 1 < need["activations"] / sum(kept.values()) < 2  # The backward pass adds to what is kept for it.


def test_weights_that_cannot_fit_are_not_loaded(models):
    shutil.copytree(models.qwen2, "huge", ignore=shutil.ignore_patterns("*.safetensors"))
    stated = json.loads(Path("huge/config.json").read_text()) | {"hidden_size": 2**19, "intermediate_size": 2**21}
    Path("huge/config.json").write_text(json.dumps(stated))
    report = sennit.check(language_config("sft", str(Path("huge").resolve()), write_chats("chats.jsonl")))
    (error,) = report.of("error")
    assert error.code == "memory-low"
    assert "model.quantize=4bit" in error.fix
    assert report.coverage["memory"]["rows"] == 1
