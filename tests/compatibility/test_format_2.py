"""What the release that brought format 2 stored: runs, a sweep, fitted decisions, an import and a Loader's state."""

import json
import tarfile
from pathlib import Path

import pytest

import sennit
from sennit.data import LabelField, Loader
from tests.compatibility.test_format_1_models import close_to, only_keys_of
from tests.helpers import curve


@pytest.fixture
def expected():
    with tarfile.open(Path(__file__).with_name("format_2.tar.xz")) as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def assert_predicts(model, rows, wanted, *overrides):
    results = sennit.load(model, *overrides).predict(rows)
    assert [only_keys_of(*pair) for pair in zip(wanted, results, strict=True)] == close_to(wanted)


@pytest.mark.parametrize("name", ["ensemble", "thresholds"])
def test_a_finished_run_keeps_what_was_fitted_after_its_last_step(name, expected, cli):
    assert_predicts(f"{name}/model", expected["rows"], expected[name]["results"])
    metrics = expected[name]["metrics"]
    assert only_keys_of(metrics, sennit.evaluate(name)["metrics"]) == close_to(metrics)
    assert cli("report", name)[0] == 0


@pytest.mark.parametrize("name", ["memes", "sets"])
def test_a_stopped_run_resumes(name, expected):
    assert curve(sennit.train(f"{name}/config.yaml", "trainer.callbacks=[]")) == close_to(expected[name])


def test_a_sweep_is_compared(expected):
    groups = sennit.compare("sweep")["groups"]
    assert [group["metrics"]["val mae"]["mean"] for group in groups] == close_to(expected["sweep"])


def test_an_imported_model_predicts(expected):
    assert_predicts(
        "imported", "mmf/data/dev.jsonl", expected["imported"], "data.fields.regions.file=mmf/data/features"
    )


def test_a_loader_goes_on_from_its_state(expected):
    loader = Loader("train.csv", {"label": LabelField("grand")}, 16, shuffle=True, seed=3, workers=0)
    loader.load_state_dict(expected["loader"]["state"])
    assert [batch.ids for batch in loader] == expected["loader"]["ids"]
