"""An ONNX export answers raw rows as the trained model does, through `sennit.load` and through its example alone."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sennit
from sennit.interop.onnx import example
from sennit.interop.onnx.check import difference
from sennit.tasks import classify
from tests.helpers import (
    classify_config,
    language_config,
    merged,
    picture,
    read_rows,
    refused,
    write_chats,
    write_clip,
    write_rows,
)

slow = pytest.mark.slow
QUICK = {"trainer__steps": 3, "optimizer__lr": 1e-2}
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "sennit", "transformers", "onnx"]))
"""


@pytest.fixture(autouse=True)
def _fresh(caplog):
    caplog.set_level("INFO", "sennit")
    example.session.cache_clear()
    example.tokenizer.cache_clear()


@pytest.fixture(scope="module")
def shop(memes):
    """The memes, with a cell of every kind."""
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        rows = read_rows(memes / f"{split}.jsonl")
        for at, row in enumerate(rows):
            size, tags = float(rng.lognormal(3, 1)), ["new"] * (at % 3 == 0) + [row["colour"]]
            row |= {"img": str(memes / row["img"]), "back": str(memes / f"img/{1 + at % 7}.jpg"), "tags": tags}
            row |= {"size": size if at % 9 else "", "sold": f"2024-{1 + at % 12:02}-{1 + at % 28:02}"}
            row |= {"embedding": rng.normal(50, 20, 3).tolist(), "steps": rng.normal(size=(1 + at % 4, 2)).tolist()}
            row |= {"price": 1000 * size**1.5, "mean": at % 5 - 2.0, "regions": row["img"].replace("jpg", "npy")}
        write_rows(memes / f"shop/{split}.jsonl", rows)
    return memes / "shop"


def config(shop, fields, model, **changes):
    return classify_config(shop, data__fields=fields, model=model, **QUICK | changes)


def numbers(result):
    parts = [value.values() if isinstance(value, dict) else np.ravel(value) for value in result.values()]
    return [number for part in parts for number in part if isinstance(number, float)]


def assert_alike(expected, found):
    for result, other in zip(expected, found, strict=True):
        result = {key: result[key] for key in other}
        assert numbers(other) and numbers(other) == pytest.approx(numbers(result), rel=1e-4, abs=1e-5)
        assert [other[key] for key in other if not numbers({key: other[key]})] == [
            result[key] for key in other if not numbers({key: other[key]})
        ]


def exported(settings, caplog, raw=dict, **options):
    """Trains and exports, and holds both ways to run the folder to `predict`. Returns what that gives."""
    sennit.train(settings)
    caplog.clear()
    sennit.export("run", "out", format="onnx", **options)
    assert "From raw rows through example.py, they differ by up to" in caplog.text
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    rows = read_rows(settings["data"]["val"])
    rows[0]["text"] = "a very good film " * 40
    expected = sennit.load("run").predict(rows)
    assert_alike(expected, sennit.load("out").predict(rows, batch_size=5))
    for graph in range(len(json.loads(Path("out/onnx.json").read_text())["graphs"])):
        assert_alike(expected, [example.predict("out", raw(row), graph) for row in rows])
    return expected


def run_card(folder):
    """Runs the card's example where neither torch nor sennit can be imported."""
    picture(f"{folder}/picture.jpg")
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    return subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH + code], cwd=folder, text=True)


def with_regions(row):
    features = np.load(row["regions"])
    boxes = np.load(row["regions"].replace(".npy", "_info.npy"), allow_pickle=True).item()["bbox"] / [48, 40, 48, 40]
    return row | {"region_features": features, "region_boxes": boxes, "region_mask": [1] * len(features)}


IMAGE = {"column": "img", "size": 32}
TABLE = {"number": {"column": "size"}, "category": {"column": "colour"}, "date": {"column": "sold"}}


