"""`${a.b}` and `${oc.env:NAME}` in a config's values, which OmegaConf resolves."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sennit.config.tree import Key, Tree, Written, from_python, leaves
from sennit.errors import ConfigError, first_line, quote

MAX_REFERENCES, MAX_CHARACTERS = 1000, 1_000_000
"""For a whole config. A value is resolved again each time that it is named, so ten lines can ask for a billion."""
_OPENING = re.compile(r"(\\*)\$\{")
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:(?!oc\.env\b)[\w.]+:\s*['\"]?)?(\.*)([\w.\[\]-]*)")


def escaped(value: object) -> Any:
    """Returns plain values, written so that reading them as a config gives them back."""
    return _map_texts(value, lambda text: _OPENING.sub(r"\1\1\\${", text))


def unescaped(value: object) -> Any:
    """Undoes `escaped`."""
    return _map_texts(value, lambda text: _OPENING.sub(lambda found: "\\" * (len(found[1]) // 2) + "${", text))


def _map_texts(value: object, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def interpolate(tree: Tree) -> Tree:
    """Resolves the references in `tree`, in place."""
    pending = [(key, value) for key, value in leaves(tree) if "${" in str(value)]
    if not pending:
        return tree
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    plain = _map_texts(tree, lambda text: escaped(str(text)) if _is_on_disk(text) else str(text))
    costs, config = _Costs(plain), None
    for key, value in pending:
        costs.add(key, _first_with_reference(value))
    for key, value in pending:
        origin = _first_with_reference(value).origin
        try:
            resolved: Any = (config := config or OmegaConf.create(plain))
            for part in key:
                resolved = resolved[str(part) if isinstance(part, str) else part]
            if OmegaConf.is_config(resolved):
                resolved = OmegaConf.to_container(resolved, resolve=True)
        except (OmegaConfBaseException, RecursionError) as error:
            message = f"{quote(value)} cannot be resolved: {first_line(error)}."
            fix = (
                "name a key of the config, or a variable as ${oc.env:NAME}. For the characters themselves, write \\${."
            )
            raise ConfigError("config-interpolation", message, fix, origin.place) from error
        parent: Any = tree
        for part in key[:-1]:
            parent = parent[part]
        parent[key[-1]] = Written.at(resolved, origin) if isinstance(resolved, str) else from_python(resolved, origin)
    return tree


def _first_with_reference(value: Any) -> Written:
    while isinstance(value, list):
        value = next(item for item in value if "${" in str(item))
    return value


def _is_on_disk(text: str) -> bool:
    """Tells whether the text is a path through a file or folder that has `${` in its name."""
    path = re.match(r".*\$\{[^/\\]*", text)
    folder = text.origin.folder if isinstance(text, Written) else Path.cwd()
    return bool(path and "\0" not in text and os.path.lexists(folder / path[0]))


class _Costs:
    """Counts the work that resolving would be, without doing it, and refuses a config that passes the limits."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.references, self.characters = tree, 0, 0

    def add(self, key: Key, written: Written) -> None:
        waiting: list[tuple[Key, frozenset[Key]]] = [(key, frozenset())]
        while waiting:
            key, resolving = waiting.pop()
            for leaf, value in leaves(self._nearest(key)[1], key):
                if leaf in resolving:  # A cycle, which OmegaConf names.
                    continue
                text = str(value)
                named = _REFERENCE.findall(text)
                self.references += len(named)
                self.characters += len(text) + 100  # A node costs OmegaConf more than its text does.
                if self.references > MAX_REFERENCES or self.characters > MAX_CHARACTERS:
                    limits = f"{MAX_REFERENCES:,} references or {MAX_CHARACTERS:,} characters"
                    message = f"{quote(written)} takes the config past the limit of {limits}."
                    raise ConfigError("limit-interpolation", message, "write the values out.", written.origin.place)
                for dots, name in named:
                    start = leaf[: -len(dots)] if dots else ()
                    target = self._nearest((*start, *re.findall(r"[\w-]+", name)))[0]
                    if target or not name:  # A computed name may stand for any value.
                        waiting.append((target, resolving | {leaf}))

    def _nearest(self, key: Key) -> tuple[Key, Any]:
        """Returns the longest start of `key` that the tree has, and its value."""
        node: Any = self.tree
        found: list[str | int] = []
        for part in key:
            if isinstance(node, list) and str(part).isdigit() and int(part) < len(node):
                part = int(part)
            elif not (isinstance(node, dict) and part in node):
                break
            node = node[part]
            found.append(part)
        return tuple(found), node
