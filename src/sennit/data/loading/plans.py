"""Which samples make up each step, and which of them a rank loads. Indexed data and streams differ only here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any, Generic, TypeVar

import numpy as np

from sennit.data.loading import streaming
from sennit.data.loading.lanes import Lane, LaneStep, require_lanes
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.data.sampling.plan import Plan, deal
from sennit.errors import Place, note

Planned = TypeVar("Planned", bound=Sized)
"""What a plan knows of a step over all ranks. Its length is the number of samples."""

_MOST_ROWS_MEASURED_FOR_BALANCE = 5_000_000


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


class StepPlan(ABC, Generic[Planned]):
    """Cuts the epochs of some samples into steps, and shares each step among `world_size` ranks."""

    def __init__(self, samples: Samples, batching: Batching, world_size: int = 1) -> None:
        self._samples, self._batching, self._world_size = samples, batching, world_size

    @abstractmethod
    def steps(self, epoch: int, first: int = 0) -> Iterator[Planned]:
        """Yields the steps of an epoch, from step `first`."""

    @abstractmethod
    def count(self, epoch: int) -> int | None:
        """Returns the number of steps in an epoch, or None if only going through it can tell."""

    @abstractmethod
    def share(self, step: Planned, epoch: int, rank: int = 0, by_length: bool = False) -> list[Sample]:
        """Returns a rank's samples of a step. With `by_length` the longest come first, where lengths are known."""

    @abstractmethod
    def fingerprints(self, version: int) -> list[str | int] | None:
        """Names the data that a position refers to, as a state of that format does, or returns None if nothing can."""


class IndexedPlan(StepPlan[np.ndarray]):
    """Plans with sample ids, so that any step is reached without loading an earlier one."""

    @cached_property
    def _ids(self) -> Plan:
        batching = self._batching
        sizes = self._samples.sizes if batching.batch_tokens or batching.group_by_length else None
        return Plan(
            self._samples.order(batching.shuffle),
            batching.batch_size,
            batching.batch_tokens,
            sizes,
            batching.group_by_length,
            batching.drop_last,
            batching.least,
        )

    @cached_property
    def _sizes(self) -> np.ndarray | None:
        """Gives token counts to even out the ranks' work with. Beside images, text is too small a part to matter."""
        samples = self._samples
        only_text = all(field.modality == "text" or field.is_target for field in samples.fields.values())
        is_worth_it = self._world_size > 1 and only_text and len(samples) <= _MOST_ROWS_MEASURED_FOR_BALANCE
        return samples.sizes if is_worth_it and samples.has_sizes else self._ids.sizes

    def steps(self, epoch: int, first: int = 0) -> Iterator[np.ndarray]:
        return self._ids.steps(epoch, first)

    def count(self, epoch: int) -> int:
        return self._ids.count(epoch)

    def share(self, step: np.ndarray, epoch: int, rank: int = 0, by_length: bool = False) -> list[Sample]:
        return self._samples.pick(step[self._dealt(step, rank, by_length)], epoch)

    def _dealt(self, ids: np.ndarray, rank: int, by_length: bool) -> np.ndarray:
        """Returns the positions in `ids` that a rank loads."""
        sizes = None if self._sizes is None else self._sizes[ids % len(self._sizes)]
        positions = deal(len(ids), self._world_size, sizes)[rank]
        if by_length and sizes is not None:
            positions = positions[np.argsort(-sizes[positions], kind="stable")]
        return positions

    def fingerprints(self, version: int) -> list[str | int]:
        return [source.fingerprint_in(version) or len(source) for source in self._samples.sources]


class StreamedPlan(StepPlan[list[Sample]]):
    """Plans with the samples themselves. Every rank reads the whole stream, and a later step is reached by replay."""

    def steps(self, epoch: int, first: int = 0) -> Iterator[list[Sample]]:
        batching = self._batching
        sized = streaming.sized_samples(self._samples, epoch, batching.shuffle, bool(batching.batch_tokens))
        steps = streaming.cut(sized, batching.batch_size, batching.batch_tokens, batching.drop_last, batching.least)
        return islice(steps, first, None)

    def count(self, epoch: int) -> None:
        return None

    def share(self, step: list[Sample], epoch: int, rank: int = 0, by_length: bool = False) -> list[Sample]:
        return [step[position] for position in deal(len(step), self._world_size)[rank]]

    def fingerprints(self, version: int) -> None:
        return None


class InterleavedPlan(StepPlan[LaneStep]):
    """Plans a stream that is read in lanes. A rank reads only the lanes that fill its part of each step.

    Lanes end their passes at different steps, and no rank knows of the others', so there is one epoch without end.
    """

    def __init__(self, samples: Samples, batching: Batching, world_size: int, lanes: int) -> None:
        super().__init__(samples, batching, world_size)
        assert samples.stream
        self._lanes = lanes
        require_lanes(samples.stream, lanes, batching.batch_size)

    def steps(self, epoch: int, first: int = 0) -> Iterator[LaneStep]:
        assert self._batching.batch_size
        per_step = self._batching.batch_size // self._lanes
        lanes = [Lane(self._samples, epoch, lane, self._lanes, per_step) for lane in range(self._lanes)]
        return (LaneStep(lanes, index) for index in count(first))

    def count(self, epoch: int) -> None:
        return None

    def share(self, step: LaneStep, epoch: int, rank: int = 0, by_length: bool = False) -> list[Sample]:
        return [step[position] for position in deal(len(step), self._world_size)[rank].tolist()]

    def fingerprints(self, version: int) -> list[str | int]:
        return [f"a stream in {self._lanes} lanes"]


def plan_for(samples: Samples, batching: Batching, world_size: int = 1) -> StepPlan[Any]:
    """Returns the kind of plan that the samples allow. Nothing is measured or read until it is used."""
    if samples.count is None:
        if (lanes := samples.settings[0].interleave) and batching.shuffle:
            return InterleavedPlan(samples, batching, world_size, lanes)
        if batching.shuffle and samples.stream and len(samples.stream.files) >= world_size > 1:
            message = (
                f"is a stream of {len(samples.stream.files):,} files, and each of {world_size} ranks reads them all."
            )
            fix = f"give the source `interleave: {world_size}`, or a multiple, to divide the files among the ranks."
            note("stream-undivided", message, fix, Place(samples.stream.name))
        return StreamedPlan(samples, batching, world_size)
    return IndexedPlan(samples, batching, world_size)
