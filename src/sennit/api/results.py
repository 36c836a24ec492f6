"""Predictions as files, including those that the Hateful Memes, VQA and COCO challenges take.

A table's columns are known only after its last row, so results are read twice, from disk. None is held in memory.
"""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent
from typing import IO, Any

from sennit.api import tables
from sennit.errors import ConfigError
from sennit.files import atomically, write_lines, writing

Row = dict[str, Any]


def require_writable_format(path: Path) -> None:
    if path.suffix.lower() == ".xlsx":
        raise ConfigError("config-value", "results cannot be written as .xlsx.", "use .csv, .parquet, .jsonl or .json.")


def write_results(path: Path, results: Iterable[Row], all_columns: bool = False) -> None:
    """Writes the format that the extension names: .csv, .tsv, .parquet or .json, and otherwise JSON Lines.

    Results that are a challenge's get only its columns, unless `all_columns` says otherwise.
    """
    require_writable_format(path)
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".parquet", ".json"):
        write_lines(path, results)
        return
    with _repeatable(results, path) as rows:
        if suffix == ".json":
            _write_list(path, map(dict if all_columns else _challenge_form(rows), rows))
        elif suffix == ".parquet":
            tables.write_parquet(path, rows)
        else:
            tables.write_delimited(path, rows, "\t" if suffix == ".tsv" else ",", all_columns)


class Spooled:
    """Gives the JSON Lines of an open file from `start`, as often as they are asked for."""

    def __init__(self, file: IO[bytes], start: int = 0) -> None:
        self._file, self._start = file, start

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(self._start)
        return map(json.loads, self._file)


def as_line(row: Row) -> bytes:
    return json.dumps(row, default=str).encode() + b"\n"


@contextmanager
def _repeatable(results: Iterable[Row], path: Path) -> Iterator[Iterable[Row]]:
    if not isinstance(results, Iterator):
        yield results
        return
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent) as file:
            file.writelines(map(as_line, results))
            yield Spooled(file)


def _write_list(path: Path, rows: Iterable[Row]) -> None:
    with atomically(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        separator = "["
        for row in rows:
            file.write(f"{separator}\n{indent(json.dumps(row, indent=2, default=str), '  ')}")
            separator = ","
        file.write("[]\n" if separator == "[" else "\n]\n")


def _challenge_form(rows: Iterable[Row]) -> Callable[[Row], Row]:
    has_answer, are_numbered, has_caption = False, True, False
    for row in rows:
        has_answer |= "answer" in row
        are_numbered &= str(row.get("question_id")).isdigit()
        has_caption |= "caption" in row and "image_id" in row
    return _for_evalai if has_answer and are_numbered else _for_coco if has_caption else dict


def _for_evalai(row: Row) -> Row:
    """It wants an answer to every question."""
    failure = {"error": row["error"]} if "error" in row else {}
    return {"question_id": int(row["question_id"]), "answer": row.get("answer", ""), **failure}


def _for_coco(row: Row) -> Row:
    """It wants a caption for every image."""
    failure = {"error": row["error"]} if "error" in row else {}
    return {"image_id": row.get("image_id"), "caption": row.get("caption", ""), **failure}
