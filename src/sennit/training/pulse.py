"""Each rank says every second that it lives, and ends the run if its neighbour stops saying so."""

import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from sennit.errors import Finding, first_line
from sennit.ranks import Ranks

LOST_RANK_FIX = (
    "read that rank's own output first: look for an error, a kill for memory (dmesg), a failing GPU or slow storage. "
    "The same command resumes from the last checkpoint. If steps are just slow, raise trainer.timeout."
)
_BEAT_SECONDS = 1.0


class _Beat(NamedTuple):
    number: str = ""
    where: str = "not started"
    activity: str = ""


class Pulse:
    def __init__(self, store: dist.Store, ranks: Ranks, timeout: float) -> None:
        self._store, self._ranks, self._timeout = store.clone(), ranks, timeout
        self._stopping, self._parent = threading.Event(), os.getppid()
        self._beat(0)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _beat(self, number: int) -> None:
        beat = _Beat(str(number), f"{socket.gethostname()}, process {os.getpid()}", _main_thread_activity())
        self._store.set(f"pulse/{self._ranks.rank}", "|".join(beat))

    def _last_beat(self, rank: int) -> _Beat:
        key = f"pulse/{rank}"
        return _Beat(*self._store.get(key).decode().split("|")) if self._store.check([key]) else _Beat()

    def _run(self) -> None:
        neighbour = (self._ranks.rank + 1) % self._ranks.size
        heard, since, number = "", time.monotonic(), 0
        with suppress(RuntimeError):  # The store has gone, and the next collective will say so.
            while not self._stopping.wait(_BEAT_SECONDS):
                number += 1
                self._beat(number)
                beat = self._last_beat(neighbour)
                if beat.number != heard:
                    heard, since = beat.number, time.monotonic()
                if os.getppid() != self._parent:
                    os._exit(1)  # Its launcher was killed, so nothing would ever stop it.
                if time.monotonic() - since > self._timeout:
                    message = f"rank {neighbour} ({beat.where}) has shown no sign of life for {self._timeout:g} s."
                    print(Finding("rank-lost", "error", message, LOST_RANK_FIX), file=sys.stderr, flush=True)
                    os._exit(1)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(2 * _BEAT_SECONDS)

    def explain(self, error: RuntimeError) -> str:
        """Says why a collective failed, and names the ranks that were not waiting in it."""
        self.stop()
        if "time" not in first_line(error).lower():
            return f"rank {self._ranks.rank} lost its connection to another rank, which has crashed or been killed."
        others = []
        with suppress(RuntimeError):
            for rank in range(self._ranks.size):
                if rank != self._ranks.rank and (beat := self._last_beat(rank)).activity != "waiting":
                    others.append(f"rank {rank} ({beat.where}) was {beat.activity}")
        stalled = f" Last heard, {'; '.join(others[:4])}." if others else ""
        return f"rank {self._ranks.rank} waited {self._timeout:g} s for another rank, which has stalled.{stalled}"


def _main_thread_activity() -> str:
    """Samples the main thread as a profiler would, since a stalled thread cannot report. Only messages use it."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost)]
    if any(module.startswith(("torch.distributed", "torch.nn.parallel")) for module in modules[:6]):
        return "waiting"
    return "loading data" if any(module.startswith("sennit.data.") for module in modules) else "computing"
