import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import sennit
from sennit.models.backbones.concat import Concat
from sennit.tasks.classify import Classify
from tests.helpers import (
    as_file,
    classify_config,
    curve,
    language_config,
    picture,
    read_rows,
    refused,
    write_chats,
    write_rows,
)


@sennit.register("planted")
class Planted(sennit.Model):
    class Settings(Concat.Settings):
        fault: str = ""

    def __init__(self, settings, blueprint):
        super().__init__(settings, blueprint)
        self.encoders, self.classifier = self.build_encoders(), nn.Linear(3 * settings.hidden, 2)
        widths = {name: encoder.width for name, encoder in self.encoders.items()}
        self.projections = nn.ModuleDict({name: nn.Linear(width, settings.hidden) for name, width in widths.items()})
        self.norm = nn.BatchNorm1d(2) if settings.fault == "batch norm" else nn.Identity()
        self.unsaved = torch.rand(2, generator=torch.Generator().manual_seed(int(blueprint.pretrained.is_saved)))

    def forward(self, batch):
        fault = self.settings.fault
        text, image = (self.projections[name](self.encoders[name](batch)) for name in ("text", "image"))
        image = {"detached": image.detach(), "ignored": image * 0, "nan": image.log()}.get(fault, image)
        logits = self.norm(self.classifier(torch.cat([image, text, image * text], 1)))
        if fault == "crash":
            return logits @ logits
        if fault == "memory" and len(logits) > 4:
            torch.empty(1 << 60, dtype=torch.uint8)
        padding = batch["input_ids"].shape[1] * self.unsaved
        return {"padding": logits + padding, "loud": logits * 1000, "unsaved": logits + self.unsaved}.get(fault, logits)


@sennit.register("averaging")
class Averaging(Classify):
    def losses(self, output, batch):
        return {name: value / len(batch.samples) for name, value in super().losses(output, batch).items()}


def codes(config, *overrides, **options):
    return {
        found.code: found for found in sennit.check(config, *overrides, **options).findings if found.severity != "info"
    }


def copied(memes, change=lambda row: row, **changes):
    shutil.copytree(memes, "data")
    write_rows("data/train.jsonl", map(change, read_rows("data/train.jsonl")))
    return classify_config(Path("data"), **changes)


def test_good_data_stays_quiet_and_the_check_changes_nothing(memes):
    config = classify_config(memes, data__fields__image__augment="crop")
    report = sennit.check(config)
    assert report.findings == []
    assert set(report.coverage["experiments"].values()) == {"passed"}
    assert curve(sennit.train(config, "trainer.check=true")) == curve(sennit.train(config, "output=b"))


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("padding", "batch-dependent"),
        ("detached", "no-gradient"),
        ("ignored", "field-ignored"),
        ("nan", "loss-nonfinite"),
        ("loud", "loss-high"),
        ("unsaved", "reload-differs"),
        ("batch norm", "batch-norm"),
        ("crash", "model-failed"),
    ],
)
def test_faults_in_a_model(memes, fault, code):
    assert code in codes(classify_config(memes, model__type="planted", model__fault=fault))


def test_the_same_model_without_a_fault_is_quiet(memes):
    assert codes(classify_config(memes, model__type="planted")) == {}


def test_a_step_that_does_not_fit_or_does_not_add_up(memes):
    found = sennit.check(classify_config(memes, model__type="planted", model__fault="memory")).findings
    assert [(each.code, "micro_batch_size=3" in each.fix) for each in found] == [("micro-batch-shrunk", True)]
    assert "accumulation-differs" in codes(classify_config(memes, task="averaging"))


def test_every_problem_in_reach_comes_in_one_go(memes, cli):
    config = copied(
        memes,
        lambda row: row | {"text": "" if row["id"] == 9 else row["text"]},
        data__val="nowhere.csv",
        schedule={"warmup": 50},
    )
    Path("data/img/4.jpg").write_text("<html>")
    Path("data/img/6.jpg").unlink()
    status, out, _ = cli("check", as_file(config), "--json")
    found = {each["code"]: (each["file"], each["line"]) for each in json.loads(out)["findings"]}
    train = str(Path("data/train.jsonl"))
    assert status == 1
    assert (
        found.items()
        >= {
            "media-damaged": (train, 4),
            "media-missing": (train, 6),
            "cell-empty": (train, 9),
            "source-missing": ("nowhere.csv", None),
        }.items()
    )
    assert found["warmup-long"][0] == "config.yaml"
    refused("too-many-bad-rows", sennit.train, config, "trainer.check=true")
    assert not Path("run").exists()
    mended = ("data.val=data/val.jsonl", "data.max_bad_rows=3", "schedule.warmup=1")
    assert [cli("check", "config.yaml", *mended, *more)[0] for more in ([], ["--strict"])] == [0, 1]
    assert cli("check", "config.yaml", *mended, "accept=[media-damaged, media-missing, cell-empty]", "--strict")[0] == 0


