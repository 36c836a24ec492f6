"""Time to a result: whole commands, each from a new process and a cold cache, on the same rows, columns and encoders.

The peers are a plain script and AutoGluon MultiModal, which is installed into `AUTOGLUON_ENV` or a scratch folder.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import sennit
from benchmarks.common import COMPUTE, DEVICE, MINILM, data
from benchmarks.tables import JOBS, initialised, seconds_from_cold
from sennit.training.timeline import time_line

DINOV2, RESNET = ("facebook/dinov2-small", 224), ("timm/resnet18.a1_in1k", 128)
"""An image encoder and its size. AutoGluon takes one from timm and trains it, so it gets the smaller one."""
AUTOGLUON_SECONDS = 300
PACKAGES = ("autogluon.multimodal==1.6.3", "torch===2.13.0", "torchvision===0.28.0")
FASHION_CATEGORIES = ("gender", "masterCategory", "subCategory", "season", "baseColour", "usage")
TABLES = {
    "articleType": {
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


def their_run(python: Path | str, script: str, job: str, **more: object) -> tuple[float, float]:
    """Returns the score that a peer's script prints, and its seconds."""
    folder, label, _ = JOBS[job]
    files = {"train": str(data(folder) / "train.csv"), "test": str(data(folder) / TABLES[job]["test"])}
    settings = TABLES[job] | files | {"label": label, "text_encoder": MINILM} | more
    began = time.perf_counter()
    command = [python, "-P", Path(__file__).with_name(script), json.dumps(settings)]
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": ""})
    return float(output.split()[-1]), time.perf_counter() - began


def _show(name: str, score: float, seconds: float) -> None:
    print(f"  {name:48}{score:12,.4f} in {seconds:.0f} s", flush=True)


def _ours(job: str, encoder: str, size: int) -> None:
    metric, (config, overrides) = JOBS[job][2], initialised(job)
    overrides += [f"model.encoders.image.name={encoder}", f"data.fields.image.size={size}", f"output={job}-{size}"]
    seconds = seconds_from_cold("train", config, *overrides)
    run = sennit.Run(Path(f"{job}-{size}"))
    print(f"\n{job} with {encoder} at {size} px (test {metric})")
    _show("sennit", run.metrics["test"][metric], seconds)
    print(f"    {time_line(run.summary['speed']['seconds'])}")


def _script(job: str, encoder: str, size: int) -> None:
    machine = {"device": DEVICE, "dtype": str(COMPUTE.dtype).removeprefix("torch.")}
    _show(
        "a plain script",
        *their_run(sys.executable, "plain_script.py", job, image_encoder=encoder, image_size=size, **machine),
    )


def _autogluon(job: str, encoder: str, size: int) -> None:
    settings = {"image_encoder": encoder.removeprefix("timm/"), "image_size": size, "seconds": AUTOGLUON_SECONDS}
    result = their_run(environment(), "autogluon_side.py", job, folder=f"autogluon-{job}", **settings)
    _show(f"AutoGluon, with a limit of {AUTOGLUON_SECONDS} s", *result)


def _race(job: str, encoder: tuple[str, int], *peers: Callable[[str, str, int], None]) -> None:
    for contender in (_ours, *peers):
        contender(job, *encoder)


ALL = {
    "result": lambda: _race("articleType", DINOV2, _script),
    "result-autogluon": lambda: _race("articleType", RESNET, _script, _autogluon),
}
