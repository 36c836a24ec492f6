"""The slips that people make in a first plugin. Each is named, with the class that has it."""

import json
import logging
from pathlib import Path

import pytest
import torch
from torch import nn

import sennit
from sennit import registry
from tests.helpers import curve, refused
from tests.tasks.text_runs import text_config

LABELS = list("abab")


@pytest.fixture(autouse=True)
def _forget_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {kind: dict(known) for kind, known in registry._registered.items()})


def plugin(base, **members):
    return sennit.register("mine")(type("Mine", (base,), {"__module__": __name__, **members}))


def findings(config, *overrides):
    return {finding.code: finding for finding in sennit.check(config, *overrides).findings}


@pytest.mark.parametrize(
    ("base", "name", "meant"),
    [
        (sennit.Metric, "greater_is_better", "higher_is_better"),
        (sennit.Callback, "on_step_end", "on_step"),
        (sennit.Task, "evaluation_row", "evaluation_rows"),
        (sennit.Field, "is_targets", "is_target"),
    ],
)
def test_a_misspelt_member_is_named_unless_the_right_one_is_there_too(caplog, base, name, meant):
    plugin(base, **{name: False, meant: False, "helper": 1} if base is not sennit.Callback else {meant: False})
    assert not caplog.records
    plugin(base, **{name: False})
    assert f"did you mean `{meant}`" in caplog.text


def first_logit(self, output, batch):
    return output["y"][:, 0].sum()


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"losses": first_logit}, "Mine.losses returned Tensor"),
        ({"losses": lambda *given: {"loss": first_logit(*given), "extra": first_logit(*given)}}, '"extra"'),
        ({"losses": lambda *given: {"loss": first_logit(*given)}, "step": lambda self, step: None}, "Mine.step"),
    ],
)
def test_a_task_that_returns_the_wrong_thing(members, said):
    plugin(sennit.Task, heads={"y": sennit.Logits(1)}, **members)
    assert said in findings(text_config(LABELS, task="mine"))["task-contract"].message


def test_an_encoder_or_backbone_that_returns_the_wrong_thing():
    def build(self, field, pretrained):
        self.width, self.table = 8, nn.Embedding(self.input.vocab_size, 8)

    config = text_config(LABELS, model__encoders={"text": {"type": "mine"}})
    plugin(sennit.Encoder, build=lambda *given: None)
    assert "self.width" in findings(config)["model-contract"].fix
    plugin(sennit.Encoder, build=build, encode=lambda self, batch: self.table(batch["input_ids"]))
    assert "Mine.encode returned the shape" in findings(config)["model-contract"].message

    def with_a_mask_of_integers(self, batch):
        return sennit.Tokens(self.table(batch["input_ids"]), batch.host("attention_mask"))

    plugin(sennit.Encoder, build=build, encode=with_a_mask_of_integers)
    assert sennit.check(config).ok
    plugin(sennit.Backbone, state_sizes=sennit.StateSizes({"joint": 1}), forward=lambda self, batch: torch.ones(4, 1))
    assert "returned Tensor" in findings(text_config(LABELS, model="mine"))["model-contract"].message


def test_a_loss_with_parameters_is_refused():
    def with_a_temperature(self, settings):
        self.settings, self.temperature = settings, nn.Parameter(torch.ones(()))

    plugin(sennit.Loss, __init__=with_a_temperature)
    refused("loss-unfit", sennit.train, text_config(LABELS), "task.loss=mine")


def test_a_callback_with_other_arguments_is_refused_before_the_first_step():
    plugin(sennit.Callback, on_end=lambda self: None)
    assert (
        "on_end(self, status)"
        in refused("plugin-member", sennit.train, text_config(LABELS), "trainer.callbacks=[mine]").fix
    )
    assert not Path("run/model").exists()


@pytest.mark.parametrize("value", [None, float("nan")])
def test_a_monitor_without_a_value_is_named_and_the_loss_decides(caplog, value):
    plugin(sennit.Metric, compute=lambda self, rows: value)
    config = text_config(LABELS, trainer__steps=3, trainer__eval_every=1, trainer__monitor="mine")
    with caplog.at_level(logging.WARNING):
        run = sennit.train(config, "task.metrics=mine")
    assert caplog.text.count("metric-undefined") == 1
    losses = curve(run, split="val")
    assert run.metrics["val"]["loss"] == min(losses) < losses[0]
    json.loads(Path("run/summary.json").read_text(), parse_constant=pytest.fail)


def test_a_field_surveys_without_being_asked_and_is_told_when_its_fit_is_not_saved():
    def fit(self, surveys, example):
        self.mean = surveys[0] if surveys else 0

    plugin(
        sennit.Field,
        threadsafe=True,
        fit=fit,
        survey=lambda self, samples: sum(len(sample["text"]) for sample in samples),
        load=lambda self, sample: [float(sample.id - self.mean)],
    )
    config = text_config(LABELS, data__fields__size={"type": "mine", "column": "text"}, model__encoders__size={})
    assert '"size"' in findings(config)["reload-differs"].message