def test_where_the_fix_is_a_setting_it_works(memes, models):
    def goes(code, config, *fix):
        finding = codes(config)[code]
        assert fix[0].partition("=")[0] in finding.fix
        assert code not in codes(config, *fix)
        return finding

    config = copied(memes, lambda row: row | {"text": row["text"] + " cat" * 9})
    assert (
        goes(
            "text-truncated",
            config | {"data": config["data"] | {"fields": config["data"]["fields"] | {"text": {"max_length": 8}}}},
            "data.fields.text.max_length=64",
        ).line
        == 1
    )
    goes(
        "lr-high",
        classify_config(memes, model__encoders__text=models.bert, optimizer__lr=0.1),
        "optimizer.pretrained_lr=5e-5",
    )
    goes(
        "label-unknown", classify_config(memes, data__fields__label={"names": [0, 2]}), "data.fields.label.names=[0, 1]"
    )
    goes(
        "label-too-many", classify_config(memes, data__fields__label={"column": "id"}), "data.fields.label.column=label"
    )
    goes(
        "tokenizer-mismatch",
        classify_config(memes, model__encoders__text=models.bert, data__fields__text={"tokenizer": models.llama}),
        "data.fields.text.tokenizer=null",
    )
    for row in read_rows("data/train.jsonl"):
        picture(f"data/{row['img']}", size=(160, 40), seed=row["id"])
    assert "75%" in goes("crop-discards", config, "data.fields.image.fit=pad").message


def test_other_faults_in_the_setup(memes, models):
    assert "tokens-unknown" in codes(
        copied(memes, lambda row: row | {"text": "猫 狗 cat"}, model__encoders__text=models.bert)
    )
    assert "label-single" in codes(
        classify_config(memes, data__train={"path": str(memes / "train.jsonl"), "where": {"label": 1}})
    )
    assert "max-length" in codes(
        classify_config(memes, model__encoders__text=models.bert, data__fields__text={"max_length": 600})
    )
    assert "accuracy" in codes(classify_config(memes, trainer__monitor="acuracy"))["config-value"].fix
    assert "config-unknown-key" in codes(classify_config(memes, model__encoders__txt={}))
    cut = language_config(
        "sft", models.llama, write_chats("c.jsonl"), data__val=None, data__fields={"chat": {"max_length": 40}}
    )
    assert "stop token" in codes(cut)["text-truncated"].message


def test_the_same_content_in_train_and_val(memes):
    config, train = copied(memes), read_rows("data/train.jsonl")
    Image.open("data/img/5.jpg").resize((96, 80), Image.Resampling.BICUBIC).save("data/again.jpg", quality=85)
    write_rows(
        "data/val.jsonl",
        [*read_rows("data/val.jsonl"), train[4] | {"img": "again.jpg"}, train[7] | {"text": "a new question"}],
    )
    found = {each.code: each for each in sennit.check(config).findings}
    overlap, shared = found["split-overlap"], found["split-shares-media"]
    assert (overlap.severity, overlap.line, overlap.count, "train.jsonl:5" in overlap.message) == (
        "warning",
        33,
        1,
        True,
    )
    assert (shared.severity, shared.line, "train.jsonl:8" in shared.message) == ("info", 34, True)


def test_coverage_is_honest_and_a_full_check_remembers(memes, cold_cache):
    rows = [{"img": picture(f"{n}.jpg", seed=n), "text": "a", "label": n % 2} for n in range(300)]
    config = classify_config(
        memes, data__train=write_rows("t.jsonl", rows), data__val=None, model__encoders={"image": {"width": 8}}
    )
    assert sennit.check(config).coverage["train"].items() >= {"rows": 300, "loaded": 128}.items()
    assert sennit.check(config, full=True).coverage["train"]["loaded"] == 300
    assert sennit.check(config, full=True).coverage["train"].items() >= {"loaded": 128, "passed_before": 172}.items()
    for n in range(3):
        Path(f"{n}.jpg").write_bytes(b"")
    assert codes(config, full=True)["media-damaged"].count == 3


def test_reliance_shows_which_field_is_used(memes):
    run = sennit.train(classify_config(memes, data__fields__label={"column": "colour"}, trainer__steps=30))
    found = sennit.evaluate(run.path, reliance=True)["reliance"]
    assert found["image"]["low"] > 0.2
    assert found["text"]["low"] <= 0 <= found["text"]["high"]


def test_a_run_that_waits_for_data_says_so(memes, monkeypatch, caplog):
    monkeypatch.setattr("sennit.training.trainer._STARVED_AFTER_SECONDS", 0)
    Path("slow.py").write_text("import time\n\ndef slowly(image):\n    time.sleep(0.1)\n    return image\n")
    config = classify_config(memes, data__val=None, trainer__steps=2, model__encoders={"image": {"width": 8}})
    sennit.train(config, "data.fields.image.transform=slow.py:slowly")
    assert "data-starved" in caplog.text


def test_questions_without_a_known_answer_are_counted(memes):
    rows = [{"text": f"a cat {number}", "answers": answer} for number, answer in enumerate(["yes", "no"] * 4)]
    unknown = [row | {"text": "a dog", "answers": "maybe"} for row in rows[:3]]
    data = {
        "train": write_rows("train.jsonl", rows),
        "val": write_rows("val.jsonl", [rows[0] | {"text": "a"}, *unknown]),
    }
    config = classify_config(memes, task="vqa")
    config["data"] |= data | {"fields": {"text": {}, "answers": {}}}
    del config["model"]["encoders"]["image"]
    finding = codes(config)["answers-unknown"]
    assert (finding.message.startswith("75% of the val questions"), finding.line) == (True, 2)


def test_a_test_split_that_repeats_val_is_named(memes):
    found = sennit.check(classify_config(memes, data__test=str(memes / "val.jsonl"))).findings
    assert [(finding.count, "in val," in finding.message) for finding in found if finding.code == "split-overlap"] == [
        (32, True)
    ]
