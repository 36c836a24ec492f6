"""python -m benchmarks [NAME...]: all of them, or some. Needs SENNIT_TEST_DATA and the `bench` extra."""

import os
import platform
import sys
import tempfile
from pathlib import Path

os.environ["SENNIT_TEST_DATA"] = str(Path(os.environ["SENNIT_TEST_DATA"]).resolve())
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)

from sennit.cli.process import tune

tune()  # As the command does. The peers run in this process too, and gain as much from it.

import torch  # noqa: E402

from benchmarks import autogluon, loading, memory, onnx_models, pretraining, scale, serving, tables, training  # noqa: E402
from benchmarks.common import DEVICE, ROUNDS  # noqa: E402

ALL = loading.ALL | memory.ALL | scale.ALL | training.ALL
BY_NAME_ONLY = tables.ALL | autogluon.ALL | pretraining.ALL | serving.ALL | onnx_models.ALL
"""Together these take about two hours on two cores."""

print(
    f"{platform.machine()}, {os.cpu_count()} cores, {DEVICE}, {training.PRECISION}, torch "
    f"{torch.__version__}, medians of {ROUNDS}"
)
for name in sys.argv[1:] or ALL:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SENNIT_CACHE"] = str(Path(scratch, "cache"))
        (ALL | BY_NAME_ONLY)[name]()
        os.chdir(Path(__file__).parent)
