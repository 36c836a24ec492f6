"""Fills the caches ahead of training, with progress. It is never needed: a miss is computed when it is met."""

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
_ENCODED_AT_ONCE = {"text": 128, "video": 4}
_USUAL = 16


def fill_features(samples: Samples, workers: int, share: int = 0, shares: int = 1) -> None:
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
                _fill(field, _missing(samples, origin, field, share, shares), workers)
                with suppress(OSError):  # The cache may be read-only, or have been cleared.
                    done.touch()


def _missing(samples: Samples, origin: int, field: EncodedField, share: int, shares: int) -> Iterator[list[Absent]]:
    """Yields chunks that come out the same after a restart, so that rounding does too."""
    size, source = _ENCODED_AT_ONCE.get(field.inner.modality, _USUAL), samples.sources[origin]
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
                rows = range(start, min(start + _USUAL, len(first.source)))
                return len(field.load_many([replace(first, id=row, row=row) for row in rows]))

            with (
                Progress(f"Decoding {field.name} of {source.name}", len(source)) as progress,
                ThreadPoolExecutor(max(workers, 1)) as pool,
            ):
                for count in pool.map(load, range(0, len(source), _USUAL)):
                    progress.advance(count)
