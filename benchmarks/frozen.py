"""Work with frozen encoders: how fast pictures are encoded, and how fast a head learns from the cached features."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf
from torch.utils.data import DataLoader

from benchmarks.common import COMPUTE, DEVICE, data, medians, report
from benchmarks.loading import by_torchvision, normalised
from sennit.api.preparing import fill_caches
from sennit.training.flops import peak_flops
from tests.helpers import experiment, write_rows

DINOV2 = "facebook/dinov2-small"
FLOPS_PER_PICTURE = 2 * 257 * (21.2e6 + 0.23e6 + 12 * 2 * 257 * 384)
"""257 tokens through the layers' weights, the patch embedding, and the two products of 12 attentions."""
FIRST_RELEASE = "67298942b3d44d78e56b125b3ff459e1582254ac"
REPOSITORY = Path(__file__).parent.parent
HEAD_STEPS = """
import sys, time
from sennit.cli.process import tune
tune()
import sennit
ends = []
@sennit.register("clock")
class Clock(sennit.Callback):
    def on_step(self, step):
        ends.append(time.perf_counter())
steps = ["trainer.steps=400", "trainer.eval_every=400", "trainer.check=false", "trainer.callbacks=clock"]
sennit.train("vqa-rad", f"data.root={sys.argv[1]}", "data.test=null", f"output={sys.argv[2]}", *steps, overwrite=True)
print((len(ends) - 1) / (ends[-1] - ends[0]))
"""


def encoding() -> None:
    files = sorted(map(str, data("coco").rglob("*.jpg")))
    config = {
        "task": "classify",
        "data": {
            "train": write_rows("rows.jsonl", [{"image": file, "label": at % 2} for at, file in enumerate(files)]),
            "fields": {"image": {}, "label": {}},
        },
        "model": {"type": "concat", "encoders": {"image": {"name": DINOV2, "frozen": True}}},
    }

    def ours() -> float:
        with tempfile.TemporaryDirectory() as os.environ["SENNIT_CACHE"]:
            built = experiment(config)
            began = time.perf_counter()
            fill_caches(built, ["train"])
            return len(files) / (time.perf_counter() - began)

    model = hf.AutoModel.from_pretrained(DINOV2, dtype=COMPUTE.dtype).to(DEVICE).eval()

    def theirs(batch_size: int) -> float:
        began = time.perf_counter()
        loader = DataLoader(files, batch_size, num_workers=2, collate_fn=lambda some: list(map(by_torchvision, some)))
        with torch.inference_mode():
            for pictures in loader:
                model(normalised(torch.stack(pictures).to(DEVICE)).to(COMPUTE.dtype)).pooler_output.cpu()
        return len(files) / (time.perf_counter() - began)

    peers = {f"transformers, batches of {size}": lambda size=size: theirs(size) for size in (8, 32)}
    limit = {"limit: peak matmul speed": lambda: peak_flops(COMPUTE) / FLOPS_PER_PICTURE}
    found = medians(peers | {"sennit": ours} | limit)
    report("COCO JPEGs to DINOv2-small features", "pictures/s", found, max(peers, key=found.__getitem__))


def head_step() -> None:
    archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", FIRST_RELEASE, "src"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall("first", filter="data")

    def steps_a_second(source: Path, output: str) -> float:
        command = [sys.executable, "-c", HEAD_STEPS, data("vqa_rad"), output]
        return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source.absolute())}))

    contenders = {
        "sennit 0.1": lambda: steps_a_second(Path("first/src"), "then"),
        "sennit": lambda: steps_a_second(REPOSITORY / "src", "now"),
    }
    report(
        "The vqa-rad recipe's head on cached features, in batches of 64", "steps/s", medians(contenders), "sennit 0.1"
    )


ALL = {"encoding": encoding, "head_step": head_step}
