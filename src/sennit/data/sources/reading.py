"""Opens data for a user's own code, where no `check` follows to show what was noticed."""

from typing import Any

from sennit.data.sources import opening
from sennit.data.sources.base import Source
from sennit.errors import announce, grouped


def read(data: Any, **settings: Any) -> Any:
    """Returns the rows of a file, glob, folder, URL or Python object: `len(rows)`, and `rows[3]` as a dict.

    `settings` are a source's keys in a config, such as `type` and `where`. A stream can only be iterated.
    Whatever was guessed or passed over is logged, and is listed in `rows.findings`.
    """
    rows = opening.read(data, **settings)
    if isinstance(rows, Source) and rows is not data:
        for finding in grouped(rows.findings):
            announce(finding)
        rows.announced = tuple(rows.findings)
    return rows
