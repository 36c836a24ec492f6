"""The columns of scored rows, as their user wrote them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from sennit.data.io.embedded import embedded_kind
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.errors import BadSample, redacted
from sennit.metrics.base import Rows

Cells = dict[str, str]

_LONGEST, _MOST_COLUMNS = 2000, 60


def cells_of(samples: Samples, rows: Rows) -> Iterator[tuple[Sample, Cells]]:
    """Yields each row's sample with its texts and numbers. Media, and lists of objects such as chats, are left out."""
    for row in rows:
        (sample,), cells = samples.pick([row.id]), {}
        with suppress(BadSample):
            for column, value in list(sample.record.items())[:_MOST_COLUMNS]:
                if (text := _text(value)) is not None:
                    cells[redacted(str(column))] = redacted(text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…")
        yield sample, cells


def _text(value: object) -> str | None:
    if isinstance(value, str):
        return None if embedded_kind(value) else value
    if value is None or isinstance(value, int | float | np.number | np.bool_):
        return "" if value is None or value != value else str(value)
    if isinstance(value, list | tuple) and not any(isinstance(item, Mapping | list | float) for item in value):
        texts = list(map(_text, value))
        return None if None in texts else " | ".join(filter(None, texts))
    return None
