"""From a path, a glob or a list in braces to the local or remote files that it names."""

import glob
import os

from sennit.config.settings import is_url
from sennit.data.io import near_matches, patterns
from sennit.data.io.storage import Denied, filesystem_of, is_folder, is_http, missing, retrying, stamp


def expand(pattern: str) -> list[str]:
    """Lists the files and folders that a path, a glob or a list in braces such as `{00..15}.tar` names.

    The longest start of it that exists is taken as it is written, so a folder may be called `data [2024]`.
    """
    prefix, rest = _split_at_pattern(pattern)
    if not patterns.has_braces(rest):
        return _matches(prefix, rest)
    found: list[str] = []
    for name in patterns.expand_braces(prefix, rest):
        found += _matches(*_split_at_pattern(name))
        if len(found) == 1 and is_url(name):
            _require(found[0])  # Rather than after a million more names.
    return found


def _require(url: str) -> None:
    try:
        stamp(url)
    except FileNotFoundError:
        if not is_folder(url):
            raise missing(url) from None


def _split_at_pattern(pattern: str) -> tuple[str, str]:
    """Returns the longest start that exists, as its file system spells it, and the rest."""
    if is_http(pattern):
        return "", pattern
    slashed = pattern if is_url(pattern) else pattern.replace(os.sep, "/")
    end = len(pattern)
    while end:
        start = pattern[:end]
        if existing := _on_server(start) if is_url(pattern) else near_matches.on_disk(start):
            return existing, pattern[end:]
        end = slashed.rfind("/", 0, end - 1) + 1
    return "", pattern


def _on_server(url: str) -> str | None:
    """Returns the URL if something is there. No request is made unless it could be a pattern."""
    if not is_url(url) or not (patterns.has_wildcards(url.partition("?versionId=")[0]) or patterns.has_braces(url)):
        return url
    system, path = filesystem_of(url)
    try:
        return url if retrying(url, lambda: system.exists(path)) else None
    except (Denied, FileNotFoundError):
        return None


def _matches(prefix: str, rest: str) -> list[str]:
    pattern = prefix + rest
    # On the web, only a listing page can be searched, `?` starts the query, and brackets are part of a name.
    if (not rest and prefix) or (is_http(pattern) and "*" not in pattern.partition("?")[0]):
        return [pattern]
    if is_url(pattern):
        system, path = filesystem_of(glob.escape(prefix) + rest)
        system.invalidate_cache()
        try:
            matches = set(map(system.unstrip_protocol, retrying(pattern, lambda: system.glob(path))))
        except FileNotFoundError:
            matches = set()
    else:
        matches = set()
        for spelling in near_matches.spellings(rest):
            matches.update(glob.glob(glob.escape(prefix) + spelling, recursive=True))  # noqa: PTH207
    if not matches:
        raise missing(pattern)
    return sorted(matches)
