"""Goes through a JSON document item by item, so that a 10 GB list needs the memory of one row."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from sennit.data.io import text as text_io
from sennit.errors import BadSample, Place, SennitError
from sennit.files import display

MAX_DEPTH = 100
_BLOCK = 1 << 20
_SPACE = re.compile(r"[ \t\r\n]*")
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_decode = json.JSONDecoder().raw_decode


class Item(NamedTuple):
    key: str | None
    """The top-level key that it stands under."""
    value: Any
    line: int
    """In a file written on one line, the item's number in its list."""
    text: str
    listed: bool
    """Whether it is an item of a list, rather than the key's whole value."""


def too_deep(text: str) -> BadSample | None:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return None
    depth = 0
    for bracket in re.findall(r"[\[\]{}]", _STRING.sub("", text)):
        depth += 1 if bracket in "[{" else -1
        if depth > MAX_DEPTH:
            return BadSample("limit-depth", f"is nested deeper than the limit of {MAX_DEPTH} levels.", "flatten it.")
    return None


class Walker:
    def __init__(self, stream: IO[str], file: str) -> None:
        self._stream, self._file = stream, display(file)
        self._text = stream.read(_BLOCK)
        self._at = self._counted = 0
        self._line = 1
        self._has_lines = len(re.findall(r"[\r\n]+", self._text[:65536].strip())) > 1
        self._line_end = "\r" if "\n" not in self._text else "\n"

    def items(self) -> Iterator[Item]:
        if self._peek() == "[":
            yield from self._list(None)
        elif self._peek() not in ("{", ""):
            raise self._error("Other text stands before the opening [ or {")
        else:
            self._take("{")
            for _ in self._members("}"):
                key = str(self._value()[0])
                self._take(":")
                if self._peek() == "[":
                    yield from self._list(key)
                else:
                    line = self._current_line()
                    value, text = self._value()
                    yield Item(key, value, line, text, listed=False)
        if self._peek():
            raise self._error("more text follows the end of the document")

    def _list(self, key: str | None) -> Iterator[Item]:
        self._take("[")
        for count in self._members("]"):
            line = self._current_line() if self._has_lines else count
            value, text = self._value()
            yield Item(key, value, line, text, listed=True)

    def _members(self, closing: str) -> Iterator[int]:
        count = 0
        while self._peek() != closing:
            count += 1
            yield count
            if self._peek() != closing:
                self._take(",")
        self._at += 1

    def _value(self) -> tuple[Any, str]:
        self._peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
                if end < len(self._text) - 32 or not self._read_more():  # A number may go on in the next block.
                    text, self._at = self._text[self._at : end], end
                    return value, text
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._text) - 32 or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    self._at = error.pos
                    raise self._error(error.msg.removesuffix(" at").removesuffix(" starting")) from error
            except (RecursionError, ValueError) as error:
                bad = too_deep(self._text[self._at :])
                place = Place(self._file, self._current_line())
                raise (SennitError.of([bad.at(place)]) if bad else self._error(str(error))) from None

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, wanted: str) -> None:
        if self._peek() != wanted:
            raise self._error(f"Expecting '{wanted}'" if self._peek() else "the file ends too early")
        self._at += 1

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > text_io.MAX_LINE:
            raise text_io.too_long(Place(self._file, self._current_line()))
        more = self._stream.read(max(_BLOCK, held))
        if more:
            self._current_line()
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)

    def _current_line(self) -> int:
        self._line += self._text.count(self._line_end, self._counted, self._at)
        self._counted = self._at
        return self._line

    def _error(self, cause: str) -> SennitError:
        near = json.dumps(self._text[max(0, self._at - 30) : self._at + 10].strip(), ensure_ascii=False)
        return SennitError(
            "json-syntax",
            f"is not valid JSON: {cause[0].lower()}{cause[1:]}, near {near}.",
            "correct it there. If the file holds an object on each line, set the source's `type: jsonl`.",
            Place(self._file, self._current_line()),
        )
