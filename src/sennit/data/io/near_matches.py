"""Why nothing is at a local path, and which file in that folder or a nearby one was probably meant.

A miss costs a few system calls, with one more for each large folder nearby.
"""

# A Path costs more than the system calls do, and raises for a name that is too long.
# ruff: noqa: PTH110, PTH112, PTH114, PTH115, PTH118, PTH120

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, product
from typing import NamedTuple

from sennit.data.io.similar_names import difference, similar_path, time_of_change
from sennit.errors import quote
from sennit.files import display

_MOST_SPELLINGS = 64
_MOST_NEARBY_FOLDERS = 32
_ENTRIES_IN_A_GLANCE = 500
_CONFIGS = (".yaml", ".yml", ".toml", ".git")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")


class Absence(NamedTuple):
    cause: str
    """What follows the path in a sentence, as in "is a folder, not a file"."""
    match: str | None = None
    """The path that was probably meant."""


class _Glance(NamedTuple):
    """Holds what a folder's first entries show."""

    subfolders: list[str]
    names: frozenset[str] | None
    """All of them, or None if there are more."""


def spellings(path: str) -> list[str]:
    """Lists the path, then the same with the accents of each part composed or, as macOS stores them, split."""
    if path.isascii():
        return [path]
    choices = []
    for part in re.split(r"([/\\])", path):
        choices.append(dict.fromkeys([part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part)]))
    return ["".join(parts) for parts in islice(product(*choices), _MOST_SPELLINGS)]


def on_disk(path: str) -> str | None:
    """Returns the spelling under which something is at the path, be it a broken link."""
    return next(filter(os.path.lexists, spellings(path)), None)


def explain(path: str, start: str = "") -> Absence:
    """Says why no file can be read at `path`. `start` is where relative paths begin, and is searched too."""
    existing, missing_parts = _split_at_missing(path)
    if os.path.islink(existing) and not os.path.exists(existing):
        link = f"a broken link to {quote(os.readlink(existing), 160)}"
        return Absence(f"does not exist: {display(existing)} is {link}" if missing_parts else f"is {link}")
    if not missing_parts:
        return Absence("is a folder, not a file" if os.path.isdir(existing) else "does not exist")
    if not os.path.isdir(existing):
        return Absence(f"does not exist: {display(existing)} is a file, not a folder")
    if match := similar_path(existing, missing_parts):
        how = difference(os.path.join(existing, *missing_parts), match)
        return Absence(f"does not exist, but {display(match)} does, {how}", match)
    folders, name = tuple(missing_parts[:-1]), missing_parts[-1]
    # The part that exists of another machine's path, such as /home, has nothing to do with the data.
    is_foreign = bool(folders) and not existing.startswith(start)
    for anchor in dict.fromkeys(map(os.path.abspath, [start if is_foreign else existing, start or existing])):
        for folder, names in _nearby_folders(anchor, folders, bool(start), time_of_change(anchor)).items():
            if (names is None or name in names) and os.access(moved := os.path.join(folder, name), os.F_OK):
                return Absence(f"does not exist, but {display(moved)} does, in another folder", moved)
    if folders:
        return Absence(f"does not exist: there is no folder {quote(folders[0])} in {display(existing)}")
    return Absence("does not exist")


def _split_at_missing(path: str) -> tuple[str, list[str]]:
    missing_parts: list[str] = []
    while not (existing := on_disk(path)):
        folder, name = os.path.split(path)
        if folder == path:
            return path or os.curdir, missing_parts[::-1]
        path = folder
        missing_parts += [name] if name else []
    return existing, missing_parts[::-1]


@lru_cache(maxsize=4096)
def _nearby_folders(
    anchor: str, missing_folders: tuple[str, ...], is_media: bool, changed_at: int
) -> dict[str, frozenset[str] | None]:
    """Lists folders, the nearest first, each with its names if it has few. `changed_at` only keeps the cache fresh."""
    found: dict[str, None] = {}
    for folder in islice(_around(anchor, _CONFIGS + _TABLES if is_media else _CONFIGS), 4 * _MOST_NEARBY_FOLDERS):
        for kept in range(min(len(missing_folders), 3), -1, -1):
            candidate = os.path.join(folder, *missing_folders[len(missing_folders) - kept :])
            if os.path.isdir(candidate):
                found[candidate] = None
    return {folder: _glance(folder).names for folder in islice(found, _MOST_NEARBY_FOLDERS)}


def _around(folder: str, marks_of_a_project: tuple[str, ...]) -> Iterator[str]:
    """Yields nearby folders. One beside `folder` that holds a file with such an ending is another project."""
    parent = os.path.dirname(folder)
    yield folder
    yield parent
    neighbours = list(_glance(folder).subfolders)
    for sibling in _glance(parent).subfolders[: 4 * _MOST_NEARBY_FOLDERS]:
        if not any(name.endswith(marks_of_a_project) for name in _glance(sibling).names or ()):
            neighbours.append(sibling)
    yield from neighbours
    for neighbour in neighbours:
        yield from _glance(neighbour).subfolders


def _glance(folder: str) -> _Glance:
    return _glance_at(folder, time_of_change(folder))


@lru_cache(maxsize=1024)
def _glance_at(folder: str, changed_at: int) -> _Glance:
    try:
        with os.scandir(folder) as scan:
            entries = list(islice(scan, _ENTRIES_IN_A_GLANCE))
        subfolders = [entry.path for entry in entries if entry.is_dir() and entry.name[0] != "."]
    except OSError:
        return _Glance([], None)
    is_whole = len(entries) < _ENTRIES_IN_A_GLANCE
    return _Glance(sorted(subfolders), frozenset(entry.name for entry in entries) if is_whole else None)
