import csv
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
import yaml
from PIL import Image

import sennit
from sennit.cli import app
from sennit.models.pretrained.detector import Detector
from tests.helpers import (
    ROOT,
    as_file,
    classify_config,
    language_config,
    picture,
    read_rows,
    refused,
    write_chats,
    write_clip,
    write_documents,
    write_rows,
)


@pytest.fixture(scope="module")
def run(memes, tmp_path_factory):
    return sennit.train(
        classify_config(memes, output=str(tmp_path_factory.mktemp("runs") / "run"), trainer__steps=16)
    ).path


def test_the_demo_needs_both_modalities(cli):
    status, _, said = cli("demo", "d")
    assert (status, "What to try next" in said) == (0, True)
    assert sennit.Run(Path("d/run")).summary["stopped_early"]
    assert sennit.Run(Path("d/run")).metrics["val"]["auroc"] >= 0.95
    assert Path("d/predictions.csv").read_text().startswith("id,proba,label\n")
    for field in ("image", "text"):
        alone = sennit.train(
            "d/config.yaml",
            f"output={field}",
            "model.encoders=null",
            f"model.encoders={{{field}: {{width: 32}}}}",
            "trainer.epochs=1",
        )
        assert alone.metrics["val"]["auroc"] < 0.6
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    assert (cli("demo", "mine")[0], Path("mine/config.yaml").read_text()) == (1, "mine")


def test_predict_from_a_moved_model_agrees_with_eval(run, memes, cli, cold_cache):
    shutil.copytree(run / "model", "moved")
    evaluated = json.loads(cli("eval", run, "--json")[1])
    results = list(map(json.loads, cli("predict", "moved", memes / "val.jsonl")[1].splitlines()))
    rows = read_rows(memes / "val.jsonl")
    assert [result["id"] for result in results] == [row["id"] for row in rows]
    assert (
        sum(result["label"] == row["label"] for result, row in zip(results, rows, strict=True)) / 32
        == evaluated["metrics"]["accuracy"]
    )
    for key in ("img", "image"):
        single = json.loads(cli("predict", "moved", f"{key}={memes / rows[0]['img']}", f"text={rows[0]['text']}")[1])
        assert single["proba"] == pytest.approx(results[0]["proba"], abs=1e-5)
    assert {path.suffix for path in Path("moved").rglob("*.*")} == {".json", ".safetensors"}


def test_a_row_that_fails_carries_its_error(run, memes, cli):
    rows = [
        {"id": "=1+1", "img": str(memes / "img/1.jpg"), "text": "red"},
        {"id": "b", "img": "none.jpg", "text": "red"},
    ]
    Path(write_rows("rows.jsonl", rows)).write_text(Path("rows.jsonl").read_text() + "{broken\n")
    assert cli("predict", run, "rows.jsonl", "-o", "out.csv")[0] == 0
    table = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["id"] for row in table] == ["'=1+1", "b", ""]
    assert [row["error"][:12] for row in table] == ["", "rows.jsonl:2", "rows.jsonl:3"]
    assert cli("predict", run, "rows.jsonl", "-o", "rows.jsonl")[0] == 2


def test_mistakes_give_messages_and_exit_statuses(memes, cli):
    config = as_file(classify_config(memes))
    for arguments, status, words in (
        (["train", config, "trainer.epoch=1"], 2, 'did you mean "epochs"'),
        (["train", config, "data.fields.text.column=txt"], 1, 'did you mean "text"'),
        (["train", "nothing.yaml"], 2, "neither a file nor a recipe"),
        (["train", config, "model.encoders.text=./nowhere"], 1, "no such folder"),
        (["eval", "."], 1, "holds no trained model"),
        (["show", config, "--split", "test"], 2, "data.test is not set"),
        (["show", config, "--split", "val", "--step", "9"], 2, "no step 9"),
    ):
        found, _, err = cli(*arguments)
        assert (found, words in err, "Fix:" in err, "Traceback" in err) == (status, True, True, False), err
    assert cli("train")[0] == 2


