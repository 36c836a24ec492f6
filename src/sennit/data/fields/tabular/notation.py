"""Which decimal mark a table's column has, where a cell such as "1.246" or "19,079" cannot say."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import islice
from weakref import WeakKeyDictionary

from sennit.data.cells import DecimalMark, decimal_marks, readings
from sennit.data.columns import match
from sennit.data.sources.base import Source

_ROWS, _FEWEST_WITHOUT_A_SHORT_FRACTION = 2000, 30
_NUMBER = re.compile(r"\d[\d.,]*")
_found: WeakKeyDictionary[Source, dict[str, tuple[DecimalMark | None, DecimalMark | None]]] = WeakKeyDictionary()


def without_unit(text: str, units: Sequence[str]) -> str:
    text = text.strip()
    for unit in sorted([*units, "%"], key=len, reverse=True):
        if (rest := text.removesuffix(unit).removeprefix(unit)) != text:
            return rest.strip()
    return text


def marks_of(source: Source, column: str) -> tuple[DecimalMark | None, DecimalMark | None]:
    """Returns the mark that the column's own cells show, and the one that the rest of the table suggests."""
    if source not in _found:
        cells: dict[str, list[str]] = {}
        for _, record in islice(source.readable(), _ROWS):
            for name, cell in record.items():
                if isinstance(cell, str) and len(cell) < 40 and _NUMBER.search(cell):
                    cells.setdefault(name, []).append(cell)
        # Only a column that is all numbers is a witness for the others. "1,5" among words may be a list.
        witnesses = [texts for texts in cells.values() if all(map(readings, texts[:50]))]
        shown = {_own_mark(texts) for texts in witnesses} - {None}
        usual = shown.pop() if len(shown) == 1 else None
        _found[source] = {name: (_own_mark(texts), usual or _mark_of_money(texts)) for name, texts in cells.items()}
    return _found[source].get(match(column, _found[source]) or "", (None, None))


def _other(mark: str) -> DecimalMark:
    return "," if mark == "." else "."


def _own_mark(texts: list[str]) -> DecimalMark | None:
    numbers = [found[0].rstrip(".,") for text in texts if (found := _NUMBER.search(text))]
    if proven := decimal_marks(numbers):
        return proven.pop() if len(proven) == 1 else None
    # Beside 828, "1.246" is larger: three fixed decimals would give 828.000, and free ones would give some 1.25.
    marked = [number for number in numbers if number[-4:-3] in (".", ",")]
    has_hundreds = any(len(number) == 3 and number.isdigit() for number in numbers)
    is_fixed = len(marked) >= _FEWEST_WITHOUT_A_SHORT_FRACTION or any(number.endswith("0") for number in marked)
    separators = {number[-4] for number in marked}
    return _other(separators.pop()) if has_hundreds and is_fixed and len(separators) == 1 else None


def _mark_of_money(texts: list[str]) -> DecimalMark | None:
    """An amount of money does not have three decimals."""
    amounts = [text for text in texts if any(unicodedata.category(letter) == "Sc" for letter in text)]
    separators = {found[1] for text in amounts if (found := re.search(r"\d([.,])\d{3}(?!\d)", text))}
    return _other(separators.pop()) if len(separators) == 1 else None
