"""Signs that the labels of a training split are not the classes that they are read as."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from sennit.data.cells import readings
from sennit.errors import listing, quote

_FEWEST_SCORES = 4
_MANY_NUMBERS = 50


class Doubt(NamedTuple):
    code: str
    message: str
    """It follows the column's name."""
    fix: str
    label: str
    """The one whose first row is the finding's place."""


def doubt_about(counts: Mapping[str, int], key: str) -> Doubt | None:
    """`counts` has the rows of each label, and `key` is the field's place in the config."""
    return _combined(list(counts), key) or _scores(counts, key)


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
    fix = f"group the scores into a few classes. If they are classes, list them in {key}.names."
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
        # Paths such as "Men|Shoes" share their parts too, but no part stands alone.
        stands_alone = any(part in parts for label in combined for part in parts[label])
        is_decimal = separator == "," and all(readings(label) for label in labels)
        is_phrase = separator == " " and len(labels) < 1.5 * len(uses)
        if is_vector or (stands_alone and not is_decimal and not is_phrase):
            message = f"holds {listing(combined, 3)}, and each of these is read as one class."
            fix = f"if a cell lists several labels, set {key}.separator: {quote(separator)}. If not, state its `names`."
            return Doubt("label-combined", message, fix, combined[0])
    return None
