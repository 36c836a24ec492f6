"""The steps of a stream. With no index, order comes from a shuffle buffer, and a later step is reached by replay."""

import random
from collections.abc import Iterator
from itertools import islice

from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.data.sources.objects import HeldRows
from sennit.data.sources.streams import Placed
from sennit.hashing import number

_BLOCK = 256
"""Rows that are held together. A document draws its negatives from its own block and the one before."""

Sized = tuple[Sample, int]


def _numbered(samples: Samples, epoch: int, with_sizes: bool) -> Iterator[Sized]:
    assert samples.stream
    rows, count, notation = samples.stream.placed(), 0, samples.sources[0].notation
    before: list[Placed] = []
    fields = [each for each in samples.variants[0].values() if each.expands or with_sizes]
    expands = any(each.expands for each in fields)
    while block := list(islice(rows, _BLOCK)):
        held = HeldRows(before + block, notation)
        whole = [Sample(0, held, row) for row in range(len(before), len(held))]
        measured = [sizes for each in sorted(fields, key=lambda f: not f.expands) if (sizes := each.measure(whole))]
        for at, sample in enumerate(whole):
            for part, size in enumerate(measured[0][at] if expands else [sum(each[at][0] for each in measured)]):
                # Without negatives to draw, a sample keeps only its own row, so the buffer bounds the memory.
                source, row = (held, sample.row) if expands else (HeldRows([block[at]], notation), 0)
                yield Sample(count, source, row, part, samples.seed, epoch, samples.training), size
                count += 1
        before = block if expands else []


def _shuffled(sized: Iterator[Sized], size: int, seed: int) -> Iterator[Sized]:
    rng, buffer = random.Random(seed), list(islice(sized, size))
    for new in sized:
        at = rng.randrange(size)
        yield buffer[at]
        buffer[at] = new
    rng.shuffle(buffer)
    yield from buffer


def steps(
    samples: Samples,
    epoch: int,
    shuffle: bool,
    batch_size: int | None,
    batch_tokens: int | None,
    drop_last: bool,
    least: int,
) -> Iterator[list[Sample]]:
    sized = _numbered(samples, epoch, bool(batch_tokens))
    if shuffle:
        sized = _shuffled(sized, samples.settings[0].shuffle_buffer, number(samples.seed, epoch, "buffer"))
    full: list[Sample] = []
    step: list[Sample] = []
    tokens = 0
    for sample, size in sized:
        if len(step) >= least and (tokens + size > batch_tokens if batch_tokens else len(step) == batch_size):
            yield from [full] if full else []
            full, step, tokens = step, [], 0
        step.append(sample)
        tokens += size
    if drop_last and len(step) != batch_size:
        step = []
    if full and len(step) < least:
        full, step = full + step, []
    yield from (each for each in (full, step) if each)
