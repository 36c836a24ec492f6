"""Backbones give states, heads read them, and the two together can be traced."""

from pathlib import Path

import pytest
import torch

import sennit
from tests.helpers import (
    ROOT,
    assert_same,
    classify_config,
    experiment,
    first_batch,
    gradients,
    language_config,
    read_rows,
    refused,
    write_chats,
    write_documents,
    write_rows,
)


def config(memes, models, kind, **changes):
    encoders = {"text": models.bert, "image": models.vit}
    sizes = {"width": 16, "layers": 2} if kind == "mbt" else {}
    return classify_config(memes, model={"type": kind, "encoders": encoders, **sizes}, **changes)


def traced_and_eager(built):
    """The outputs for a batch with other lengths than the one that was traced with."""
    model, batch = built.model.eval(), first_batch(built)
    keys = [key for field_input in model.inputs.values() for key in field_input.keys]
    example, other = {key: batch[key] for key in keys}, {key: batch[key].flip(0) for key in keys}
    with torch.no_grad():
        return torch.export.export(model, (example,)).module()(other), model(other), other


@pytest.mark.parametrize("kind", ["concat", "late", "mmbt", "visual_bert", "vilbert", "mbt", "dual_encoder"])
def test_a_fusion_model_can_be_traced(memes, models, kind):
    made = config(memes, models, kind)
    if kind == "dual_encoder":
        made["task"], made["data"]["fields"]["label"] = "contrastive", False
    traced, eager, _ = traced_and_eager(experiment(made))
    assert_same(traced, eager)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_transformers_classifier_can_be_traced(memes, models, name):
    model = {"type": "hf", "name": getattr(models, name), "lora": {"r": 2}}
    built = experiment(classify_config(memes, model=model, data__fields={"text": {}, "label": {}}))
    assert_same(*traced_and_eager(built)[:2])


def test_a_decoder_can_be_traced_and_gives_every_position_without_labels(models):
    built = experiment(language_config("sft", models.llama, write_chats("c.jsonl")))
    traced, eager, inputs = traced_and_eager(built)
    ((name, logits),), is_real = traced.items(), inputs["attention_mask"].bool()
    assert_same(logits[is_real], eager[name][is_real])


@pytest.mark.parametrize("kind", ["mmbt", "visual_bert", "mbt"])
def test_a_fusion_model_serves_masked_language_modelling(memes, models, kind):
    documents = read_rows(write_documents("d.jsonl"))
    rows = write_rows(
        "rows.jsonl", [row | {"image": str(memes / f"img/{n + 1}.jpg")} for n, row in enumerate(documents)]
    )
    made = config(memes, models, kind, task="mlm")
    made["data"] = {"train": rows, "fields": {"text": {"type": "sentence_pairs"}, "image": {}}}
    built = experiment(made)
    whole = gradients(built)
    assert_same(whole, gradients(built, micro=1))
    assert_same(whole, gradients(experiment(made, "data.layout=padded")))
    assert any(gradient.any() for name, gradient in whole[1].items() if "encoders.image" in name)


def test_a_backbone_serves_the_tasks_that_fit_its_states(memes, models):
    def contrastive(kind):
        return experiment(config(memes, models, kind, task="contrastive"), "data.fields.label=false").model

    assert [name for name, _ in contrastive("late").named_parameters() if "logit_scale" in name]
    assert "dual_encoder" in refused("model-unfit", contrastive, "mmbt").fix
    assert sennit.train(config(memes, models, "dual_encoder", trainer__steps=2)).metrics["val"]["loss"] < 1


def test_without_adapters_a_model_answers_as_its_checkpoint(models):
    made = language_config("sft", models.llama, write_chats("c.jsonl"))
    plain, built = experiment(made), experiment(made, "model.lora={r: 2}")
    model, batch = built.model.eval(), first_batch(built)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    with model.without_adapters():
        assert_same(model(batch), plain.model.eval()(batch))
    with pytest.raises(AssertionError):
        assert_same(model(batch), plain.model(batch))
    assert trained == [name for name, weight in model.named_parameters() if weight.requires_grad]


@pytest.mark.parametrize("kind", ["concat", "mbt"])
def test_the_example_encoder(memes, models, kind):
    example = ROOT / "examples/encoder_plugin.py"
    assert len(example.read_text().splitlines()) < 20
    made = config(memes, models, kind, plugins=[example], trainer__steps=2, trainer__check=True)
    made["model"]["encoders"]["text"] = {"type": "bag", "width": 8}
    run = sennit.train(made)
    assert [finding for finding in run.summary["findings"] if finding["severity"] != "info"] == []
    predictor = sennit.load(Path(run.path), trust_code=True)
    assert predictor.model.encoders["text"].table.weight.shape[1] == 8
    assert "label" in predictor.predict(memes / "val.jsonl")[0]


def test_the_order_of_a_trained_models_labels_cannot_be_changed(memes):
    run = sennit.train(classify_config(memes, trainer__steps=1))
    refused("config-value", sennit.load, run, "data.fields.label.names=[1, 0]")
    refused("config-value", sennit.evaluate, run.path, "data.fields.label.names=[1, 0]")