def test_show(memes, models, cli):
    config = as_file(classify_config(memes, data__fields__image__augment="crop"))
    shown = json.loads(cli("show", config, "--step", "9", "--json")[1])
    row = read_rows(memes / "train.jsonl")[shown["samples"][0]["id"]]
    assert (shown["step"], len(shown["samples"]), shown["samples"][0]["line"]) == (9, 12, row["id"])
    assert row["text"].strip() in shown["samples"][0]["fields"]["text"]["text"]
    assert (
        sennit.show(config, "data.layout=padded", "data.workers=3", step=9)["digest"]
        == shown["digest"]
        != sennit.show(config, "seed=1", step=9)["digest"]
    )
    assert cli("show", config, "-o", "sheet.png")[0] == 0
    assert Image.open("sheet.png").width == 8 * 160
    rows = write_rows(
        "c.jsonl", [{"prompt": "what \x1b[31m", "response": "cat"}, {"prompt": "a", "response": "cat " * 40}]
    )
    out = cli("show", as_file(language_config("sft", models.llama, rows, data__fields={"chat": {"max_length": 40}})))[1]
    assert all(mark in out for mark in ("⟦cat<|im_end|>⟧", "padded", " cut", "\\x1b"))
    assert "⟨" in cli("show", as_file(language_config("mlm", models.bert, write_documents("d.jsonl"))))[1]


def test_compare_shows_only_what_differs(run, memes, cli):
    sennit.train(classify_config(memes, trainer__steps=16, optimizer__lr=1e-4))
    found = json.loads(cli("compare", run, "run", "--json")[1])
    assert found["settings"] == {"optimizer.lr": [3e-3, 1e-4]}
    assert found["metrics"]["val loss"][0] == sennit.Run(run).metrics["val"]["loss"]
    assert "val auroc" in cli("compare", run, "run")[1]


def test_the_report_is_one_offline_file_and_text_stays_text(memes, cli):
    rows = [
        row | {"img": str(memes / row["img"]), "label": f"<script>{row['label']}"}
        for row in read_rows(memes / "val.jsonl")
    ]
    sennit.train(classify_config(memes, data__train=write_rows("t.jsonl", rows), data__val="t.jsonl", trainer__steps=2))
    page = Path("run/report.html").read_text()
    assert page.count("<script") == 1  # The page's own.
    assert "http" not in page.replace("http-equiv", "")
    assert all(
        part in page
        for part in ("&lt;script&gt;1", "Confusion", "worst mistakes", "data:image/jpeg", "<polyline", "&nbsp;to&nbsp;")
    )
    assert cli("report", "run", "-o", "again.html")[0] == 0
    assert Path("again.html").read_text() == page


def test_prepare_and_cache(memes, models, cli, cold_cache):
    config = classify_config(
        memes, data__fields__image__cache=True, model__encoders__text={"name": models.bert, "frozen": True}
    )
    assert cli("prepare", as_file(config))[0] == 0
    filled = {path: path.stat().st_size for path in cold_cache.glob("*/*/*.bin")}
    assert {path.parent.parent.name for path in filled} == {"pixels", "features"}
    sennit.train(config)
    assert {path: path.stat().st_size for path in cold_cache.glob("*/*/*.bin")} == filled
    assert "pixels" in cli("cache")[1]
    cli("cache", "clear")
    assert not list(cold_cache.glob("*/*/*.bin"))


