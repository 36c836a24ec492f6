"""The same content on both sides of a split, which makes scores look better than they are."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from sennit.data.fields.image.pixels import resize
from sennit.data.fields.protocols import HasThumbnail
from sennit.data.loading.samples import Samples
from sennit.doctor.rows import LOOKED_AT, spread
from sennit.errors import BadSample, Finding, Place
from sennit.hashing import number

PICTURES = 256
_SIDE = 24
_MEAN_DIFFERENCE, _LARGEST_DIFFERENCE = 1.6, 12
"""Between thumbnails of one picture, out of 255, after it was saved again or resized."""


class Contents(NamedTuple):
    places: list[Place]
    keys: list[dict[str, int]]
    """For each row, a number for each input field's content."""
    thumbnails: dict[int, np.ndarray]
    """By the number of an image."""


def contents(samples: Samples, full: bool, workers: int) -> Contents:
    found = Contents([], [], {})
    pictures: dict[int, Callable[[], np.ndarray | None]] = {}
    if not all(source.threadsafe for source in samples.sources):
        return found
    for sample in samples.pick(spread(len(samples), None if full else LOOKED_AT)):
        sample.training = False
        keys = {name: number(identity) for name, identity in samples.identities(sample).items()}
        if sample.part == 0 and len(keys) == sum(not field.is_target for field in samples.fields.values()):
            found.places.append(sample.place)
            found.keys.append(keys)
            for name, field in samples.variants[sample.origin].items():
                if name in keys and isinstance(field, HasThumbnail):
                    pictures.setdefault(keys[name], partial(field.thumbnail, sample, 2 * _SIDE))

    def shrink(key: int) -> None:
        with suppress(BadSample):
            if (picture := pictures[key]()) is None:
                return
            small = resize(picture, (_SIDE, _SIDE))
            if small.std((0, 1)).max() > 4:  # Blank pictures are all alike.
                found.thumbnails[key] = small.reshape(-1).astype(np.int16)

    is_threadsafe = all(field.threadsafe for field in samples.fields.values() if isinstance(field, HasThumbnail))
    with ThreadPoolExecutor(max(1, workers) if is_threadsafe else 1) as pool:
        list(pool.map(shrink, list(pictures)[: None if full else PICTURES]))
    return found


def _same_pictures(train: Contents, other: Contents) -> dict[int, int]:
    """Maps the other split's images to those of the training split that look the same."""
    keys = sorted(train.thumbnails, key=lambda key: (train.thumbnails[key].mean(), key))
    if not keys:
        return {}
    table = np.stack([train.thumbnails[key] for key in keys])
    means, same = table.mean(1), {}
    for key, thumbnail in other.thumbnails.items():
        start, end = np.searchsorted(means, [thumbnail.mean() - 1, thumbnail.mean() + 1])
        gaps = np.abs(table[start:end] - thumbnail)
        alike = np.flatnonzero((gaps.mean(1) < _MEAN_DIFFERENCE) & (gaps.max(1, initial=0) < _LARGEST_DIFFERENCE))
        if len(alike) and key not in train.thumbnails:
            same[key] = keys[start + alike[0]]
    return same


def compare(
    train: Contents, other: Contents, split: str, media: list[str], earlier: str = "train"
) -> Iterator[Finding]:
    """`earlier` names the first split, which shapes the model: train, or val, which chooses it."""
    same = _same_pictures(train, other)
    whole = {tuple(keys.values()): place for place, keys in zip(train.places, train.keys, strict=True)}
    files = {keys[name]: place for place, keys in zip(train.places, train.keys, strict=True) for name in media}
    repeated, shared = [], []
    for place, row_keys in zip(other.places, other.keys, strict=True):
        keys = {name: same.get(key, key) for name, key in row_keys.items()}
        if twin := whole.get(tuple(keys.values())):
            repeated.append((place, twin))
        elif twin := next((files[keys[name]] for name in media if keys[name] in files), None):
            shared.append((place, twin))
    if repeated:
        message = f"this {split} row has the same input as {repeated[0][1]} in {earlier}, so its score says little."
        yield Finding(
            "split-overlap", "warning", message, "remove such rows from one side.", *repeated[0][0], len(repeated)
        )
    if shared:
        message = f"this {split} row shares its picture or clip with {shared[0][1]} in train, but not the rest."
        fix = "if the model must work on new pictures, split by picture."
        yield Finding("split-shares-media", "info", message, fix, *shared[0][0], len(shared))
