"""Which files or folders are the training, validation and test splits."""

import re
from pathlib import Path

from sennit.config.settings import absolute, is_url
from sennit.data.sources.listing import extension
from sennit.errors import ConfigError, listing

_WORDS = {"train": r"train(ing|set)?", "val": r"(val(id(ation)?)?|dev|eval)(set)?", "test": r"test(ing|set)?"}
_TABLES = ("csv", "tsv", "json", "jsonl", "ndjson", "parquet", "arrow", "xlsx")


def _split_of(path: Path) -> str | None:
    return next((k for k, word in _WORDS.items() if re.search(rf"(?<![a-z]){word}(?![a-z])", path.name.lower())), None)


def find_splits(data: str) -> dict[str, str]:
    path = Path(absolute(data))
    if is_url(data) or not path.exists():
        return {"train": absolute(data)}
    if path.is_file():
        siblings = [each for each in sorted(path.parent.iterdir()) if _shape(each) == _shape(path)]
        return (_by_split(siblings) if _split_of(path) == "train" else {}) | {"train": str(path)}
    inside = [each for each in sorted(path.iterdir()) if not each.name.startswith(".")]
    tables = [each for each in inside if extension(each.name) in _TABLES and not _is_beside_its_questions(each)]
    for candidates in (tables, [each for each in inside if each.is_dir()]):
        if "train" in (found := _by_split(candidates)):
            return {split: _table_in(Path(place)) for split, place in found.items()}
    are_shards = len({re.sub(r"\d+", "", each.name) for each in tables}) == 1
    if len(tables) > 1 and not are_shards and len(tables) < len(inside) / 2 + 10:
        message = f"{data} holds {listing(each.name for each in tables)}, and none is named as a training split."
        raise ConfigError("init-unclear", message, "give the file to train on as DATA.")
    return {"train": str(tables[0] if len(tables) == 1 else path)}


def _shape(path: Path) -> str:
    return re.sub("|".join(_WORDS.values()), "", path.name.lower())


def _is_beside_its_questions(path: Path) -> bool:
    return "annotations" in path.name and any("questions" in each.name for each in path.parent.iterdir())


def _by_split(paths: list[Path]) -> dict[str, str]:
    found = {}
    for split in _WORDS:
        own = [each for each in paths if _split_of(each) == split]
        shards = {re.sub(r"\d{3,}", "*", each.name) for each in own}
        if own:
            found[split] = str(own[0].with_name(shards.pop()) if len(own) > 1 and len(shards) == 1 else own[0])
    return found


def _table_in(path: Path) -> str:
    tables = [each for each in path.iterdir() if extension(each.name) in _TABLES] if path.is_dir() else []
    return str(tables[0] if len(tables) == 1 else path)
