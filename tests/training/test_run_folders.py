"""What training may delete, and what it must leave."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import sennit
from sennit.data import cache
from sennit.training import replacing
from sennit.training.run_folder import RunFolder
from tests.helpers import ROOT, assert_same, classify_config, curve, interrupted, refused, weights, write_rows
from tests.training.small_runs import contents, reviews, small_config, write_files

NOTES = dict.fromkeys(
    [
        "checkpoints/notes.txt",
        "checkpoints/step-000002/notes.txt",
        "checkpoints/step-000099/mine.pt",
        "checkpoints/step-7",
        "model/README.md",
        "model/fields/0/notes.txt",
        "model/.draft.partial",
        "tensorboard/screenshot.png",
        ".download.partial",
    ],
    b"mine",
)


@sennit.register("fail_at")
class FailAt(sennit.Callback):
    class Settings(sennit.Callback.Settings):
        step: int

    def on_step(self, step):
        if step == self.settings.step:
            raise sennit.SennitError("planted", "a fault.", "none.")


def failing(step):
    return f"trainer.callbacks=[{{type: fail_at, step: {step}}}]"


@pytest.mark.parametrize("summary", [b'{"best": 0.9}', b'{"format": 1, "id": "exp1", "status": "done"}', b"[]", b""])
def test_another_tools_folder_is_no_run(summary):
    theirs = {"summary.json": summary, "checkpoints/epoch-9.pt": b"weights"}
    write_files("run", theirs)
    refused("output-occupied", sennit.train, small_config(), overwrite=True)
    refused("run-missing", lambda: sennit.Run(Path("run")).summary)
    assert contents("run") == theirs


@pytest.mark.parametrize("lists_model_files", [True, False])
def test_notes_survive_resuming_pruning_and_overwriting(caplog, lists_model_files):
    config = small_config(trainer__keep=1, trainer__save_every=1)
    summary = sennit.train(config).summary
    if not lists_model_files:
        del summary["model_files"]
        Path("run/summary.json").write_text(json.dumps(summary))
    write_files("run", NOTES)
    assert len(curve(sennit.train(config, "trainer.steps=4"))) == 4
    assert not Path("run/checkpoints/step-000002/state.json").exists()
    again, fresh = sennit.train(config, "seed=1", overwrite=True), sennit.train(config, "seed=1", "output=fresh")
    assert contents("run").items() >= NOTES.items()
    assert contents("run").keys() == contents("fresh").keys() | NOTES.keys()
    assert_same(weights(again), weights(fresh), 0)
    assert len(curve(sennit.train(config, "seed=1", "trainer.steps=3"))) == 3
    assert "checkpoint-damaged" not in caplog.text


def test_a_run_without_its_checkpoints_is_not_begun_again():
    config = small_config()
    sennit.train(config)
    shutil.rmtree("run/checkpoints")
    before = contents("run")
    assert "--overwrite" in refused("checkpoint-missing", sennit.train, config, "trainer.steps=3").fix
    sennit.train(config)
    assert contents("run") == before


def test_a_command_that_fails_leaves_the_earlier_run():
    config = small_config()
    sennit.train(config)
    before = contents("run")
    refused("planted", sennit.train, config, "seed=1", failing(2), overwrite=True)
    assert contents("run") == before
    refused("planted", sennit.train, config, "trainer.steps=4", failing(4))
    assert contents("run") == before
    for override in ("model.init_from=run", "data.fields.text.tokenizer=run/model/fields/0"):
        refused("output-occupied", sennit.train, config, override, overwrite=True)
    assert contents("run") == before

    longer = ("seed=1", "trainer.steps=4")
    refused("planted", sennit.train, config, *longer, failing(3), overwrite=True)
    (aside,) = Path("run").glob("replaced-*")
    assert contents(aside) == before
    assert len(curve(sennit.train(config, *longer))) == 4
    assert not aside.exists()


@pytest.mark.parametrize("moves", [0, 3, None])
def test_an_overwrite_that_was_killed_is_undone(monkeypatch, moves):
    config = small_config()
    sennit.train(config)
    before, move_files = contents("run"), replacing.move_files

    def move_some(folder, files, target):
        move_files(folder, files[:moves], target)
        raise KeyboardInterrupt

    if moves is None:
        replacing.begin(RunFolder("run"), "")
    else:
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(replacing, "move_files", move_some)
            replacing.begin(RunFolder("run"), "")
    refused("resume-differs", sennit.train, config, "seed=1")
    assert contents("run") == before


def test_a_run_keeps_its_format():
    assert sennit.train(small_config()).summary["format"] == 2
    shutil.copytree(ROOT / "tests/compatibility/format_1", "old")
    assert sennit.train("old/run").summary.items() >= {"format": 1, "step": 4}.items()
    assert sennit.train("old/run", overwrite=True).summary["format"] == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs file modes")
def test_a_config_with_a_password_is_private():
    config = small_config(data__fields__label={"names": ["good", "bad", "https://ann:secret@127.0.0.1/a"]})
    interrupted(config, 1)
    assert Path("run/config.yaml").stat().st_mode & 0o077 == 0
    assert len(curve(sennit.train("run"))) == 2


def test_a_run_that_replaces_one_in_format_1_follows_the_newest_rules():
    shutil.copytree(ROOT / "tests/compatibility/format_1", "old")
    rows = [row | {"label": f"['{row['label']}']"} for row in reviews()]
    config = small_config(data__train=write_rows("t.jsonl", rows), data__val="t.jsonl")
    fresh, replaced = sennit.train(config), sennit.train(config, "output=old/run", overwrite=True)
    assert Path(replaced, "model/model.json").read_text() == Path(fresh, "model/model.json").read_text()


@sennit.register("remove_cache")
class RemoveCache(sennit.Callback):
    def on_step(self, step):
        shutil.rmtree(cache.root(), ignore_errors=True)


def test_a_run_goes_on_though_its_cache_is_removed_after_each_step(memes, models, cold_cache, caplog):
    config = classify_config(
        memes,
        data__workers=2,
        data__fields__image__cache=True,
        model__encoders__text={"name": models.bert, "frozen": True},
        trainer__eval_every=3,
    )
    disturbed = sennit.train(config, "trainer.callbacks=[remove_cache]")
    assert curve(disturbed) == pytest.approx(curve(sennit.train(config, "output=calm")), abs=1e-4)
    assert len(sennit.load(disturbed).predict(memes / "val.jsonl")) == 32
    assert "cache-" not in caplog.text
