"""What the steps since the last log line came to."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from sennit.data.loading.prefetcher import Step

T = TypeVar("T")


class Meter:
    def __init__(self) -> None:
        self.waited = self.elapsed = 0.0
        """Seconds over the whole run, without evaluation and saving."""
        self.tokens = self.slots = 0
        self._since = time.perf_counter()
        self._window: dict[str, float] = defaultdict(float)

    def timed(self, steps: Iterable[T]) -> Iterator[T]:
        self._since = time.perf_counter()
        for step in steps:
            wait = time.perf_counter() - self._since
            self.waited += wait
            self._window["waited"] += wait
            yield step
            self._since = time.perf_counter()

    def add(self, step: Step) -> None:
        seconds = self.last_seconds = time.perf_counter() - self._since
        self.elapsed += seconds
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
