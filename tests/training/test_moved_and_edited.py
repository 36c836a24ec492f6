"""Whether a run is still the same experiment, after its folder, its code or the spelling of its data has changed."""

import json
import os
import shutil
from pathlib import Path

import pytest

import sennit
from tests.helpers import as_file, curve, picture, refused, write_rows
from tests.training.small_runs import reviews, small_config


@pytest.mark.parametrize("changes", [{}, {"data__root": "."}, {"data__val": "va*.jsonl", "output": "runs/a"}])
def test_a_copied_project_uses_its_own_data(changes, caplog):
    Path("a").mkdir()
    os.chdir("a")
    run = sennit.train(as_file(small_config(**changes), "c.yaml")).path.relative_to(Path.cwd())
    os.chdir("..")
    shutil.copytree("a", "deep/b [1]")
    shutil.copytree("a" / run, "archive/alone")
    write_rows("deep/b [1]/val.jsonl", reviews(10))
    assert [sennit.evaluate(path)["rows"] for path in ("a" / run, "deep/b [1]" / run, "archive/alone")] == [6, 10, 6]
    assert sennit.evaluate("deep/b [1]" / run, "data.val=a/val.jsonl")["rows"] == 6
    assert "has no copy" not in caplog.text
    if not changes:
        Path("deep/b [1]/val.jsonl").unlink()
        assert sennit.evaluate("deep/b [1]/run")["rows"] == 6
        assert "has no copy" in caplog.text
    Path("a").rename("c")
    assert len(curve(sennit.train("c" / run / "config.yaml", "trainer.steps=3"))) == 3


@pytest.mark.parametrize("is_recorded", [True, False])
def test_edited_code_is_a_difference_and_moved_code_is_none(is_recorded):
    Path("a").mkdir()
    os.chdir("a")
    Path("plugin.py").write_text("SCALE = 1\n")
    Path("steps.py").write_text("import torch\n\ndef flat(image):\n    return torch.zeros(3, 8, 8)\n")
    write_rows("train.jsonl", [row | {"image": picture("1.png")} for row in reviews()])
    fields = {"image": {"transform": "steps.py:flat"}, "label": {}}
    config = small_config(plugins=["plugin.py"], data__val=None, data__fields=fields, model__encoders={"image": {}})
    summary = sennit.train(as_file(config, "c.yaml")).summary
    if not is_recorded:
        kept = {key: value for key, value in summary.items() if key not in ("code", "model_code", "model_files")}
        Path("run/summary.json").write_text(json.dumps(kept))
    os.chdir("..")
    Path("a").rename("b")
    sennit.train("b/c.yaml")
    for name in ("plugin.py", "steps.py"):
        Path("b", name).write_text(Path("b", name).read_text() + "SCALE = 2\n")
        finding = refused("resume-differs", sennit.train, "b/c.yaml")
        assert name in finding.message
        assert "accept=code-changed" in finding.fix
    assert len(curve(sennit.train("b/c.yaml", "accept=code-changed", "trainer.steps=3"))) == 3
    assert ["SCALE = 2" in copy.read_text() for copy in Path("b/run/model").rglob("*.py")] == [True, True]
    sennit.train("b/c.yaml", "trainer.steps=3")


def test_how_a_file_is_read_is_compared_by_its_rows():
    lines = ["text,label", *(f"{row['text']} é,{row['label']}" for row in reviews())]
    Path("a.csv").write_text("\n".join(lines), "utf-8")
    Path("b.csv").write_text("\n".join(lines).replace(",", ";"), "cp1252")
    config = small_config(data__train="a.csv")
    sennit.train(config)
    other = "data.train={{path: b.csv, delimiter: ';', encoding: {}}}"
    assert "rows of data.train" in refused("resume-differs", sennit.train, config, other.format("cp1251")).message
    assert len(curve(sennit.train(config, other.format("cp1252"), "trainer.steps=3"))) == 3


def project(name, count):
    """A folder with a config and one file of rows, half of which are held out."""
    write_rows(f"{name}/train.jsonl", reviews(count))
    return as_file(small_config(data__val="50%"), f"{name}/c.yaml")


def test_a_copy_that_lacks_its_only_data_file_says_whose_it_reads(caplog):
    sennit.train(project("a", 16), "output=a/run")
    shutil.copytree("a", "b")
    write_rows("b/train.jsonl", reviews(24))
    assert sennit.evaluate("b/run")["rows"] == 12
    assert "not those of its training" in caplog.text
    Path("b/train.jsonl").unlink()
    assert sennit.evaluate("b/run")["rows"] == 8
    assert "has no copy" in caplog.text


def test_a_run_that_moved_alone_knows_its_rows_from_others_of_that_name(caplog):
    sennit.train(project("a", 16), "output=a/run")
    project("other", 24)
    Path("a/run").rename("other/run")
    assert sennit.evaluate("other/run")["rows"] == 8
    assert "as in training, and not" in caplog.text
    caplog.clear()
    shutil.copy("a/train.jsonl", "other")
    write_rows("a/train.jsonl", reviews(40))
    assert sennit.evaluate("other/run")["rows"] == 8
    assert "WARNING" not in caplog.text
