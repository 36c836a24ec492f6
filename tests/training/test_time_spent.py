import time
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sennit
from sennit.data.loading.bottleneck import slowest_part
from sennit.data.loading.prefetcher import Position
from sennit.training import timeline
from sennit.training.flops import FlopCounter
from tests.helpers import classify_config, experiment


def test_every_moment_belongs_to_the_innermost_phase(monkeypatch):
    now = [10.0]
    monkeypatch.setattr(timeline, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    line = timeline.Timeline(torch.device("cpu"), began=8.0)
    line.switch("forward")
    for _ in range(2):
        now[0] += 1
        with line.during("backward"):
            now[0] += 3
    assert line.seconds() == {"start": 2, "forward": 2, "backward": 6}
    assert timeline.time_line(line.seconds()) == "10 s: start 20%, forward 20%, backward 60%"


def test_a_run_accounts_for_its_time(memes, monkeypatch, caplog):
    caplog.set_level("INFO", "sennit")
    monkeypatch.setattr("sennit.api.concluding._SECONDS_FOR_A_SHARE_OF_PEAK", 0)
    Path("slow.py").write_text("import time\n\ndef slowly(image):\n    time.sleep(0.01)\n    return image\n")
    began = time.monotonic()
    speed = sennit.train(classify_config(memes), "data.fields.image.transform=slow.py:slowly").summary["speed"]
    assert speed["seconds"].keys() >= {"data", "forward", "backward", "optimizer", "evaluation", "saving"}
    assert sum(speed["seconds"].values()) <= time.monotonic() - began
    assert speed["seconds"]["data"] >= 6 * 12 * 0.01
    assert speed["seconds"]["evaluation"] >= 32 * 0.01
    assert 0 < speed["share_of_peak"] < 1
    assert "of the device's peak" in caplog.text
    assert "<td>evaluation</td>" in Path("run/report.html").read_text()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_flops_of_a_step_are_those_that_torch_counts(is_frozen):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(6, 5), torch.nn.Linear(5, 4))
    model[1].requires_grad_(not is_frozen)
    pictures = torch.ones(2, 3, 8, 8)
    with FlopCounter() as ours:
        model(pictures).sum().backward()
    with FlopCounterMode(display=False) as theirs:
        model(pictures).sum().backward()
    assert ours.flops == theirs.get_total_flops() > 0


@pytest.mark.parametrize(
    ("image", "setting"),
    [
        ({}, "data.fields.image.cache=true"),
        ({"cache": True, "augment": "crop"}, "data.fields.image.presize"),
        ({"processor": None, "cache": True}, "data.workers"),
    ],
)
def test_the_advice_is_for_the_slowest_field(memes, image, setting):
    prefetcher = experiment(classify_config(memes, data__fields__image={"column": "img"} | image)).prefetcher("train")
    next(prefetcher.steps(Position()))
    prefetcher.samples.seconds["image"] += 60
    cause, fix = slowest_part(prefetcher)
    assert '"image"' in cause
    assert setting in fix.split(", or ")[0]
