"""Tasks that users write, with rows as dataclasses or as dicts."""

import logging
from pathlib import Path

import pytest
import torch

import sennit
from sennit import registry
from tests.helpers import curve
from tests.tasks.text_runs import text_config


class Number(sennit.Field):
    is_target = True

    def load(self, sample):
        return float(sample[self.columns()[0]])


class Regress(sennit.Task):
    head = sennit.Head(size=1)
    monitor = "mae"

    def losses(self, output, batch):
        return {"loss": (output[:, 0].float() - batch["price"]).square().sum()}


class WithDicts(Regress):
    def judge(self, output, batch):
        pairs = zip(output[:, 0].tolist(), batch["price"].tolist(), strict=True)
        return [{"predicted": guess, "error": abs(guess - price), "score": 0} for guess, price in pairs]

    def metrics(self, rows, losses):
        assert [row["id"] for row in rows] == list(range(len(rows)))
        return {"mae": sum(row["error"] for row in rows) / len(rows), "auroc": 0.7, "rough_accuracy": 0.5}


class WithItsOwnStep(Regress):
    default_metrics = ("mae",)

    def evaluation_step(self, model, batch):
        output = torch.stack([model(batch), model(batch)]).mean(0)
        pairs = zip(output[:, 0].tolist(), batch["price"].tolist(), strict=True)
        rows = [sennit.EvaluationRow(prediction=guess, target=price) for guess, price in pairs]
        return rows, self.losses(output, batch)


@pytest.fixture(autouse=True)
def _forget_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {kind: dict(known) for kind, known in registry._registered.items()})


def trained(task, *overrides):
    sennit.register("regress")(task)
    sennit.register("number")(Number)
    config = text_config([1, 2, 3, 4], task="regress", trainer__steps=6, trainer__eval_every=2)
    config["data"]["fields"] = {"text": {}, "price": {"type": "number", "column": "label"}}
    run = sennit.train(config, "trainer.check=true", *overrides)
    errors = curve(run, "mae", "val")
    assert run.metrics["val"]["mae"] == min(errors) < max(errors)
    return run


def test_a_task_with_dict_rows_keeps_its_lowest_error_and_has_a_report():
    assert list(trained(WithDicts).summary["intervals"]["val"]) == ["rough_accuracy"]
    assert "The worst mistakes" in Path("run/report.html").read_text(encoding="utf-8")


def test_a_task_can_own_its_evaluation_step():
    metrics = trained(WithItsOwnStep, "task.metrics=rmse").metrics["val"]
    assert metrics["rmse"] == pytest.approx(metrics["loss"] ** 0.5, rel=1e-5)


def test_a_plugin_keeps_a_name_that_a_built_in_has(caplog):
    code = "import sennit\n@sennit.register('regress')\nclass Mine(sennit.Task):\n    head = sennit.Head(size=1)\n"
    Path("mine.py").write_text(code + "    def losses(self, output, batch):\n        return {'loss': output.sum()}\n")
    run = sennit.train(text_config([1, 2], task="regress", plugins=["mine.py"]))
    expected = sennit.load(run).predict("t.jsonl")
    del registry._registered["task"]["regress"]
    with Path("run/model/plugins/0/mine.py").open("a") as copy:
        copy.write("# Other content is imported again, as in a new process.\n")
    with caplog.at_level(logging.INFO, "sennit"):
        assert sennit.load(run, trust_code=True).predict("t.jsonl") == expected
    assert "plugin-name" in caplog.text
    assert registry.names("task").count("regress") == 1
