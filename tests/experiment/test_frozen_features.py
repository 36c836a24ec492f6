import shutil
from pathlib import Path

import pytest

import sennit
from sennit.experiment import frozen
from sennit.models.encoders.vision import VisionEncoder
from tests.helpers import classify_config, curve, picture, read_rows

ROWS = 96 + 32


@pytest.fixture
def encoded(monkeypatch, cold_cache):
    """How many pictures each call of the encoder had."""
    counts, original = [], VisionEncoder.encode
    monkeypatch.setattr(
        VisionEncoder, "encode", lambda self, batch: counts.append(len(batch["pixel_values"])) or original(self, batch)
    )
    return counts


@pytest.fixture
def train(models):
    def train_in(folder, *overrides):
        model = {"type": "concat", "encoders": {"image": {"name": models.vit, "frozen": True}, "text": {"width": 8}}}
        config = classify_config(Path(folder).absolute(), model=model, trainer__steps=8)
        return curve(sennit.train(config, *overrides, overwrite=True))

    return train_in


def test_features_follow_files_that_are_copied_but_not_one_that_is_changed(memes, train, encoded):
    losses = train(memes)
    assert sum(encoded) == ROWS
    shutil.copytree(memes, "copy")
    assert train("copy") == losses
    assert sum(encoded) == ROWS
    picture(Path("copy", read_rows("copy/train.jsonl")[0]["img"]), seed=999)
    assert train("copy") != losses
    assert sum(encoded) == ROWS + 1


def test_another_experiment_takes_the_features_that_it_can(memes, train, encoded):
    train(memes)
    train(memes, "seed=5", "model.hidden=16", "data.fields.label.column=colour")
    assert sum(encoded) == ROWS
    train(memes, "data.fields.image.augment=flip")
    assert sum(encoded) <= ROWS + 96 + 4 * 12  # Those of val are the same, and some steps are loaded ahead.


def test_features_outlive_an_upgrade_that_gives_the_same_outputs(memes, train, encoded, monkeypatch):
    losses = train(memes)
    monkeypatch.setattr(frozen, "version", lambda name: "1000.0")
    assert train(memes) == train(memes) == losses
    assert sum(encoded) == ROWS + 1


def test_an_upgrade_that_changes_the_outputs_gets_features_of_its_own(memes, train, encoded, monkeypatch):
    losses, original = train(memes), VisionEncoder.encode
    with monkeypatch.context() as upgrade:
        upgrade.setattr(frozen, "version", lambda name: "1000.0")
        upgrade.setattr(VisionEncoder, "encode", lambda self, batch: original(self, batch).flip(1))
        assert train(memes) != losses
    assert train(memes) == losses
    assert sum(encoded) == 2 * ROWS + 1
