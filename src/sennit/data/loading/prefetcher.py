"""Runs a plan: each step becomes this rank's micro-batches, loaded ahead in threads and moved to the device."""

import dataclasses
import math
import sys
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

import torch

from sennit.batch import Batch
from sennit.data.loading.ledger import Skipped
from sennit.data.loading.plans import Batching, StepPlan, plan_for
from sennit.data.loading.samples import Samples
from sennit.data.loading.transfer import CudaTransfer
from sennit.data.loading.workers import Processes, Work, in_this_process
from sennit.data.sample import Sample
from sennit.processes import cores_of_rank

__all__ = ["Batching", "Position", "Prefetcher", "Step", "worker_count"]

T = TypeVar("T")

_MOST_WORKERS_BY_DEFAULT = 8
_STEPS_AHEAD_ON_A_GPU = 1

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
    return min(_MOST_WORKERS_BY_DEFAULT, cores_of_rank())


def _ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yields each item once `count` later ones have been drawn, or there are no more."""
    drawn: deque[T] = deque()
    for item in items:
        drawn.append(item)
        if len(drawn) > count:
            yield drawn.popleft()
    while drawn:
        yield drawn.popleft()


def _results(jobs: list[Future[T]]) -> Iterator[T]:
    """Lets go of each job as it yields its result, so that a batch's bytes are freed once it is finished."""
    while jobs:
        yield jobs.pop(0).result()


class Prefetcher:
    """Loads this rank's share of each step of a plan, up to `prefetch` steps ahead. Only the next is on a GPU."""

    def __init__(
        self,
        samples: Samples,
        batching: Batching,
        workers: int | str = "auto",
        prefetch: int | None = None,
        device: torch.device | str | None = None,
        rank: int = 0,
        world_size: int = 1,
        plan: StepPlan[Any] | None = None,
    ) -> None:
        self.samples, self.batching, self.rank, self.world_size = samples, batching, rank, world_size
        self.plan = plan or plan_for(samples, batching, world_size)
        self.workers = worker_count(workers)
        self.prefetch = self.workers + 1 if prefetch is None else prefetch
        self.device = torch.device(device or "cpu")
        self._work: Work = in_this_process
        if self.workers:
            fields = {id(field): field for variant in samples.variants for field in variant.values()}
            self._work = processes = Processes([*samples.sources, *fields.values()], self.workers)
            weakref.finalize(self, processes.close)
        self._transfer = CudaTransfer(self.device) if self.device.type == "cuda" else None

    def planned(self, epoch: int, first: int = 0) -> Iterator[Any]:
        """Yields the steps of an epoch over all ranks, as `plan.steps` does."""
        return self.plan.steps(epoch, first)

    def steps(self, start: Position, epochs: int | None = 1, micro_batch_size: int | None = None) -> Generator[Step]:
        """Yields loaded steps from `start` through that many epochs, or for ever."""
        shares = self._shares(start, epochs, micro_batch_size)
        if not self.workers:
            for step, groups in shares:
                yield self._completed(step, (self._sent(self._load(group)) for group in groups))
            return
        enter_thread = self._transfer.enter_thread if self._transfer else None
        loaders = ThreadPoolExecutor(self.workers, "sennit-loader", enter_thread)
        sender = ThreadPoolExecutor(1, "sennit-sender", enter_thread)

        def load(group: list[Sample]) -> Future[Collated]:
            if not self.samples.holds(group):
                return loaders.submit(copy_context().run, self._load, group)
            # Rows in memory need only Python, and a thread would make each operation of the model wait for the GIL.
            done: Future[Collated] = Future()
            done.set_result(self._load(group))
            return done

        def send(jobs: list[Future[Collated]]) -> list[Future[Collated]]:
            return [sender.submit(lambda job: self._sent(job.result()), job) for job in jobs]

        sent_ahead = min(self.prefetch, _STEPS_AHEAD_ON_A_GPU) if self._transfer else 0
        started = _ahead(((step, list(map(load, groups))) for step, groups in shares), self.prefetch - sent_ahead)
        if self._transfer:
            started = _ahead(((step, send(jobs)) for step, jobs in started), sent_ahead)
        try:
            for step, jobs in started:
                yield self._completed(step, _results(jobs))
        finally:
            if not sys.is_finalizing():  # An iterator left half used is closed at exit, when the threads have ended.
                loaders.shutdown(cancel_futures=True)
                sender.shutdown(cancel_futures=True)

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
                if not len(planned):  # One of several sets may have no part in a step.
                    yield Step(Position(epoch, index), following is None, 0, 0), []
                    continue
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
        return self.samples.finish(batch) if self.device.type == "cpu" else batch, loaded.skipped

    def _sent(self, collated: Collated) -> Collated:
        batch, skipped = collated
        return self._transfer.send(batch) if self._transfer and batch is not None else batch, skipped

    def _completed(self, step: Step, results: Iterable[Collated]) -> Step:
        for batch, skipped in results:
            if batch is not None:
                step.batches.append(self._arrived(batch))
            step.skipped += skipped
        return step

    def _arrived(self, batch: Batch) -> Batch:
        if self.device.type == "cpu":
            return batch
        if self._transfer:
            self._transfer.receive(batch)
        return self.samples.finish(batch.to(self.device))

    def batch(self, samples: Sequence[Sample]) -> Batch | None:
        """Loads some samples as one batch on the device, in this thread. Returns None if all of them are bad."""
        batch, _ = self._sent(self._load(samples))
        return None if batch is None else self._arrived(batch)

    @cached_property
    def filler(self) -> Batch:
        """A rank with nothing to do runs this batch at a weight of zero, and so takes part in every collective."""
        batch = self.batch(self.samples.example.samples)
        assert batch is not None
        return batch
