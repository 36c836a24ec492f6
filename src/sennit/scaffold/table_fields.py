"""The fields that read a table's numbers, categories, dates, pictures and targets."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sennit.errors import Place, note, quote, warn
from sennit.scaffold.columns import Columns
from sennit.scaffold.leaks import find_leaks
from sennit.scaffold.media import FoundMedia, lacks_files
from sennit.scaffold.table import Kind, Table, number_settings

TABLE_FIELDS: tuple[Kind, ...] = ("number", "category", "date")


@dataclass
class GuessedField:
    settings: dict[str, Any]
    comment: str
    is_left_out: bool = False


def table_fields(
    columns: Columns, table: Table, targets: list[str], is_quantity: bool, has_other_inputs: bool
) -> dict[str, GuessedField]:
    """Warns of the columns that give a target away, and marks in `table` those that it leaves out."""
    leaks = dict(leak for target in targets for leak in find_leaks(columns, table, target, is_quantity))
    has_others = has_other_inputs or bool(set(table.having(*TABLE_FIELDS)) - leaks.keys())
    for column, is_a_copy in leaks.items():
        message = f"column {quote(column)} gives the target away: it tells it alone, in nearly every row."
        fix = "if it is not known at the time of a prediction, take it out of data.fields."
        if is_a_copy and has_others:
            table.kinds[column] = "leak"
            fix = "it is left out. If it is known at the time of a prediction, add it to data.fields."
        warn("column-leaks", message, fix, Place(columns.source.name))
    fields = {}
    if numbers := table.having("number"):
        fields["number"] = GuessedField(_reading(numbers) | number_settings(columns, numbers), "guess")
    if categories := table.having("category"):
        fields["category"] = GuessedField(_reading(categories), "guess")
    by_format: dict[str | None, list[str]] = {}
    for column in table.having("date"):
        by_format.setdefault(table.date_formats[column], []).append(column)
    for at, (written, dates) in enumerate(by_format.items(), 1):
        name, stated_type = ("date", {}) if at == 1 else (f"date_{at}", {"type": "date"})
        fields[name] = GuessedField(stated_type | _reading(dates) | ({"format": written} if written else {}), "guess")
    return fields


def target_fields(
    columns: Columns, targets: list[str], task: str, comment: str, taken: Collection[str]
) -> dict[str, GuessedField]:
    if task == "regress":
        return {"target": GuessedField(_reading(targets) | number_settings(columns, targets), comment)}
    kind = "label" if task == "classify" else "answers"
    if len(targets) == 1:
        return {kind: GuessedField(_reading(targets), comment)}
    fields = {}
    for at, column in enumerate(targets, 1):
        is_plain = re.fullmatch(r"[A-Za-z]\w*", column) and column not in taken
        fields[column if is_plain else f"{kind}_{at}"] = GuessedField({"type": kind, "column": column}, comment)
    return fields


def picture_settings(columns: Columns, pictures: list[FoundMedia], has_other_inputs: bool) -> dict[str, Any]:
    """Returns the settings of one field for all columns of pictures."""
    settings: dict[str, Any] = pictures[0].settings
    if len(pictures) > 1:
        are_columns = all("column" in found.settings for found in pictures)
        names = [found.settings["column"] if are_columns else found.template for found in pictures]
        settings = {"column" if are_columns else "path": names}
    if len(pictures) == 1 and not has_other_inputs:
        return settings
    has_blanks = any(columns.has_blanks(found.columns) for found in pictures)
    if not has_blanks and not any(lacks_files(columns, found) for found in pictures):
        return settings
    message = "has rows without their picture. They are learned from, with a grey picture in its place."
    fix = "if every row should have one, remove the field's `allow_empty`, and `sennit check` lists them."
    (note if has_blanks else warn)("image-absent", message, fix, Place(columns.source.name))
    return settings | {"allow_empty": True}


def _reading(columns: list[str]) -> dict[str, Any]:
    return {"column": columns[0] if len(columns) == 1 else columns}
