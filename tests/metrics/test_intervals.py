"""Intervals, against values that other code or a publication gives."""

import numpy as np
import pytest
from scipy import stats

from sennit.metrics import EvaluationRow, Measurement, intervals
from sennit.metrics.quantities import MeanAbsoluteError, RootMeanSquaredError
from sennit.metrics.tokens import TokenAccuracy
from tests.helpers import read_rows, write_rows
from tests.tasks.text_runs import evaluated, text_config


def wilson(hits, count):
    return pytest.approx(list(stats.binomtest(hits, count).proportion_ci(method="wilson")), abs=1e-4)


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (81, 263), (29, 29)])
def test_wilson_matches_scipy(hits, count):
    assert list(intervals.wilson(hits / count, count)) == wilson(hits, count)


def test_hanley_mcneil_matches_the_spread_of_simulated_areas():
    """The formula is exact where the scores of both classes are exponential."""
    rng = np.random.default_rng(0)
    positives, negatives = rng.exponential(3, (4000, 20, 1)), rng.exponential(1, (4000, 1, 60))
    low, high = intervals.hanley_mcneil(0.75, 20, 60)
    assert (low + high) / 2 == pytest.approx(0.75)
    assert (high - low) / 2 / 1.96 == pytest.approx((positives > negatives).mean((1, 2)).std(), rel=0.04)


def test_the_bootstrap_is_seeded_and_matches_scipy():
    errors = np.random.default_rng(1).normal(size=200)
    rows = [EvaluationRow(prediction=error, target=0) for error in errors]
    mae = Measurement.of("mae", MeanAbsoluteError(), rows)
    assert mae.value == pytest.approx(np.abs(errors).mean())
    assert RootMeanSquaredError().value(rows) == pytest.approx(np.sqrt(np.square(errors).mean()))
    expected = stats.bootstrap([np.abs(errors)], np.mean, method="percentile").confidence_interval
    assert mae.interval() == pytest.approx(list(expected), abs=0.015)
    assert mae.interval() == mae.interval()
    assert intervals.bootstrap(lambda rows: None, rows[:5]) is None


def test_token_accuracy_counts_tokens():
    rows = [EvaluationRow(hits=3, tokens=10), EvaluationRow(hits=20, tokens=30)]
    assert Measurement.of("token_accuracy", TokenAccuracy(), rows).interval() == wilson(23, 40)


def test_an_evaluation_carries_its_intervals():
    _, result = evaluated(text_config(list("nnnyy")), [[0, logit] for logit in (-3, -1, 2, 1, 3)])
    assert list(result.intervals) == ["accuracy", "auroc"]
    assert result.intervals["accuracy"] == wilson(4, 5)
    assert result.intervals["auroc"] == pytest.approx([intervals.hanley_mcneil(5 / 6, 2, 3)[0], 1])


def test_a_type_of_answer_counts_its_own_rows():
    config = text_config(list("aaabb"), "answers")
    write_rows("t.jsonl", [row | {"answer_type": row["answers"]} for row in read_rows("t.jsonl")])
    _, result = evaluated(config, [[1, 0]] * 5)
    expected = {"vqa_accuracy": wilson(3, 5), "vqa_accuracy_a": wilson(3, 3), "vqa_accuracy_b": wilson(0, 2)}
    assert result.intervals == expected
