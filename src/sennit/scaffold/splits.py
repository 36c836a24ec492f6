"""Finds the files, folders or sheets that are the training, validation and test splits."""

import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from sennit.config.settings import absolute, is_url
from sennit.data.sources import listing
from sennit.data.sources.listing import extension
from sennit.errors import ConfigError, announce
from sennit.errors import listing as listed
from sennit.files import display, is_run_folder

_WORDS = {"train": r"train(ing|set)?", "val": r"(val(id(ation)?)?|dev|eval)(set)?", "test": r"test(ing|set)?"}
_TABLES = ("csv", "tsv", "json", "jsonl", "ndjson", "parquet", "arrow", "xlsx")
_ANNOTATIONS = ("annotations", "defaults/annotations")
_DEEPEST_DATA_SET = 5
"""MMF's cache folder holds mmf/data/datasets/NAME/defaults/annotations."""
_ENTRIES_SEARCHED = 200
"""In each folder. One that has more holds media, not data sets."""
_SHARD_NUMBER = re.compile(r"\d{3,}|(?:(?<=part)|(?<=shard)|(?<=chunk))[_-]?\d+", re.IGNORECASE)


def split_of(name: str) -> str | None:
    """Returns the split that a file, folder or sheet is named for."""
    for split, word in _WORDS.items():
        if re.search(rf"(?<![a-z]){word}(?![a-z])", name.lower()):
            return split
    return None


def find_splits(data: str) -> dict[str, str]:
    path = Path(absolute(data))
    if is_url(data) or not path.exists():
        return {"train": absolute(data)}
    if path.is_file():
        siblings = [file for file in sorted(path.parent.iterdir()) if _shape(file) == _shape(path)]
        return (_by_split(siblings) if split_of(path.name) == "train" else {}) | {"train": str(path)}
    tables = _tables_in(path)
    if "train" not in _by_split(tables) and (annotations := _annotations_in(path)):
        path, tables = annotations, _tables_in(annotations, "npy")
    inside = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
    folders = [entry for entry in inside if entry.is_dir() and not is_run_folder(entry)]
    for candidates in (tables, folders):
        if "train" in (found := _by_split(candidates)):
            others = [table for table in tables if table.name != "dataset_dict.json"]
            _name_the_rest(others + folders if candidates is folders else others, found.values())
            return {split: _table_in(Path(place)) for split, place in found.items()}
    are_shards = len({re.sub(r"\d+", "", table.name) for table in tables}) == 1
    if len(tables) > 1 and not are_shards and len(tables) < len(inside) / 2 + 10:
        message = f"{data} holds {listed(table.name for table in tables)}, and none is named as a training split."
        raise ConfigError("init-unclear", message, "give the file to train on as DATA.")
    return {"train": str(tables[0] if len(tables) == 1 else path)}


def _tables_in(folder: Path, *more_extensions: str) -> list[Path]:
    files = [file for file in sorted(folder.iterdir()) if not file.name.startswith((".", "~$"))]
    tables = [file for file in files if extension(file.name) in (*_TABLES, *more_extensions)]
    return [table for table in tables if not _is_beside_its_questions(table)]


def _annotations_in(folder: Path) -> Path | None:
    """MMF and COCO keep their tables in annotations/, beside the folders of images or features."""
    for name in _ANNOTATIONS:
        if (folder / name).is_dir() and _tables_in(folder / name, "npy"):
            return folder / name
    if _tables_in(folder):
        return None
    nested = _nested_annotations(folder)
    if len(nested) > 1:
        message = f"{display(folder)} holds several data sets: {listed(display(inner.parent) for inner in nested)}."
        raise ConfigError("init-unclear", message, "give one of them as DATA.")
    return nested[0] if nested else None


def _nested_annotations(folder: Path) -> list[Path]:
    """Lists the annotations/ folders of the data sets that lie least deep beneath a folder."""
    level = [folder]
    for _ in range(_DEEPEST_DATA_SET):
        entries = [entry for parent in level for entry in islice(parent.glob("[!.]*"), _ENTRIES_SEARCHED)]
        level = sorted(entry for entry in entries if entry.is_dir() and not split_of(entry.name))
        if found := [inner / "annotations" for inner in level if _is_data_set(inner)]:
            return found
    return []


def _is_data_set(folder: Path) -> bool:
    annotations = folder / "annotations"
    return annotations.is_dir() and (folder.name == "defaults" or "train" in _by_split(_tables_in(annotations, "npy")))


def _name_the_rest(offered: list[Path], chosen: Iterable[str]) -> None:
    """Announces the tables and folders that no split reads. One that is named for training gets a warning."""
    shapes = set(chosen)
    rest = [path for path in offered if shapes.isdisjoint([str(path), _with_any_number(path)])]
    for_training = [str(path) for path in rest if split_of(path.name) == "train"]
    fix = "if it holds more rows, list it in data.train too. If it holds more columns, `join` it."
    for finding in listing.unread(for_training, "warning", "another file was chosen to train on", fix, "files-aside"):
        announce(finding)
    others = [str(path) for path in rest if split_of(path.name) != "train"]
    fix = "to use it, name it as data.train, data.val or data.test."
    for finding in listing.unread(others, "info", "it was not chosen for a split", fix, "files-aside"):
        announce(finding)


def _shape(path: Path) -> str:
    return re.sub("|".join(_WORDS.values()), "", path.name.lower())


def _is_beside_its_questions(path: Path) -> bool:
    return "annotations" in path.name and any("questions" in other.name for other in path.parent.iterdir())


def _with_any_number(path: Path) -> str:
    return str(path.with_name(_SHARD_NUMBER.sub("*", path.name)))


def _by_split(paths: list[Path]) -> dict[str, str]:
    found = {}
    for split in _WORDS:
        named = [path for path in paths if split_of(path.name) == split]
        patterns = set(map(_with_any_number, named))
        if named:
            found[split] = patterns.pop() if len(named) > 1 and len(patterns) == 1 else str(named[0])
    return found


def _table_in(path: Path) -> str:
    tables = [file for file in path.iterdir() if extension(file.name) in _TABLES] if path.is_dir() else []
    return str(tables[0] if len(tables) == 1 else path)
