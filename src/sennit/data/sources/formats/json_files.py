"""JSON Lines, and JSON documents that hold a list of rows."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from sennit.data.columns import find
from sennit.data.io import text as text_io
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats import decoding
from sennit.data.sources.formats.json_walk import Item, Walker, too_deep
from sennit.data.sources.table import Guess, Row
from sennit.errors import BadSample, Finding, Place, SennitError, listing, quote
from sennit.files import display

_decode = json.JSONDecoder().decode


def as_row(value: object, line: int, text: str) -> Row:
    bad = text_io.undecoded(text) or too_deep(text)
    if bad:
        return Row(bad, line)
    if isinstance(value, dict):
        return Row(value, line, text or None)
    if isinstance(value, str):
        return Row({"text": value}, line)
    fix = 'write each row as {"column": value, ...}.'
    return Row(BadSample("row-type", f"the row is {quote(value)}, not an object.", fix), line)


def repeated_keys(text: str, value: object, place: Place) -> Iterator[Finding]:
    """Yields a finding if an object in a row's JSON sets a key twice, since only the last value is kept."""
    if not isinstance(value, dict) or text.count('":') <= len(value) or too_deep(text):
        return
    repeated: list[str] = []

    def watch(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        if len(last) < len(pairs):
            repeated.extend(key for key, item in pairs if item != last[key])
        return last

    json.loads(text, object_pairs_hook=watch)
    if repeated:
        message = f"the row sets {quote(repeated[0])} more than once, and only the last value is read."
        yield Finding("key-repeated", "warning", message, "keep one, or write the values as a list.", *place)


def walk(file: str, encoding: str | None, findings: list[Finding | Guess]) -> Iterator[Item]:
    """Yields a document's items. What is noticed on the way is added to `findings`."""
    with decoding.open_text(file, encoding) as (text, noticed):
        findings += [found for found in noticed if found not in findings]
        yield from Walker(text, file).items()


class JsonLinesSource(FileSource):
    Settings = decoding.TextSettings
    settings: decoding.TextSettings

    def accepts(self, file: str) -> bool:
        return bool(re.search(r"\.(jsonl?|ndjson)(\.gz)?$", file, re.IGNORECASE))

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        return json_lines(file, self.settings.encoding)


def json_lines(file: str, encoding: str | None) -> Iterator[Row | Finding | Guess]:
    """Yields a row for each line of a JSON Lines file, with what is noticed on the way."""
    name = display(file)
    with decoding.open_text(file, encoding) as (text, findings):
        yield from findings
        for number, line in text_io.lines(text, file):
            if line := line.strip(" \t\r\n\ufeff\x1a").removesuffix(","):
                try:
                    value = _decode(line)
                except (ValueError, RecursionError) as error:
                    yield Row(too_deep(line) or _syntax(error, line), number)
                else:
                    yield as_row(value, number, line)
                    yield from repeated_keys(line, value, Place(name, number))


def _syntax(error: Exception, line: str) -> BadSample:
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        line = line[max(0, error.pos - 40) :]
    message = f"the line is not valid JSON: {cause[0].lower()}{cause[1:]}: {quote(line, 70)}."
    return BadSample("json-syntax", message, "write one whole JSON object on each line.")


class JsonSource(FileSource):
    class Settings(decoding.TextSettings):
        key: str | None = None
        """Where in a top-level object the rows are. Needed only if it holds several lists."""

    settings: Settings

    def accepts(self, file: str) -> bool:
        return bool(re.search(r"\.json(\.gz)?$", file, re.IGNORECASE))

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        findings: list[Finding | Guess] = []
        if not self.settings.key and (columns := _pandas_columns(walk(file, self.settings.encoding, findings))):
            for number, index in enumerate(next(iter(columns.values())), 1):
                record = {name: cells[index] for name, cells in columns.items()}
                text = json.dumps(record, ensure_ascii=False)
                yield as_row(record, number, text)
            yield from findings
            return
        key = self.settings.key or self._find_key(file)
        top, _, inner = (key or "").partition(".")
        count, name, ids = 0, display(file), set()
        for item in walk(file, self.settings.encoding, findings):
            if key is None or item.key == top:
                yield from repeated_keys(item.text, item.value, Place(name, item.line))
            if key is None and item.key is not None:
                if item.key in ids:
                    message = f"the key {quote(item.key)} stands here again. Each is read as a row."
                    yield Finding("key-repeated", "warning", message, "give each row its own key.", name, item.line)
                ids.add(item.key)
            if key is None:  # A list, or an object that holds each row under its id.
                row = item.value if item.key is None else {"key": item.key, **item.value}
                yield as_row(row, item.line, item.text if item.key is None else "")
            elif item.key == key and item.listed:
                count += 1
                yield as_row(item.value, item.line, item.text)
            elif item.key == top and not item.listed:
                for count, row in enumerate(_rows_inside(item.value, inner), 1):
                    yield as_row(row, count, "")
        if key and not count:
            fix = "set the source's `key` to the name of the list."
            raise SennitError("json-layout", f"has no rows under {quote(key)}.", fix, Place(display(file)))
        yield from findings

    def _find_key(self, file: str) -> str | None:
        lists: Counter[str] = Counter()
        objects = others = 0
        for item in walk(file, self.settings.encoding, []):
            if item.key is None:
                return None
            if item.listed and isinstance(item.value, dict):
                lists[item.key] += 1
            else:
                is_object = not item.listed and isinstance(item.value, dict)
                objects, others = objects + is_object, others + (not is_object)
        if len(lists) == 1:
            return next(iter(lists))
        if not lists and not others:
            return None
        held = f"several lists of rows: {listing(lists)}" if lists else "no list of rows"
        fix = "set the source's `key` to the name of the list, or save the rows as a list of objects."
        raise SennitError("json-layout", f"holds {held}.", fix, Place(display(file)))


def _pandas_columns(items: Iterator[Item]) -> dict[str, dict[str, Any]]:
    """Returns the columns of a document as `DataFrame.to_json()` writes it: `{"text": {"0": "a", "1": "b"}, ...}`.

    Returns none for any other document. One with more names than numbers is taken for rows under their ids.
    """
    columns: dict[str, dict[str, Any]] = {}
    for item in items:
        if item.key is None or item.listed or item.key.isdigit() or item.key in columns:
            return {}
        if not isinstance(item.value, dict) or len(item.value) <= len(columns) or too_deep(item.text):
            return {}
        first = next(iter(columns.values()), item.value)
        if item.value.keys() != first.keys() or not all(index.isdigit() for index in first):
            return {}
        columns[item.key] = item.value
    return columns


def _rows_inside(value: object, key: str) -> list[Any]:
    try:
        rows = find(value, key) if key else value
    except BadSample:
        return []
    if isinstance(rows, dict):
        return [{"key": name, **row} for name, row in rows.items() if isinstance(row, dict)]
    return rows if isinstance(rows, list) else []
