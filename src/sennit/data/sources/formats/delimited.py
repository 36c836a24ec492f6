"""CSV and TSV. Cells stay text, and no line is swallowed by a stray quote."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Annotated

from pydantic import BeforeValidator, Field

from sennit.data.io import text as text_io
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats import decoding, headers
from sennit.data.sources.table import Guess, Row
from sennit.errors import BadSample, Finding, quote
from sennit.files import display

_DELIMITERS = ",\t;|"
_SNIFFED_LINES = 200
_MOST_LINES_IN_A_ROW = 100_000


def _spelled_tab(text: str) -> str:
    return "\t" if text in ("\\t", "tab") else text


class DelimitedSource(FileSource):
    class Settings(decoding.TextSettings, headers.HeaderSettings):
        delimiter: Annotated[str, Field(min_length=1, max_length=1), BeforeValidator(_spelled_tab)] | None = None
        """Told from the content unless stated."""
        quotes: bool = True
        """False reads `"` as any other character."""

    settings: Settings

    def accepts(self, file: str) -> bool:
        return bool(re.search(r"\.(csv|tsv|tab)(\.gz)?$", file, re.IGNORECASE))

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        csv.field_size_limit(max(csv.field_size_limit(), text_io.MAX_LINE))
        with decoding.open_text(file, self.settings.encoding) as (text, findings):
            lines = text_io.lines(text, file)
            head = list(islice(lines, _SNIFFED_LINES))
            delimiter = self.settings.delimiter
            if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0][1])):  # Excel's way to name it.
                delimiter, head = delimiter or declared[1], head[1:]
            sample = [line for _, line in head]
            if not delimiter:
                usual = "\t" if self.settings.type == "tsv" else ","
                delimiter = sniff(sample, usual)[0]
                delimiter = "\t" if _is_one_column(sample, delimiter) else delimiter
                yield Guess("delimiter", None if delimiter == usual else delimiter)
            splitter = _Splitter(chain(head, lines), delimiter, sample, self.settings.quotes, display(file))
            yield from headers.records(splitter.rows(), self.settings, display(file))
            yield from (*findings, *splitter.findings)


def sniff(lines: list[str], preferred: str = ",") -> tuple[str, int, float]:
    """Returns the likeliest delimiter, the usual number of cells under it, and the share of rows with as many."""
    best = (preferred, 1, 0.0)
    for delimiter in dict.fromkeys(preferred + _DELIMITERS):
        width, share = _usual_width(lines, delimiter)
        tie_won = share == best[2] and (delimiter == "\t" or width > best[1])
        if width > 1 and (share > best[2] or (tie_won and best[0] != "\t")):
            best = (delimiter, width, share)
    return best if best[2] >= 0.5 or preferred not in "".join(lines[:1]) else (preferred, *best[1:])


def is_prose(lines: list[str], delimiter: str) -> bool:
    """Tells whether the delimiter is punctuation: a space follows each, and the first line is no list of names."""
    text = "".join(lines)
    is_spaced = 0 < text.count(delimiter) <= 1.1 * text.count(f"{delimiter} ")
    are_names = all(re.fullmatch(r'"[^"]*"|\S*[^\s.!?]', cell.strip()) for cell in lines[0].split(delimiter))
    return delimiter in ",;" and is_spaced and not (are_names and delimiter in lines[0])


def _is_one_column(lines: list[str], delimiter: str) -> bool:
    """Tells whether one name stands above sentences with commas in them, rather than a title above a table."""
    filled = [line for line in lines if line.strip()]
    unquoted = [line for line in filled[1:] if delimiter in line and not line.startswith('"')]
    is_name = bool(filled) and delimiter not in filled[0] and len(filled[0].split()) <= 2
    return is_name and bool(unquoted) and is_prose(unquoted, delimiter)


def _usual_width(lines: list[str], delimiter: str) -> tuple[int, float]:
    lines = [line.replace("\0", "") for line in lines]
    options = [[line.count(delimiter) + 1 for line in lines if line.strip()]]
    with suppress(csv.Error):
        options.insert(0, [len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if row])
    usual = [(*Counter(widths).most_common(1)[0], len(widths)) for widths in options if widths]
    # Read without quotes only where that explains more rows, as it does when a quote is never closed.
    width, count, total = max(usual, key=lambda found: found[1] * found[1] / found[2], default=(1, 0, 1))
    return width, count / total


class _Splitter:
    def __init__(
        self, lines: Iterator[tuple[int, str]], delimiter: str, sample: list[str], quotes: bool, file: str
    ) -> None:
        self._lines, self._delimiter, self._quotes, self._file = lines, delimiter, quotes, file
        self._returned: deque[tuple[int, str]] = deque()
        self._width = _usual_width(sample, delimiter)[0]
        first = next((line for line in sample if line.count(delimiter) + 1 >= max(self._width, 2)), "")
        self._spaced = 0 < first.count(f"{delimiter} ") == first.count(delimiter)
        self.findings: list[Finding] = []

    def _next(self) -> tuple[int, str] | None:
        return self._returned.popleft() if self._returned else next(self._lines, None)

    def rows(self) -> Iterator[headers.Cells]:
        while numbered := self._next():
            number, line = numbered
            if self._quotes and '"' in line:
                yield number, self._quoted(number, line)
            else:
                yield number, text_io.undecoded(line) or self._plain(line)

    def _plain(self, line: str) -> list[str]:
        cells = line.rstrip("\r\n").split(self._delimiter)
        return [cell.lstrip(" ") for cell in cells] if self._spaced else cells

    def _quoted(self, number: int, line: str) -> list[str] | BadSample:
        later: list[tuple[int, str]] = []

        def feed() -> Iterator[str]:
            yield line
            while len(later) < _MOST_LINES_IN_A_ROW and (numbered := self._next()):
                later.append(numbered)
                yield numbered[1]

        try:
            cells = next(csv.reader(feed(), delimiter=self._delimiter, strict=True, skipinitialspace=self._spaced))
        except csv.Error:
            cells = None
        spanned = [line, *(text for _, text in later)]
        if cells is not None and not (later and self._swallows_rows(number, cells, spanned)):
            return text_io.undecoded("".join(spanned)) or cells
        self._returned.extendleft(reversed(later))
        plain = self._plain(line)
        if len(plain) != self._width:
            message = f"a quote is not closed, or not doubled inside a quoted cell: {quote(line.strip())}."
            return BadSample("row-quote", message, 'write a quote inside a quoted cell as "".')
        if self._delimiter != "\t" and not self.findings:
            message = "a quote here does not enclose a cell, and is read as text."
            self.findings.append(Finding("stray-quote", "warning", message, "check the row.", self._file, number))
        return text_io.undecoded(line) or plain

    def _swallows_rows(self, number: int, cells: list[str], spanned: list[str]) -> bool:
        """Tells whether lines that two quotes enclose are rows of their own, rather than one cell."""
        if self._width == 1 or any(len(self._plain(line)) != self._width for line in spanned if line.strip()):
            return False
        if self._delimiter == "\t" or len(cells) != self._width:
            return True
        if len(spanned) > 2 and not self.findings:
            message = f"quotes make one row of {len(spanned)} lines, though each would be a whole row by itself."
            fix = "if they are rows, set the source's `quotes: false`."
            self.findings.append(Finding("stray-quote", "warning", message, fix, self._file, number))
        return False