def test_extract_resumes_and_its_model_takes_raw_images(memes, models, cli, monkeypatch):
    calls, original = [], Detector.__call__

    def counted(self, pixels):
        calls.append(1)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return original(self, pixels)

    monkeypatch.setattr(Detector, "__call__", counted)
    monkeypatch.setattr("sennit.models.pretrained.detector._SHORT_SIDE", 64)
    rows = [{"img": picture(f"img/{n}.jpg", seed=n), "text": "a cat", "label": n % 2} for n in range(24)]
    command = ("extract", "img", "-o", "f.h5", "--detector", models.detr, "--regions", "4")
    assert [cli(*command)[0] for _ in range(3)] == [130, 0, 0]
    assert len(calls) == 20 + 8
    with h5py.File("f.h5") as file:
        shapes = [file[f"7_{kind}"].shape for kind in ("features", "boxes")]
        assert (len(file), shapes, len(file["7_classes"])) == (3 * 24, [(4, 24), (4, 4)], 4)
    fields = {"regions": {"file": "f.h5", "column": "img"}, "text": {}, "label": {}}
    config = classify_config(memes, data={"train": write_rows("t.jsonl", rows), "val": "t.jsonl", "fields": fields})
    run = sennit.train(config | {"model": {"type": "vilbert", "encoders": {"text": models.bert}}})
    Path("f.h5").unlink()
    chances = [
        result["probabilities"][str(row["label"])]
        for result, row in zip(sennit.load(run).predict(rows), rows, strict=True)
    ]
    assert -sum(map(math.log, chances)) / 24 == pytest.approx(run.metrics["val"]["loss"], abs=1e-4)


def test_plugin_code_runs_only_if_trusted(memes):
    shutil.copy(ROOT / "examples/model_plugin.py", "mine.py")
    Path("mine.py").write_text(Path("mine.py").read_text() + '\n__import__("pathlib").Path("was-run").touch()\n')
    run = sennit.train(classify_config(memes, plugins=["mine.py"], model__type="gated", trainer__check=True))
    for name in ("mine.py", "was-run"):
        Path(name).unlink()
    for name in [name for name in sys.modules if name.startswith("sennit_plugin_mine")]:
        del sys.modules[name]
    refused("code-untrusted", sennit.load, run)
    refused("code-untrusted", sennit.evaluate, run.path)
    assert not Path("was-run").exists()
    assert sennit.evaluate(run.path, trust_code=True)["metrics"] == pytest.approx(run.metrics["val"])


def test_help_has_an_example_for_each_command(cli):
    for command in app.registered_commands:
        name = command.name or command.callback.__name__
        assert f"Example: sennit {name}" in cli(name, "--help")[1]
    assert cli("--version")[1] == f"sennit {sennit.__version__}\n"
    assert "vqa-rad" in cli("list")[1]
    assert "_SENNIT_COMPLETE" in subprocess.check_output(
        ["bash", "-c", f"{Path(sys.executable).parent}/sennit --show-completion; true"], text=True
    )


def guessed(cli, *arguments):
    Path("config.yaml").unlink(missing_ok=True)
    status, _, err = cli("init", *arguments)
    return yaml.safe_load(Path("config.yaml").read_text()) if status == 0 else err


def test_init(memes, cli):
    found = guessed(cli, memes)
    assert (found["task"], found["data"]["val"].endswith("val.jsonl"), found["data"]["fields"]["image"]["column"]) == (
        "classify",
        True,
        "img",
    )
    lines = [
        f"{n},a fine thing number {n},{'ab'[n % 2]},{'xy'[n % 3 % 2]}\n"
        for n in range(12)
        if picture(f"shop/photos/{n}.png")
    ]
    Path("shop/items.csv").write_text("sku,title,kind,season\n" + "".join(lines))
    assert "--label" in guessed(cli, "shop")
    found = guessed(cli, "shop", "--label", "Kind")["data"]
    assert (
        found["val"],
        found["fields"]["image"]["path"],
        found["fields"]["text"]["column"],
        found["fields"]["label"],
    ) == ("10%", "photos/{sku}.png", "title", {"column": "kind"})
    assert guessed(cli, "shop", "--task", "contrastive")["model"]["type"] == "dual_encoder"
    assert [guessed(cli, data)["task"] for data in (write_chats("c.jsonl"), write_documents("d.jsonl"))] == [
        "sft",
        "mlm",
    ]
    clips = [
        {"clip": write_clip("a.mp4", [0, 0.04], tone=lambda time: 500), "text": f"say {word} now", "label": word}
        for word in "ab"
    ]
    assert list(guessed(cli, write_rows("v.jsonl", clips))["data"]["fields"]) == ["video", "audio", "label"]
    assert cli("init", "shop")[0] == 1
