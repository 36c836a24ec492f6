"""A LoRA run on a mixture of experts, from when LoRA left fused experts out. It was stopped after step 2 of 4."""

import json
import tarfile
from pathlib import Path

import pytest

import sennit
from tests.helpers import curve, weights


def test_it_keeps_its_adapters():
    with tarfile.open(Path(__file__).parent / "format_1_mixture.tar.xz") as archive:
        archive.extractall(filter="data")
    expected = json.loads(Path("expected.json").read_text())
    assert sennit.evaluate("run")["metrics"]["loss"] == pytest.approx(expected["val"], abs=1e-4)
    assert curve(sennit.train("config.yaml")) == pytest.approx(expected["losses"], abs=1e-4)
    assert [name for name in weights("run") if "experts" in name] == []
    assert sennit.evaluate("run")["metrics"]["loss"] < expected["val"]
