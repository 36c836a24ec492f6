"""Results as CSV or Parquet, with a column for each probability. Both go through the rows twice."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from sennit.errors import Place, plural, quote, warn
from sennit.files import atomically, display

Row = dict[str, Any]

_NUMBER = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?%?\s*")
_FORMULA = re.compile(r"\s*[=+\-@]")
_NOT_IN_HATEFUL_MEMES = {"confidence", "probability_0", "probability_1"}
_CELLS_IN_A_ROW_GROUP = 500_000
_ARROW_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "text": pa.string()}


def _flat(row: Row) -> Row:
    """Adds `probability_LABEL` for each of the probabilities, or two columns for each place of `top` in its stead."""
    flat, added = dict(row), Row()
    for key, probabilities in row.items():
        if not (key.endswith("probabilities") and isinstance(probabilities, dict)):
            continue
        prefix = key.removesuffix("probabilities")
        if isinstance(row.get(f"{prefix}top"), list):
            for place, entry in enumerate(flat.pop(f"{prefix}top"), 1):
                added |= {f"{prefix}top{place}_{name}": value for name, value in entry.items()}
        else:
            added |= {f"{prefix}probability_{label}": value for label, value in probabilities.items()}
    return flat | added


def _columns(rows: Iterable[Row]) -> list[str]:
    """Lists the columns in the order of their first use. Those that only failed rows have come last."""
    of_good: dict[str, None] = {}
    of_failed: dict[str, None] = {}
    for row in rows:
        (of_failed if "error" in row else of_good).update(dict.fromkeys(row))
    return list(of_good | of_failed)


def write_delimited(path: Path, rows: Iterable[Row], delimiter: str, all_columns: bool) -> None:
    columns = _columns(map(_flat, rows))
    left_out = {"probabilities"} if "proba" in columns else set()
    if not all_columns and {"id", "proba"} | _NOT_IN_HATEFUL_MEMES <= set(columns):
        left_out |= _NOT_IN_HATEFUL_MEMES
    columns, guard = [column for column in columns if column not in left_out], _FormulaGuard()
    with atomically(path) as scratch, scratch.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(guard.cell, columns))
        for row in map(_flat, rows):
            writer.writerow([guard.cell(row.get(column)) for column in columns])
    if guard.count:
        message = (
            f"an apostrophe was put before {plural(guard.count, 'value')}, such as {quote(guard.first)}, "
            "which a spreadsheet would run as a formula."
        )
        warn("csv-guarded", message, "write .jsonl or .json to get every value as it is.", Place(display(path)))


class _FormulaGuard:
    count, first = 0, ""

    def cell(self, value: object) -> object:
        if isinstance(value, dict | list):
            return json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
            self.count, self.first = self.count + 1, self.first or value
            return f"'{value}"
        return value


def write_parquet(path: Path, rows: Iterable[Row]) -> None:
    """A column whose values are of several kinds, or are mappings, is written as text."""
    import pyarrow.parquet as pq

    kinds: dict[str, set[str]] = defaultdict(set)
    cells = 1

    def noted(row: Row) -> Row:
        nonlocal cells
        for column, value in row.items():
            kinds[column] |= _kinds(value)
        cells = max(cells, sum(len(value) if isinstance(value, list) else 1 for value in row.values()))
        return row

    columns = _columns(noted(_flat(row)) for row in rows)
    columns = [column for column in columns if not (column.endswith("probabilities") and kinds[column] == {"other"})]
    types = {column: _arrow_type(kinds[column]) for column in columns}
    schema, remaining = pa.schema([(_text(column), kind) for column, kind in types.items()]), map(_flat, rows)
    with atomically(path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        while group := list(islice(remaining, max(1, _CELLS_IN_A_ROW_GROUP // max(cells, len(columns), 50)))):
            arrays = [pa.array([_as(row.get(name), kind) for row in group], kind) for name, kind in types.items()]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def _kinds(value: object) -> set[str]:
    if value is None:
        return set()
    if isinstance(value, list):
        return {"list"} | {f"list of {kind}" for item in value for kind in _kinds(item)}
    if isinstance(value, int) and not isinstance(value, bool):
        return {"int" if abs(value) <= 2**53 else "long" if abs(value) < 2**63 else "other"}
    return {{bool: "bool", float: "float", str: "text"}.get(type(value), "other")}


def _arrow_type(kinds: set[str]) -> pa.DataType:
    if "list" in kinds and all(kind.startswith("list") for kind in kinds):
        item = _scalar_type({kind.removeprefix("list of ") for kind in kinds - {"list"}})
        return pa.string() if item is None else pa.list_(item)
    return _scalar_type(kinds) or pa.string()


def _scalar_type(kinds: set[str]) -> pa.DataType | None:
    """A `long` is a whole number that a float would round."""
    if kinds and kinds <= {"int", "long"}:
        return pa.int64()
    if kinds == {"int", "float"}:
        return pa.float64()
    return _ARROW_TYPES.get(next(iter(kinds), "text")) if len(kinds) <= 1 else None


def _as(value: Any, kind: pa.DataType) -> object:
    if value is None:
        return None
    if pa.types.is_list(kind):
        return [_as(item, kind.value_type) for item in value] if pa.types.is_string(kind.value_type) else value
    if pa.types.is_string(kind):
        return _text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
    return value


def _text(text: str) -> str:
    """Half an emoji is no UTF-8."""
    return text if text.isascii() else text.encode(errors="replace").decode()
