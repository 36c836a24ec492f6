"""A task's setting acts, is refused, or is said to be unused."""

import pytest
from sklearn import metrics as sk

import sennit
from sennit.tasks.classify import Classify
from tests.helpers import experiment, read_rows, refused, write_rows
from tests.tasks.text_runs import evaluated, text_config


def unused(config, *overrides):
    return [found for found in sennit.check(config, *overrides).findings if found.code == "setting-unused"]


@pytest.mark.parametrize(("threshold", "said"), [(0.5, "nnnyy"), (0.2, "nyyyy"), (0.9, "nnnny")])
def test_the_threshold_of_two_classes_is_on_the_second(threshold, said):
    config = text_config(list("nynyy"), task={"type": "classify", "threshold": threshold})
    _, result = evaluated(config, [[0, logit] for logit in (-3, -1, 0, 1, 3)])
    assert "".join(row.predicted for row in result.rows) == said
    assert result.metrics["accuracy"] == sk.accuracy_score(list("nynyy"), list(said))
    assert result.metrics["f1"] == pytest.approx(sk.f1_score(list("nynyy"), list(said), pos_label="y"))


def test_the_threshold_acts_on_a_trained_model():
    run = sennit.train(text_config(list("nyyy")))
    for threshold, label, accuracy in ((1e-9, "y", 0.75), (1 - 1e-9, "n", 0.25)):
        setting = f"task.threshold={threshold}"
        assert [row["label"] for row in sennit.load(run, setting).predict("t.jsonl")] == [label] * 4
        assert sennit.evaluate(run.path, setting)["metrics"]["accuracy"] == accuracy


def test_a_threshold_among_more_classes_is_refused():
    config = text_config(list("abc"))
    assert "task.threshold" in refused("config-value", sennit.train, config, "task.threshold=0.7").message
    refused("config-value", sennit.load, sennit.train(config, "task.threshold=0.5"), "task.threshold=0.7")
    task = experiment(config).task
    assert Classify.stored_settings(task.settings.changed(threshold=0.7), task.fields).threshold == 0.5


def test_vqa_settings_that_cannot_act_are_named(caplog):
    config = text_config(list("abc") * 8, "answers")
    rows = read_rows("t.jsonl")
    write_rows("t.jsonl", [row | {"Kind": row["answers"], "n": n, "answer_type": n} for n, row in enumerate(rows)])
    assert unused(config, "task.loss=bce", "task.answer_type=kind") == []
    smoothing, column = unused(config, "task.loss=bce", "task.label_smoothing=0.1", "task.answer_type=knd")
    assert ("label_smoothing" in smoothing.message, "Kind" in column.fix) == (True, True)
    assert "vqa_accuracy_b" in sennit.evaluate(config, "task.answer_type=kind")["metrics"]
    sennit.evaluate(config)
    assert "setting-unused" not in caplog.text
    sennit.evaluate(config, "task.answer_type=n")
    assert "24 values" in caplog.text


def test_a_stored_run_with_a_threshold_that_never_acted_opens_and_resumes(monkeypatch):
    config = text_config(list("abc"), task={"type": "classify", "threshold": 0.7})
    with monkeypatch.context() as patched:
        patched.setattr("sennit.tasks.classify._ignores_threshold", lambda *_: False)
        run = sennit.train(config)
    assert len(sennit.load(run).predict("t.jsonl")) == sennit.evaluate(run.path)["rows"] == 3
    refused("config-value", sennit.evaluate, run.path, "task.threshold=0.8")
    assert sennit.train(config, "trainer.steps=3").summary["step"] == 3
