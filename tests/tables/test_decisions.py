"""Rare classes, thresholds and calibration."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import precision_recall_curve

import sennit
from sennit.data.sampling.strata import folds_of, share_of_each
from sennit.tasks.decisions import Calibration, Wanted, choose_threshold
from sennit.tasks.losses import build_loss
from tests.helpers import assert_same, experiment, first_batch, gradients, opened, refused
from tests.tables.listings import listings, table_config, write_csv


def tagged(rows):
    for row in rows:
        row["tags"] = "|".join(["grand"] * (row["grand"] == "yes") + ["dear"] * (row["price"] > 300_000))
    return rows


TAGS = {"label": {"column": "tags", "separator": "|"}}


@pytest.mark.parametrize("seed", range(5))
def test_a_threshold_is_the_best_on_scikit_learns_curve(seed):
    rng = np.random.default_rng(seed)
    truths = rng.random(300) < 0.2
    scores = (1 / (1 + np.exp(1 - 2 * truths - rng.normal(size=300)))).round(2)
    precision, recall, _ = precision_recall_curve(truths, scores)

    def at(rule):
        says = scores >= choose_threshold(scores, truths, rule)[0]
        return truths[says].mean(), says[truths].mean()

    found = at("f1")
    assert 2 * found[0] * found[1] / sum(found) == pytest.approx(max(2 * precision * recall / (precision + recall)))
    assert at(Wanted(precision=0.8))[1] == recall[precision >= 0.8].max() and at(Wanted(precision=0.8))[0] >= 0.8
    assert at(Wanted(recall=0.9))[0] == precision[recall >= 0.9].max() and at(Wanted(recall=0.9))[1] >= 0.9


@pytest.mark.parametrize("classes", [2, 5])
def test_calibration_undoes_overconfidence(classes):
    logits = torch.randn(4000, classes, generator=torch.manual_seed(0)).double()
    targets = torch.multinomial(logits.softmax(1), 1)[:, 0].numpy()
    lean = torch.tensor([0, 2.0]) if classes == 2 else 0
    claimed = (3 * logits + lean).softmax(1).numpy()
    calibrated = Calibration.of(claimed, targets, False).apply(claimed, False)
    assert np.abs(calibrated - logits.softmax(1).numpy()).mean() < 0.015


@pytest.mark.parametrize("target", [None, TAGS], ids=["binary", "multi-label"])
def test_thresholds_and_calibration_are_saved_and_used(target):
    val = tagged(listings(300, seed=1, noise=0.3))
    config = table_config(tagged(listings(300, noise=0.3)), "classify", target, write_csv("val.csv", val))
    run = sennit.train(config, "task.threshold={recall: 0.95}", "task.calibrate=true", "task.class_weights=balanced")
    assert sennit.evaluate(run)["metrics"] == pytest.approx(run.metrics["val"])
    results, thresholds = sennit.load(run.path / "model").predict("val.csv"), run.summary["thresholds"]["label"]
    assert list(thresholds) == (["dear", "grand"] if target else ["yes"])
    for label, threshold in thresholds.items():
        says = np.array([label in result["label"] for result in results])
        claims = np.array([result["probabilities"][label] for result in results])
        truths = np.array([label in row["tags" if target else "grand"] for row in val])
        assert (says == (claims >= threshold)).all() and says[truths].mean() >= 0.95 and says.mean() < 0.6
        assert claims.mean() == pytest.approx(truths.mean(), abs=0.03), "the weights' lean is undone"
    assert sennit.evaluate(run, "task.threshold=0.9")["metrics"]["f1"] != run.metrics["val"]["f1"]
    refused("config-value", sennit.load, run, "task.threshold=f1")
    (run.path / "model/fitted.safetensors").write_bytes(b"cut")
    refused("file-damaged", sennit.load, run)


def test_class_weights_equal_torchs():
    rows = tagged(listings(60))
    built = experiment(table_config(rows, "classify", val=None, task__class_weights="balanced"))
    counts = Counter(row["grand"] for row in rows)
    batch = built.prefetcher("train").batch(built.samples("train").pick(range(60)))
    weights = torch.tensor([30 / counts["no"], 30 / counts["yes"]])
    expected = F.cross_entropy(built.model(batch)["label"], batch["labels"], weights)
    assert gradients(built, micro=7, count=60)[0] == pytest.approx(expected.item(), rel=1e-5)

    built = experiment(table_config(rows, "classify", TAGS, val=None, task__class_weights={"grand": 5}))
    batch = first_batch(built, 60)
    logits = built.model(batch)["label"]
    expected = F.binary_cross_entropy_with_logits(logits, batch["labels"], pos_weight=torch.tensor([1.0, 5]))
    assert gradients(built, micro=7, count=60)[0] == pytest.approx(expected.item(), rel=1e-5)
    misspelt = table_config(rows, "classify", TAGS, task__class_weights={"grnad": 5})
    assert "grand" in refused("config-value", experiment, misspelt).fix


def test_focal_loss_equals_torchvisions_and_at_gamma_0_the_cross_entropy():
    from torchvision.ops import sigmoid_focal_loss

    logits, targets = torch.randn(8, 3, generator=torch.manual_seed(0)), torch.eye(3)[torch.arange(8) % 3]
    assert_same(build_loss("sigmoid_focal")(logits, targets), sigmoid_focal_loss(logits, targets, alpha=-1).sum(1))
    plain = F.cross_entropy(logits, targets, reduction="none")
    assert_same(build_loss({"type": "focal", "gamma": 0})(logits, targets), plain)
    assert_same(build_loss("focal")(logits, targets), plain * (1 - (-plain).exp()) ** 2)


def test_balancing_draws_each_class_equally_and_every_rare_row():
    samples = opened(table_config(listings(200), "classify", val=None, data__balance=True)).samples("train")
    drawn = samples.pick(samples.order(True).ids(1, np.arange(200)))
    assert Counter(sample["grand"] for sample in drawn) == {"yes": 100, "no": 100}
    rare = {row["id"] for row in listings(200) if row["grand"] == "yes"}
    assert {int(sample["id"]) for sample in drawn if sample["grand"] == "yes"} == rare
    assert len({sample.seed_for("crop") for sample in drawn}) == 200
    twice = table_config(listings(50), "classify", data__balance=True, task__class_weights="balanced")
    assert "overshoot" in refused("config-value", opened, twice).message
    several = table_config(tagged(listings(50)), "classify", TAGS, data__balance=True)
    assert "several labels" in refused("config-value", opened, several).message


@pytest.mark.parametrize("seed", range(5))
def test_stratified_parts_keep_groups_whole_and_spread_each_class(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 400, 1000)
    strata = np.searchsorted([10, 60], groups)
    groups = rng.permutation(400)[groups]
    folds, held = folds_of(groups, strata, 5), share_of_each(groups, strata, 0.2)
    for part in (folds, held):
        assert all(len(set(part[groups == group])) == 1 for group in groups)
    for stratum in range(3):
        rows = (strata == stratum).sum()
        assert np.abs(np.bincount(folds[strata == stratum]) - rows / 5).max() <= 4
        assert 0 < held[strata == stratum].sum() == pytest.approx(rows / 5, abs=5)


def test_folds_of_a_config_part_its_rows_and_follow_stratify():
    config = table_config(listings(200), "classify", data__stratify=True)
    folds = [list(opened(config, f"data.val=fold {fold}/4").sources("val")[0]) for fold in range(1, 5)]
    assert sorted(int(row["id"]) for fold in folds for row in fold) == list(range(1, 201))
    assert np.ptp([sum(row["grand"] == "yes" for row in fold) for fold in folds]) <= 1
    refused("config-value", opened, config, "data.val=fold 0/4")
    refused("split-impossible", opened, config, "data.val=fold 1/4", "data.group_by=zip")
