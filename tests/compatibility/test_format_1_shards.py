"""A run and a Loader's state of release 0.1 on several shards, whose rows it named by one hash over all of them."""

import json
import shutil
from pathlib import Path

import pytest

import sennit
from sennit.data import LabelField, Loader, read
from tests.helpers import curve, refused, write_shards


@pytest.fixture
def expected():
    shutil.copytree(Path(__file__).parent / "format_1_shards", ".", dirs_exist_ok=True)
    write_shards("shards", [700, 33, 1500, 64])
    return json.loads(Path("expected.json").read_text())


def test_the_state_of_a_loader_resumes(expected):
    loader = Loader(read("shards/*.tar", where={"cls": 1}), {"label": LabelField()}, 16, shuffle=True)
    loader.load_state_dict(expected["state"])
    assert [int(number) for number in next(iter(loader)).ids] == expected["next_ids"]


def test_a_run_with_a_share_for_validation_resumes_unless_its_rows_have_changed(expected):
    assert curve(sennit.train("run/config.yaml")) == pytest.approx(expected["losses"], abs=1e-4)
    write_shards("shards", [1], start=5000)
    refused("resume-differs", sennit.train, "run/config.yaml")
