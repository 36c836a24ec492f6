"""Opens each split, says what was noticed, and keeps the answers that reading it took."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sennit.data.columns import as_text
from sennit.data.sources.base import Source
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats.excel import ExcelSource, sheet_sizes
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.errors import Finding, Place, SennitError, announce, listing, note, plural, quote, warn
from sennit.scaffold.columns import Columns
from sennit.scaffold.splits import find_splits, split_of

_SPLIT_COLUMNS = ("split", "subset", "set", "partition", "usage")


@dataclass
class Split:
    path: str
    settings: dict[str, Any]
    """Holds those that the user gave, and those that were told from the content."""
    source: Source | Stream


def open_splits(data: str, stated: Mapping[str, Any]) -> dict[str, Split]:
    paths = find_splits(data)
    try:
        sheets = _sheets(paths["train"], stated)
        splits = {name: _opened(path, stated) for name, path in paths.items() if name not in sheets}
        for name, sheet in sheets.items():
            splits[name] = _opened(paths["train"], {**stated, "sheet": sheet})
        return _by_split_column(splits["train"]) if len(splits) == 1 and "where" not in stated else splits
    except SennitError as error:
        error.findings = list(map(_for_the_command_line, error.findings))
        raise


def _by_split_column(table: Split) -> dict[str, Split]:
    """Divides a table by the column that names each row's split. Without such a column, it is all for training."""
    if isinstance(table.source, Stream):
        return {"train": table}
    columns = Columns(table.source)
    column = columns.named(*_SPLIT_COLUMNS)
    if not column or "train" not in {split_of(as_text(value)) for value in columns.values(column)}:
        return {"train": table}
    counts = Counter(as_text(row.get(column)) for _, row in table.source.readable())
    values_by_split: dict[str | None, list[str]] = {}
    for value in counts:
        split = "train" if value == "restval" else split_of(value)  # Karpathy's splits of COCO train on it.
        values_by_split.setdefault(split, []).append(value)
    if not values_by_split.keys() & {"val", "test"}:
        return {"train": table}
    splits = {}
    for split, values in values_by_split.items():
        if split:
            settings = {**table.settings, "where": {column: values[0] if len(values) == 1 else values}}
            splits[split] = Split(table.path, settings, read(table.path, **settings))
        else:
            rows = plural(sum(counts[value] for value in values), "row")
            message = f"column {quote(column)} is {listing(values)} in {rows}, which no split reads."
            warn("split-unknown", message, "add the value to a split's `where`.", Place(table.source.name))
    return splits


def _for_the_command_line(finding: Finding) -> Finding:
    """Says how to give a source's setting as an argument, since there is no config yet."""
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
    """Returns a workbook's sheets that are named for splits, or else its longest as `train`."""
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
