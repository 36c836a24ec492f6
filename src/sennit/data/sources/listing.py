"""The files that a source is offered, with a finding for all that is passed over on the way to them."""

import os
import re
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache as remembered
from pathlib import Path

from sennit.config.settings import is_url
from sennit.data import cache
from sennit.data.io import expanding, storage
from sennit.errors import Finding, Severity, plural
from sennit.files import display, is_run_folder

_CLUTTER = re.compile(r"\.|__MACOSX$|Thumbs\.db$|desktop\.ini$|~\$")
_CACHE_ENTRY = re.compile(r"[0-9a-f]{32}")
_KINDS_SHOWN = 5


@dataclass
class Listing:
    paths: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def pass_over(self, path: str, code: str, severity: Severity, cause: str, fix: str = "") -> None:
        self.findings.append(Finding(code, severity, f"{cause}, and is not read.", fix, display(path)))


def extension(file: str) -> str:
    name = file.partition("?")[0] if file.startswith(("http://", "https://")) else file
    return os.path.splitext(name.lower().removesuffix(".gz"))[1][1:]  # noqa: PTH122 - a Path for each of millions


def expand(patterns: Iterable[str]) -> Listing:
    """Lists the files and folders that some paths and patterns name. A pattern matches nothing that sennit wrote."""
    listing = Listing()
    for pattern in patterns:
        matches = expanding.expand(pattern)
        if is_url(pattern) or matches == [pattern]:
            listing.paths += matches
        else:
            _add_matches(pattern, matches, listing)
    listing.findings = list(dict.fromkeys(listing.findings))
    return listing


def repeated(files: Iterable[str]) -> list[Finding]:
    """Returns one finding for all files that stand in the list more than once."""
    repeats = [file for file, count in Counter(files).items() if count > 1]
    if not repeats:
        return []
    others = f" It is one of {plural(len(repeats), 'such file')}." if len(repeats) > 1 else ""
    message = f"is named more than once, so each of its rows is read more than once.{others}"
    fix = "name it once. To draw its rows more often, give it a source of its own with a `weight`."
    return [Finding("file-repeated", "warning", message, fix, display(repeats[0]))]


def without_rows(files: list[str]) -> list[Finding]:
    """Returns one finding for the files of a source that gave no row, as a download that broke off does."""
    if not files:
        return []
    others = f" It is one of {plural(len(files), 'such file')}." if len(files) > 1 else ""
    fix = "check that it was saved or copied whole, or remove it."
    return [Finding("source-empty", "warning", f"holds no rows.{others}", fix, display(files[0]))]


def _add_matches(pattern: str, matches: list[str], listing: Listing) -> None:
    spellings: dict[str, str] = {}

    @remembered
    def is_read(folder: str) -> bool:
        if pattern.startswith(folder.rstrip(os.sep) + os.sep) or folder == storage.parent(folder):
            return True
        if not is_read(storage.parent(folder)) or _is_sennits(folder, listing):
            return False
        first = spellings.setdefault(os.path.realpath(folder), folder)
        if first != folder or _leads_up(folder):
            _pass_over_link(folder, first, listing)
            return False
        return True

    for folder in sorted(set(map(storage.parent, matches)), key=lambda name: (name != os.path.realpath(name), name)):
        is_read(folder)  # Real folders first, so that the links are the ones passed over.
    listing.paths += [match for match in matches if is_read(match if Path(match).is_dir() else storage.parent(match))]


def walk(folder: str) -> Listing:
    """Lists the files beneath a folder in a fixed order, without hidden ones and what file managers leave behind."""
    if is_url(folder):
        names = [name for name in storage.remote_files(folder) if not any(map(_CLUTTER.match, name.split("/")))]
        return Listing([storage.join(folder.rstrip("/"), name) for name in sorted(names)])
    listing, entered = Listing(), dict[str, str]()
    waiting, links = deque([folder]), deque[str]()
    while waiting or links:
        inside = waiting.popleft() if waiting else links.popleft()
        first = entered.setdefault(os.path.realpath(inside), inside)
        if first != inside or (inside != folder and _leads_up(inside)):
            _pass_over_link(inside, first, listing)
            continue
        try:
            entries = sorted(os.scandir(inside), key=lambda entry: entry.name)
        except OSError as error:
            listing.pass_over(inside, "files-unread", "warning", f"cannot be listed ({error.strerror})", "allow it.")
            continue
        for entry in entries:
            if _CLUTTER.match(entry.name):
                continue
            if entry.is_symlink() and not Path(entry.path).exists():
                listing.pass_over(entry.path, "link-broken", "warning", "is a link to nothing", "mend or remove it.")
            elif not entry.is_dir():
                listing.paths.append(entry.path)
            elif not _is_sennits(entry.path, listing):
                (links if entry.is_symlink() else waiting).append(entry.path)
    listing.paths.sort(key=lambda path: path.replace("\\", "/"))
    return listing


def _leads_up(folder: str) -> bool:
    path = Path(folder)
    return path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())


def _pass_over_link(link: str, first: str, listing: Listing) -> None:
    if _leads_up(link):
        listing.pass_over(link, "link-loop", "warning", "is a link to a folder that it is in", "remove the link.")
    else:
        listing.pass_over(link, "link-repeated", "warning", f"leads to {display(first)} again", "remove the link.")


def _is_sennits(folder: str, listing: Listing) -> bool:
    if is_run_folder(folder):
        listing.pass_over(folder, "run-inside-data", "info", "is a run folder")
        return True
    path = Path(folder)
    is_entry = _CACHE_ENTRY.fullmatch(path.name) and path.parent.parent.resolve() == cache.root().resolve()
    return bool(is_entry) or (path.name == "locks" and path.parent.resolve() == cache.root().resolve())


def unread(
    files: list[str], severity: Severity, reason: str, fix: str = "", code: str = "files-unread"
) -> list[Finding]:
    """Returns one finding for some files that nothing reads, which counts them by extension."""
    if not files:
        return []
    kinds = Counter(f".{suffix}" if (suffix := extension(file)) else "no extension" for file in files)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(_KINDS_SHOWN))
    others = f" It is one of {plural(len(files), 'such file')} ({counts})." if len(files) > 1 else ""
    return [Finding(code, severity, f"is not read, since {reason}.{others}", fix, display(files[0]))]
