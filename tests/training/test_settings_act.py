"""A setting acts, is refused, or is named as unused."""

import pytest

import sennit
from tests.helpers import as_file, refused
from tests.training.small_runs import small_config


@pytest.mark.parametrize(
    ("environment", "nproc"),
    [
        ({"RANK": "0", "WORLD_SIZE": "1"}, 2),
        ({"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}, 2),
        ({"RANK": "0"}, 2),
        ({"RANK": "3"}, 1),
        ({"RANK": "0", "WORLD_SIZE": "2"}, 1),
    ],
)
def test_a_launchers_variables_must_agree(monkeypatch, environment, nproc):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert "RANK" in refused("config-value", sennit.train, small_config(trainer__nproc=nproc)).message


def unused(run):
    findings = [finding for finding in run.summary["findings"] if finding["code"] == "setting-unused"]
    return {finding["message"].split()[0].removeprefix("trainer.") for finding in findings}


def test_trainer_settings_without_effect_are_named():
    idle = {"epochs": 9, "strategy": "fsdp", "timeout": 5, "patience": 2, "monitor": "loss", "group_by_length": True}
    config = small_config(data__val=None, data__train={"path": "train.jsonl", "stream": True})
    config["trainer"] |= idle | {"batch_tokens": 50}
    assert unused(sennit.train(config)) == {*idle, "batch_size"}


def test_a_setting_that_is_laid_over_a_weaker_one_is_meant():
    base = as_file(small_config(trainer__epochs=9, trainer__steps=None), "base.yaml")
    assert unused(sennit.train(base, "trainer.steps=1", "trainer.batch_tokens=50")) == set()
    assert unused(sennit.train("run", "trainer.steps=2")) == set()
    assert unused(sennit.train("run", "trainer.steps=3", "trainer.epochs=20")) == {"epochs"}


def test_overrides_of_a_trained_run(caplog):
    run = sennit.train(small_config()).path
    usual = sennit.evaluate(run, "model.type=concat")["metrics"]["loss"]
    short = "data.fields.text.max_length=4"
    assert sennit.evaluate(run, short)["metrics"]["loss"] != usual
    assert sennit.load(run, short).predict("val.jsonl") != sennit.load(run).predict("val.jsonl")
    for override in ("model.hidden=4", "model.encoders.text.frozen=true", "data.fields.text=false", "task=vqa"):
        refused("config-value", sennit.evaluate, run, override)
    assert '"text"' in refused("config-unknown-key", sennit.load, run, "data.fields.txt.max_length=3").fix
    refused("config-unknown-key", sennit.evaluate, run, "data.fields.image.size=32")
    assert "setting-unused" not in caplog.text
    sennit.evaluate(run, "optimizer.lr=1")
    assert "setting-unused" in caplog.text
