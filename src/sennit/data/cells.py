"""Numbers and lists as people and their programs write them into a cell of text."""

import ast
import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, Literal

from sennit.errors import BadSample, quote

DecimalMark = Literal[".", ","]

_LONGEST_NUMBER = 400
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SIGNED = re.compile(r"([-+]?) ?([\d.,' ]*\d[.,]?)([eE][-+]?\d+)?")
_MINUS_AFTER = re.compile(r"\d[.,]\d+-$")
"""As SAP and bank statements write it. "65-" may be an open range, and "12,-" is a whole price."""
_OTHER_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'", "\u066b": ".", "\u066c": " "})


def _digits(decimal: str, thousands: str) -> re.Pattern[str]:
    """Matches groups of three under one separator, or India's groups of two before the last three."""
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{thousands}' ])(?:(?:\d{{3}}(?P=gap))*|(?:\d\d(?P=gap))+)\d{{3}}"
    return re.compile(rf"(?P<whole>{grouped}|\d*)(?:[{decimal}](?P<fraction>\d*))?")


_DIGITS: dict[DecimalMark, re.Pattern[str]] = {".": _digits(".", ","), ",": _digits(",", ".")}

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_SCALAR = re.compile(rf"\b(?:np|numpy)\.\w+\(({_QUOTED}|[^()]*)\)")
_ITEM = re.compile(rf"""\s*({_QUOTED}|[^\s,'"\[\](){{}}]+)\s*,?""")
_ENCLOSED = re.compile(r"\[[^\[\]]*\]|\{[^{}:]*\}|\([^()]*\)")
_BARE_WORDS = re.compile(r"""[^,'"\[\]]+(,[^,'"\[\]]+)+""")


def readings(text: str) -> dict[DecimalMark, float]:
    """Returns the number that a text is under each decimal mark. "1,234" has two readings, and "12,50" one."""
    if len(text) > _LONGEST_NUMBER:
        return {}
    text = unicodedata.normalize("NFKC", text).translate(_OTHER_SIGNS)
    text = "".join(character for character in text if unicodedata.category(character) != "Sc").strip()
    if text.startswith("(") and text.endswith(")"):  # An accountant's minus.
        text = f"-{text[1:-1].strip()}"
    elif _MINUS_AFTER.search(text):
        text = f"-{text[:-1].strip()}"
    signed = _SIGNED.fullmatch(text)
    if not signed:
        return {}
    sign, digits, exponent = signed.groups("")
    found = {}
    for mark, pattern in _DIGITS.items():
        if parts := pattern.fullmatch(digits):
            whole = re.sub(r"\D", "", parts["whole"])
            found[mark] = float(f"{sign}{whole or 0}.{parts['fraction'] or 0}{exponent}")
    return found


def decimal_marks(values: Iterable[object]) -> set[DecimalMark]:
    """Returns the marks that some cells prove to be in use, as "12,50" proves the comma."""
    marks: set[DecimalMark] = set()
    for value in values:
        if isinstance(value, str) and len(found := readings(value)) == 1:
            marks.update(found)
    return marks


def parse_number(
    value: Any, column: str, stated: DecimalMark | None = None, proven: Callable[[], set[DecimalMark]] = set
) -> float:
    """Returns a cell's number. Raises BadSample if it holds none, or if it could be either of two.

    `stated` is the source's `decimal`. `proven` gives the marks that the rest of the column uses, and is asked only
    where the cell alone leaves a choice. With no sign of a decimal comma, a point is a decimal point.
    """
    if not isinstance(value, str):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            raise _no_number(value, column) from None
    is_plain = len(value) <= _LONGEST_NUMBER and _PLAIN.fullmatch(value)
    if is_plain and ("." not in value or stated == "." or (not stated and value[-4:-3] != ".")):
        return float(value)
    found = readings(value)
    if stated and stated in found:
        return found[stated]
    if stated or not found:
        raise _no_number(value, column, stated if found else None)
    if len(set(found.values())) == 1:
        return next(iter(found.values()))
    marks = proven() or ({"."} if "." in value else set())
    if len(marks) == 1:
        return found[next(iter(marks))]
    message = f"column {quote(column)} is {quote(value)}, which may be {found['.']:g} or {found[',']:g}."
    raise BadSample("number-ambiguous", message, 'set the source\'s `decimal` to "." or ",".')


def _no_number(value: Any, column: str, stated: DecimalMark | None = None) -> BadSample:
    under = f' where `decimal` is "{stated}"' if stated else ""
    message = f"column {quote(column)} is {quote(value)}, which is no number{under}."
    return BadSample("cell-type", message, "correct the row.")


def parse_list(text: str) -> list[str] | None:
    """Returns the items of a flat list as JSON, Python, NumPy or Spark print it, or None for any other text."""
    text = text.strip()
    if text == "set()":  # Python has no brackets for an empty set.
        return []
    brackets, inside = text[:1] + text[-1:], text[1:-1].strip()
    if brackets not in ("[]", "()", "{}"):
        return None
    if not inside:
        return [] if brackets == "[]" else None
    inside = _NUMPY_SCALAR.sub(r"\1", inside)
    items, position = [], 0
    while item := _ITEM.match(inside, position):
        items.append(item[1])
        position = item.end()
    if position == len(inside):
        if all(item[0] in "'\"" for item in items):
            return [_unquoted(item) for item in items]
        if brackets == "[]" and all(item[0] in "'\"" or _is_literal(item) for item in items):
            return [_unquoted(item) if item[0] in "'\"" else item for item in items if item not in ("None", "null")]
    if brackets == "[]" and _BARE_WORDS.fullmatch(inside):
        return [item.strip() for item in inside.split(",")]
    return None


def _is_literal(item: str) -> bool:
    return bool(_PLAIN.fullmatch(item)) or item.lower() in ("true", "false", "none", "null", "nan")


def _unquoted(item: str) -> str:
    if "\\" not in item:
        return item[1:-1]
    try:
        return str(json.loads(item) if item[0] == '"' else ast.literal_eval(item))
    except (ValueError, SyntaxError):
        return item[1:-1]


def unbracketed(text: str, separator: str = ",") -> list[str] | None:
    """Returns the items of `[red]`, `{red,wool}` or `(red, wool)`, or None for a text that no brackets enclose.

    Alone, such a cell may be a name, as "[removed]" is. So this is for columns that are known to hold lists.
    """
    text = text.strip()
    if not _ENCLOSED.fullmatch(text) or (text[0] == "(" and separator not in text):
        return None
    return [item for part in text[1:-1].split(separator) if (item := part.strip().strip('"'))]


def listed_items(value: object) -> list[Any]:
    """Returns the items of a cell in a column that is known to hold lists."""
    is_text = isinstance(value, str) and parse_list(value) is None
    items = unbracketed(str(value)) if is_text else None
    return as_items(value) if items is None else items


def as_items(value: Any) -> list[Any]:
    """Returns what a cell lists: the items of a list, an array or a printed list, and otherwise the value alone."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str) and (items := parse_list(value)) is not None:
        return items
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
