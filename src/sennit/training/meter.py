"""The speed of training: since the last log line, and over the whole run."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from sennit.data.loading.prefetcher import Step
from sennit.training.flops import FlopCounter
from sennit.training.timeline import Timeline

T = TypeVar("T")


class Meter:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._steps = self._samples = self._counted_flops = self._counted_samples = 0
        self.waited = self.elapsed = 0.0
        """Seconds over the whole run, without evaluation and saving."""
        self.tokens = self.slots = 0
        self._since = time.perf_counter()
        self._window: dict[str, float] = defaultdict(float)

    def timed(self, steps: Iterable[T]) -> Iterator[T]:
        self._since = time.perf_counter()
        self._timeline.switch("data")
        for step in steps:
            self._timeline.switch("other")
            wait = time.perf_counter() - self._since
            self.waited += wait
            self._window["waited"] += wait
            yield step
            self._since = time.perf_counter()
            self._timeline.switch("data")

    @contextmanager
    def counting_flops(self, step: Step) -> Iterator[None]:
        """Counts on steps 2, 4, 8 and so on, since counting slows a small model down."""
        number = self._steps + 1
        if number == 1 or number.bit_count() > 1:
            yield
            return
        with FlopCounter() as counter:
            yield
        self._counted_flops += counter.flops
        self._counted_samples += step.size

    def flops_per_second(self) -> float:
        """Estimates this rank's rate over the steps, waiting for data included. It is 0 if nothing was counted."""
        return self._counted_flops / (self._counted_samples or 1) * self._samples / self.elapsed

    def add(self, step: Step) -> None:
        seconds = self.last_seconds = time.perf_counter() - self._since
        self.elapsed += seconds
        self._steps, self._samples = self._steps + 1, self._samples + step.size
        self._window["seconds"] += seconds
        self._window["samples"] += step.size
        for batch in step.batches:
            for mask in (batch.host(key) for key in batch if key.endswith("_mask")):
                self.tokens += int(mask.numpy().sum())
                self.slots += mask.numel()

    def shares(self) -> dict[str, float]:
        return {"data_wait": self.waited / self.elapsed, "padding": (self.slots - self.tokens) / (self.slots or 1)}

    def take(self) -> dict[str, float]:
        window, self._window = self._window, defaultdict(float)
        return {
            "samples_per_s": window["samples"] / window["seconds"],
            "data_wait": window["waited"] / window["seconds"],
        }


def metrics_line(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def speed_text(rate: float) -> str:
    return f"{rate:{',.0f' if rate >= 10 else '.2g'}} samples/s"
