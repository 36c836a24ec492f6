"""WebDataset shards at scale: the index at two sizes, and the planning of a step up to a simulated billion samples."""

import io
import json
import os
import random
import shutil
import statistics
import tarfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.common import in_a_new_process, report
from sennit.data import cache
from sennit.data.sampling.blocks import Blocks
from sennit.data.sampling.order import Order
from sennit.data.sampling.plan import Plan

SAMPLES_IN_A_SHARD = 5000
OPEN = """
import os, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[2])])
from sennit.data import read
def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) / 1e3
before, began = peak(), time.perf_counter()
len(read(sys.argv[1]))
print(time.perf_counter() - began, peak() - before)
"""


def write_shard(file: str) -> None:
    """Has a caption and metadata for each picture, as img2dataset writes them. The pictures are small stand-ins."""
    rng = random.Random(0)
    with tarfile.open(file, "w") as shard:
        for number in range(SAMPLES_IN_A_SHARD):
            caption = " ".join(f"word{rng.randrange(5000)}" for _ in range(rng.randrange(4, 20)))
            about = {"caption": caption, "width": rng.randrange(2000), "sha256": rng.randbytes(32).hex()}
            members = {
                "jpg": bytes(rng.randrange(100, 1500)),
                "json": json.dumps(about).encode(),
                "txt": caption.encode(),
            }
            for suffix, content in members.items():
                member = tarfile.TarInfo(f"{number:09}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


def index() -> None:
    write_shard("shard.tar")
    cores = len(os.sched_getaffinity(0))
    for count in (10, 100):
        Path(str(count)).mkdir()
        for number in range(count):
            shutil.copy("shard.tar", f"{count}/{number:05}.tar")
        samples, runs = count * SAMPLES_IN_A_SHARD, {}
        for title, used in (("first start, one core", 1), (f"first start, {cores} cores", cores)):
            cache.clear()
            runs[title] = in_a_new_process(OPEN, count, used)
        runs["second start"] = in_a_new_process(OPEN, count, cores)
        title = f"The index of {samples:,} samples in {count} shards"
        report(title, "seconds", {name: run[0] for name, run in runs.items()})
        report(title, "MB more memory, at its peak", {name: run[1] for name, run in runs.items()})
        print(f"  {sum(entry.size for entry in cache.entries()) / samples:.1f} bytes a sample on disk")
        shutil.rmtree(str(count))


def planning() -> None:
    for size in (10**7, 10**8, 10**9):
        seconds = [time.perf_counter()]
        plan = Plan(Order(size, 0, True, Blocks(np.arange(0, size, 10_000), size, 32), 64), 1024)
        for _ in islice(plan.steps(3, plan.count(3) - 300), 201):
            seconds.append(time.perf_counter())
        first, *later = 1000 * np.diff(seconds)
        found = {"the first of an epoch or a resume": first, "mean": statistics.fmean(later), "slowest": max(later)}
        report(f"Planning a step of 1,024 among {size:,} samples, in shards of 10,000", "ms", found)


ALL = {"index": index, "planning": planning}
