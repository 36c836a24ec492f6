"""Joins the processes that torchrun started, starts them for `trainer.nproc`, and explains when one is lost."""

import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from sennit.errors import ConfigError, Finding, Interrupted, SennitError, first_line, log
from sennit.hashing import digest
from sennit.ranks import ALONE, Ranks
from sennit.training.settings import TrainerSettings

_PATIENT = timedelta(days=30)
_START_SECONDS = 300
_BEAT_SECONDS = 1.0
_LOOK = (
    "read that rank's own output first: look for an error, a kill for memory (dmesg), a failing GPU or slow storage. "
    "The same command resumes from the last checkpoint. If steps are just slow, raise trainer.timeout."
)


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def require_agreement(trainer: TrainerSettings) -> None:
    """That the settings fit the processes which a launcher has started, if its variables are set."""
    if "RANK" not in os.environ:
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
    """Names the torchrun process above this one, which stays the same when it restarts its workers."""
    if not is_launched():
        return None
    parent = psutil.Process(os.getppid())
    return digest(socket.gethostname(), parent.pid, parent.create_time())


@contextmanager
def joined(device: torch.device, timeout: float) -> Iterator[Ranks]:
    _require_whole_environment()
    if not is_launched() or os.environ["WORLD_SIZE"] == "1":
        yield ALONE
        return
    wait, level = timedelta(seconds=timeout), log.level
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=max(timeout, _START_SECONDS))))
    store = dist.PrefixStore(_this_attempt(store, rank, size), store)
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size, timeout=wait
    )
    ranks = Ranks(
        rank, size, dist.new_group(backend="gloo", timeout=wait), dist.new_group(backend="gloo", timeout=_PATIENT)
    )
    pulse = _Pulse(store, ranks, timeout)
    if rank:
        log.setLevel(logging.ERROR)
    try:
        yield ranks
        ranks.gather(None, patient=True)
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise SennitError("rank-lost", pulse.explain(error), _LOOK) from error
    finally:
        pulse.stop()
        log.setLevel(level)
    dist.destroy_process_group()


def _this_attempt(store: Any, rank: int, size: int) -> str:
    """A name that only the live processes share. After a restart, torchrun's store still holds dead ones' addresses."""
    own, deadline = uuid.uuid4().hex, time.monotonic() + _START_SECONDS
    if rank:
        store.set(f"sennit/hello/{rank}", own)
        name = store.get(f"sennit/reply/{own}").decode()
        store.add(f"sennit/joined/{name}", 1)
        return name
    while store.add(f"sennit/joined/{own}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise SennitError("rank-lost", "not all ranks have started.", "check --nnodes, and each machine's output.")
        for other in range(1, size):
            if store.check([f"sennit/hello/{other}"]):
                store.set(f"sennit/reply/{store.get(f'sennit/hello/{other}').decode()}", own)
        time.sleep(0.02)
    return own


class _Pulse:
    """Each rank says every second that it lives and where it is, and ends the run if its neighbour stops saying so."""

    def __init__(self, store: Any, ranks: Ranks, timeout: float) -> None:
        self._store, self._ranks, self._timeout = store.clone(), ranks, timeout
        self._stopping, self._parent = threading.Event(), os.getppid()
        self._beat(0)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _beat(self, count: int) -> None:
        frame: Any = sys._current_frames()[threading.main_thread().ident or 0]
        files = []
        while frame:
            files.append(frame.f_code.co_filename.replace("\\", "/"))
            frame = frame.f_back
        is_waiting = any("/torch/distributed/" in file or "/nn/parallel/" in file for file in files[:6])
        state = (
            "waiting"
            if is_waiting
            else "loading data"
            if any("/sennit/data/" in file for file in files)
            else "computing"
        )
        self._store.set(f"pulse/{self._ranks.rank}", f"{count}|{socket.gethostname()}, process {os.getpid()}|{state}")

    def _of(self, rank: int) -> list[str]:
        key = f"pulse/{rank}"
        return self._store.get(key).decode().split("|") if self._store.check([key]) else ["", "not started", ""]

    def _run(self) -> None:
        neighbour = (self._ranks.rank + 1) % self._ranks.size
        heard, since, count = "", time.monotonic(), 0
        with suppress(RuntimeError):  # The store has gone, and the next collective will say so.
            while not self._stopping.wait(_BEAT_SECONDS):
                self._beat(count := count + 1)
                beat, where, _ = self._of(neighbour)
                heard, since = beat, since if beat == heard else time.monotonic()
                if os.getppid() != self._parent:
                    os._exit(1)  # Its launcher was killed, so nothing would ever stop it.
                if time.monotonic() - since > self._timeout:
                    message = f"rank {neighbour} ({where}) has shown no sign of life for {self._timeout:g} s."
                    print(Finding("rank-lost", "error", message, _LOOK), file=sys.stderr, flush=True)
                    os._exit(1)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(2 * _BEAT_SECONDS)

    def explain(self, error: RuntimeError) -> str:
        self.stop()
        if "time" not in first_line(error).lower():
            return f"rank {self._ranks.rank} lost its connection to another rank, which has crashed or been killed."
        others = []
        with suppress(RuntimeError):
            states = {rank: self._of(rank) for rank in range(self._ranks.size) if rank != self._ranks.rank}
            others = [
                f"rank {rank} ({where}) was {state}" for rank, (_, where, state) in states.items() if state != "waiting"
            ]
        stalled = f" Last heard, {'; '.join(others[:4])}." if others else ""
        return f"rank {self._ranks.rank} waited {self._timeout:g} s for another rank, which has stalled.{stalled}"


def launch(count: int, arguments: list[str]) -> None:
    """Run `sennit ARGUMENTS` in `count` processes on this machine, through torchrun's own launcher."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    place = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, count, run_id=uuid.uuid4().hex, max_restarts=0, monitor_interval=0.1, **place)  # type: ignore[arg-type]
    threads = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = threads or str(max(1, torch.get_num_threads() // count))
    try:
        elastic_launch(config, sys.executable)("-m", "sennit", *arguments)
    except SignalException as error:
        raise Interrupted("interrupted", "the run was stopped.", "the same command resumes it.") from error
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed, with the message above"
        lost = SennitError("rank-lost", f"rank {rank} {how}.", _LOOK if failure.exitcode < 0 else "")
        lost.exit_status = max(1, failure.exitcode)
        raise lost from error
    finally:
        if threads is None:
            del os.environ["OMP_NUM_THREADS"]
