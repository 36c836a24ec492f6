"""Finds the name in a folder that was probably meant by one that is not there.

A folder is listed once, at the first miss in it: about two seconds for a million names. After that a miss costs a
binary search and a few system calls, whatever the folder's size.
"""

# A Path costs more than the system calls do, and raises for a name that is too long.
# ruff: noqa: PTH100, PTH112, PTH113, PTH116, PTH118, PTH122, PTH208

import os
import re
import threading
import time
import unicodedata
from collections import defaultdict
from contextlib import suppress
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import islice

import numpy as np

from sennit.errors import closest

_SMALL_FOLDER = 2000
"""Names. Such a folder is also searched for typing errors, and listed again as soon as it changes."""
_SECONDS_BETWEEN_LISTINGS = 60
_NAMES_AT_ONCE = 10_000
_MOST_CANDIDATES = 20
_SIDECARS = (".txt", ".json", ".xml", ".caption", ".cls", ".csv", ".npy", ".srt", ".vtt")
"""They share a media file's stem without being another form of it."""
_EXTENSIONS = re.compile(r"(?<=[^\0])(?:\.[a-z][a-z0-9]{0,4})+(?=\0|$)")
_LEADING_ZEROS = re.compile(r"0(?<!\d0)0*(?=\d)")
_LAST_NUMBER = re.compile(r"(\d*)\D*$")
_listing_lock = threading.Lock()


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


def similar_path(folder: str, parts: list[str]) -> str | None:
    """Returns a file beneath `folder` whose path is like these parts."""
    name, rest = parts[0], parts[1:]
    for other in _listing(folder).similar(name):
        path = os.path.join(folder, other)
        if rest:
            if os.path.isdir(path) and (found := similar_path(path, rest)):
                return found
        elif os.path.isfile(path) and not _is_sidecar(other, name):
            return path
    return None


def _is_sidecar(other: str, name: str) -> bool:
    suffix = os.path.splitext(other)[1].lower()
    return suffix in _SIDECARS and not name.lower().endswith(suffix)


def difference(path: str, match: str) -> str:
    """Says how a path and its near match differ, as the end of a sentence."""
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


def time_of_change(folder: str) -> int:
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
        self.changed_at, self.listed_at = time_of_change(folder), time.monotonic()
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
        return may_list and time_of_change(folder) != self.changed_at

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
