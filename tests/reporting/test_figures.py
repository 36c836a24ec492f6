"""The numbers and the sentences of a report."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import sennit
from sennit.metrics.base import Measurement
from sennit.metrics.classes import Accuracy
from sennit.metrics.intervals import wilson
from sennit.metrics.quantities import MeanAbsoluteError
from sennit.metrics.rows import EvaluationRow
from sennit.reporting.charts import Series, chart, round_ticks
from sennit.reporting.diagnostics import Diagnostics, _add_classes, _confusion, _curves
from sennit.reporting.slices import slices
from sennit.reporting.verdict import verdict
from tests.helpers import classify_config, interrupted, merged, opened, read_rows, write_rows


def accuracy(right, groups):
    rows = [
        EvaluationRow(prediction=int(hit), target=1, cluster=group) for hit, group in zip(right, groups, strict=True)
    ]
    return Measurement.of("accuracy", Accuracy(), rows)


@pytest.mark.parametrize("count", [4, 40])
def test_an_interval_holds_the_truth_when_the_rows_of_a_group_go_together(count):
    rng, groups, held, held_plainly = np.random.default_rng(0), np.arange(count).repeat(15), 0, 0
    for _ in range(100):
        right = rng.random(len(groups)) < rng.beta(1.2, 0.8, count)[groups]
        low, high = accuracy(right, groups.tolist()).interval()
        plain = wilson(right.mean(), len(right))
        held, held_plainly = held + (low < 0.6 < high), held_plainly + (plain[0] < 0.6 < plain[1])
    assert held >= 90 > 70 > held_plainly


def test_rows_that_stand_alone_keep_their_interval_and_one_group_has_none():
    right = [1, 1, 0, 1, 0, 1]
    assert accuracy(right, range(6)).interval() == pytest.approx(wilson(4 / 6, 6))
    assert accuracy(right, [0] * 6).interval() is None
    assert accuracy([1] * 60, [*range(4)] * 15).interval() == pytest.approx(wilson(1, 4))


def test_failures_that_lie_together_in_a_file_widen_the_interval_like_any_others():
    groups = np.arange(400).repeat(3)
    assert accuracy(groups >= 100, groups.tolist()).interval() == pytest.approx(wilson(0.75, 400), abs=0.006)


def test_the_confusion_names_a_class_that_is_only_predicted():
    rows = [EvaluationRow(expected="red", predicted=said) for said in ("red", "green", "green")]
    assert _confusion(rows) == {"names": ["green", "red"], "counts": [[0, 0], [2, 1]]}


def test_copies_of_rows_do_not_narrow_the_interval_of_an_error():
    errors = np.random.default_rng(0).random(40).tolist()
    rows = [EvaluationRow(prediction=error, target=0.0, cluster=at) for at, error in enumerate(errors)]
    once, copied = (Measurement.of("mae", MeanAbsoluteError(), some).interval() for some in (rows, rows * 10))
    assert copied == pytest.approx(once, abs=0.02)


def test_a_run_counts_the_pictures_behind_its_questions(memes, cli):
    rows = [row | {"img": str(memes / f"img/{1 + row['id'] % 4}.jpg")} for row in read_rows(memes / "val.jsonl")]
    run = sennit.train(classify_config(memes, data__val=write_rows("val.jsonl", rows), trainer__steps=16))
    assert (run.summary["rows"], run.summary["groups"]) == ({"val": 32}, {"val": 4})
    plain, (low, high) = wilson(run.metrics["val"]["accuracy"], 32), run.summary["intervals"]["val"]["accuracy"]
    assert high - low > 1.3 * (plain[1] - plain[0])
    evaluated = sennit.evaluate(run.path, reliance=True)
    assert evaluated["intervals"] == run.summary["intervals"]["val"]
    assert evaluated["reliance"] == run.summary["reliance"]
    assert "32 rows in 4 groups" in cli("eval", run.path)[1]
    assert "So few groups say little" in (run.path / "report.html").read_text(encoding="utf-8")


def test_curves_and_scores_by_class_are_scikit_learns():
    rng = np.random.default_rng(0)
    targets = rng.integers(3, size=60)
    scores = (rng.dirichlet([1] * 3, 60) / 2 + 0.2 * np.eye(3)[targets]).round(1)
    rows = [
        EvaluationRow(output=row, target=int(t), prediction=int(row.argmax()))
        for row, t in zip(scores, targets, strict=True)
    ]
    _add_classes(found := Diagnostics(""), rows, "abc", [])
    wanted = np.array(metrics.precision_recall_fscore_support(targets, scores.argmax(1))).T
    ours = [(one.precision, one.recall, one.f1, one.rows) for one in sorted(found.classes)]
    np.testing.assert_allclose(ours, wanted)
    roc, precision_recall = _curves(scores[:, 1], targets == 1)
    np.testing.assert_allclose(
        np.array(roc).T, metrics.roc_curve(targets == 1, scores[:, 1], drop_intermediate=False)[:2]
    )
    precision, recall, _ = metrics.precision_recall_curve(targets == 1, scores[:, 1])
    np.testing.assert_allclose(precision_recall, np.stack([recall, precision], 1)[-2::-1])


def test_scores_are_given_by_value_and_by_quarter_and_not_by_what_never_repeats(memes):
    samples = opened(classify_config(memes)).samples("val")
    rows = [EvaluationRow(id=at, score=float(at % 2)) for at in range(32)]
    found = slices(samples, rows).by_column
    assert [one[:3] for one in found["colour"]] == [("red", 16, 0), ("blue", 16, 1)]
    assert [one.value for one in found["id"]] == ["97 to 104", "105 to 112", "113 to 120", "121 to 128"]
    assert "img" not in found


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e12, 1e12), st.floats(1e-6, 1e12) | st.just(0))
def test_ticks_are_round_and_cover_their_span(low, width):
    low = round(low, 6)
    ticks = round_ticks(low, low + width)
    step = ticks[1] - ticks[0]
    assert 2 <= len(ticks) <= 8
    assert ticks[0] - step / 1000 <= low <= low + width <= ticks[-1] + step / 1000
    assert f"{step:.1e}"[:3] in ("1.0", "2.0", "5.0")


def test_ticks_read_as_people_write_them():
    drawn = chart("", ("", ""), [Series("", [(1, 0.1), (3, 0.33)])])
    assert [[text for _, text in axis] for axis in (drawn.x_ticks, drawn.y_ticks)] == [
        ["0", "1", "2", "3"],
        ["0.1", "0.15", "0.2", "0.25", "0.3", "0.35"],
    ]
    assert [text for _, text in chart("", ("", ""), [], (0, 9e5)).y_ticks[:3]] == ["0", "200k", "400k"]


@pytest.mark.parametrize(
    ("val", "train", "words"),
    [
        ([1, 0.5, 0.9], [1, 0.5, 0.1], "Yes. The loss on val rose from 0.500 at step 20 to 0.900"),
        ([1, 0.5, 0.9], [1, 0.5, 0.9], "That is not overfitting"),
        ([1, 0.7, 0.5], [1, 0.5, 0.1], "still falling"),
        ([1, 0.5, 0.51], [1, 0.5, 0.1], "levelled off"),
        ([1], [1], "only once"),
    ],
)
def test_the_verdict_reads_the_curves(val, train, words):
    history = [
        {"step": 10 * step, "split": split, "loss": loss}
        for split, losses in (("val", val), ("train", train))
        for step, loss in enumerate(losses, 1)
    ]
    said = verdict({"status": "finished", "step": 30, "total_steps": 30, "best_step": 20}, history)
    assert words in next(sentence.text for sentence in said if sentence.topic == "Overfitting")


def test_a_run_stops_at_its_goal_goes_on_without_it_and_its_report_says_why_it_ended(memes, cli, caplog):
    config = classify_config(memes, trainer__eval_every=2, trainer__stop_at={"loss": 5, "accuracy": 0})
    run = sennit.train(config)
    report = run.path / "report.html"
    assert "stopped after step 2 of 6, having reached loss 5 and accuracy 0" in report.read_text(encoding="utf-8")
    assert sennit.train(config).summary["step"] == 2
    interrupted(config := merged(config, trainer__stop_at={"loss": 0, "acuracy": 1}), 3)
    assert sennit.train(config).summary["step"] == 6
    assert 'trainer.stop_at has "acuracy"' in caplog.text
    interrupted(merged(config, trainer__steps=9), 7)
    assert cli("report", run.path)[0] == 0
    assert "stopped by a signal. The same command resumes it after step 7 of 9" in report.read_text(encoding="utf-8")
