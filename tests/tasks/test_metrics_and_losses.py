"""Metrics and losses that a config names."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml

import sennit
from tests.helpers import ROOT, assert_same, curve, experiment, first_batch, gradients, read_rows, refused, write_rows
from tests.tasks.test_tasks import retrieval_config
from tests.tasks.text_runs import evaluated, text_config

METRIC, LOSS = (ROOT / "examples" / name for name in ("metric_plugin.py", "loss_plugin.py"))


def test_the_examples_train_and_keep_all_else():
    config = text_config(list("ny") * 4, plugins=[METRIC, LOSS], trainer__steps=6, trainer__eval_every=2)
    overrides = ["task.metrics=brier", "trainer.monitor=brier", "task.loss={type: generalised, q: 0.5}"]
    run = sennit.train(config, *overrides, "trainer.check=true")
    scores, predictions = curve(run, "brier", "val"), sennit.load(run).predict("t.jsonl")
    assert run.metrics["val"]["brier"] == min(scores) < max(scores)
    truths = [row["probabilities"][label] for row, label in zip(predictions, "ny" * 4, strict=True)]
    truths = torch.tensor(truths)
    assert min(scores) == pytest.approx(float(2 * (1 - truths).square().mean()), rel=1e-2)
    assert run.metrics["val"]["loss"] == pytest.approx(float((2 * (1 - truths.sqrt())).mean()), rel=1e-2)
    assert run.summary["intervals"]["val"].keys() >= {"accuracy", "auroc"}
    assert "Confusion on val" in Path("run/report.html").read_text(encoding="utf-8")
    assert sennit.train(config, *overrides, "trainer.steps=7").summary["step"] == 7
    assert max(len(path.read_text().splitlines()) for path in (METRIC, LOSS)) < 20


@pytest.mark.parametrize("task", ["classify", "vqa", "contrastive"])
def test_a_named_loss_acts_and_accumulates_exactly(memes, task):
    if task == "contrastive":
        config = retrieval_config(memes)
    else:
        config = text_config(list("abcabca"), "label" if task == "classify" else "answers")
    usual, focal = gradients(experiment(config)), experiment(config, "task.loss=focal")
    assert_same(gradients(experiment(config, "task.loss={type: focal, gamma: 0}")), usual)
    assert_same(gradients(focal, micro=4), gradients(focal), 1e-4)
    assert gradients(focal)[0] < 0.99 * usual[0]


def test_classify_smooths_as_torch_does_and_passes_over_an_unknown_label():
    built, logits = experiment(text_config(list("abc")), "task.label_smoothing=0.2"), torch.arange(9.0).view(3, 3).sin()
    batch = first_batch(built, 3)
    batch["labels"][1] = -100
    expected = F.cross_entropy(logits, batch["labels"], reduction="sum", label_smoothing=0.2)
    assert_same(built.task.losses({"label": logits}, batch)["label"], expected)


@pytest.mark.parametrize("loss", ["bce", "{type: bce}"])
def test_a_loss_without_settings_is_stored_as_its_name(loss):
    settings = experiment(text_config(list("ab"), "answers"), f"task.loss={loss}").settings
    assert yaml.safe_load(settings.as_yaml())["task"]["loss"] == "bce"


def test_a_loss_that_cannot_serve_is_refused():
    @sennit.register("averaged")
    class Averaged(sennit.Loss):
        def compute(self, logits, targets):
            return F.cross_entropy(logits, targets)

    config = text_config(list("ab"))
    assert "one value for each row" in refused("loss-shape", sennit.train, config, "task.loss=averaged").fix
    assert '"softmax"' in refused("config-value", experiment, config, "task.loss=softmx").fix
    refused("loss-unfit", sennit.train, text_config([["a", "b"], ["c"]], output="multi"), "task.loss=softmax")


@pytest.mark.parametrize("metric", ["mae", "perplexity", "f1"])
def test_a_metric_that_does_not_fit_is_refused_before_the_first_step(metric):
    config = text_config(list("abc"), trainer__log_every=1)
    assert f'"{metric}"' in refused("metric-unfit", sennit.train, config, f"task.metrics={metric}").message
    assert not Path("run/metrics.jsonl").exists() or not read_rows("run/metrics.jsonl")


def test_two_metrics_need_two_names():
    refused("config-value", experiment, text_config(list("ab")), "task.metrics=[f1, {type: auroc, name: f1}]")


def test_an_added_metric_is_given_for_each_label_field():
    config = text_config(["a", "b"] * 2, data__fields__size={"type": "label", "prefix": "size_"})
    config["task"] = {"type": "classify", "metrics": [{"type": "f1", "name": "dice"}]}
    write_rows("t.jsonl", [row | {"size": n // 2} for n, row in enumerate(read_rows("t.jsonl"))])
    _, result = evaluated(config, [[1, 0, 1, 0], [0, 1, 1, 0]] * 2)
    assert [result.metrics[name] for name in ("label_dice", "size_dice", "dice", "accuracy")] == [1, 0, 0.5, 0.75]
