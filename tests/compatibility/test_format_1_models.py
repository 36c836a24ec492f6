"""A run of format 1 for each model type and task, and for plugins. Each was stopped after step 2 of 4."""

import json
import tarfile
from pathlib import Path

import pytest

import sennit
from tests.helpers import curve

NAMES = (
    *("concat", "late", "mmbt", "visual_bert", "vilbert", "mbt", "dual_encoder", "clip"),
    *("hf_classify", "hf_decoder_lora", "hf_mlm", "hf_sft", "plugin_model", "plugin_task"),
)


def close_to(value):
    if isinstance(value, dict):
        return {key: close_to(item) for key, item in value.items()}
    if isinstance(value, list):
        return [close_to(item) for item in value]
    return pytest.approx(value, rel=1e-4, abs=1e-4) if isinstance(value, float) else value


def only_keys_of(expected, found):
    return {key: found[key] for key in expected}


@pytest.mark.parametrize("name", NAMES)
def test_it_predicts_the_same_and_resumes(name):
    with tarfile.open(Path(__file__).parent / "format_1_models.tar.xz") as archive:
        archive.extractall(filter="data")
    expected, run = json.loads(Path("expected.json").read_text())[name], f"runs/{name}"
    rows = [{"text": "a [MASK] sat", "document": "a [MASK] sat"}] if name == "hf_mlm" else "rows.jsonl"
    predictions = sennit.load(f"{run}/model", trust_code=True).predict(rows)[:4]
    assert list(map(only_keys_of, expected["predictions"], predictions)) == close_to(expected["predictions"])
    assert sennit.evaluate(run, trust_code=True)["metrics"] == close_to(expected["val"])
    resumed = sennit.train(f"{name}.yaml")
    assert curve(resumed) == close_to(expected["losses"])
    assert (resumed.metrics["val"], resumed.summary["best_step"]) == (
        close_to(expected["final"]),
        expected["best_step"],
    )
    assert sennit.evaluate(run, trust_code=True)["metrics"] == close_to(expected["final"])
