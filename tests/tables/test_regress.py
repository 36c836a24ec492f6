import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn import metrics

import sennit
from tests.helpers import assert_same, experiment, gradients
from tests.tables.listings import listings, table_config, write_csv


def test_metrics_are_in_the_users_units_and_intervals_hold_on_new_rows():
    test = listings(1000, seed=1, noise=0.2)
    config = table_config(listings(800, noise=0.2), data__test=write_csv("test.csv", test), trainer__check=True)
    run = sennit.train(config, "task.coverage=0.8")
    results, measured = sennit.load(run).predict("test.csv"), run.metrics["test"]
    truths, said = [row["price"] for row in test], [result["price"] for result in results]
    assert measured["mae"] == pytest.approx(metrics.mean_absolute_error(truths, said), rel=1e-4)
    assert measured["rmse"] == pytest.approx(metrics.root_mean_squared_error(truths, said), rel=1e-4)
    assert measured["r2"] == pytest.approx(metrics.r2_score(truths, said), rel=1e-4) and measured["r2"] > 0.8
    assert measured["spearman"] == pytest.approx(spearmanr(truths, said).statistic, abs=1e-4)

    def held(results):
        return np.mean(
            [found["price_low"] <= truth <= found["price_high"] for found, truth in zip(results, truths, strict=True)]
        )

    assert held(results) == pytest.approx(measured["coverage"], abs=2e-3) == pytest.approx(0.8, abs=0.06)
    assert held(sennit.load(run, "task.coverage=0.5").predict("test.csv")) == pytest.approx(0.5, abs=0.08)
    assert "Confusion" not in (run.path / "report.html").read_text()


@pytest.mark.parametrize(
    "targets",
    [{"label": {"column": ["price", "days"]}}, {"a": {"type": "target", "column": "price"}, "days": "target"}],
)
def test_rows_may_lack_some_of_their_targets(targets):
    rows = listings(160)
    for row in rows:
        row |= [{"price": ""}, {"days": "NA"}, {}][row["id"] % 3]
    config = table_config(rows, target=targets, ensemble={"members": "kernel"})
    built = experiment(config)
    assert_same(gradients(built, micro=1), gradients(built))
    run = sennit.train(config)
    val = run.metrics["val"]
    assert val["days_r2"] > 0.9 and val["price_r2"] > 0.8 and not run.summary["skipped"]["train"]
    assert val["mae"] == pytest.approx((val["days_mae"] + val["price_mae"]) / 2)
    (result,) = sennit.load(run).predict([{"area": 100, "zip": "10115"}])
    assert (result["days"], result["price"]) == pytest.approx((50, 200_000), rel=0.15)


def test_a_val_too_small_for_an_interval_gives_none_and_says_so():
    run = sennit.train(table_config(listings(20), trainer__steps=2))
    assert "val-small" in {finding["code"] for finding in run.summary["findings"]}
    assert list(sennit.load(run).predict([{"area": 1, "zip": "1"}])[0]) == ["price"]


def test_a_model_that_is_no_better_than_the_median_is_told_so():
    run = sennit.train(table_config(listings(80), optimizer={"lr": 0}, trainer__steps=12), "data.fields.category=false")
    assert any("median" in finding["message"] for finding in run.summary["findings"])
