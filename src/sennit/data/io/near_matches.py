"""Why nothing is at a local path, and which file was probably meant.

A folder is listed once, at the first miss in it: about two seconds for a million names. After that a miss costs a
binary search and a few system calls, with one more for each large folder nearby, whatever the folder's size.
"""

# A Path costs more than the system calls do, and raises for a name that is too long.
# ruff: noqa: PTH100, PTH110, PTH112, PTH113, PTH114, PTH115, PTH116, PTH118, PTH120, PTH122, PTH208

import os
import re
import threading
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from sennit.errors import closest, quote
from sennit.files import display

_MOST_SPELLINGS = 64
_SMALL_FOLDER = 2000
"""Names. Such a folder is also searched for typing errors, and listed again as soon as it changes."""
_SECONDS_BETWEEN_LISTINGS = 60
_NAMES_AT_ONCE = 10_000
_MOST_CANDIDATES = 20
_MOST_NEARBY_FOLDERS = 32
_ENTRIES_IN_A_GLANCE = 500
_SIDECARS = (".txt", ".json", ".xml", ".caption", ".cls", ".csv", ".npy", ".srt", ".vtt")
"""They share a media file's stem without being another form of it."""
_CONFIGS = (".yaml", ".yml", ".toml", ".git")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
_EXTENSIONS = re.compile(r"(?<=[^\0])(?:\.[a-z][a-z0-9]{0,4})+(?=\0|$)")
_LEADING_ZEROS = re.compile(r"0(?<!\d0)0*(?=\d)")
_LAST_NUMBER = re.compile(r"(\d*)\D*$")
_listing_lock = threading.Lock()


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
    if match := _similar_path(existing, missing_parts):
        difference = _difference(os.path.join(existing, *missing_parts), match)
        return Absence(f"does not exist, but {display(match)} does, {difference}", match)
    folders, name = tuple(missing_parts[:-1]), missing_parts[-1]
    # The part that exists of another machine's path, such as /home, has nothing to do with the data.
    is_foreign = bool(folders) and not existing.startswith(start)
    for anchor in dict.fromkeys(map(os.path.abspath, [start if is_foreign else existing, start or existing])):
        for folder, names in _nearby_folders(anchor, folders, bool(start), _changed_at(anchor)).items():
            if (names is None or name in names) and os.access(moved := os.path.join(folder, name), os.F_OK):
                return Absence(f"does not exist, but {display(moved)} does, in another folder", moved)
    if folders:
        return Absence(f"does not exist: there is no folder {quote(folders[0])} in {display(existing)}")
    return Absence("does not exist")


def closest_beside(path: str) -> str | None:
    """Finds the most similar name in the path's folder. It is too slow to call for each row's file."""
    folder, name = os.path.split(path)
    try:
        with os.scandir(folder or os.curdir) as entries:
            names = [entry.name for entry in islice(entries, _SMALL_FOLDER) if entry.name != name]
    except OSError:
        return None
    match = closest(name, names)
    return match and os.path.join(folder, match)


def _split_at_missing(path: str) -> tuple[str, list[str]]:
    missing_parts: list[str] = []
    while not (existing := on_disk(path)):
        folder, name = os.path.split(path)
        if folder == path:
            return path or os.curdir, missing_parts[::-1]
        path = folder
        missing_parts += [name] if name else []
    return existing, missing_parts[::-1]


def _changed_at(folder: str) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0


def _loose(names: str) -> str:
    """Drops case, extensions, leading zeros and separators. Several names may be joined with NUL."""
    stems = _EXTENSIONS.sub("", unicodedata.normalize("NFC", names).casefold())
    return _LEADING_ZEROS.sub("", stems).replace("%20", "_").replace(" ", "_").replace("-", "_")


def _last_number(loose_name: str) -> str:
    number = _LAST_NUMBER.search(loose_name[-64:])
    return number[1] if number else ""


