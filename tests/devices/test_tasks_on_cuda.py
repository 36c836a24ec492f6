"""Every task under a pretend GPU: it follows the CPU, and an ordinary step waits for the device once."""

import json
import math
import os
from itertools import product
from pathlib import Path

import pytest
import torch

import sennit
from sennit import registry
from sennit.training.trainer import State
from tests.devices import grid
from tests.devices.pretend_cuda import A100, H100, T4
from tests.helpers import ROOT, curve, merged
from tests.training.test_distributed import torchrun

GPUS = {"a100": A100, "t4": T4}


def assert_follows_the_cpu(run, on_cpu):
    for key in ("loss", "grad_norm"):
        assert curve(run, key) == pytest.approx(curve(on_cpu, key), rel=0.03), (run, key)
    assert curve(run, split="val") == pytest.approx(curve(on_cpu, split="val"), rel=0.03), run


def assert_waits_once_a_step(run, seen):
    """A step that overflows in fp16 is repeated, at a quarter of the loss scale."""
    state = json.loads(Path(f"{run}/checkpoints/step-{grid.STEPS:06d}/state.json").read_text())
    repeats = round(math.log(State().loss_scale / state["loss_scale"], 4))
    # transformers' LLaVA itself waits, to count the image tokens of a batch that has any.
    others = ("llava/modeling_llava.py", "utils/import_utils.py") if run.startswith("vlm") else ()
    ordinary = [step for step in seen["waits"] if not any("unpadded/proof.py" in wait for wait in step)]
    # The step with the first picture may hold the trial of its shortcuts.
    assert grid.STEPS - 1 - run.startswith("vlm") <= len(ordinary) <= grid.STEPS - 1, run
    waits = [wait for step in ordinary for wait in step if not any(file in wait for file in others)]
    assert len(set(waits)) == 1, (run, waits)
    assert len(ordinary) <= len(waits) <= len(ordinary) + repeats, (run, waits)


def train_on_two_ranks(configs, cells):
    """Runs each (config's name, GPU, strategy) in one pair of processes, and compares it with one CPU."""
    jobs = [
        (grid.on_gpu(configs[name], output=f"{name}-{gpu}-{strategy}", trainer__strategy=strategy), GPUS[gpu])
        for name, gpu, strategy in cells
    ]
    Path("jobs.json").write_text(json.dumps(jobs))
    arguments = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2", "-m", "tests.devices.grid")
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    process = torchrun(*arguments, env=os.environ | {"PYTHONPATH": paths})
    output = process.communicate(timeout=1200)[0]
    assert process.returncode == 0, output[-8000:]
    assert "find_unused_parameters" not in output
    for name in {name for name, _, _ in cells}:
        sennit.train(configs[name])
    for name, gpu, strategy in cells:
        run = f"{name}-{gpu}-{strategy}"
        assert_follows_the_cpu(run, name)
        first, second = (json.loads(Path(f"{run}.{rank}.json").read_text()) for rank in range(2))
        assert (first["contexts"], second["contexts"]) == ([0], [1]), run
        assert ("flash" in first["kernels"]) == (gpu == "a100"), run
        assert_waits_once_a_step(run, first)
        if strategy == "fsdp":
            assert first["block_dtypes"] == ["torch.bfloat16" if gpu == "a100" else "torch.float16"], run


def test_the_grid_has_every_task(memes, models):
    tasks = [config["task"] for config in grid.configs(memes, models).values()]
    assert {task["type"] if isinstance(task, dict) else task for task in tasks} >= set(registry.built_in("task"))


@pytest.mark.slow
def test_two_ranks_follow_the_cpu(memes, models):
    train_on_two_ranks(grid.configs(memes, models), [("contrastive", "t4", "ddp"), ("vlm", "a100", "fsdp")])


@pytest.mark.slow
def test_every_task_follows_the_cpu_on_two_ranks(memes, models):
    configs = {name: merged(config, trainer__check=True) for name, config in grid.configs(memes, models).items()}
    train_on_two_ranks(configs, list(product(configs, GPUS, ["ddp", "fsdp"])))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [A100, T4, H100], ids=["a100", "t4", "h100"])
def test_every_task_follows_the_cpu_on_one_gpu(memes, models, capability):
    for name, config in grid.configs(memes, models).items():
        seen = grid.observed(grid.on_gpu(config, output=f"{name}-gpu", trainer__check=True), capability)
        assert_follows_the_cpu(f"{name}-gpu", sennit.train(config))
        assert_waits_once_a_step(f"{name}-gpu", seen)
        assert "cudnn" not in seen["kernels"], name


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", [None, "ddp", "fsdp"])
def test_every_task_follows_the_cpu_on_real_gpus(memes, models, strategy):
    if strategy and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    ranks = {"trainer__nproc": 2, "trainer__strategy": strategy} if strategy else {}
    for name, config in grid.configs(memes, models).items():
        run = sennit.train(grid.on_gpu(config, output=f"{name}-gpu", trainer__check=True, **ranks))
        assert_follows_the_cpu(run, sennit.train(config))
