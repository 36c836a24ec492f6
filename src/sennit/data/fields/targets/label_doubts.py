"""Signs that the labels of a training split are not the classes that they are read as."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from sennit.data.cells import readings, unbracketed
from sennit.errors import listing, quote

_FEWEST_SCORES = 4
_MANY_NUMBERS = 50
_PLACEHOLDER = re.compile(r"#(N/A|NV|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)|N/A|n/a|NaN|nan|NaT|NULL|null|<NA>|\\N")
"""What spreadsheets, pandas and databases write for a missing value."""
_AMONG_NUMBERS = ("na", "none", "-", "?", ".")
"""These are classes often enough, unless every other label is a number."""


class Doubt(NamedTuple):
    code: str
    message: str
    """It follows the column's name."""
    fix: str
    label: str
    """The one whose first row is the finding's place."""


def doubt_about(counts: Mapping[str, int], key: str) -> Doubt | None:
    """`counts` has the rows of each label, and `key` is the field's place in the config."""
    return _bracketed(list(counts), key) or _combined(list(counts), key) or _scores(counts, key)


def placeholders_among(labels: list[str]) -> list[str]:
    """Returns the labels that most likely stand for a missing value."""
    words = [label for label in labels if not readings(label)]
    found = [word for word in words if _PLACEHOLDER.fullmatch(word) or word.lower() in _AMONG_NUMBERS]
    is_numeric = len(found) == len(words) < len(labels)
    return found if is_numeric else [word for word in found if _PLACEHOLDER.fullmatch(word)]


def _bracketed(labels: list[str], key: str) -> Doubt | None:
    """Finds lists as PostgreSQL prints them, `{red,wool}`. Intervals such as "(0, 10)" are classes."""
    for label in labels:
        parts = unbracketed(label) or []
        if len(parts) > 1 and not any(map(readings, parts)):
            message = f"holds {quote(label)}, which is read as one class."
            fix = f"if a cell lists several labels, set {key}.multi: true. If not, state its `names`."
            return Doubt("label-combined", message, fix, label)
    return None


def _scores(counts: Mapping[str, int], key: str) -> Doubt | None:
    values = {label: min(found.values()) for label in counts if (found := readings(label))}
    if len(values) < max(_FEWEST_SCORES, 0.9 * len(counts)):
        return None
    fractions = [label for label, value in values.items() if not value.is_integer()]
    low, high = min(values.values()), max(values.values())
    # Whole numbers are mostly the numbers of classes. Prices and counts are many, far apart, and each of them rare.
    is_sparse = len(values) > _MANY_NUMBERS and high - low > 2 * len(values) and sum(counts.values()) < 5 * len(values)
    if not fractions and not is_sparse:
        return None
    message = (
        f"holds {len(values):,} numbers from {low:g} to {high:g}, which look like scores. Each is read as a class of "
        "its own, with no order among them."
    )
    fix = f"to predict the number, set task=regress. If they are classes, list them in {key}.names."
    return Doubt("label-scores", message, fix, (fractions or list(values))[0])


def _combined(labels: list[str], key: str) -> Doubt | None:
    for separator in "|;, ":
        parts = {label: [part.strip() for part in label.split(separator)] for label in labels}
        uses = Counter(part for listed in parts.values() for part in set(listed))
        combined = [
            label for label, listed in parts.items() if len(listed) > 1 and all(uses[part] > 1 for part in listed)
        ]
        if len(combined) < 2:
            continue
        is_vector = set(uses) <= {"0", "1"} and len(parts[combined[0]]) > 2
        # Paths such as "Men|Shoes" share parts too, but no part stands alone, or first in one and later in another.
        later_parts = {part for label in combined for part in parts[label][1:]}
        changes_place = separator != " " and any(parts[label][0] in later_parts for label in combined)
        stands_alone = changes_place or any(part in parts for label in combined for part in parts[label])
        is_decimal = separator == "," and all(readings(label) for label in labels)
        is_phrase = separator == " " and len(labels) < 1.5 * len(uses)
        if is_vector or (stands_alone and not is_decimal and not is_phrase):
            message = f"holds {listing(combined, 3)}, and each of these is read as one class."
            fix = f"if a cell lists several labels, set {key}.separator: {quote(separator)}. If not, state its `names`."
            return Doubt("label-combined", message, fix, combined[0])
    return None