@slow
def test_an_ensemble_with_several_labels_calibration_and_thresholds(shop, models, caplog):
    fields = {"image": {"column": ["img", "back"], "size": 32, "fit": "pad"}, **TABLE}
    fields |= {"label": {}, "tags": {"type": "label", "multi": True}}
    task = {"type": "classify", "calibrate": True, "threshold": "f1"}
    model = {"type": "concat", "hidden": 16, "encoders": dict.fromkeys(TABLE) | {"image": {"name": models.resnet}}}
    model["encoders"]["image"]["frozen"] = True
    results = exported(
        config(shop, fields, model, task=task, ensemble={"members": ["kernel", "linear", "boosting"]}), caplog
    )
    assert sennit.load("run").network.ensemble and len({tuple(result["tags"]) for result in results}) > 1
    assert "tags_probabilities" in run_card("out")
    card, summary = Path("out/README.md").read_text(), json.loads(Path("run/summary.json").read_text())
    assert summary["data"]["train"][0] in card and f"{summary['metrics']['val']['accuracy']:.4g}" in card
    assert not any(b"site-packages" in file.read_bytes() for file in Path("out").rglob("*.onnx"))


@slow
def test_regression_with_arrays_and_names_that_torch_uses_too(shop, caplog):
    arrays = {"embedding": {"type": "array"}, "steps": {"type": "array"}}
    fields = {**TABLE, **arrays, "target": {"column": ["price", "mean"]}}
    settings = config(shop, fields, {"type": "late", "hidden": 16}, task="regress", ensemble=True)
    results = exported(settings, caplog, lambda row: row | {"steps_mask": [1] * len(row["steps"])})
    assert results[0]["price_low"] < results[0]["price"] < results[0]["price_high"]
    rows = read_rows(shop / "val.jsonl")
    assert_alike(*(sennit.load(folder, "task.coverage=0.5").predict(rows) for folder in ("run", "out")))


@slow
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_each_tower_embeds_alone(name, shop, memes, models, caplog):
    model = {"type": "dual_encoder", "name": getattr(models, name), "lora": {"r": 2}}
    exported(config(shop, {"image": {"column": "img"}, "text": {"max_length": 16}}, model, task="contrastive"), caplog)
    pictures = [{"image": row["img"]} for row in read_rows(shop / "val.jsonl")[:4]]
    assert_alike(*(sennit.load(folder).zero_shot(pictures, ["red", "blue"]) for folder in ("run", "out")))


@slow
@pytest.mark.parametrize("kind", ["mmbt", "visual_bert", "vilbert", "mbt"])
def test_fusion_models(kind, shop, models, caplog):
    has_regions = kind in ("visual_bert", "vilbert")
    fields = {"regions": {}} if has_regions else {"image": IMAGE}
    encoders = dict.fromkeys(fields) | {"text": {"name": models.bert, "lora": {"r": 2}}, "number": None}
    fields |= {"text": {}, "number": {"column": "size"}}
    fields |= {"answers": {"column": "colour"}} if kind == "visual_bert" else {"label": {}}
    task = "vqa" if kind == "visual_bert" else "classify"
    exported(config(shop, fields, {"type": kind, "encoders": encoders}, task=task), caplog, with_regions)


@slow
@pytest.mark.parametrize("name", ["distilbert", "qwen2", "vit"])
def test_transformers_classifiers(name, shop, models, caplog):
    field = (
        {"image": {"column": "img"}} if name == "vit" else {"text": {"column": ["text", "colour"], "max_length": 32}}
    )
    model = {"type": "hf", "name": getattr(models, name), "lora": {"r": 2}}
    exported(config(shop, field | {"label": {}}, model), caplog)


@slow
def test_int8_is_smaller_close_and_independent_of_the_batch(shop, caplog):
    model = {"type": "concat", "hidden": 16, "encoders": {"text": {"width": 128, "layers": 1}}}
    sennit.train(config(shop, {"text": {}, "label": {}}, model))
    sennit.export("run", "out", format="onnx", int8=True)
    assert "With int8 weights" in caplog.text and "With int8 weights" in Path("out/README.md").read_text()
    assert Path("out/model.onnx").stat().st_size < 0.4 * Path("run/model/model.safetensors").stat().st_size
    rows, small = read_rows(shop / "val.jsonl"), sennit.load("out")
    assert 1e-6 < difference(sennit.load("run").predict(rows), small.predict(rows)).largest < 0.02
    assert difference(small.predict(rows), small.predict(rows, batch_size=1)).largest < 1e-4


