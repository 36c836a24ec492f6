"""Where a run's time goes. Every moment belongs to one phase."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, get_args

import torch

Phase = Literal[
    "start", "encoding", "data", "forward", "backward", "optimizer", "evaluation", "ensemble", "saving", "other"
]
PHASES: tuple[Phase, ...] = get_args(Phase)


class Timeline:
    """Adds up seconds by phase, from `began` on the monotonic clock, or from now.

    A CUDA device works behind the host, so there the phases are cut by events in its stream. They are read once they
    have passed, and the host never waits for one.
    """

    def __init__(self, device: torch.device, began: float | None = None) -> None:
        self._seconds: dict[Phase, float] = defaultdict(float)
        self._phase: Phase = "start"
        self._since = time.monotonic()
        self._seconds["start"] = self._since - (began or self._since)
        self._is_cuda = device.type == "cuda"
        self._events: deque[tuple[Phase, torch.cuda.Event]] = deque()
        """Each marks where a phase begins."""
        self.switch("start")

    def switch(self, phase: Phase) -> None:
        if self._is_cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._events.append((phase, event))
            self._read_events()
        else:
            now = time.monotonic()
            self._seconds[self._phase] += now - self._since
            self._since = now
        self._phase = phase

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        outer = self._phase
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)

    def _read_events(self) -> None:
        events = self._events
        while len(events) > 1 and events[1][1].query():
            phase, begin = events.popleft()
            self._seconds[phase] += begin.elapsed_time(events[0][1]) / 1000

    def seconds(self) -> dict[Phase, float]:
        """Returns the seconds so far of each phase that has occurred. It waits for the device."""
        self.switch(self._phase)
        if self._is_cuda:
            self._events[-1][1].synchronize()
            self._read_events()
        return {phase: self._seconds[phase] for phase in PHASES if phase in self._seconds}


def time_line(seconds: Mapping[Phase, float]) -> str:
    """Returns a line such as "12 s: start 20%, forward 30%, ...", without the phases that round to nothing."""
    total = sum(seconds.values())
    shares = ", ".join(f"{phase} {taken / total:.0%}" for phase, taken in seconds.items() if taken > total / 200)
    return f"{total:,.0f} s: {shares}"