class _Listing:
    """Holds a folder's names in one string, and finds them by the hash of their loose form."""

    def __init__(self, folder: str) -> None:
        self.changed_at, self.listed_at = _changed_at(folder), time.monotonic()
        names: list[str] = []
        with suppress(OSError):
            names = os.listdir(folder)
        self.count, self._names = len(names), "\0".join(names)
        self._starts = np.cumsum([0, *(len(name) + 1 for name in names)])
        hashes = np.empty(self.count, np.int64)
        for first in range(0, self.count, _NAMES_AT_ONCE):
            keys = _loose("\0".join(names[first : first + _NAMES_AT_ONCE])).split("\0")
            hashes[first : first + len(keys)] = list(map(hash, keys))
        self._order = np.argsort(hashes)
        self._hashes = hashes[self._order]
        self._by_number: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names if self.count <= _SMALL_FOLDER else ()):
            self._by_number[_last_number(_loose(name))].append(index)

    def is_stale(self, folder: str) -> bool:
        # A large folder that a download is still filling would otherwise be listed at every miss.
        may_list = self.count <= _SMALL_FOLDER or time.monotonic() - self.listed_at > _SECONDS_BETWEEN_LISTINGS
        return may_list and _changed_at(folder) != self.changed_at

    def similar(self, name: str) -> list[str]:
        """Lists similar names, the likeliest first. Names that differ in their number are never similar."""
        key = _loose(name)
        first, end = self._hashes.searchsorted(hash(key)), self._hashes.searchsorted(hash(key), "right")
        names = [self._name(index) for index in self._order[first:end][:_MOST_CANDIDATES]]
        same_number = self._by_number.get(_last_number(key), [])
        if not names and len(same_number) <= _MOST_CANDIDATES:
            names = [other for other in map(self._name, same_number) if _is_alike(key, _loose(other))]
        return sorted(names, key=lambda other: (other.casefold() != name.casefold(), other))

    def _name(self, index: int) -> str:
        return self._names[self._starts[index] : self._starts[index + 1] - 1]


def _is_alike(key: str, other: str) -> bool:
    if other.endswith(f"_{key}") or key.endswith(f"_{other}"):
        return True
    if re.findall(r"\d+", key) != re.findall(r"\d+", other):
        return False
    matcher = SequenceMatcher(None, key[:255], other)
    return matcher.real_quick_ratio() > 0.8 and matcher.ratio() > 0.8


@lru_cache(maxsize=4096)
def _listing_slot(folder: str) -> list[_Listing]:
    return []


def _listing(folder: str) -> _Listing:
    slot = _listing_slot(os.path.abspath(folder))
    with _listing_lock:
        if not slot or slot[0].is_stale(folder):
            slot[:] = [_Listing(folder)]
        return slot[0]


def _similar_path(folder: str, parts: list[str]) -> str | None:
    name, rest = parts[0], parts[1:]
    for other in _listing(folder).similar(name):
        path = os.path.join(folder, other)
        if rest:
            if os.path.isdir(path) and (found := _similar_path(path, rest)):
                return found
        elif os.path.isfile(path) and not _is_sidecar(other, name):
            return path
    return None


def _is_sidecar(other: str, name: str) -> bool:
    suffix = os.path.splitext(other)[1].lower()
    return suffix in _SIDECARS and not name.lower().endswith(suffix)


def _difference(path: str, match: str) -> str:
    path, match = unicodedata.normalize("NFC", path), unicodedata.normalize("NFC", match)
    if path == match:
        return "with its accents encoded in another way"
    if path.casefold() == match.casefold():
        return "which differs in upper and lower case"
    stem, other_stem = _EXTENSIONS.sub("", path.casefold()), _EXTENSIONS.sub("", match.casefold())
    if stem == other_stem:
        return "with another extension"
    if _LEADING_ZEROS.sub("", stem) == _LEADING_ZEROS.sub("", other_stem):
        return "with other leading zeros"
    return "with a similar name"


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
    return _glance_at(folder, _changed_at(folder))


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
