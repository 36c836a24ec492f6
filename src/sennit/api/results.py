"""Predictions as files, including those that the Hateful Memes, VQA and COCO challenges take."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sennit.errors import ConfigError, Place, plural, quote, warn
from sennit.files import atomically, display, write_json, write_lines

_NUMBER = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?%?\s*")


def write_results(path: Path, results: Iterable[dict[str, Any]]) -> None:
    """Writes the format that the extension names: .csv, .tsv or .json, and otherwise JSON Lines."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".parquet"):
        raise ConfigError("config-value", f"results cannot be written as {suffix}.", "use .jsonl, .json or .csv.")
    if suffix in (".csv", ".tsv"):
        _write_table(path, list(results), "\t" if suffix == ".tsv" else ",")
    elif suffix == ".json":
        rows = list(results)
        is_vqa = any("answer" in row for row in rows) and all(str(row.get("question_id")).isdigit() for row in rows)
        is_coco = any("caption" in row and "image_id" in row for row in rows)
        write_json(path, list(map(_for_evalai if is_vqa else _for_coco, rows)) if is_vqa or is_coco else rows)
    else:
        write_lines(path, results)


def _for_evalai(row: dict[str, Any]) -> dict[str, Any]:
    """It wants an answer to every question."""
    failure = {"error": row["error"]} if "error" in row else {}
    return {"question_id": int(row["question_id"]), "answer": row.get("answer", ""), **failure}


def _for_coco(row: dict[str, Any]) -> dict[str, Any]:
    """It wants a caption for every image."""
    failure = {"error": row["error"]} if "error" in row else {}
    return {"image_id": row.get("image_id"), "caption": row.get("caption", ""), **failure}


def _write_table(path: Path, rows: list[dict[str, Any]], delimiter: str) -> None:
    columns = list(dict.fromkeys(key for row in sorted(rows, key=lambda row: "error" in row) for key in row))
    is_binary = "proba" in columns  # Then the columns are id, proba and label.
    columns = [column for column in columns if not (is_binary and column == "probabilities")]
    guarded: list[str] = []
    with atomically(path) as scratch, scratch.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow([_cell(column, guarded) for column in columns])
        for row in rows:
            writer.writerow([_cell(row.get(column), guarded) for column in columns])
    if guarded:
        message = (
            f"an apostrophe was put before {plural(len(guarded), 'value')}, such as {quote(guarded[0])}, "
            "which a spreadsheet would run as a formula."
        )
        warn("csv-guarded", message, "write .jsonl or .json to get every value as it is.", Place(display(path)))


def _cell(value: Any, guarded: list[str]) -> Any:
    """A value that has to be altered is added to `guarded`."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) and not _NUMBER.fullmatch(value):
        guarded.append(value)
        return f"'{value}"
    return value
