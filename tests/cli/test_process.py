"""The command limits its own memory. A library call leaves the process as it is."""

import json
import sys

import pytest
import torch

import sennit
from sennit.cli.process import memory_limit
from tests.helpers import classify_config

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="memory is limited on Linux without a GPU"
)


def limit():
    return resource.getrlimit(resource.RLIMIT_DATA)[0]


def test_only_the_command_limits_memory_and_only_while_it_runs(memes, cli, tmp_path):
    before, seen = limit(), []

    @sennit.register("limit_watcher")
    class Watcher(sennit.Callback):
        def on_step(self, *_):
            seen.append(limit())

    config = classify_config(memes, trainer__steps=1, trainer__callbacks=["limit_watcher"])
    sennit.train(config, "output=library")
    (tmp_path / "c.yaml").write_text(json.dumps(config, default=str))
    assert cli("train", "c.yaml", "output=command")[0] == 0
    in_library, in_command = seen
    assert (in_library, limit()) == (before, before)
    assert in_command != resource.RLIM_INFINITY


def test_a_rank_lowers_its_launchers_limit_to_its_share(monkeypatch):
    with memory_limit():
        whole = limit()
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            torch.empty(whole, dtype=torch.uint8)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        with memory_limit():
            assert limit() < whole
        assert limit() == whole
