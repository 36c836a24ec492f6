"""An ONNX export with a picture, a text, a table and an ensemble, as the first release that had them wrote it."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

import sennit
from tests.helpers import refused

STORED = Path(__file__).parent / "onnx_format_1"


def test_an_export_predicts_as_it_did():
    expected = json.loads((STORED / "expected.json").read_text())
    rows = [row | {"img": str(STORED / row["img"])} for row in expected["rows"]]
    predict = runpy.run_path(str(STORED / "export/example.py"))["predict"]
    for results in (sennit.load(STORED / "export").predict(rows), [predict(STORED / "export", row) for row in rows]):
        for key in ("price", "price_low", "price_high"):
            assert [result[key] for result in results] == pytest.approx(expected[key], rel=1e-4)


def test_a_later_format_is_refused():
    about = Path(shutil.copytree(STORED / "export", "export"), "onnx.json")
    about.write_text(json.dumps(json.loads(about.read_text()) | {"format": 2}))
    refused("format-newer", sennit.load, "export")
