"""python -m benchmarks [NAME...]: all of them, or some. Needs SENNIT_TEST_DATA and the `bench` extra."""

import os
import platform
import sys
import tempfile
from pathlib import Path

os.environ["SENNIT_TEST_DATA"] = str(Path(os.environ["SENNIT_TEST_DATA"]).resolve())
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parent.parent / name) for name in ("", "src"))

from sennit.cli.process import tune

tune()  # As the command does. The peers run in this process too, and gain as much from it.

import torch  # noqa: E402

from benchmarks import (  # noqa: E402
    frozen,
    loading,
    memory,
    onnx_models,
    pretraining,
    results,
    scale,
    serving,
    shards,
    tables,
    training,
)
from benchmarks.common import COMPUTE, DEVICE, ROUNDS  # noqa: E402

ALL = results.ALL | frozen.ALL | loading.ALL | training.ALL | memory.ALL | scale.ALL | shards.ALL
ALL |= serving.ALL | onnx_models.ALL
BY_NAME_ONLY = tables.ALL | pretraining.ALL
"""These measure scores and not speed."""

print(
    f"{platform.machine()}, {os.cpu_count()} cores, {DEVICE}, {COMPUTE.precision}, torch "
    f"{torch.__version__}, medians of {ROUNDS}"
)
for name in sys.argv[1:] or ALL:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SENNIT_CACHE"] = str(Path(scratch, "cache"))
        (ALL | BY_NAME_ONLY)[name]()
        os.chdir(Path(__file__).parent)
