import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import DecisionTreeRegressor

import sennit
from sennit.ensemble.problem import Block, Problem
from sennit.ensemble.stack import fit_stack
from sennit.ensemble.trees import TreeModel
from tests.helpers import assert_same, classify_config, interrupted, merged, read_rows, weights, write_rows
from tests.tables.listings import listings, table_config, write_csv
from tests.training.test_distributed import SGD, on_ranks


def problem_of(inputs, targets, kind):
    blocks = [Block("number", slice(at, at + 1)) for at in range(inputs.shape[1])]
    return Problem(inputs, blocks, targets, kind, torch.arange(len(inputs)) % 3)


def codes(run):
    return {finding["code"] for finding in run.summary["findings"]}


def test_trees_as_tensors_equal_scikit_learns():
    inputs, targets = torch.randn(2, 200, 4, generator=torch.manual_seed(0))
    forest = ExtraTreesRegressor(5, random_state=0).fit(inputs[:100], targets[:100])
    trees = [estimator.tree_ for estimator in forest.estimators_]
    model = TreeModel.of(torch.eye(4), trees, [tree.value[..., 0] / 5 for tree in trees], torch.zeros(4))
    assert_same(replace(model, band=torch.zeros(()))(inputs), torch.from_numpy(forest.predict(inputs)).float())
    assert ((model(inputs) - torch.from_numpy(forest.predict(inputs))).abs().amax(1) < 1e-5).float().mean() > 0.95


def test_a_tree_does_not_jump_with_the_rounding_of_its_input():
    tree = DecisionTreeRegressor().fit([[0.0], [1.0], [2.0]], [0.0, 1.0, 5.0]).tree_
    model = TreeModel.of(torch.eye(1), [tree], [tree.value[..., 0]], torch.zeros(1))
    found = model(torch.linspace(0.499, 0.501, 10_001)[:, None])[:, 0]
    assert found[0] == 0 and found[-1] == 1 and found.diff().abs().max() < 2e-3


@pytest.mark.parametrize("member", ["kernel", "linear", "forest", "boosting"])
@pytest.mark.parametrize("kind", ["choice", "labels", "value"])
def test_each_member_finds_the_column_that_matters(member, kind):
    inputs = torch.randn(350, 4, generator=torch.manual_seed(0))
    is_high = (inputs[:, 0] > 0).float()
    targets = inputs[:, :1] if kind == "value" else torch.stack([1 - is_high, is_high], 1)
    stack, _ = fit_stack(problem_of(inputs[:150], targets[:150], kind), [member])
    assert (
        (stack(inputs[150:])[:, -1] > (stack(inputs[150:])[:, 0] if kind != "value" else 0)) == is_high[150:]
    ).float().mean() > 0.93


def test_held_out_scores_of_random_labels_are_those_of_chance():
    generator = torch.manual_seed(0)
    inputs, labels = torch.randn(200, 5, generator=generator), torch.randint(2, (200,), generator=generator)
    _, scores = fit_stack(problem_of(inputs, torch.eye(2)[labels], "choice"), ["kernel", "forest"])
    assert (scores.argmax(1) == labels).float().mean() < 0.62


def test_an_ensemble_beats_its_network_and_is_the_same_reloaded_and_resumed(cold_cache):
    config = table_config(listings(160), trainer={"steps": 4, "check": True}, ensemble=True)
    run, alone = sennit.train(config), sennit.train(config, "ensemble=false", "output=alone")
    assert run.metrics["val"]["r2"] > 0.95 and run.metrics["val"]["mae"] < alone.metrics["val"]["mae"] / 2
    assert sennit.evaluate(run)["metrics"] == pytest.approx(run.metrics["val"], rel=1e-4)
    shutil.copytree("run/model", "handed-on")
    assert sennit.load("handed-on").predict("train.csv") == sennit.load(run).predict("train.csv")
    shutil.rmtree(cold_cache)
    interrupted(merged(config, output="again"), 2)
    assert sennit.train(config, "output=again").metrics["val"] == pytest.approx(run.metrics["val"], rel=1e-4)
    sennit.train(config, "ensemble=false", "task.coverage=null", overwrite=True)
    assert not (run.path / "model/fitted.safetensors").exists()


def test_what_was_fitted_for_earlier_weights_is_not_used_with_later_ones(caplog):
    config = table_config(listings(80), trainer={"steps": 2, "eval_every": 2}, ensemble={"members": "kernel"})
    run = sennit.train(config)
    assert sennit.load(run).network.ensemble
    interrupted(merged(config, trainer__steps=40), 30)
    assert sennit.load(run).network.ensemble is None and "model-unfinished" in caplog.text


