"""Small real files, and ways to look at what a config does."""

import io
import json
import os
import random
import signal
import subprocess
import sys
import tarfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

import sennit
from sennit import SennitError
from sennit.errors import Interrupted
from sennit.experiment.assembly import build_experiment, build_task
from sennit.experiment.config import configure
from sennit.experiment.data import load_data
from sennit.experiment.schema import read_config
from sennit.training.engine import Engine
from tests.tiny import WORDS

ROOT = Path(__file__).parent.parent
COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}
EXACT = {"device": "cpu", "precision": "fp32"}


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def picture(path, colour=None, size=(48, 40), seed=0):
    """Smooth noise, tinted if a colour is given."""
    noise = np.random.default_rng(seed).integers(0, 256, (4, 5, 3))
    pixels = noise if colour is None else 0.75 * np.array(colour) + 0.25 * noise
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC).save(path)
    return str(path)


def words(rng, least=1, most=8):
    return " ".join(rng.choices(WORDS[6:], k=rng.randint(least, most)))


def write_memes(folder, counts=(96, 32)):
    """The label says whether the text names the picture's colour, so neither helps alone."""
    rng, number = random.Random(0), 0
    for split, count in zip(("train", "val"), counts, strict=True):
        rows = []
        for at in range(count):
            shown, named, number = list(COLOURS)[at % 2], list(COLOURS)[at // 2 % 2], number + 1
            picture(folder / f"img/{number}.jpg", COLOURS[shown], seed=number)
            regions = np.random.default_rng(number).normal(0, 0.3, (rng.randint(2, 6), 16)).astype(np.float32)
            regions[:, at % 2 :: 2] += 1
            np.save(folder / f"img/{number}.npy", regions)
            boxes = np.sort(np.random.default_rng(number).uniform(0, 40, (len(regions), 2, 2)), 1).reshape(-1, 4)
            np.save(folder / f"img/{number}_info.npy", {"bbox": boxes, "image_width": 48, "image_height": 40})
            text = f"{named} {words(rng, 0, 6)}"
            rows.append(
                {"id": number, "img": f"img/{number}.jpg", "text": text, "label": int(shown == named), "colour": shown}
            )
        write_rows(folder / f"{split}.jsonl", rows)
    return folder


def write_documents(path, count=12, seed=0):
    rng = random.Random(seed)
    texts = [" ".join(f"A {d} {s} {words(rng)}." for s in range(rng.randint(2, 6))) for d in range(count)]
    return write_rows(path, [{"text": text} for text in texts])


def write_chats(path, count=16, seed=0):
    rng = random.Random(seed)
    turns = [
        [{"role": role, "content": words(rng)} for role in ("user", "assistant") * rng.randint(1, 2)]
        for _ in range(count)
    ]
    return write_rows(path, [{"messages": messages} for messages in turns])


def write_pairs(path, count=7, seed=0):
    """The prompts have one or three turns, and all lengths differ."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        roles = ["user", "assistant", "user"][: 1 + number % 2 * 2]
        rows.append({"prompt": [{"role": role, "content": words(rng)} for role in roles]})
        for column, word in (("chosen", "good"), ("rejected", "bad")):
            rows[-1][column] = [{"role": "assistant", "content": f"{word} {words(rng)}"}]
    return write_rows(path, rows)


def write_clip(path, times, rotation=0, tone=None, codec="libx264", gop=12):
    """Frame n is shown from times[n], and has the grey value 5 n, with a white top left corner."""
    import av

    with av.open(str(path), "w") as clip:
        video = clip.add_stream(codec, rate=25)
        video.width, video.height, video.gop_size = 64, 32, gop
        video.codec_context.time_base = Fraction(1, 25 if str(path).endswith(".avi") else 1000)
        video.options = {"crf": "8", "sc_threshold": "0"} if codec == "libx264" else {"qmax": "2"}
        if rotation:
            video.set_display_rotation(rotation)
        audio = tone and clip.add_stream("aac", rate=16000, layout="mono")
        for number, shown in enumerate(times):
            pixels = np.full((32, 64, 3), 5 * number % 250, np.uint8)
            pixels[:8, :8] = 255
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.time_base = video.codec_context.time_base
            frame.pts = round(shown / frame.time_base)
            clip.mux(video.encode(frame))
        clip.mux(video.encode())
        if audio:
            moments = np.arange(int(16000 * (times[-1] + 0.04))) / 16000
            sound = av.AudioFrame.from_ndarray(
                np.sin(2 * np.pi * tone(moments) * moments).astype(np.float32)[None] / 2, "fltp", "mono"
            )
            sound.sample_rate, sound.pts = 16000, 0
            clip.mux([*audio.encode(sound), *audio.encode()])
    return str(path)


def merged(base, **changes):
    """`a__b=1` sets a.b."""
    config = json.loads(json.dumps(base, default=str))
    for key, value in changes.items():
        *parents, last = key.split("__")
        node = config
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return config


def classify_config(memes, **changes):
    base = {
        "task": "classify",
        "output": "run",
        "data": {
            "train": memes / "train.jsonl",
            "val": memes / "val.jsonl",
            "workers": 0,
            "fields": {"image": {"column": "img", "size": 32}, "text": {}, "label": {}},
        },
        "model": {
            "type": "concat",
            "hidden": 32,
            "encoders": {"image": {"width": 16}, "text": {"width": 16, "layers": 1}},
        },
        "optimizer": {"lr": 3e-3},
        "trainer": {"steps": 6, "batch_size": 12, "log_every": 1, "check": False, **EXACT},
    }
    return merged(base, **changes)


def language_config(task, model, data, **changes):
    base = {
        "task": task,
        "output": "run",
        "data": {"train": data, "val": data, "workers": 0},
        "model": {"type": "hf", "name": model, "dropout": 0},
        "optimizer": {"lr": 1e-3},
        "trainer": {"steps": 4, "batch_size": 6, "log_every": 1, "check": False, **EXACT},
    }
    return merged(base, **changes)


def as_file(config, name="config.yaml"):
    Path(name).write_text(yaml.safe_dump(config, sort_keys=False))
    return name


def configured(config, *overrides):
    return configure(*read_config(config, overrides))


def opened(config, *overrides):
    """The config's data, with no task or model."""
    return load_data(configured(config, *overrides))


def experiment(config, *overrides):
    data = opened(config, *overrides)
    return build_experiment(data, build_task(data))


def first_batch(built, count=6):
    return built.prefetcher("train").batch(built.samples("train").pick(range(count)))


def gradients(built, micro=None, count=6, training=False):
    """The loss and gradients of the first samples, in micro-batches of that size."""
    model, samples, prefetcher = built.model.train(training), built.samples("train"), built.prefetcher("train")
    model.zero_grad()
    batches = [
        prefetcher.batch(samples.pick(range(count)[at : at + (micro or count)]))
        for at in range(0, count, micro or count)
    ]
    loss = built.task.total(built.task.step(Engine(model, built.compute).step(batches)))
    return float(loss), {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def assert_same(first, second, tolerance=1e-5):
    torch.testing.assert_close(first, second, rtol=100 * tolerance, atol=tolerance)


def curve(run, key="loss", split="train"):
    return [row[key] for row in read_rows(Path(run) / "metrics.jsonl") if row["split"] == split]


def weights(run):
    return load_file(Path(run) / "model/model.safetensors")


def refused(code, action, *arguments, **options):
    """The finding with that code, from the error that the action must raise."""
    with pytest.raises(SennitError) as raised:
        action(*arguments, **options)
    found = [finding for finding in raised.value.findings if finding.code == code]
    assert found, str(raised.value)
    assert found[0].fix
    return found[0]


@sennit.register("signal_at")
class SignalAt(sennit.Callback):
    class Settings(sennit.Callback.Settings):
        step: int

    def on_step(self, step):
        if step == self.settings.step:
            os.kill(os.getpid(), signal.SIGTERM)


def interrupted(config, step):
    with pytest.raises(Interrupted):
        sennit.train(config, f"trainer.callbacks=[{{type: signal_at, step: {step}}}]")


def start(*arguments, **options):
    command = [sys.executable, "-m", "sennit", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def steps_logged(run):
    path = Path(run) / "metrics.jsonl"
    return path.read_text().count('"train"') if path.exists() else 0


def write_shards(folder, counts, start=0):
    """Shards of samples numbered from `start`, each with a caption, a label and metadata. Returns their glob.

    A run in tests/compatibility was trained on these, so what it writes must not change.
    """
    Path(folder).mkdir(exist_ok=True)
    for count in counts:
        with tarfile.open(Path(folder, f"{start:06}-{count}.tar"), "w") as shard:
            for number in range(start, start + count):
                caption = f"the caption of sample {number}, a café"
                about = json.dumps({"number": number, "user": f"user {number % 23}"})
                for suffix, text in {
                    "txt": caption,
                    "cls": str(number % 2),
                    "json": about,
                    "bin": "x" * number,
                }.items():
                    member = tarfile.TarInfo(f"{number:06}.{suffix}")
                    member.size = len(text.encode())
                    shard.addfile(member, io.BytesIO(text.encode()))
        start += count
    return f"{folder}/*.tar"
