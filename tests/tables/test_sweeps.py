import csv
import json
from pathlib import Path

import pytest
from scipy.stats import ttest_rel

import sennit
from sennit.reporting.significance import Score, against_best, interval
from sennit.sweeping.space import Space
from tests.helpers import as_file, classify_config, refused
from tests.tables.listings import listings, table_config


def small(**changes):
    return table_config(listings(90), trainer={"steps": 12, "eval_every": 12}, task__coverage=None, **changes)


def test_commas_inside_brackets_and_quotes_part_nothing():
    space = Space.of(["a=[1, 2],[3]", "b={x: 1, y: 2}", 'c="x,y"', "d=it's,so", "seed=0..2", "e=../x"], False)
    assert space.choices == {"a": ["[1, 2]", "[3]"], "d": ["it's", "so"]} and space.seeds == ["0", "1", "2"]
    assert space.fixed == ["b={x: 1, y: 2}", 'c="x,y"', "e=../x"]


def test_a_setting_that_follows_the_types_holds_for_each_of_them(caplog):
    caplog.set_level("INFO", "sennit")
    swept = sennit.sweep(small(), "model.type=late,concat", "model.hidden=7", "trainer.steps=1")
    assert [run.path.joinpath("config.yaml").read_text().count("hidden: 7") for run in swept.runs] == [1, 1]
    assert '"model.dropout" back' in caplog.text and '"model.hidden"' not in caplog.text


def test_a_grid_with_folds_goes_past_a_failure_resumes_and_is_compared(cli):
    arguments = ("sweep", as_file(small()), "optimizer.lr=0,1e-2,fast", "--folds", 3)
    status, out, err = cli(*arguments)
    assert status == 0 and "3 of 9 runs failed" in err and out.count("failed") == 3
    alone = sennit.train("config.yaml", "data.val=fold 2/3", "output=alone")
    assert sennit.Run(Path("run/lr-1e-2_fold-2-of-3")).metrics == alone.metrics

    stamps = {path: path.stat().st_mtime_ns for path in Path("run").glob("*/summary.json")}
    assert cli(*arguments)[0] == 0
    assert len(stamps) == 6 and stamps == {path: path.stat().st_mtime_ns for path in stamps}

    status, out, _ = cli("compare", "run", "-o", "groups.csv", "--json")
    best, other = json.loads(out)["groups"]
    assert (best["settings"], best["verdict"], other["verdict"]) == ({"optimizer.lr": 0.01}, "best", "worse")
    errors = [sennit.Run(Path(run)).metrics["val"]["mae"] for run in best["runs"]]
    first = next(csv.DictReader(Path("groups.csv").read_text().splitlines()))
    assert float(first["val mae low"]) < float(first["val mae"]) == pytest.approx(sum(errors) / 3)
    assert sennit.compare("run", sort="r2", as_frame=True)["optimizer.lr"].tolist() == [0.01, 0]
    assert cli("compare", "run", "-o", "train.csv")[0] == 2
    assert cli("compare", "run", "--sort", "f1")[0] == 2


def test_a_mistake_of_every_run_is_refused_before_any():
    refused("config-unknown-key", sennit.sweep, small(), "optimizer.lrr=1,2")
    refused("config-override", sennit.sweep, small(), "optimizer.lr=1e-4..1e-2")
    refused("config-value", sennit.sweep, small(), "seed=0..999", "trainer.steps=1..99")
    assert not Path("run").exists()


def test_a_search_that_resumes_asks_for_the_same_runs():
    config = small()
    first = sennit.sweep(config, "optimizer.lr=1e-5..1e-1", "trainer.steps=2", trials=7)
    names = [run.path.name for run in first.runs]
    longer = sennit.sweep(config, "optimizer.lr=1e-5..1e-1", "trainer.steps=2", trials=8)
    assert len(names) == 7 and [run.path.name for run in longer.runs][:7] == names and len(longer.runs) == 8


def test_runs_share_frozen_weights_and_stay_apart_from_a_run_in_output(memes, models):
    config = classify_config(memes, trainer__steps=1, data__fields__image=False)
    config["model"]["encoders"] = {"text": {"name": models.bert, "frozen": True}}
    sennit.train(config)
    done = sennit.sweep(config, "seed=0,1")
    first, second = (run.path / "model/frozen.safetensors" for run in done.runs)
    assert done.path.name == "run-sweep" and first.samefile(second)
    assert [len(group["runs"]) for group in done.compare()["groups"]] == [2]


def test_seeds_get_a_paired_t_test_and_folds_a_more_cautious_one():
    best, other = [0.9, 0.92, 0.91, 0.95], [0.88, 0.91, 0.88, 0.94]

    def scores(values, folds):
        return [Score(value, "", (0, at) if folds else (at, None), folds, None) for at, value in enumerate(values)]

    assert against_best(scores(other, 0), scores(best, 0)) == ("worse", pytest.approx(ttest_rel(best, other).pvalue))
    assert against_best(scores(other, 4), scores(best, 4))[0] == "within noise"
    assert interval(scores(best, 4))[0] < interval(scores(best, 0))[0] < 0.92
    assert against_best([Score(0.1, "a", (0, None), 0, None)], scores(best, 0))[0] == "scored on other rows"
