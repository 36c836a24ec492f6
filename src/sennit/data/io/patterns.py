"""The syntax of globs and brace lists. Nothing here looks at a disk."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from sennit.errors import Place, SennitError
from sennit.files import display

MAX_NAMES = 1_000_000
"""The most names that the braces of one pattern may stand for."""
_MAX_DEPTH = 20
_LIST = re.compile(r"\.\.|,")
_NUMBERS = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?")
_LETTERS = re.compile(r"[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d+)?")
_MOST_DIGITS = 255


@dataclass
class _Group:
    """Counts the names so far of a pair of braces: those of its finished items, and those of the item being read."""

    start: int
    finished: int = 0
    current: int = 1


def has_wildcards(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def has_braces(text: str) -> bool:
    return "{" in text and bool(_LIST.search(text, text.index("{")))


def expand_braces(prefix: str, pattern: str) -> Iterator[str]:
    """Yields `prefix` before each name that the braces of `pattern` stand for. Unpaired braces are plain text."""
    from braceexpand import braceexpand

    count = count_names(pattern)
    if count is None:
        return iter([prefix + pattern])
    if count > MAX_NAMES:
        raise SennitError(
            "limit-braces",
            f"its braces are over the limit of {MAX_NAMES:,} names, or of {_MAX_DEPTH} levels.",
            "correct the range, as in shard-{000..127}.tar, or use a glob such as shard-*.tar.",
            Place(display(prefix + pattern)),
        )
    return (prefix + name for name in braceexpand(pattern, escape=False))


def count_names(pattern: str) -> int | None:
    """Counts the names that the braces stand for, up to one past the limit. Returns None if they do not pair up."""
    too_many, groups = MAX_NAMES + 1, [_Group(0)]
    for mark in re.finditer(r"[{},]", pattern):
        group = groups[-1]
        if mark[0] == "{":
            if len(groups) > _MAX_DEPTH:
                return too_many
            groups.append(_Group(mark.end()))
        elif mark[0] == "," and len(groups) > 1:
            group.finished, group.current = group.finished + group.current, 1
        elif mark[0] == "}":
            if len(groups) == 1:
                return None
            groups.pop()
            names = _range_length(pattern[group.start : mark.start()]) or group.finished + group.current
            groups[-1].current = min(groups[-1].current * names, too_many)
    return groups[0].current if len(groups) == 1 else None


def _range_length(text: str) -> int | None:
    from braceexpand import braceexpand

    if numbers := _NUMBERS.fullmatch(text):
        if len(text) > 3 * _MOST_DIGITS:
            return MAX_NAMES + 1
        return abs(int(numbers[2]) - int(numbers[1])) // (int(numbers[3] or 1) or 1) + 1
    return len(list(braceexpand(f"{{{text}}}"))) if _LETTERS.fullmatch(text) else None
