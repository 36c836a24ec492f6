import peft
import pytest
import torch

from sennit.models.pretrained.lora import LoraSettings, add_lora
from sennit.training.engine import Engine
from tests.helpers import assert_same, experiment, gradients, language_config, write_documents, write_rows

TEXTS = ["a red cat", "a red cat", "a red cat on a mat", "a red dog", "good", "a blue dog on a mat"]


def tokens_through(layer, built):
    seen = []
    layer.register_forward_hook(lambda module, given, output: seen.append(given[0].shape[1]))
    found = gradients(built)
    return found, seen[-1]


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
def test_a_shared_beginning_runs_once_and_changes_nothing(models, name):
    config = language_config("sft", getattr(models, name), write_rows("t.jsonl", [{"text": text} for text in TEXTS]))
    built = experiment(config)
    found, count = tokens_through(built.model.backbone.packed_body.body.get_input_embeddings(), built)
    batch = built.prefetcher("train").batch(built.samples("train").pick(range(6)))
    rows = [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    assert count == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}) < sum(map(len, rows))
    assert_same(found, gradients(experiment(config, "data.layout=padded")))


@pytest.mark.parametrize("recompute", [False, True])
def test_a_berts_last_layer_runs_where_the_head_looks(models, recompute):
    config = language_config("mlm", models.bert, write_documents("d.jsonl"))
    built = experiment(config)
    Engine(built.model, built.compute).prepare("ddp", recompute, False)
    found, count = tokens_through(built.model.backbone.packed_body.body.encoder.layer[-1].intermediate, built)
    labels = built.prefetcher("train").batch(built.samples("train").pick(range(6)))["labels"]
    assert count == (labels >= 0).sum() + len(labels)
    assert_same(found, gradients(experiment(config, "data.layout=padded")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapted_layer_equals_pefts(dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 12)).to(dtype)
    add_lora(model, LoraSettings(r=4, alpha=6), init_lora_weights=False)
    layer, values = model[0], torch.randn(2, 5, 8, dtype=dtype, requires_grad=True)
    wanted = [values, layer.lora_A.default.weight, layer.lora_B.default.weight]
    ours, theirs = layer(values), peft.tuners.lora.Linear.forward(layer, values)
    tolerance = 1e-6 if dtype == torch.float32 else 0.02
    for first, second in zip(
        *([each, *torch.autograd.grad(each.square().sum(), wanted)] for each in (ours, theirs)), strict=True
    ):
        assert (first - second).norm() < tolerance * second.norm()
