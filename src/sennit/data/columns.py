"""Finding a value in a record by the name that a user wrote, and comparing values as people mean them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from sennit.errors import BadSample, closest, listing, quote

Record = Mapping[str, Any]

_WHOLE_NUMBER = re.compile(r"([-+]?\d+)\.0*")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")


@lru_cache(maxsize=4096)
def _loose(name: str) -> str:
    return re.sub(r"[\s_\-]+", "", comparable(name))


def match(column: str, names: Iterable[str]) -> str | None:
    """Returns the one name that is `column`, were it not for case, spaces and underscores."""
    names = list(names)
    if column in names:
        return column
    alike = [name for name in names if _loose(str(name)) == _loose(column)]
    return alike[0] if len(alike) == 1 else None


def has_column(column: str, names: Iterable[str]) -> bool:
    names = list(names)
    return any(match(column[: dot.start()], names) is not None for dot in re.finditer(r"\.|$", column))


def find(record: Any, column: str) -> Any:
    """Returns a column's value. `a.b` goes into a mapping or over a list of mappings, and `a.0` into a list."""
    if isinstance(record, Mapping):
        if (name := match(column, record)) is not None:
            return record[name]
        for dot in re.finditer(r"\.", column):
            if (name := match(column[: dot.start()], record)) is not None:
                return find(record[name], column[dot.end() :])
    elif isinstance(record, list | tuple):
        first, _, rest = column.partition(".")
        if not first.isdigit():
            return [find(item, column) for item in record]
        if int(first) < len(record):
            return find(record[int(first)], rest) if rest else record[int(first)]
    names = list(map(str, record)) if isinstance(record, Mapping) else []
    raise BadSample("column-missing", f"the row has no {quote(column)}.", advice(column, names))


def advice(column: str, names: list[str]) -> str:
    if near := closest(column, names):
        return f'did you mean "{near}"?'
    return f"name one of its columns: {listing(names, 20)}." if names else "add the value, or remove the row."


def as_text(value: Any) -> str:
    """Returns a label, key or id as text, without the marks of its spelling: outer spaces, and the `.0` of `1.0`."""
    if hasattr(value, "item") and getattr(value, "ndim", 0) == 0:
        value = value.item()
    if value is None or value != value:
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFC", text))
    text = " ".join(text.split())
    whole = "." in text and _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def comparable(value: Any) -> str:
    """Returns a text that is the same for all spellings of one label."""
    text = as_text(value)
    return text.lower() if text.isascii() else as_text(unicodedata.normalize("NFKC", text)).casefold()


class Template:
    """Fills a record's columns into a path, such as `images/{id}.jpg` or `{image_id:012d}.jpg`."""

    _SLOT = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns = [slot[1] for slot in self._SLOT.finditer(text)]

    def fill(self, record: Record) -> str:
        return self._SLOT.sub(lambda slot: _formatted(record, slot[1], slot[2]), self.text)


def _formatted(record: Record, column: str, style: str | None) -> str:
    value = record[column] if column in record else find(record, column)
    text = value.strip() if isinstance(value, str) and not style else as_text(value)
    if not text:
        raise BadSample("cell-empty", f"column {quote(column)} is empty.", "fill it in, or remove the row.")
    try:
        return format(int(text) if style[-1].isdigit() or style[-1] == "d" else text, style) if style else text
    except ValueError as error:
        message = f"column {quote(column)} is {quote(value)}, which does not fit the format {quote(style)}."
        raise BadSample("cell-type", message, "correct the row, or the field's `path`.") from error
