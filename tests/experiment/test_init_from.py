"""A model that starts from a run gives that run's outputs, and whatever is new in a frozen model trains."""

import logging

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import sennit
from sennit.training.nonfinite import tensors_in
from tests import tiny
from tests.helpers import (
    assert_same,
    classify_config,
    experiment,
    first_batch,
    language_config,
    merged,
    weights,
    write_chats,
    write_documents,
    write_rows,
)

TOKENS = ["<x>", "<y>", "<z>"]
QUICK = {"optimizer__lr": 2e-2, "trainer__steps": 3, "data__val": None}


def language(task, model, **changes):
    if task == "classify":
        rows = [{"text": f"{word} <y> cat <x>", "label": "ab"[at % 2]} for at, word in enumerate(tiny.WORDS[:8])]
        data, fields = write_rows("labelled.jsonl", rows), {"text": {"add_tokens": TOKENS}, "label": {}}
    elif task == "sft":
        data, fields = write_chats("chats.jsonl"), {"chat": {"add_tokens": TOKENS}}
    else:
        data, fields = write_documents("documents.jsonl"), {"text": {"type": "sentence_pairs", "add_tokens": TOKENS}}
    return language_config(task, model, data, **{"data__fields": fields, **QUICK, **changes})


def assert_starts_as(run, config):
    built = experiment(merged(config, model__init_from=str(run.path), output="next"))
    samples = built.samples("train")
    loaded = samples.load(samples.pick(range(4)))
    batch = samples.finish(samples.collate(loaded.samples, loaded.items))
    with torch.no_grad():
        assert_same(
            list(tensors_in(built.model.eval()(batch))), list(tensors_in(sennit.load(run).network(batch))), 1e-4
        )


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(("task", "name"), [("sft", "gpt2"), ("sft", "qwen2"), ("classify", "bert"), ("mlm", "bert")])
def test_a_lora_run_is_handed_on_whole(models, task, name, caplog):
    config = language(task, getattr(models, name))
    run = sennit.train(merged(config, model__lora={"r": 4, "alpha": 3}))
    caplog.clear()
    for lora in (None, {"r": 2}, {"r": 4}, {"r": 8, "alpha": 1}):
        assert_starts_as(run, merged(config, model__lora=lora))
    assert warnings_in(caplog) == []


def test_a_whole_run_is_handed_on_to_lora(models):
    config = language("classify", models.bert)
    assert_starts_as(sennit.train(config), merged(config, model__lora={"r": 2}))


@pytest.mark.parametrize("kind", ["concat", "visual_bert"])
def test_each_encoder_is_merged_at_its_own_scale(memes, models, kind):
    def config(text, image):
        encoders = {"text": {"name": models.bert, **text}, "image": {"name": models.vit, **image}}
        made = classify_config(memes, model={"type": kind, "encoders": encoders}, **QUICK)
        return merged(made, data__fields__text__add_tokens=["red cat", "<x>"], optimizer__pretrained_lr=1e-2)

    run = sennit.train(config({"lora": {"r": 2, "alpha": 9}}, {"lora": {"r": 3, "targets": ["projection", "fc1"]}}))
    assert_starts_as(run, config({}, {}))
    assert_starts_as(run, config({"frozen": True}, {"frozen": True}))


def test_rows_follow_their_tokens_and_lost_ones_are_named(models, caplog):
    config = language("classify", models.bert)
    run = sennit.train(merged(config, model__lora={"r": 2}))
    other = experiment(merged(config, model__init_from="run", data__fields__text__add_tokens=["<y>", "<x>"]))
    trained = next(tensor for name, tensor in weights(run).items() if "trainable_tokens" in name)
    assert torch.equal(other.model.backbone.model.get_input_embeddings().weight[-2:], trained[[1, 0]])
    (warning,) = warnings_in(caplog)
    assert '"<z>"' in warning


def test_a_head_follows_its_labels(models):
    config = language("classify", models.bert)
    run = sennit.train(merged(config, model__lora={"r": 2}))
    built = experiment(merged(config, model__init_from="run", data__fields__label__names=["b", "a"]))
    batch = first_batch(built)
    assert_same(built.model.eval()(batch)["label"], sennit.load(run).model(batch).flip(1))


def test_layers_without_a_place_are_named(models, caplog):
    config = language("classify", models.bert)
    sennit.train(merged(config, model__lora={"r": 2}))
    assert experiment(merged(config, model__init_from="run", model__config={"num_hidden_layers": 1})).model
    (warning,) = warnings_in(caplog)
    assert "encoder.layer.1" in warning
    assert "weights-unused" in warning


@pytest.fixture
def headless(models):
    hf.AutoModel.from_pretrained(models.bert).save_pretrained("bert")
    tiny.word_tokenizer().save_pretrained("bert")
    hf.AutoModel.from_pretrained(models.qwen2).save_pretrained("qwen2")
    tiny.byte_tokenizer().save_pretrained("qwen2")


@pytest.mark.parametrize(
    ("task", "name", "head"),
    [
        ("mlm", "./bert", ["cls.predictions.transform.dense.weight", "cls.seq_relationship.weight"]),
        ("sft", "./qwen2", ["lm_head.token_adapter.base_layer.weight"]),
    ],
)
def test_a_head_that_the_checkpoint_lacks_trains_under_lora(headless, task, name, head):
    config = language(task, name, model__lora={"r": 2})
    before = experiment(config).model.state_dict()
    run = sennit.train(config, "trainer.check=true")
    for key in head:
        assert not torch.equal(weights(run)[f"backbone.model.{key}"], before[f"backbone.model.{key}"])
    frozen = load_file(run.path / "model/frozen.safetensors")
    assert [key for key in frozen if ".cls." in key or "lm_head" in key] == []
    assert "no-gradient" not in [finding["code"] for finding in run.summary["findings"]]
    assert_starts_as(run, config)


@pytest.mark.parametrize(
    ("kind", "text"), [("concat", {"frozen": True}), ("mmbt", {"frozen": True}), ("mmbt", {"lora": {"r": 2}})]
)
def test_added_tokens_train_in_a_frozen_encoder(memes, models, kind, text):
    encoders = {"text": {"name": models.bert, **text}, "image": {"width": 8}}
    config = classify_config(memes, model={"type": kind, "encoders": encoders}, trainer__steps=2, trainer__check=True)
    config = merged(config, data__fields__text__add_tokens=["lue", "re"])
    run = sennit.train(config)
    (rows,) = [tensor for name, tensor in weights(run).items() if "trainable_tokens" in name]
    assert not torch.equal(rows[0], rows[1])
    assert not any("word_embeddings.weight" in name or "base_layer" in name for name in weights(run))
    assert sennit.evaluate(run.path)["metrics"] == pytest.approx(run.metrics["val"], abs=1e-5)
    assert first_batch(experiment(config)).keys() >= {"input_ids"}