def test_the_kernel_learns_how_a_picture_and_a_text_act_together(memes, models):
    encoders = {"image": {"name": models.vit, "frozen": True}, "text": {"name": models.bert, "frozen": True}}
    config = classify_config(memes, data__fields__text={"column": "named"}, trainer__steps=1, ensemble=True)
    config["model"]["encoders"] = encoders
    for split in ("train", "val"):
        rows = read_rows(memes / f"{split}.jsonl")
        rows = [row | {"img": memes / row["img"], "named": row["text"].split()[0]} for row in rows]
        config["data"][split] = write_csv(f"{split}.csv", rows)
    run = sennit.train(config)
    assert run.metrics["val"]["accuracy"] == 1 and "calibration_error" in run.metrics["val"]
    results = sennit.load(run).predict([row | {"img": str(row["img"])} for row in rows])  # Without the cache.
    assert [result["label"] for result in results] == [row["label"] for row in rows]
    config["model"] = {"type": "mmbt", "encoders": encoders}
    assert "setting-unused" in codes(sennit.train(config, "output=other"))


@pytest.mark.parametrize("setting", ["task.class_weights=balanced", "data.balance=true"])
def test_the_ensemble_leans_towards_rare_classes_as_the_network_does(setting):
    config = table_config(listings(240), "classify", trainer__steps=2, ensemble={"members": "linear"})

    def mean_claim(*overrides):
        run = sennit.train(config, *overrides, overwrite=True)
        return np.mean([result["proba"] for result in sennit.load(run).predict("train.csv")])

    assert mean_claim(setting) > 1.5 * mean_claim()


def test_a_refit_learns_from_val_and_reports_the_scores_from_before(caplog):
    config = table_config(listings(80, noise=0.3), trainer__steps=2, ensemble={"members": "forest"})
    plain, refitted = sennit.train(config), sennit.train(config, "ensemble.refit=true", "output=refitted")
    assert refitted.metrics == plain.metrics
    assert sennit.evaluate(refitted)["metrics"]["mae"] < plain.metrics["val"]["mae"]
    assert "val-learned" in caplog.text


@sennit.register("passing_time")
class PassingTime(sennit.Callback):
    """Each step takes a hundred seconds."""

    passed = 0

    def on_step(self, step):
        PassingTime.passed += 100


def test_a_time_limit_ends_a_run_with_a_model_and_the_same_command_goes_on(monkeypatch):
    class Clock:
        monotonic = staticmethod(lambda: time.monotonic() + PassingTime.passed)

    monkeypatch.setattr("sennit.training.deadline.time", Clock)
    config = table_config(listings(80), trainer={"steps": 12, "eval_every": 12, "callbacks": "passing_time"})
    run = sennit.train(config, "trainer.time_limit=11m40s")
    assert (run.summary["status"], run.summary["step"]) == ("finished", 7) and "time-limit" in codes(run)
    assert sennit.evaluate(run)["metrics"] == pytest.approx(run.metrics["val"])
    assert sennit.train(config, "trainer.time_limit=1h").summary["step"] == 12
    assert_same(weights(run), weights(sennit.train(config, "output=unlimited")))


@pytest.mark.slow
def test_two_ranks_fit_the_same_ensemble_and_decisions_as_one():
    task = {"type": "classify", "calibrate": True, "threshold": "f1", "class_weights": {"no": 2}}
    config = merged(table_config(listings(150), "classify", ensemble=True, data__balance=True, **SGD), task=task)
    on_ranks(2, [merged(config, output="two", trainer__micro_batch_size=7)])
    one, two = sennit.train(config), sennit.Run(Path("two"))
    assert two.metrics["val"] == pytest.approx(one.metrics["val"], rel=1e-3)
    assert two.summary["thresholds"]["label"] == pytest.approx(one.summary["thresholds"]["label"], rel=1e-3)


@pytest.mark.parametrize("change", ["none", "augment", "captions"])
def test_rows_held_in_memory_train_as_rows_loaded_again_do(memes, models, monkeypatch, change):
    rows = [row | {"img": str(memes / row["img"])} for row in read_rows(memes / "train.jsonl")[:12]]
    rows = [row | {"text": ["red cat", "blue dog"]} for row in rows] if change == "captions" else rows
    config = classify_config(memes, data__train=write_rows("rows.jsonl", rows), data__val=None, trainer__steps=3)
    config["model"]["encoders"] = {
        "image": {"name": models.vit, "frozen": True},
        "text": {"name": models.bert, "frozen": True},
    }
    config["data"]["fields"]["image"]["augment"] = ["color"] * (change == "augment")
    held = sennit.train(config)
    monkeypatch.setattr("sennit.data.loading.samples.is_repeatable", lambda field: False)
    assert_same(weights(held), weights(sennit.train(config, "output=loaded")))
