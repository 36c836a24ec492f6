"""The reference of a DPO run is the model that it starts from, whatever becomes of the cache and of earlier runs."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
import yaml

import sennit
from sennit.data import cache
from sennit.training.engine import Engine
from tests.helpers import (
    assert_same,
    curve,
    interrupted,
    language_config,
    merged,
    read_rows,
    refused,
    weights,
    write_chats,
    write_pairs,
    write_rows,
)


def dpo_config(model, **changes):
    return merged(language_config("dpo", model, write_pairs("pairs.jsonl"), trainer__batch_size=3), **changes)


def exported_scores(run, rows):
    """Returns the log-probability of each pair's two answers, under a run's model in plain transformers."""
    folder = sennit.export(run, f"{run}-exported")
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    scores = []
    for row in rows:
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        for answer in (row["chosen"], row["rejected"]):
            ids = tokenizer.apply_chat_template(row["prompt"] + answer, return_tensors="pt")["input_ids"]
            scores.append(model(ids).logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[0, start:, None]).sum())
    return torch.stack(scores).view(-1, 2).detach()


@pytest.fixture
def swaps(monkeypatch):
    """Lists each time that the starting weights are put in place."""
    seen, replaced_weights = [], Engine.replaced_weights
    monkeypatch.setattr(Engine, "replaced_weights", lambda *arguments: seen.append(1) or replaced_weights(*arguments))
    return seen


@pytest.mark.parametrize("earlier_lora", [{"r": 2}, None], ids=["adapters go on", "adapters start at zero"])
def test_the_reference_is_the_tuned_run_with_its_added_tokens(models, cold_cache, earlier_lora):
    tokens = {"data__fields": {"chat": {"add_tokens": ["good", "bad"]}}, "optimizer__lr": 0.02}
    pairs = read_rows(write_pairs("pairs.jsonl"))
    chats = write_rows("chats.jsonl", [{"messages": row["prompt"] + row["rejected"]} for row in pairs])
    sennit.train(language_config("sft", models.qwen2, chats, output="sft", model__lora=earlier_lora, **tokens))
    unseen = read_rows(write_pairs("unseen.jsonl", 3, seed=1))
    before = exported_scores("sft", unseen)
    run = sennit.train(dpo_config(models.qwen2, model__lora={"r": 2}, model__init_from="sft", **tokens))
    assert curve(run)[0] == pytest.approx(math.log(2), abs=1e-5)
    assert Path("run/reference.safetensors").exists() == bool(earlier_lora)
    shutil.rmtree("sft")
    cache.clear()
    metrics = sennit.evaluate(run, "data.val=unseen.jsonl")["metrics"]
    rewards = 0.1 * (exported_scores("run", unseen) - before).mean(0)
    assert rewards.abs().min() > 0.01
    assert_same([metrics["chosen_reward"], metrics["rejected_reward"]], rewards.tolist(), 2e-5)


def test_a_resumed_run_scores_again_what_the_cache_lost(models, cold_cache, swaps):
    config = dpo_config(models.llama, trainer__steps=6, data__val=write_pairs("val.jsonl", 3, seed=1))
    whole = sennit.train(config, "output=whole")
    assert len(swaps) == 2  # Once for each split.
    interrupted(config, 2)
    assert len(swaps) == 2
    cache.clear()
    resumed = sennit.train(config)
    assert len(swaps) == 4
    assert curve(resumed) == curve(whole)
    assert_same(weights(resumed), weights(whole), 0)
    cache.clear()
    Path("run/reference.safetensors").write_bytes(Path("run/model/model.safetensors").read_bytes())
    assert refused("file-damaged", sennit.evaluate, resumed).file.endswith("reference.safetensors")
    sennit.train(config, "trainer.steps=1", "model.lora={r: 2}", overwrite=True)
    assert not list(Path("run").rglob("reference.safetensors"))


def test_cached_scores_follow_the_model_and_the_rows(models, cold_cache):
    """Whatever is cached, an untrained model must be its own reference."""
    shutil.copytree(models.llama, "model")
    config = dpo_config("model", trainer__steps=1, trainer__batch_size=7, data__val=None)

    def first_loss(*overrides):
        return curve(sennit.train(config, *overrides, overwrite=True))[0]

    losses = [first_loss(), first_loss("model.config={rms_norm_eps: 0.1}"), first_loss("data.fields.pair.system=hello")]
    changed = hf.AutoModelForCausalLM.from_pretrained("model")
    changed.model.norm.weight.data *= 2
    changed.save_pretrained("model")
    assert [*losses, first_loss()] == pytest.approx([math.log(2)] * 4, abs=1e-5)


def test_a_stream_trains_as_the_file_does(models, cold_cache):
    config = dpo_config(models.llama, trainer__steps=3, trainer__batch_size=7, data__val=None)
    streamed = sennit.train(config, "output=streamed", "data.train={path: pairs.jsonl, stream: true}")
    assert_same(curve(streamed), curve(sennit.train(config)))


def test_dropout_is_off_and_a_stated_rate_is_named(models, caplog):
    config = dpo_config(models.gpt2, model__dropout=None, model__lora={"r": 2}, trainer__steps=2, data__val=None)
    plain = sennit.train(config, "output=plain")
    assert "setting-unused" not in caplog.text
    assert curve(sennit.train(config, "model.lora.dropout=0.5")) == curve(plain)
    assert "model.lora.dropout has no effect" in caplog.text


def test_a_run_predicts_and_chats_from_a_pairs_prompt(models):
    run = sennit.train(dpo_config(models.qwen2, trainer__steps=1, task={"type": "dpo", "max_new_tokens": 6}))
    pair = read_rows("pairs.jsonl")[0]
    implicit = {column: pair["prompt"] + pair[column] for column in ("chosen", "rejected")}
    question = pair["prompt"][0]["content"]
    results = sennit.load(run).predict([pair, implicit, {"messages": pair["prompt"]}, {"prompt": question}])
    assert {result["response"] for result in results} == {sennit.chat(run).ask(question)["response"]}


def test_init_tells_pairs_from_rows_for_kto(cli):
    texts = [{"chosen": f"a cat {number}", "rejected": "a dog"} for number in range(9)]
    for data in (write_pairs("pairs.jsonl", 12), write_rows("texts.jsonl", texts)):
        assert cli("init", data, "-o", f"{data}.yaml")[0] == 0
        text = Path(f"{data}.yaml").read_text()
        assert yaml.safe_load(text)["task"] == "dpo"
        assert "left out" not in text
    rows = [row | {"label": number % 2 == 0} for number, row in enumerate(read_rows(write_chats("kto.jsonl")))]
    status, _, err = cli("init", write_rows("kto.jsonl", rows), "--task", "dpo")
    assert (status, "KTO" in err) == (2, True)
    status, _, err = cli("init", "kto.jsonl")
    assert (status, "where: {label: true}" in err) == (0, True)


def test_a_template_that_init_from_does_not_bring_is_named_and_counted(models, caplog):
    chat = {"template": "chatml-tools"}
    sennit.train(language_config("sft", models.qwen2, write_chats("c.jsonl"), output="sft", data__fields__chat=chat))
    config = language_config("dpo", models.qwen2, write_pairs("pairs.jsonl"), model__init_from="sft")
    assert "chat-differs" not in [
        found.code for found in sennit.check(merged(config, data__fields__pair=chat)).findings
    ]
    caplog.set_level("INFO", "sennit")
    sennit.train(config, "trainer.check=true", "data.val=null")
    assert "chat-differs" in caplog.text
    assert sennit.check(config, "data.val=null").verdict() in caplog.text
