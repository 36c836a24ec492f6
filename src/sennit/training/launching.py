"""Starts the processes of `trainer.nproc` on this machine.

torchrun's rendezvous needs libuv, which torch for Windows lacks, and in torch 2.11 it kills a rank that takes over
30 s to save. So this holds the store itself, and leaves only the processes to torch.
"""

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from sennit.errors import Interrupted, SennitError
from sennit.training.pulse import LOST_RANK_FIX

_LOOPBACK = "127.0.0.1"


def launch(count: int, arguments: list[str], timeout: float) -> None:
    """Runs `sennit ARGUMENTS` in `count` processes. After SIGTERM or Ctrl-C, they have `timeout` seconds to save."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    store = dist.TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False, use_libuv=sys.platform != "win32")
    commands = dict.fromkeys(range(count), ("-u", "-m", "sennit", *arguments))
    environments = {rank: _environment(rank, count, store.port) for rank in range(count)}
    with _restoring_the_process(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        processes = start_processes("sennit", sys.executable, commands, environments, DefaultLogsSpecs(logs))
        try:
            result = processes.wait(period=0.1)
        except SignalException as error:
            processes.close(error.sigval, timeout=int(timeout))
            raise Interrupted("interrupted", "the run was stopped.", "the same command resumes it.") from error
        finally:
            processes.close()
    if result and result.is_failed():
        # torch ends the others with SIGTERM once one has failed, and those that finish their step say `Interrupted`.
        after_sigterm = (-signal.SIGTERM, Interrupted.exit_status)
        rank, failure = min(result.failures.items(), key=lambda item: item[1].exitcode in after_sigterm)
        how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed, with the message above"
        lost = SennitError("rank-lost", f"rank {rank} {how}.", LOST_RANK_FIX if failure.exitcode < 0 else "")
        lost.exit_status = max(1, failure.exitcode)
        raise lost


def _environment(rank: int, count: int, port: int) -> dict[str, str]:
    """Returns the variables that torchrun would add."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // count)),
    }


@contextmanager
def _restoring_the_process() -> Iterator[None]:
    """torch takes over the signals and never gives them back. Its log would repeat what the error says."""
    names = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT") if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.getsignal(number) for number in signal.Signals if number.name in names}
    logger = logging.getLogger("torch.distributed.elastic")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
        for number, handler in handlers.items():
            if handler is not None:
                signal.signal(number, handler)
