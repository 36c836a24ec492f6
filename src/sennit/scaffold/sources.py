"""Opens each split, says what was noticed, and keeps the answers that reading it took."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sennit.data.sources.base import Source
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats.columnar import ExcelSource, sheet_sizes
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.errors import Finding, Place, SennitError, announce, listing, note, quote
from sennit.scaffold.splits import find_splits, split_of


@dataclass
class Split:
    path: str
    settings: dict[str, Any]
    """Those that the user gave, and those that were told from the content."""
    source: Source | Stream


def open_splits(data: str, stated: Mapping[str, Any]) -> dict[str, Split]:
    paths = find_splits(data)
    try:
        sheets = _sheets(paths["train"], stated)
        splits = {name: _opened(path, stated) for name, path in paths.items() if name not in sheets}
        return splits | {name: _opened(paths["train"], {**stated, "sheet": sheet}) for name, sheet in sheets.items()}
    except SennitError as error:
        error.findings = list(map(_for_the_command_line, error.findings))
        raise


def _for_the_command_line(finding: Finding) -> Finding:
    """There is no config yet in which to set what a message asks for."""
    setting = re.search(r"the source's `(\w+)", finding.fix)
    return replace(finding, fix=f"{finding.fix} Here, add source.{setting[1]}=VALUE.") if setting else finding


def _opened(path: str, stated: Mapping[str, Any]) -> Split:
    source = read(path, **stated)
    if isinstance(source, Stream):
        return Split(path, dict(stated), source)
    if isinstance(source, ExcelSource) and "sheet" not in stated and (sheet := _sheets(path, stated).get("train")):
        return _opened(path, {**stated, "sheet": sheet})
    for finding in source.findings:
        announce(finding)
    guessed = source.guessed_settings() if isinstance(source, FileSource) else {}
    return Split(path, {**stated, **guessed}, source)


def _sheets(path: str, stated: Mapping[str, Any]) -> dict[str, str]:
    """For a workbook of several sheets: those that are named for splits, or else the longest as `train`."""
    source = None if "sheet" in stated else read(path, **stated)
    sizes = sheet_sizes(source.files[0]) if isinstance(source, ExcelSource) and len(source.files) == 1 else {}
    if not isinstance(source, ExcelSource) or len(sizes) < 2:
        return {}
    chosen = {split: sheet for sheet in reversed(sizes) if (split := split_of(sheet))}
    if "train" not in chosen:
        chosen = {"train": max(sizes, key=sizes.__getitem__)}
    if rest := [sheet for sheet in sizes if sheet not in chosen.values()]:
        message = f"is read from the sheet {quote(chosen['train'])}, and not from {listing(rest)}."
        note("sheet-chosen", message, "to read another, give source.sheet=NAME.", Place(source.name))
    return chosen
