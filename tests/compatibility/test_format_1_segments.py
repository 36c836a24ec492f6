"""A run of format 1 with segments of clips, an oversampled source and printed lists as labels, stopped at step 2."""

import json
import shutil
from pathlib import Path

import pytest

import sennit
from tests.helpers import curve


def test_it_keeps_its_split_labels_and_augmentation_and_a_new_run_does_not():
    shutil.copytree(Path(__file__).parent / "format_1_segments", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    result = sennit.evaluate("run")
    assert (result["rows"], result["metrics"]["loss"]) == (4, pytest.approx(expected["val_loss"], abs=1e-4))
    resumed = sennit.train("config.yaml")
    assert (curve(resumed), resumed.summary["format"]) == (pytest.approx(expected["losses"], abs=1e-4), 1)
    assert sennit.load("run").fields.keys() == {"audio"}
    replaced = sennit.train("config.yaml", overwrite=True)
    assert replaced.summary["format"] == 2
    assert sennit.load("run").predict("few.csv")[0]["probabilities"].keys() == {"high", "long", "low"}
