"""Evaluation keeps a fixed amount for each row, however many classes there are."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import sennit
from sennit.metrics import classes as class_metrics
from sennit.metrics import spool
from tests.helpers import merged
from tests.tasks.text_runs import evaluated, evaluator, text_config
from tests.training.test_distributed import on_ranks


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(class_metrics, "_SCORES_AT_ONCE", 5000)
    monkeypatch.setattr(spool, "_BYTES_BEFORE_A_FILE", 1000)


def labelled(rows, classes, is_multi):
    return [[n % classes, (n * 7 + 1) % classes] if is_multi else n % classes for n in range(rows)]


def tied_logits(rows, classes):
    return torch.randint(-2, 3, (rows, classes), generator=torch.Generator().manual_seed(0)).double()


@pytest.mark.parametrize("is_multi", [False, True])
def test_spooled_metrics_match_scikit_learn(small_blocks, is_multi):
    labels, logits = labelled(230, 70, is_multi), tied_logits(230, 70)
    _, result = evaluated(text_config(labels), logits)
    scores = (logits.sigmoid() if is_multi else logits.softmax(1)).numpy()
    true = np.array([np.isin(range(70), label) for label in labels])
    said = scores >= 0.5 if is_multi else np.eye(70, dtype=bool)[scores.argmax(1)]
    assert result.metrics["accuracy"] == sk.accuracy_score(true, said)
    assert result.metrics["macro_f1"] == pytest.approx(sk.f1_score(true, said, average="macro"), rel=1e-12)
    assert result.metrics["auroc"] == pytest.approx(sk.roc_auc_score(true, scores), rel=1e-12)


@pytest.mark.parametrize("kind", ["single", "multi", "vqa"])
def test_memory_does_not_grow_with_rows_times_classes(small_blocks, monkeypatch, kind):
    monkeypatch.setattr(class_metrics, "_SCORES_AT_ONCE", 30_000)
    rows, classes, target = 800, 1500, "answers" if kind == "vqa" else "label"
    config = text_config(labelled(rows, 50, kind == "multi"), target, trainer__batch_size=16)
    config["data"]["fields"][target] = {"names": list(range(classes))}
    _, evaluate = evaluator(config, tied_logits(rows, classes))
    tracemalloc.start()
    try:
        result = evaluate()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(result.rows) == rows
    assert peak < 3 * rows * classes  # One copy of the probabilities takes 8 bytes for each.


@sennit.register("top_five")
class TopFive(sennit.Metric):
    def compute(self, rows):
        return np.mean([row.target in row.output.argsort()[-5:] for row in rows])


def test_a_plugin_metric_reads_the_spooled_probabilities(small_blocks):
    labels, logits = labelled(140, 70, False), torch.randn(140, 70)
    _, result = evaluated(text_config(labels, task={"type": "classify", "metrics": "top_five"}), logits)
    assert result.metrics["top_five"] == sk.top_k_accuracy_score(labels, logits, k=5)


@pytest.mark.slow
def test_two_ranks_exchange_their_rows_in_rounds():
    """The probabilities and labels come to 11 MB, which is two rounds."""
    config = text_config(labelled(301, 50, True), data__fields__label={"names": list(range(3000))}, model__dropout=0)
    config = merged(config, optimizer__lr=1e-12, trainer__steps=1)
    on_ranks(2, [merged(config, output="two")])
    alone, two = sennit.train(config), sennit.Run(Path("two"))
    assert two.metrics["val"] == pytest.approx(alone.metrics["val"], rel=1e-4)
    assert two.summary["intervals"] == alone.summary["intervals"]
    assert "Confusion on val" in Path("two/report.html").read_text(encoding="utf-8")
