"""Finds rows that have the same inputs and different labels, of which at most one can be right."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import xxhash

from sennit.data.fields import defaults, queries
from sennit.data.fields.base import Field
from sennit.data.fields.image.field import ImageField
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import BadSample
from sennit.hashing import digest


def _content(field: Field, sample: Sample) -> object:
    """A picture counts by its bytes, so that a copy under another name is the same."""
    if isinstance(field, ImageField):
        with suppress(BadSample):
            return [xxhash.xxh3_64_hexdigest(Media.of(value, sample.folder).read()) for value in field.values(sample)]
    return queries.identity(field, sample) or defaults.group(field, sample)


def input_key(fields: Sequence[Field], sample: Sample) -> str:
    return digest([_content(field, sample) for field in fields if not field.is_target])


def disagreements(keys: Sequence[object], labels: Sequence[object]) -> dict[int, int]:
    """Maps each row that has a twin with another label to the first such twin."""
    firsts: dict[object, dict[str, int]] = defaultdict(dict)
    for row, (key, label) in enumerate(zip(keys, labels, strict=True)):
        firsts[key].setdefault(str(label), row)
    twins = {}
    for row, (key, label) in enumerate(zip(keys, labels, strict=True)):
        twin = next((other for known, other in firsts[key].items() if known != str(label)), None)
        if twin is not None:
            twins[row] = twin
    return twins
