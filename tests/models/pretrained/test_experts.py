"""LoRA on the fused experts of a mixture."""

import pytest
import torch
import transformers as hf

import sennit
from tests.helpers import assert_same, experiment, language_config, merged, write_chats
from tests.models.pretrained.outputs import IDS, logits_of


def with_lora(models, **lora):
    changes = {"model__lora": {"r": 2, **lora}, "optimizer__lr": 2e-2, "trainer__steps": 3, "data__val": None}
    return language_config("sft", models.mixture, write_chats("chats.jsonl"), **changes)


def test_experts_are_adapted_exported_and_inherited(models):
    config = with_lora(models, dropout=0.1)
    config["model"].pop("dropout")
    sennit.train(config)
    trained = logits_of(sennit.load("run", device="cpu", precision="fp32").model)
    sennit.export("run", "adapter", merge=False)
    folders = models.mixture, sennit.export("run", "merged")
    before, after = (hf.AutoModelForCausalLM.from_pretrained(folder) for folder in folders)
    assert_same(after(IDS).logits, trained, 1e-4)
    for name in ("gate_up_proj", "down_proj"):
        old, new = (getattr(model.model.layers[0].mlp.experts, name) for model in (before, after))
        assert torch.linalg.matrix_rank(new - old, atol=1e-5).tolist() == [2] * 4
    for lora in ({"r": 3}, None):
        started = experiment(merged(config, output="next", model__init_from="run", model__lora=lora)).model.eval()
        assert_same(logits_of(started), trained, 1e-4)


@pytest.mark.parametrize(
    ("targets", "stacks", "is_noted"),
    [(["q_proj"], 0, True), (["experts"], 4, False), (["q_proj", "gate_proj", "up_proj"], 2, True)],
)
def test_targets_choose_among_the_experts(models, targets, stacks, is_noted, caplog):
    with caplog.at_level("INFO", "sennit"):
        (adapted,) = experiment(with_lora(models, targets=targets)).model.backbone.peft_models()
    assert len(adapted.base_model.targeted_parameter_names) == stacks
    assert ("does not adapt the experts" in caplog.text) == is_noted
