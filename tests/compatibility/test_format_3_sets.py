"""A model folder with two sets, as the first release that had them wrote it."""

import json
from pathlib import Path

import pytest

import sennit

STORED = Path(__file__).parent / "format_3_sets"


def test_a_model_with_sets_predicts_as_it_did():
    model, expected = sennit.load(STORED / "model"), json.loads((STORED / "expected.json").read_text())
    for task, key in (("mood", "proba"), ("length", "words")):
        results = model.predict(expected["rows"], task=task)
        assert [result[key] for result in results] == pytest.approx(expected[task], abs=1e-4)
