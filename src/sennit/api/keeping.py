"""Columns of the input that are repeated in the results."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from typing import Any

from PIL import Image

from sennit.data.columns import Record, advice, find, has_column
from sennit.data.io.media import Media
from sennit.errors import BadSample, Place, SennitError, quote

ALL = "*"
_RESERVED = re.compile(r"error|line|proba|explanation|(.*_)?(probability_.*|top\d+_(label|probability))")
"""What any result may hold, and the columns that a table makes of it."""


class Keeper:
    """A column that has the name of one of the `taken` keys is kept as `input_NAME`, so that both can be read."""

    def __init__(self, columns: str | Sequence[str] | None, taken: Collection[str]) -> None:
        self.columns = [columns] if isinstance(columns, str) else list(columns or ())
        self._taken = taken

    def require_in(self, columns: list[str], source_name: str) -> None:
        for column in self.columns:
            if columns and column != ALL and not has_column(column, columns):
                message = f"has no column {quote(column)} to keep."
                raise SennitError("column-missing", message, advice(column, columns), Place(source_name))

    def kept(self, record: Record, result: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what `result` does not hold yet. A column that this row lacks is None."""
        values: dict[str, object] = {}
        for column in self.columns:
            if column == ALL:
                values |= {str(name): value for name, value in record.items()}
                continue
            values[column] = None
            with suppress(BadSample):
                values[column] = find(record, column)
        kept = {}
        for name, value in values.items():
            plain = json_ready(value)
            if name in self._taken or _RESERVED.fullmatch(name) or json_ready(result.get(name, plain)) != plain:
                name = f"input_{name}"
                while name in values:
                    name = f"input_{name}"
            kept[name] = plain
        return kept


def json_ready(value: object) -> Any:
    """Returns a cell as strict JSON takes it. NaN, and a picture or a file that the cell holds itself, are None."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_ready, value))
    if isinstance(value, bytes | bytearray | memoryview | Image.Image):
        return None
    if isinstance(value, Media):
        return str(value) if value.data is None else None
    if isinstance(value, date | time):
        return value.isoformat()
    return json_ready(value.tolist()) if hasattr(value, "tolist") else str(value)
