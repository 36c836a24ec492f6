"""Tells a table's ids, numbers, categories, dates and texts apart, and a quantity from a class."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from sennit.config.settings import as_list
from sennit.data.cells import parse_number, readings
from sennit.data.columns import Record, as_text
from sennit.data.fields.tabular.base import is_blank
from sennit.data.fields.tabular.date import fitting_formats
from sennit.data.fields.tabular.notation import marks_of, without_unit
from sennit.data.sources.files import MEDIA
from sennit.data.sources.listing import extension
from sennit.errors import BadSample, Place, listing, quote, warn
from sennit.scaffold.columns import Columns, words_in

Kind = Literal["number", "category", "date", "text", "id", "constant", "leak", "other"]

_ID_WORDS = {
    "id",
    "ids",
    "uid",
    "uuid",
    "guid",
    "qid",
    "sku",
    "key",
    "idx",
    "index",
    "identifier",
    "asin",
    "isbn",
    "ean",
}
_CODE_WORDS = re.compile(
    r"zip|zipcode|postcode|postal|postalcode|plz|code|type|class|category|cat|label|group|region|state|district|county"
    r"|city|country|store|shop|brand|breed|colou?r|gender|status|cluster"
)
_COUNT_WORDS = {"count", "num", "n", "size", "price", "total", "score", "rate", "age", "area", "amount", "mean", "avg"}
_ROW_NUMBERS = re.compile(r"column_1|unnamed: 0|level_0|__index_level_0__")
_WITH_UNIT = re.compile(r"([A-Z]{3}) [-\d.,' ]+|[-\d.,' ]*\d ?([^\W\d_]{1,6}(?:/[^\W\d_]{1,3})?[2²³]?)")
_MOST_BLANK_WORDS = 5
_FEWEST_ROWS, _MOST_CLASSES_BY_NUMBER, _ROWS_FOR_A_DATE_FORMAT = 10, 10, 50_000


def _words(column: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())


def _names_a_code(column: str) -> bool:
    words = _words(column)
    return any(map(_CODE_WORDS.fullmatch, words)) and _COUNT_WORDS.isdisjoint(words)


class Numbers(NamedTuple):
    values: np.ndarray
    """For each sampled row, with NaN where it has none."""
    unit: str | None
    blanks: list[str]
    """The words that stand among the numbers."""
    is_ambiguous: bool


def read_numbers(columns: Columns, column: str) -> Numbers | None:
    """Reads a column whose cells are mostly numbers, perhaps with one unit, and otherwise a few words."""
    cells = [row.get(column) for row in columns.rows]
    if any(isinstance(cell, list | dict | bytes | bool) for cell in cells):
        return None
    filled = {at: cell for at, cell in enumerate(cells) if not is_blank(cell)}
    found = (_WITH_UNIT.fullmatch(cell.strip()) for cell in filled.values() if isinstance(cell, str))
    units = Counter(parts[1] or parts[2] for parts in found if parts)
    unit = next((name for name, count in units.items() if 2 * count > len(filled)), None)
    stated = columns.source.notation.decimal
    likely = set([mark for mark in marks_of(columns.source, column) if mark][:1])
    values, words, is_ambiguous = np.full(len(cells), np.nan), list[str](), False
    for at, cell in filled.items():
        bare = without_unit(cell, as_list(unit)) if isinstance(cell, str) else cell
        try:
            values[at] = parse_number(bare, column, stated, likely.copy)
        except BadSample as bad:
            if bad.findings[0].code == "number-ambiguous":
                values[at], is_ambiguous = readings(str(bare))["."], True
            else:
                words.append(as_text(cell))
    values[np.isinf(values)] = np.nan
    blanks = sorted({word for word in words if not re.search(r"\d", word)})
    others = sum(word not in blanks for word in words)
    has_few_words = len(blanks) <= _MOST_BLANK_WORDS and len(set(values[~np.isnan(values)])) > 5 * len(blanks)
    if len(words) > 0.4 * len(filled) or others > max(1, 0.05 * len(filled)) or not has_few_words:
        return None
    return Numbers(values, unit, blanks, is_ambiguous)


def numbers_in(columns: Columns, column: str) -> np.ndarray | None:
    found = read_numbers(columns, column)
    return found.values if found else None


def number_settings(columns: Columns, names: list[str]) -> dict[str, list[str]]:
    """Returns the `units` and `blanks` that a field needs for these columns, and says what it takes for granted."""
    settings: dict[str, list[str]] = {"units": [], "blanks": []}
    place = Place(columns.source.name)
    for column in names:
        if found := read_numbers(columns, column):
            settings["units"] += as_list(found.unit)
            settings["blanks"] += found.blanks
            if found.blanks:
                message = f"column {quote(column)} has {listing(found.blanks)} among its numbers, which count as blank."
                warn("cell-type", message, "if they mean more than that, write a number for them.", place)
            if _ends_in_total(columns, column, found):
                message = f"the last row's {quote(column)} is the sum of those above it, as in a row of totals."
                fix = "if it is one, remove it: it would be learned from as a row like any other."
                warn("row-total", message, fix, columns.source.place(len(columns.source) - 1))
            if found.is_ambiguous:
                message = f"column {quote(column)} has cells such as 1,234, whose comma may be a decimal mark or not."
                warn("number-ambiguous", message, "run `init` again with source.decimal=. or source.decimal=,", place)
    return {key: list(dict.fromkeys(values)) for key, values in settings.items() if values}


def _ends_in_total(columns: Columns, column: str, found: Numbers) -> bool:
    source = columns.source

    def value(row: Record) -> float:
        with suppress(BadSample):
            cell = row.get(column)
            bare = without_unit(cell, as_list(found.unit)) if isinstance(cell, str) else cell
            return 0.0 if is_blank(cell) else source.number_in(bare, column)
        return 0.0

    with suppress(BadSample):
        last = value(source[len(source) - 1])
        if len(source) >= _FEWEST_ROWS and last > 3 * np.nanmean(np.abs(found.values)):
            return math.isclose(sum(value(row) for _, row in source.readable()), 2 * last, rel_tol=1e-4)
    return False


def is_quantity(columns: Columns, column: str) -> bool:
    """Tells whether a target is to be regressed. Few whole numbers are classes, and so are many that count from 0."""
    numbers = numbers_in(columns, column)
    if numbers is None or column in columns.source.notation.class_names:
        return False
    distinct = np.unique(numbers[~np.isnan(numbers)])
    if (distinct % 1).any():
        return len(distinct) > 3
    if len(distinct) <= _MOST_CLASSES_BY_NUMBER:
        return False
    counts_classes = distinct[0] <= 20 and distinct[-1] <= 4 * len(distinct)
    if _words(column) in (["label"], ["labels"], ["target"], ["y"]):
        return not counts_classes
    return not (_names_a_code(column) or not _ID_WORDS.isdisjoint(_words(column)))


@dataclass
class Table:
    """Holds the columns that nothing else has claimed, by kind."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    date_formats: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, columns: Columns, taken: Sequence[str]) -> "Table":
        table = cls()
        for column in columns.names:
            if column not in taken:
                table.kinds[column] = table._kind(columns, column)
        return table

    def having(self, *kinds: Kind) -> list[str]:
        return [column for column, kind in self.kinds.items() if kind in kinds]

    def _kind(self, columns: Columns, column: str) -> Kind:
        cells = [cell for cell in columns.values(column) if as_text(cell)]
        if not all(isinstance(cell, str | int | float) or hasattr(cell, "isoformat") for cell in cells):
            return "other"
        texts = list(map(as_text, cells))
        distinct, words = len(set(texts)), _words(column)
        if distinct + (0 < len(cells) < len(columns.rows)) < 2:
            return "constant"
        repeats = distinct <= max(2, len(texts) / 3)
        is_named_id = bool(words) and (words[-1] in _ID_WORDS or words[0] in ("id", "uuid"))
        if (is_named_id and not repeats) or _ROW_NUMBERS.fullmatch(column.lower()):
            return "id"
        if (numbers := numbers_in(columns, column)) is not None:
            return _kind_of_numbers(numbers[~np.isnan(numbers)], texts, is_named_id or _names_a_code(column), columns)
        if formats := fitting_formats(cell for cell in cells if not is_blank(cell)):
            self.date_formats[column] = _date_format(columns, column, formats)
            return "date"
        if 2 * sum("://" in text[:12] or extension(text[-12:]) in MEDIA for text in texts) > len(texts):
            return "other"
        mean_words = sum(map(words_in, texts)) / len(texts)
        if (repeats and mean_words < 6) or (_names_a_code(column) and mean_words < 2.5):
            return "category"
        looks_like_a_key = mean_words < 1.5 and 2 * sum(bool(re.search(r"[\d@]", text)) for text in texts) > len(texts)
        if looks_like_a_key:
            return "id" if distinct > 0.9 * len(texts) else "category"
        return "text"


