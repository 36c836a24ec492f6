"""sennit beside AutoGluon MultiModal: the same rows, columns and encoders, each from a new process and a cold cache.

AutoGluon gets sennit's time as its limit, and then no limit. It is installed into `AUTOGLUON_ENV`, or a scratch folder.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import sennit
from benchmarks.common import MINILM, data
from benchmarks.tables import JOBS, initialised, seconds_from_cold

IMAGE_ENCODER, IMAGE_SIZE = "resnet18.a1_in1k", 128
"""AutoGluon takes its image encoder from timm, and trains it. These let that converge on two cores."""
PACKAGES = ("autogluon.multimodal==1.6.3", "torch===2.13.0", "torchvision===0.28.0")
FASHION_CATEGORIES = ("gender", "masterCategory", "subCategory", "articleType", "baseColour", "usage")
TABLES = {
    "houses": {
        "problem": "regression",
        "test": "test.csv",
        "columns": dict.fromkeys(("bedrooms", "bathrooms", "area"), "numerical") | {"zipcode": "categorical"},
        "pictures": {room: f"{{{room}}}" for room in ("frontal", "bedroom", "bathroom", "kitchen")},
    },
    "season": {
        "problem": "multiclass",
        "test": "val.csv",
        "columns": dict.fromkeys(FASHION_CATEGORIES, "categorical")
        | {"year": "numerical", "productDisplayName": "text"},
        "pictures": {"photo": "images/{id}.jpg"},
    },
}


def environment() -> Path:
    folder = Path(os.environ.get("AUTOGLUON_ENV", "autogluon")).absolute()
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *PACKAGES], check=True)
    return folder / "bin/python"


def their_run(python: Path, job: str, seconds: int | None) -> tuple[float, float]:
    folder, label, _ = JOBS[job]
    settings = TABLES[job] | {
        "train": str(data(folder) / "train.csv"),
        "test": str(data(folder) / TABLES[job]["test"]),
        "label": label,
        "folder": f"{job}-{seconds}",
        "seconds": seconds,
        "image_encoder": IMAGE_ENCODER,
        "image_size": IMAGE_SIZE,
        "text_encoder": MINILM,
    }
    began = time.perf_counter()
    # -P keeps this folder, with its own autogluon.py, off the path.
    command = [python, "-P", Path(__file__).with_name("autogluon_side.py"), json.dumps(settings)]
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": ""})
    return float(output.split()[-1]), time.perf_counter() - began


def autogluon(jobs: tuple[str, ...] = tuple(TABLES)) -> None:
    python = environment()
    for job in jobs:
        metric, (config, overrides) = JOBS[job][2], initialised(job)
        encoder = [f"model.encoders.image.name=timm/{IMAGE_ENCODER}", f"data.fields.image.size={IMAGE_SIZE}"]
        seconds = seconds_from_cold("train", config, *overrides, *encoder, f"output={job}")
        print(f"\n{job}, test {metric}")
        print(f"  sennit {sennit.Run(Path(job)).metrics['test'][metric]:,.4f} in {seconds:.0f} s", flush=True)
        for title, limit in (("at equal time", round(seconds)), ("converged", None)):
            score, taken = their_run(python, job, limit)
            print(f"  AutoGluon, {title}, {score:,.4f} in {taken:.0f} s", flush=True)


ALL = {"autogluon": autogluon}
