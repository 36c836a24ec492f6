"""Runs a plan: each step becomes this rank's micro-batches, loaded ahead in threads and moved to the device."""

import os
import sys
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from sennit.batch import Batch
from sennit.data.loading import streaming
from sennit.data.loading.ledger import Skipped
from sennit.data.loading.samples import Samples
from sennit.data.loading.workers import Processes, in_this_process
from sennit.data.sample import Sample
from sennit.data.sampling.plan import Plan, deal

_MOST_WORKERS_BY_DEFAULT = 8
_MOST_ROWS_MEASURED_FOR_BALANCE = 5_000_000


class Position(NamedTuple):
    epoch: int = 0
    step: int = 0
    """Within the epoch, from 0."""


@dataclass(frozen=True)
class Batching:
    """How samples are cut into steps, over all ranks."""

    batch_size: int | None = None
    batch_tokens: int | None = None
    shuffle: bool = False
    drop_last: bool = False
    group_by_length: bool = False
    least: int = 1
    """The fewest samples that a step may have."""


@dataclass
class Step:
    position: Position
    ends_epoch: bool
    size: int
    """The samples that were planned for it, over all ranks."""
    slots: int
    """How many micro-batches the rank with the most has."""
    batches: list[Batch] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def following(self) -> Position:
        epoch, step = self.position
        return Position(epoch + 1, 0) if self.ends_epoch else Position(epoch, step + 1)


def worker_count(workers: int | str) -> int:
    if isinstance(workers, int):
        return workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(_MOST_WORKERS_BY_DEFAULT, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


class Prefetcher:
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
        self.workers = worker_count(workers)
        self.prefetch = self.workers + 1 if prefetch is None else prefetch
        self.device = torch.device(device or "cpu")
        self._work: Any = in_this_process
        if self.workers:
            fields = {id(each): each for variant in samples.variants for each in variant.values()}
            self._work = Processes([*samples.sources, *fields.values()], self.workers)
            weakref.finalize(self, self._work.close)
        self._copying = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    @cached_property
    def plan(self) -> Plan:
        how = self.batching
        sizes = self.samples.sizes if how.batch_tokens or how.group_by_length else None
        order = self.samples.order(how.shuffle)
        return Plan(order, how.batch_size, how.batch_tokens, sizes, how.group_by_length, how.drop_last, how.least)

    @cached_property
    def _sizes(self) -> np.ndarray | None:
        """Token counts to even out the ranks' work with. Beside images, text is too small a part to matter."""
        if self.samples.stream:
            return None
        only_text = all(each.modality == "text" or each.is_target for each in self.samples.fields.values())
        is_worth_it = self.world_size > 1 and only_text and len(self.samples) <= _MOST_ROWS_MEASURED_FOR_BALANCE
        return self.samples.sizes if is_worth_it and self.samples.has_sizes else self.plan.sizes

    def planned(self, epoch: int, first: int = 0) -> Iterator[np.ndarray | list[Sample]]:
        """The steps of an epoch over all ranks: ids, or for a stream the samples themselves."""
        if not self.samples.stream:
            return self.plan.steps(epoch, first)
        how = self.batching
        whole = streaming.steps(
            self.samples, epoch, how.shuffle, how.batch_size, how.batch_tokens, how.drop_last, how.least
        )
        return islice(whole, first, None)

    def steps(self, start: Position, epochs: int | None = 1, micro_batch_size: int | None = None) -> Generator[Step]:
        """From `start` through that many epochs, or for ever."""
        shares = self._shares(start, epochs, micro_batch_size)
        if not self.workers:
            for step, groups in shares:
                yield self._completed(step, map(self._load, groups))
            return
        pool = ThreadPoolExecutor(self.workers, "sennit-loader")
        ahead: deque[tuple[Step, list[Future[Any]]]] = deque()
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
        self, start: Position, epochs: int | None, micro: int | None
    ) -> Iterator[tuple[Step, list[list[Sample]]]]:
        for epoch in islice(count(start.epoch), epochs):
            first = start.step if epoch == start.epoch else 0
            planned = self.planned(epoch, first)
            following = next(planned, None)
            if following is None and not first:
                return
            for index in count(first):
                if following is None:
                    break
                whole, following = following, next(planned, None)
                largest = -(-len(whole) // self.world_size)
                step = Step(Position(epoch, index), following is None, len(whole), -(-largest // (micro or largest)))
                own = self._own(whole, epoch, by_length=step.slots > 1)
                size = -(-largest // step.slots)
                yield step, [own[at : at + size] for at in range(0, len(own), size)]

    def _own(self, whole: np.ndarray | list[Sample], epoch: int, by_length: bool) -> list[Sample]:
        if isinstance(whole, list):
            return [whole[at] for at in deal(len(whole), self.world_size)[self.rank]]
        sizes = None if self._sizes is None else self._sizes[whole % len(self._sizes)]
        own = deal(len(whole), self.world_size, sizes)[self.rank]
        if by_length and sizes is not None:  # Like lengths in one micro-batch need less padding.
            own = own[np.argsort(-sizes[own], kind="stable")]
        return self.samples.pick(whole[own], epoch)

    def _load(self, samples: Sequence[Sample]) -> tuple[Batch | None, list[Skipped]]:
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

    def _completed(self, step: Step, results: Iterable[tuple[Batch | None, list[Skipped]]]) -> Step:
        for batch, skipped in results:
            step.batches += [] if batch is None else [self._arrived(batch)]
            step.skipped += skipped
        return step

    def _arrived(self, batch: Batch) -> Batch:
        if self.device.type == "cpu":
            return batch
        for tensor in batch.values() if self._copying else ():
            tensor.record_stream(torch.cuda.current_stream(self.device))
        return self.samples.finish(batch.to(self.device))

    def batch(self, samples: Sequence[Sample]) -> Batch | None:
        """Some samples as one batch on the device, now. None if all of them are bad."""
        batch, _ = self._load(samples)
        return None if batch is None else self._arrived(batch)

    @cached_property
    def filler(self) -> Batch:
        """What a rank with nothing to do runs, at a weight of zero, so that it takes part in every collective."""
        batch = self.batch(self.samples.example.samples)
        assert batch is not None
        return batch