def _kind_of_numbers(numbers: np.ndarray, texts: list[str], is_named_a_code: bool, columns: Columns) -> Kind:
    if (numbers % 1).any() or len(numbers) < _FEWEST_ROWS:
        return "number"
    distinct = np.unique(numbers)
    is_unique, has_one_length = len(distinct) == len(numbers), len(set(map(len, texts))) == 1
    if len(distinct) > 2 and (is_named_a_code or any(re.fullmatch(r"0\d+", text) for text in texts)):
        return "id" if is_unique and not is_named_a_code else "category"
    counts_rows = len(numbers) == len(columns.rows) and len(set(numbers - columns.row_numbers)) == 1
    if is_unique and (counts_rows or (has_one_length and distinct[0] >= 1e11)):
        return "id"
    # A measurement of five digits seldom comes twice, unless it is rounded.
    is_code = has_one_length and distinct[0] >= 1e4 and len(distinct) <= len(numbers) / 3 and (distinct % 5).any()
    return "category" if is_code and len(distinct) > 2 else "number"


def _date_format(columns: Columns, column: str, formats: list[str | None]) -> str | None:
    """Where day and month could be either way round, more rows may tell."""
    if len(formats) > 1:
        cells = (row.get(column) for _, row in islice(columns.source.readable(), _ROWS_FOR_A_DATE_FORMAT))
        formats = fitting_formats(dict.fromkeys(cell for cell in cells if not is_blank(cell))) or formats
    if len({str(found).replace("%B", "%b") for found in formats}) > 1:
        message = f"column {quote(column)} holds dates that fit {listing(formats)} alike, and is read as the first."
        warn("date-ambiguous", message, "if that is wrong, correct the field's `format`.", Place(columns.source.name))
    return formats[0]