@pytest.fixture
def table_run(shop):
    sennit.train(config(shop, TABLE | {"label": {}}, {"type": "concat", "hidden": 8}, task={"type": "classify"}))
    return "run"


@slow
def test_a_graph_that_answers_otherwise_is_not_kept(table_run, monkeypatch):
    monkeypatch.setattr(classify, "class_probabilities", lambda logits, *_: logits.softmax(1) + 2e-4)
    assert "2.0e-04" in refused("export-differs", sennit.export, table_run, "out", format="onnx").message
    assert not list(Path().glob("*out*"))


@slow
def test_a_model_without_its_run_is_tried_on_generated_rows_and_only_predicts(table_run, shop, cli):
    shutil.move("run/model", "alone")
    status, _, said = cli("export", "alone", "-o", "out", "--format", "onnx")
    assert status == 0 and "3 rows that were generated" in " ".join(said.split())
    assert cli("predict", "out", shop / "val.jsonl", "-o", "found.jsonl")[0] == 0
    assert_alike(sennit.load("alone").predict(shop / "val.jsonl"), read_rows("found.jsonl"))
    assert "only predict" in refused("run-missing", sennit.export, "out", "again").message
    start = config(shop, TABLE | {"label": {}}, {"type": "concat", "init_from": "out"}, output="next")
    assert "only predict" in refused("run-missing", sennit.train, start).message
    Path("out/model.onnx").write_bytes(Path("out/model.onnx").read_bytes()[:100])
    refused("file-damaged", sennit.load, "out")


@slow
def test_cells_that_the_example_cannot_read_are_named(caplog):
    data = write_rows("rows.jsonl", [{"far": f"{at} km", "label": at % 2} for at in range(12)])
    fields = {"number": {"column": "far", "units": ["km"]}, "label": {}}
    sennit.train(merged(language_config("classify", "", data, **QUICK), data__fields=fields, model="concat"))
    sennit.export("run", "out", format="onnx")
    assert re.search(r"example.py fails on .*rows.jsonl:\d+: .* km", caplog.text)
    assert "cannot read some" in Path("out/README.md").read_text() and " km" not in Path("out/README.md").read_text()
    assert_alike(sennit.load("run").predict(data), sennit.load("out").predict(data))


@slow
def test_what_cannot_be_exported_is_refused_by_name(shop, models):
    def cause(settings):
        shutil.rmtree("run", ignore_errors=True)
        sennit.train(merged(settings, trainer__steps=1, data__val=None))
        return refused("export-unsupported", sennit.export, "run", "out", format="onnx").message

    assert "sft" in cause(language_config("sft", models.llama, write_chats("chats.jsonl")))
    assert "size: null" in cause(config(shop, {"image": IMAGE | {"size": None}, "label": {}}, "concat"))
    clips = [{"video": write_clip(f"{n}.mp4", [0, 0.04, 0.08]), "label": n} for n in range(2)]
    fields = {"video": {"size": 16, "frames": 2}, "label": {}}
    assert "video" in cause(config(shop, fields, "concat", data__train=write_rows("clips.jsonl", clips)))
    with_sets = Path(__file__).parents[1] / "compatibility/format_3_sets/model"
    assert "sets" in refused("export-unsupported", sennit.export, with_sets, "out", format="onnx").message
    assert not Path("out").exists()


@pytest.mark.parametrize("options", [{"int8": True}, {"format": "onnx", "merge": False}, {"format": "tflite"}])
def test_options_that_do_not_go_together(options):
    refused("config-value", sennit.export, "run", "out", **options)


def test_a_difference_counts_answers_and_scales_quantities():
    expected = [{"price": 1000.0, "tags": ["a"], "p": {"a": 0.5}}, {"price": 10.0, "tags": [], "p": {"a": 0.1}}]
    found = [expected[0], {"price": 11.0, "tags": ["a"], "p": {"a": 0.1, "b": 0.9}}]
    assert difference(expected, found, ["price"]) == (pytest.approx(1e-3), 1)
    assert not difference(expected, [expected[0], expected[1] | {"price": float("nan")}]).is_rounding
