"""Fills the caches ahead of training, with progress. It is never needed: a miss is computed when it is met."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from sennit.data.cache.store import Store
from sennit.data.fields.base import Field
from sennit.data.fields.encoded import Absent, EncodedField
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.hashing import digest, number
from sennit.progress import Progress

_LOOKED_UP_AT_ONCE = 1024
_DECODED_AT_ONCE = 16
_ENCODED_AT_ONCE = {"text": 128, "video": 1}
_USUAL = 16
_PIXELS_AT_ONCE, _MOST_PICTURES = 8 * 224 * 224, 64
_TIMES_AS_MANY_ON_A_GPU = 8


def fill_features(samples: Samples, workers: int, share: int = 0, shares: int = 1, on_gpu: bool = False) -> None:
    """Encodes each distinct input of the frozen encoders, or one process's `share` of them."""
    if samples.stream:
        return
    for origin, fields in enumerate(samples.variants):
        source = samples.sources[origin]
        for field in fields.values():
            if not (isinstance(field, EncodedField) and isinstance(field.store, Store)):
                continue
            about = source.fingerprint, source.folder(0), field.inner.columns(), samples.training, share, shares
            done = field.store.path / f"{digest(about)}.done"
            if not (source.fingerprint and done.exists()):
                size = _batch_size(field.inner) * (_TIMES_AS_MANY_ON_A_GPU if on_gpu else 1)
                _fill(field, _missing(samples, origin, field, size, share, shares), workers)
                with suppress(OSError):  # The cache may be read-only, or have been cleared.
                    done.touch()


def _batch_size(field: Field) -> int:
    """Returns as many rows as keep a CPU's activations near its cache.

    A size that was timed would round the features otherwise in each run.
    """
    shape = getattr(field.settings, "shape", None)
    if field.modality == "image" and shape:
        return min(max(1, _PIXELS_AT_ONCE // math.prod(shape)), _MOST_PICTURES)
    return _ENCODED_AT_ONCE.get(field.modality, _USUAL)


def _missing(
    samples: Samples, origin: int, field: EncodedField, size: int, share: int, shares: int
) -> Iterator[list[Absent]]:
    """Yields chunks that come out the same after a restart, so that rounding does too."""
    source = samples.sources[origin]
    with Progress(f"Encoding {field.name} of {source.name}", len(source)) as progress:
        for start in range(0, len(source), _LOOKED_UP_AT_ONCE):
            rows = range(start, min(start + _LOOKED_UP_AT_ONCE, len(source)))
            absent = field.absent(
                Sample(row, source, row, seed=samples.seed, training=samples.training) for row in rows
            )
            wanted = (entry for entry in absent if number(entry.keys[0]) % shares == share)
            while chunk := list(islice(wanted, size)):
                yield chunk
                progress.advance(max(0, max(sample.row for sample, _ in chunk) - progress.done))
            yield []  # The next look-up must see these in the store.


def _fill(field: EncodedField, chunks: Iterator[list[Absent]], workers: int) -> None:
    ahead: deque[tuple[list[Absent], Any]] = deque()
    with ThreadPoolExecutor(max(workers, 1)) as pool:
        for chunk in chunks:
            if chunk:
                ahead.append((chunk, pool.submit(field.inner.load_many, [sample for sample, _ in chunk])))
            while len(ahead) > (workers if chunk else 0):
                inputs, items = ahead.popleft()
                field.remember(inputs, items.result())


def fill_pixels(samples: Samples, workers: int) -> None:
    """Decodes every image of the fields that have `cache: true`."""
    for origin, fields in enumerate(samples.variants):
        for field in fields.values():
            if not getattr(field.settings, "cache", False):
                continue
            source = samples.sources[origin]
            first = Sample(0, source, 0, training=samples.training)

            def load(start: int, field: Field = field, first: Sample = first) -> int:
                rows = range(start, min(start + _DECODED_AT_ONCE, len(first.source)))
                return len(field.load_many([replace(first, id=row, row=row) for row in rows]))

            with (
                Progress(f"Decoding {field.name} of {source.name}", len(source)) as progress,
                ThreadPoolExecutor(max(workers, 1)) as pool,
            ):
                for count in pool.map(load, range(0, len(source), _DECODED_AT_ONCE)):
                    progress.advance(count)
