"""Contenders take turns within one run, and only the ratios of their medians count: machines drift."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from sennit.training.devices import Compute

ROUNDS = int(os.environ.get("ROUNDS", 3))
WORKERS = min(8, os.cpu_count() or 1)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPUTE = Compute.choose(DEVICE)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def data(name: str) -> Path:
    return Path(os.environ["SENNIT_TEST_DATA"], name)


def medians(contenders: dict[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def rate(batches: Callable[[], Iterable], count: int, on_device: bool = True) -> Callable[[], float]:
    """Samples a second over an epoch, after one epoch that starts the workers and fills the caches."""

    def epoch() -> float:
        began = time.perf_counter()
        for batch in batches():
            if on_device and DEVICE == "cuda":
                batch["pixel_values"].to(DEVICE, non_blocking=True)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return count / (time.perf_counter() - began)

    epoch()
    return epoch


def report(title: str, unit: str, found: dict[str, float], against: str | None = None) -> None:
    print(f"\n{title} ({unit})")
    for name, value in found.items():
        ratio = f"{value / found[against]:7.2f}x" if against else ""
        print(f"  {name:48}{value:12,.{0 if value > 200 else 2}f}{ratio}", flush=True)


def in_a_new_process(script: str, *arguments: object) -> list[float]:
    """The numbers that a script prints."""
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], text=True)
    return list(map(float, output.split()))
