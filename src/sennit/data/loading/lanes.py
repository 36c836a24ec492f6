"""A stream of many files, read in lanes that each fill a fixed part of every step.

In each pass the files are shuffled and dealt to the lanes. What a lane gives depends on the seed and on the number of
lanes, and not on which rank reads it, so the steps are the same for any number of ranks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from sennit.data.loading import streaming
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.data.sampling.order import permuted
from sennit.data.sources.streams import Stream
from sennit.errors import ConfigError, Place, plural
from sennit.hashing import number


def require_lanes(stream: Stream, lanes: int, batch_size: int | None) -> None:
    """Refuses a number of lanes that the files or the steps cannot be divided into."""
    if len(stream.files) < lanes:
        cause, fix = f"the stream has {plural(len(stream.files), 'file')}", "lower it, or remove it."
    elif not batch_size:
        cause, fix = "steps are cut by batch_tokens", "use batch_size, of which each file then gives an equal part."
    elif batch_size % lanes:
        cause, fix = f"a step has {batch_size:,} samples over all ranks", "choose a number that divides that."
    else:
        return
    raise ConfigError("config-value", f"`interleave` is {lanes}, and {cause}.", fix, Place(stream.name))


class Lane:
    """Gives `per_step` samples for each step. It opens no file until asked, and reaches a later step by replay."""

    def __init__(self, samples: Samples, epoch: int, lane: int, lanes: int, per_step: int) -> None:
        self._samples, self._epoch, self._lane, self._lanes = samples, epoch, lane, lanes
        self.per_step = per_step
        self._coming = self._all_passes()
        self._step, self._held = -1, list[Sample]()

    def part_of(self, step: int) -> list[Sample]:
        assert step >= self._step, "a lane cannot go back"
        if step > self._step:
            passed = (step - self._step - 1) * self.per_step
            self._step, self._held = step, list(islice(self._coming, passed, passed + self.per_step))
        return self._held

    def _all_passes(self) -> Iterator[Sample]:
        samples, stream = self._samples, self._samples.stream
        assert stream
        ids, buffer_size = count(self._lane, self._lanes), max(1, stream.settings.shuffle_buffer // self._lanes)
        for turn in count():
            key = number(samples.seed, self._epoch, turn, "files")
            chosen = permuted(np.arange(self._lane, len(stream.files), self._lanes), len(stream.files), key)
            rows = stream.placed_in([stream.files[file] for file in chosen])
            sized = streaming.numbered(samples, rows, ids, self._epoch, with_sizes=False)
            yield from (sample for sample, _ in streaming.shuffled(sized, buffer_size, number(key, self._lane)))


@dataclass(frozen=True)
class LaneStep:
    """Stands for a step's samples, and reads only those that are asked for."""

    lanes: list[Lane]
    index: int

    def __len__(self) -> int:
        return len(self.lanes) * self.lanes[0].per_step

    def __getitem__(self, position: int) -> Sample:
        lane, inside = divmod(position, self.lanes[0].per_step)
        return self.lanes[lane].part_of(self.index)[inside]
