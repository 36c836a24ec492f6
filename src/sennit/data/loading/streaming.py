"""The steps of a stream. With no index, order comes from a shuffle buffer, and a later step is reached by replay."""

import random
from collections.abc import Iterator
from itertools import count, islice

from sennit.data.fields import queries
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.data.sources.objects import HeldRows
from sennit.data.sources.streams import Placed
from sennit.hashing import number

_BLOCK = 256
"""Rows that are held together. A document draws its negatives from its own block and the one before."""

SizedSample = tuple[Sample, int]
"""A sample with its number of tokens, which is 0 unless it was asked for."""


def sized_samples(samples: Samples, epoch: int, shuffle: bool, with_sizes: bool) -> Iterator[SizedSample]:
    """Yields the samples of one pass over a stream."""
    assert samples.stream
    sized = numbered(samples, samples.stream.placed(), count(), epoch, with_sizes)
    if not shuffle:
        return sized
    return shuffled(sized, samples.settings[0].shuffle_buffer, number(samples.seed, epoch, "buffer"))


def numbered(
    samples: Samples, rows: Iterator[Placed], ids: Iterator[int], epoch: int, with_sizes: bool
) -> Iterator[SizedSample]:
    """Yields the samples that some rows of a stream make, each with the next of `ids`."""
    notation = samples.sources[0].notation
    fields = list(samples.variants[0].values())
    expanding = [field for field in fields if field.expands]
    measuring = expanding[:1] or (fields if with_sizes else [])
    before: list[Placed] = []
    while block := list(islice(rows, _BLOCK)):
        held = HeldRows(before + block, notation)
        whole_rows = [Sample(0, held, row) for row in range(len(before), len(held))]
        measured = [sizes for field in measuring if (sizes := queries.lengths(field, whole_rows))]
        for index, whole_row in enumerate(whole_rows):
            if expanding:
                source, row = held, whole_row.row
                part_sizes = measured[0][index]
            else:
                # Without negatives to draw, a sample keeps only its own row, so the buffer bounds the memory.
                source, row = HeldRows([block[index]], notation), 0
                part_sizes = [sum(sizes[index][0] for sizes in measured)]
            for part, size in enumerate(part_sizes):
                yield Sample(next(ids), source, row, part, samples.seed, epoch, samples.training), size
        before = block if expanding else []


def shuffled(sized: Iterator[SizedSample], size: int, seed: int) -> Iterator[SizedSample]:
    rng, buffer = random.Random(seed), list(islice(sized, size))
    for new in sized:
        index = rng.randrange(size)
        yield buffer[index]
        buffer[index] = new
    rng.shuffle(buffer)
    yield from buffer


def cut(
    sized: Iterator[SizedSample], batch_size: int | None, batch_tokens: int | None, drop_last: bool, least: int
) -> Iterator[list[Sample]]:
    """Cuts samples into steps. Each full step is held back, so that a rest of fewer than `least` can join it."""
    full: list[Sample] = []
    step: list[Sample] = []
    tokens = 0
    for sample, size in sized:
        is_full = tokens + size > batch_tokens if batch_tokens else len(step) == batch_size
        if is_full and len(step) >= least:
            if full:
                yield full
            full, step, tokens = step, [], 0
        step.append(sample)
        tokens += size
    if drop_last and len(step) != batch_size:
        step = []
    if full and len(step) < least:
        full, step = full + step, []
    if full:
        yield full
    if step:
        yield step
