"""What commands write, and what they must not write over."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

import sennit
from sennit.api.results import write_results
from sennit.demo import write_demo
from tests.helpers import as_file, picture, refused, write_rows
from tests.tasks.test_tasks import retrieval_config
from tests.training.small_runs import contents, reviews, small_config, write_files


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patched:
        patched.chdir(folder)
        rows = [{"sku": n, "text": row["text"]} for n, row in enumerate(reviews(8)) if picture(f"img/{n}.png", seed=n)]
        write_rows("train.jsonl", rows)
        write_rows("labels.jsonl", [{"sku": n, "label_id": n % 2} for n in range(8)])
        config = small_config(
            data__train={"path": "train.jsonl", "join": {"path": "labels.jsonl", "on": "sku"}},
            data__val=None,
            data__fields={"image": {"path": "img/{sku}.png", "size": 32}, "text": {}, "label": "label_id"},
            model__encoders__image={"width": 8},
        )
        sennit.train(as_file(config, "config.json"))
    return folder


@pytest.fixture
def project(trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    for name in ("new-1.jsonl", "new-2.jsonl"):
        write_rows(name, [{"image": picture("new.png"), "text": "item"}])


def test_no_output_replaces_an_input(project, cli):
    Path("link").symlink_to("img")
    os.link("train.jsonl", "hard.jsonl")
    before = contents(".")
    predict = ("predict", "run", "new-*.jsonl")
    of_the_run = ["train.jsonl", "labels.jsonl", "hard.jsonl", "link/../link/3.png", "config.json"]
    of_the_run += ["run/summary.json", "run/metrics.jsonl", "run/model/model.json", "img"]
    for command, outputs in (
        (predict, [*of_the_run, "new-2.jsonl", "new.png", "run/report.html"]),
        (("predict", "run/model", "image=new.png", "text=a"), ["new.png", "train.jsonl"]),
        (("report", "run"), of_the_run),
        (("show", "config.json"), of_the_run),
    ):
        for output in outputs:
            status, _, err = cli(*command, "-o", output)
            assert (status, "[output-occupied]" in err) == (2, True), (command, output, err)
    assert cli("prepare", "config.json", "--pairs", "train.jsonl")[2].count("[output-occupied]") == 1
    assert contents(".") == before
    for command, output in (
        (predict, "run/out.csv"),
        (("report", "run"), "run/report.html"),
        (("show", "config.json"), "img/sheet.png"),
    ):
        assert [cli(*command, "-o", output)[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("output", ["out.csv", "out.json", "out.jsonl"])
def test_a_predict_in_which_every_row_fails_leaves_the_earlier_results(project, cli, output):
    assert cli("predict", "run", "new-1.jsonl", "-o", output)[0] == 0
    before = Path(output).read_bytes()
    Path("new.png").unlink()
    status, _, err = cli("predict", "run", "new-1.jsonl", "-o", output)
    assert (status, "new.png" in err, Path(output).read_bytes()) == (1, True, before)


def identities(results):
    of_the_model = ("label", "proba", "probabilities", "confidence", "error")
    return [{k: v for k, v in row.items() if k not in of_the_model} for row in results]


@pytest.mark.parametrize("stream", [False, True])
def test_each_prediction_identifies_its_row(project, stream):
    cases = [
        *(({name: "007"}, {name: "007"}) for name in ("ID", "Id", "image_id", "sample id", "uid", "ImageID")),
        ({"id": 1, "image_id": 2}, {"id": 1}),
        ({"valid": 1, "label_id": 0}, {"image": "new.png"}),
        ({"user_id": 5}, {"user_id": 5, "image": "new.png"}),
        ({"UID": 4, "image": "gone.png"}, {"UID": 4}),
        ({"image": "gone.png"}, {"image": "gone.png"}),
        ({"image": None}, {"line": 12}),
    ]
    write_rows("rows.jsonl", [{"image": "new.png", "text": "item"} | columns for columns, _ in cases])
    results = sennit.load("run").predict({"path": "rows.jsonl", "stream": stream})
    assert identities(results) == [expected for _, expected in cases]


def test_predict_takes_the_settings_of_its_source(cli):
    run = sennit.train(small_config()).path
    Path("rows.csv").write_text("text|ID\nitem|é\n", "cp850")
    status, out, _ = cli("predict", run, "rows.csv", "source.encoding=cp850", "source.delimiter=|")
    assert (status, json.loads(out)["ID"]) == (0, "é")
    assert 'did you mean "encoding"' in cli("predict", run, "rows.csv", "source.encodng=cp850")[2]
    assert [cli("predict", run, "text=a", setting)[0] for setting in ("source.sheet=a", "model.hidden=2")] == [2, 2]
    assert identities(sennit.load(run).predict(["train.jsonl", "val.jsonl"]))[15:17] == [
        {"file": "train.jsonl", "line": 16},
        {"file": "val.jsonl", "line": 1},
    ]


def test_the_formula_guard_says_what_it_alters(caplog):
    numbers = ["-1", "-1.5e-3", "+2,5", "-10%"]
    write_results(Path("out.csv"), [{"id": value} for value in numbers])
    assert not caplog.text
    write_results(Path("out.csv"), [{"id": value} for value in [*numbers, "-3Bx", "=1+1"]])
    assert [row["id"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())] == [
        *numbers,
        "'-3Bx",
        "'=1+1",
    ]
    assert '2 values, such as "-3Bx"' in caplog.text


def test_the_demo_takes_no_folder_that_only_looks_like_its_own():
    theirs = {"README.txt": b"My data.", "train.jsonl": b"{}", "img/00001.jpg": b"picture"}
    write_files("data", theirs)
    refused("output-occupied", write_demo, Path("data"))
    assert contents("data") == theirs


def test_extract_leaves_other_files_among_its_parts(models, monkeypatch):
    monkeypatch.setattr("sennit.models.pretrained.detector._SHORT_SIDE", 64)
    picture("img/1.jpg")
    write_files("f.h5.parts", {"mine.h5": b"mine"})
    assert sennit.extract("img", "f.h5", detector=models.detr, regions=2) == 0
    assert contents("f.h5.parts") == {"mine.h5": b"mine"}


def test_zero_shot_results_name_their_pictures(memes):
    predictor = sennit.load(sennit.train(retrieval_config(memes, trainer__steps=1)))
    write_rows("rows.jsonl", [{"img": picture("a.png"), "Image ID": 7}, {"img": "a.png"}, {"img": "gone.png"}])
    results = predictor.zero_shot("rows.jsonl", ["red", "blue"])
    assert identities(results) == [{"Image ID": 7}, {"img": "a.png"}, {"img": "gone.png"}]
