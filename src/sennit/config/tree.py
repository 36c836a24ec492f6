"""A config before validation: plain containers whose keys and values know where they were written."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sennit.errors import Place

Key = tuple[str | int, ...]
Tree = dict[str, Any]
"""Its values are Written scalars, Python objects, and lists and trees of those."""

_KEPT_BY_A_NEW_TYPE: dict[Key, tuple[str, ...]] = {
    ("model",): ("encoders",),  # They belong to the fields, so comparing models takes one override.
    ("optimizer",): ("lr", "pretrained_lr", "weight_decay"),
    ("schedule",): ("warmup",),
}


@dataclass(frozen=True)
class Origin:
    place: Place
    folder: Path
    """What a relative path written here is relative to."""


class Written(str):
    """Keeps a key or scalar as text until the schema types it: `no` can be a label, and `1e-4` is a number."""

    origin: Origin
    quoted: bool

    @classmethod
    def at(cls, text: str, origin: Origin, quoted: bool = False) -> Self:
        written = cls(text)
        written.origin, written.quoted = origin, quoted
        return written


class Dropped(Written):
    """Stands for the `false` that removes a field, and remembers what the field was."""

    was: object


def is_false(value: object) -> bool:
    return isinstance(value, str | bool) and str(value).lower() == "false"


def from_python(value: object, origin: Origin) -> Any:
    """Returns Python values as a tree in which every text was written at `origin`."""
    if isinstance(value, Mapping):
        return {Written.at(str(key), origin): from_python(item, origin) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [from_python(item, origin) for item in value]
    return Written.at(os.fspath(value), origin, quoted=True) if isinstance(value, str | os.PathLike) else value


def typed(value: object) -> Any:
    """Gives types by their looks to values that no schema describes."""
    if isinstance(value, Mapping):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Written):
        return value
    if not value.quoted:
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        if re.fullmatch(r"[-+]?(0|[1-9]\d*)", value):
            return int(value)
        if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", value):
            return float(value)
    return str(value)


def _within_set(key: Key) -> Key:
    return key[2:] if key[:1] == ("sets",) else key


def _main_key(key: Key) -> str | None:
    """Returns the key that a bare string at this place stands for."""
    match _within_set(key):
        case ("model", "encoders", _):
            return "name"
        case ("data", "train" | "val" | "test") | ("data", "train" | "val" | "test", int()):
            return "path"
        case ("task" | "model" | "optimizer" | "schedule" | "mix",) | ("data", "fields", _):
            return "type"
    return None


def merge(below: object, above: object, key: Key = ()) -> Any:
    """Lays `above` over `below`. Mappings merge, unless `type` changes; everything else is replaced."""
    if isinstance(below, list) and isinstance(above, dict) and above and all(name.isdigit() for name in above):
        items = dict(enumerate(below))
        for name, value in above.items():
            items[int(name)] = merge(items.get(int(name)), value, (*key, int(name)))
        return list(items.values())
    main = _main_key(key)
    if main and isinstance(below, str) and isinstance(above, dict):
        below = {main: below}
    if main == "type" and isinstance(above, str) and isinstance(below, dict) and not is_false(above):
        above = {main: above}
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    if "type" in above and above["type"] != below.get("type", above["type"]):
        below = {name: value for name, value in below.items() if name in _KEPT_BY_A_NEW_TYPE.get(key, ())}
    merged = {}
    above_names = {name: name for name in above}  # An equal key of the upper file carries the newer origin.
    for name in {**below, **above}:
        value = merge(below.get(name), above[name], (*key, name)) if name in above else below[name]
        if _within_set(key) == ("data", "fields") and name in below and is_false(value) and not is_false(below[name]):
            value = Dropped.at("false", getattr(value, "origin", Origin(Place("config"), Path.cwd())))
            value.was = below[name]
        merged[above_names.get(name, name)] = value
    return merged


def origin_of(tree: Any, key: Key) -> tuple[Origin | None, bool]:
    """Returns where the deepest stated part of `key` was written, and whether that is all of it."""
    origin = None
    for depth, part in enumerate(key):
        if isinstance(tree, dict) and part in tree:
            origin = getattr(next(name for name in tree if name == part), "origin", origin)
        elif not (isinstance(tree, list) and isinstance(part, int) and part < len(tree)):
            return origin, isinstance(tree, str) and key[depth:] == (_main_key(key[:depth]),)
        tree = tree[part]
        origin = getattr(tree, "origin", origin)
    return origin, True


def leaves(tree: object, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields each value with its key. A list that holds no mapping is one value."""
    if isinstance(tree, Mapping) and tree:
        for name, value in tree.items():
            yield from leaves(value, (*key, name))
    elif isinstance(tree, list) and any(isinstance(item, Mapping) for item in tree):
        for index, value in enumerate(tree):
            yield from leaves(value, (*key, index))
    else:
        yield key, tree


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def differences(old: object, new: object) -> dict[str, tuple[object, object]]:
    """Returns the old and the new value for each dotted key at which two trees differ."""
    before = {dotted(key): value for key, value in leaves(old)}
    after = {dotted(key): value for key, value in leaves(new)}
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}
