"""Runs a plan: each step becomes this rank's micro-batches, loaded ahead in threads and moved to the device."""

import dataclasses
import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

import torch

from sennit.batch import Batch
from sennit.data.loading.ledger import Skipped
from sennit.data.loading.plans import Batching, plan_for
from sennit.data.loading.samples import Samples
from sennit.data.loading.workers import Processes, Work, in_this_process
from sennit.data.sample import Sample

__all__ = ["Batching", "Position", "Prefetcher", "Step", "worker_count"]

_MOST_WORKERS_BY_DEFAULT = 8

Collated = tuple[Batch | None, list[Skipped]]
"""A micro-batch, which is None if all of its rows are bad, and the rows that were left out of it."""


class Position(NamedTuple):
    epoch: int = 0
    step: int = 0
    """Within the epoch, from 0."""


@dataclasses.dataclass
class Step:
    position: Position
    ends_epoch: bool
    size: int
    """The samples that were planned for it, over all ranks."""
    slots: int
    """How many micro-batches the rank with the most has."""
    batches: list[Batch] = dataclasses.field(default_factory=list)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)

    @property
    def following(self) -> Position:
        epoch, step = self.position
        return Position(epoch + 1, 0) if self.ends_epoch else Position(epoch, step + 1)


def worker_count(workers: int | str) -> int:
    """Returns the number of workers, which for "auto" is this rank's share of the cores."""
    if isinstance(workers, int):
        return workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(_MOST_WORKERS_BY_DEFAULT, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


class Prefetcher:
    """Loads this rank's share of each step of a plan, up to `prefetch` steps ahead."""

    def __init__(
        self,
        samples: Samples,
        batching: Batching,
        workers: int | str = "auto",
        prefetch: int | None = None,
        device: torch.device | str | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.samples, self.batching, self.rank, self.world_size = samples, batching, rank, world_size
        self.plan = plan_for(samples, batching, world_size)
        self.workers = worker_count(workers)
        self.prefetch = self.workers + 1 if prefetch is None else prefetch
        self.device = torch.device(device or "cpu")
        self._work: Work = in_this_process
        if self.workers:
            fields = {id(field): field for variant in samples.variants for field in variant.values()}
            self._work = processes = Processes([*samples.sources, *fields.values()], self.workers)
            weakref.finalize(self, processes.close)
        self._copying = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def planned(self, epoch: int, first: int = 0) -> Iterator[Any]:
        """Yields the steps of an epoch over all ranks, as `plan.steps` does."""
        return self.plan.steps(epoch, first)

    def steps(self, start: Position, epochs: int | None = 1, micro_batch_size: int | None = None) -> Generator[Step]:
        """Yields loaded steps from `start` through that many epochs, or for ever."""
        shares = self._shares(start, epochs, micro_batch_size)
        if not self.workers:
            for step, groups in shares:
                yield self._completed(step, map(self._load, groups))
            return
        pool = ThreadPoolExecutor(self.workers, "sennit-loader")
        ahead: deque[tuple[Step, list[Future[Collated]]]] = deque()
        try:
            for step, groups in shares:
                ahead.append((step, [pool.submit(copy_context().run, self._load, group) for group in groups]))
                if len(ahead) > self.prefetch:
                    step, jobs = ahead.popleft()
                    yield self._completed(step, (job.result() for job in jobs))
            while ahead:
                step, jobs = ahead.popleft()
                yield self._completed(step, (job.result() for job in jobs))
        finally:
            if not sys.is_finalizing():  # An iterator left half used is closed at exit, when the threads have ended.
                pool.shutdown(cancel_futures=True)

    def _shares(
        self, start: Position, epochs: int | None, micro_batch_size: int | None
    ) -> Iterator[tuple[Step, list[list[Sample]]]]:
        """Yields each step, still empty, with the samples of each of this rank's micro-batches."""
        for epoch in islice(count(start.epoch), epochs):
            first = start.step if epoch == start.epoch else 0
            planned_steps = self.plan.steps(epoch, first)
            following = next(planned_steps, None)
            if following is None and not first:
                return
            for index in count(first):
                if following is None:
                    break
                planned, following = following, next(planned_steps, None)
                largest_share = math.ceil(len(planned) / self.world_size)
                slots = math.ceil(largest_share / (micro_batch_size or largest_share))
                # Like lengths in one micro-batch need less padding.
                share = self.plan.share(planned, epoch, self.rank, by_length=slots > 1)
                size = math.ceil(largest_share / slots)
                groups = [share[offset : offset + size] for offset in range(0, len(share), size)]
                yield Step(Position(epoch, index), following is None, len(planned), slots), groups

    def _load(self, samples: Sequence[Sample]) -> Collated:
        loaded = self.samples.load(samples, self._work)
        if not loaded.samples:
            return None, loaded.skipped
        batch = self.samples.collate(loaded.samples, loaded.items)
        if self.device.type == "cpu":
            return self.samples.finish(batch), loaded.skipped
        if self._copying:
            # Bytes cross the bus on a stream of their own while the model computes. Only this thread waits for them.
            with torch.cuda.stream(self._copying):
                batch = batch.pin_memory().to(self.device, non_blocking=True)
            self._copying.synchronize()
        return batch, loaded.skipped

    def _completed(self, step: Step, results: Iterable[Collated]) -> Step:
        for batch, skipped in results:
            if batch is not None:
                step.batches.append(self._arrived(batch))
            step.skipped += skipped
        return step

    def _arrived(self, batch: Batch) -> Batch:
        if self.device.type == "cpu":
            return batch
        if self._copying:
            for tensor in batch.values():
                tensor.record_stream(torch.cuda.current_stream(self.device))
        return self.samples.finish(batch.to(self.device))

    def batch(self, samples: Sequence[Sample]) -> Batch | None:
        """Loads some samples as one batch on the device, in this thread. Returns None if all of them are bad."""
        batch, _ = self._load(samples)
        return None if batch is None else self._arrived(batch)

    @cached_property
    def filler(self) -> Batch:
        """A rank with nothing to do runs this batch at a weight of zero, and so takes part in every collective."""
        batch = self.batch(self.samples.example.samples)
        assert batch is not None
        return batch
