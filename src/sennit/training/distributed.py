"""Joins the processes that a launcher has started, and refuses an environment that no launcher can have made."""

import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from sennit.errors import ConfigError, SennitError, log
from sennit.hashing import digest
from sennit.ranks import ALONE, Ranks
from sennit.training.pulse import LOST_RANK_FIX, Pulse
from sennit.training.settings import TrainerSettings

_PATIENT = timedelta(days=30)
_START_SECONDS = 300


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def require_agreement(trainer: TrainerSettings) -> None:
    """Requires the settings to fit the processes that a launcher has started, if its variables are set."""
    if "RANK" not in os.environ:
        _require_no_other_tasks()
        return
    if not is_launched():
        if trainer.nproc > 1:
            raise _stray("WORLD_SIZE")
        return
    size = os.environ["WORLD_SIZE"]
    local = os.environ.get("LOCAL_WORLD_SIZE", size)
    if trainer.nproc > 1 and str(trainer.nproc) != local:
        message = (
            f"trainer.nproc is {trainer.nproc}, but RANK and WORLD_SIZE={size} say that a launcher "
            f"has started {local} here already."
        )
        fix = "set trainer.nproc=1 to leave it to the launcher. If there is none, unset RANK and WORLD_SIZE."
        raise ConfigError("config-value", message, fix)


def _require_no_other_tasks() -> None:
    """Slurm sets this count only in what `srun` starts. SLURM_NTASKS is also set in a job's own script."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks != "1" and os.environ.get("WORLD_SIZE") != "1":
        message = f"srun has started {tasks} tasks without torchrun, so each would train alone on all of the data."
        fix = (
            "start one task on each machine, as `srun --ntasks-per-node=1 torchrun ... -m sennit train`. "
            "If the tasks are separate runs, each with its own `output`, set WORLD_SIZE=1."
        )
        raise ConfigError("config-value", message, fix)


def _require_whole_environment() -> None:
    if os.environ.get("RANK", "0") != "0" and os.environ.get("WORLD_SIZE", "1") == "1":
        raise _stray("a WORLD_SIZE above it")
    if is_launched() and os.environ["WORLD_SIZE"] != "1":
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            if name not in os.environ:
                raise _stray(name)


def _stray(missing: str) -> ConfigError:
    message = f"the environment has RANK={os.environ['RANK']} without {missing}, so no launcher can have set it."
    return ConfigError("config-value", message, "unset RANK, and use trainer.nproc or torchrun for several processes.")


def launcher() -> str | None:
    """Names the launcher above this process, which stays the same when torchrun restarts its workers."""
    if not is_launched():
        return None
    parent = psutil.Process(os.getppid())
    return digest(socket.gethostname(), parent.pid, parent.create_time())


def _host_group(timeout: timedelta) -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=timeout)
    assert isinstance(group, dist.ProcessGroup)  # Only a rank that is no member gets anything else.
    return group


@contextmanager
def joined(device: torch.device, timeout: float) -> Iterator[Ranks]:
    """Joins the other ranks, if there are any. Losing one of them within this is a `rank-lost` error."""
    _require_whole_environment()
    if not is_launched() or os.environ["WORLD_SIZE"] == "1":
        yield ALONE
        return
    wait, level = timedelta(seconds=timeout), log.level
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=max(timeout, _START_SECONDS))))
    store = dist.PrefixStore(_this_attempt(store, rank, size), store)
    dist.init_process_group(backend_for(device), store=store, rank=rank, world_size=size, timeout=wait)
    ranks = Ranks(rank, size, _host_group(wait), _host_group(_PATIENT))
    pulse = Pulse(store, ranks, timeout)
    if rank:
        log.setLevel(logging.ERROR)
    try:
        yield ranks
        ranks.gather(None, patient=True)
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise SennitError("rank-lost", pulse.explain(error), LOST_RANK_FIX) from error
    finally:
        pulse.stop()
        log.setLevel(level)
    dist.destroy_process_group()


def backend_for(device: torch.device) -> str:
    """torch for Windows has no NCCL. There gloo carries a GPU's tensors too, through the host."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def _this_attempt(store: dist.Store, rank: int, size: int) -> str:
    """Returns a name that only the live processes share. After a restart, the store holds dead ones' addresses too."""
    token, deadline = uuid.uuid4().hex, time.monotonic() + _START_SECONDS
    if rank:
        store.set(f"sennit/hello/{rank}", token)
        name = store.get(f"sennit/reply/{token}").decode()
        store.add(f"sennit/joined/{name}", 1)
        return name
    while store.add(f"sennit/joined/{token}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise SennitError("rank-lost", "not all ranks have started.", "check --nnodes, and each machine's output.")
        for other in range(1, size):
            if store.check([f"sennit/hello/{other}"]):
                store.set(f"sennit/reply/{store.get(f'sennit/hello/{other}').decode()}", token)
        time.sleep(0.02)
    return token
