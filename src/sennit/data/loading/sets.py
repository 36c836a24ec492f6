"""Loads the steps of several data sets. Each set has its own micro-batches, and every rank has equally many of them."""

import dataclasses
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property

import numpy as np

from sennit.data.loading.plans import Batching, IndexedPlan
from sennit.data.loading.prefetcher import Position, Prefetcher, Step
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.data.sampling.order import Order
from sennit.data.sampling.sets import SetMix


class SetPlan(IndexedPlan):
    """Plans one set's part of each step, as the numbers of its draws. That part may be empty.

    A set goes through its own epochs, whatever the run's are, so it gives all of its samples before it repeats one.
    """

    def __init__(self, samples: Samples, mix: SetMix, name: str, world_size: int = 1) -> None:
        super().__init__(samples, Batching(mix.batch_size, shuffle=True), world_size)
        self._mix, self._name = mix, name

    @cached_property
    def _order(self) -> Order:
        return self._samples.order(shuffle=True)

    def steps(self, epoch: int, first: int = 0) -> Iterator[np.ndarray]:
        for step in range(first, self.count(epoch)):
            draws = self._mix.draws(epoch, step)[self._name]
            yield np.arange(draws.start, draws.stop)

    def count(self, epoch: int) -> int:
        return self._mix.steps_per_epoch

    def share(self, step: np.ndarray, epoch: int, rank: int = 0, by_length: bool = False) -> list[Sample]:
        own_epochs, positions = np.divmod(step, self._order.size)
        ids = np.empty_like(step)
        for own_epoch in np.unique(own_epochs).tolist():
            ids[own_epochs == own_epoch] = self._order.ids(own_epoch, positions[own_epochs == own_epoch])
        dealt = self._dealt(ids, rank, by_length)
        return [self._samples.pick([ids[at]], int(own_epochs[at]))[0] for at in dealt]


@dataclasses.dataclass
class MixedStep(Step):
    parts: dict[str, Step] = dataclasses.field(default_factory=dict)
    """By set, for those that have a sample in the step on any rank."""


def mixed_steps(
    prefetchers: Mapping[str, Prefetcher], start: Position, micro_batch_size: int | None
) -> Generator[MixedStep]:
    """Yields loaded steps for ever. Each prefetcher has a SetPlan of the same mix."""
    with ExitStack() as stack:
        streams = [
            stack.enter_context(closing(prefetcher.steps(start, None, micro_batch_size)))
            for prefetcher in prefetchers.values()
        ]
        for steps in zip(*streams, strict=True):
            yield MixedStep(
                position=steps[0].position,
                ends_epoch=steps[0].ends_epoch,
                size=sum(step.size for step in steps),
                slots=sum(step.slots for step in steps),
                batches=[batch for step in steps for batch in step.batches],
                skipped=[row for step in steps for row in step.skipped],
                parts={name: step for name, step in zip(prefetchers, steps, strict=True) if step.size},
            )
