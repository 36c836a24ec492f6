"""Reads a config file or recipe with its includes and overrides into one tree."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from sennit.config.interpolation import interpolate
from sennit.config.tree import Origin, Written, dotted, from_python, leaves, merge
from sennit.errors import ConfigError, Finding, Place, closest, first_line, listing, note, quote
from sennit.files import display

RECIPES = Path(__file__).parent.parent / "recipes"
_MAX_VALUES = 1_000_000

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


def recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_tree(config: ConfigLike, overrides: Sequence[str] = ()) -> dict[str, Any]:
    if isinstance(config, Mapping):
        tree = _with_includes(from_python(config, Origin(Place("config"), Path.cwd())), ())
    else:
        tree = _read(_find(os.fspath(config), Path.cwd(), Place()), ())
    for override in overrides:
        tree = _overridden(tree, override)
    return interpolate(tree)


def _overridden(tree: dict[str, Any], override: str) -> dict[str, Any]:
    change = _parse_override(override)
    changed: dict[str, Any] = merge(tree, change)
    for key, _ in leaves(change):
        if key[-1] == "type" or key in (("task",), ("model",), ("optimizer",)):
            node = key[:-1] if key[-1] == "type" else key
            kept = {leaf[: len(node) + 1] for leaf, _ in leaves(changed)}
            before = dict.fromkeys(leaf[: len(node) + 1] for leaf, _ in leaves(tree) if leaf[: len(node)] == node)
            if lost := [dotted(leaf) for leaf in before if leaf not in kept and leaf not in (node, (*node, "type"))]:
                message = f"{quote(override)} sets {listing(lost)} back to the new type's defaults."
                note("settings-reset", message, "to keep one, give it again after that override.")
    return changed


def _find(name: str, folder: Path, place: Place) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if name in recipes():
        return RECIPES / f"{name}.yaml"
    if (path / "config.yaml").is_file():
        return path / "config.yaml"
    near = closest(name, recipes())
    fix = f'did you mean the recipe "{near}"?' if near else f"give a YAML file or a recipe: {listing(recipes(), 50)}."
    raise ConfigError("config-missing", f"{quote(name, 200)} is neither a file nor a recipe.", fix, place)


def _read(path: Path, including: tuple[Path, ...]) -> dict[str, Any]:
    is_recipe = path.parent == RECIPES
    shown = f"recipe {path.stem}" if is_recipe else display(path)
    if path.resolve() in including:
        cycle = " -> ".join(file.name for file in (*including, path))
        raise ConfigError("config-cycle", f"includes itself: {cycle}.", "remove one of the includes.", Place(shown))
    try:
        text = path.read_bytes()
    except OSError as error:
        fix = "check that you may read it."
        raise ConfigError("config-syntax", f"cannot be read: {error}.", fix, Place(shown)) from error
    tree = _Parser(shown, Path.cwd() if is_recipe else path.absolute().parent).parse(text)
    if not isinstance(tree, dict):
        fix = "write `key: value` lines, such as `task: classify`."
        raise ConfigError("config-syntax", "holds no settings.", fix, Place(shown, 1))
    return _with_includes(tree, (*including, path.resolve()))


def _with_includes(tree: dict[str, Any], including: tuple[Path, ...]) -> dict[str, Any]:
    place = next((key.origin.place for key in tree if isinstance(key, Written) and key == "include"), Place())
    includes = tree.pop("include", None) or []
    merged: dict[str, Any] = {}
    for name in includes if isinstance(includes, list) else [includes]:
        if not isinstance(name, Written):
            raise ConfigError(
                "config-value", "include takes file or recipe names.", "write `include: [a.yaml]`.", place
            )
        merged = _stack(merged, _read(_find(name, name.origin.folder, name.origin.place), including))
    return _stack(merged, tree)


def _stack(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = merge(below, above)
    if isinstance(below.get("plugins"), list) and isinstance(above.get("plugins"), list):
        merged["plugins"] = below["plugins"] + above["plugins"]  # The included file still needs its own.
    return merged


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.removeprefix("+").partition("=")
    if not equals or not all(key.split(".")):
        fix = "write it as key=value, such as optimizer.lr=5e-5."
        raise ConfigError("config-override", f"{quote(override)} is not an override.", fix)
    origin = Origin(Place("override"), Path.cwd())
    # Only quotes, lists and mappings are YAML here, so that `#`, `: ` and `{id}.jpg` need no escaping.
    is_yaml = re.fullmatch(r"""\[.*\]|\{(.*:.*)?\}|".*"|'.*'|null|~|""", text.strip(), re.DOTALL)
    value = _Parser("override", Path.cwd(), lines=False).parse(text) if is_yaml else Written.at(text, origin)
    for part in reversed(key.split(".")):
        value = {Written.at(part, origin): value}
    return value  # type: ignore[return-value]


def _size(node: yaml.Node, known: dict[int, int]) -> int:
    """How many values a node expands to. A long text counts as several."""
    if id(node) not in known:
        if isinstance(node, yaml.ScalarNode):
            known[id(node)] = 1 + len(node.value) // 100
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known[id(node)]


class _Parser:
    """YAML text -> a tree of Written scalars."""

    def __init__(self, file: str, folder: Path, lines: bool = True) -> None:
        self.file, self.folder, self.lines = file, folder, lines
        self.problems: list[Finding] = []

    def parse(self, text: str | bytes) -> Any:
        try:
            node = yaml.compose(text, Loader=yaml.SafeLoader)
            if node and _size(node, {}) > _MAX_VALUES:
                message = f"holds more than the limit of {_MAX_VALUES:,} values, once its aliases are written out."
                raise ConfigError("config-syntax", message, "use fewer aliases.", self._place(0))
            tree = node and self._convert(node)
        except yaml.reader.ReaderError as error:
            message = f"cannot be read as text at position {error.position}: {error.reason}."
            raise ConfigError("config-syntax", message, "save it as UTF-8.", Place(self.file)) from error
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            raise ConfigError(
                "config-syntax",
                f"is not valid YAML: {getattr(error, 'problem', None) or first_line(error)}.",
                "indent with spaces, and put quotes around a value that holds `{`, `: `, `*` or `#`.",
                self._place(mark.line if mark else 0),
            ) from error
        if self.problems:
            raise ConfigError.of(self.problems)
        return tree

    def _place(self, line: int) -> Place:
        return Place(self.file, line + 1 if self.lines else None)

    def _convert(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if node.tag.endswith(":null"):
            return None
        origin = Origin(self._place(node.start_mark.line), self.folder)
        return Written.at(node.value, origin, quoted=bool(getattr(node, "style", None)))

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            place, value = self._place(key_node.start_mark.line), self._convert(value_node)
            if key_node.tag.endswith(":merge"):
                for base in value if isinstance(value, list) else [value]:
                    inherited = {**base, **inherited} if isinstance(base, dict) else inherited
            elif not isinstance(key_node.value, str):
                fix = "put quotes around a value that starts with `{` or `[`."
                self.problems.append(Finding("config-syntax", "error", "a key must be a name.", fix, *place))
            elif key_node.value in own:
                message = f"{quote(key_node.value)} is set twice."
                self.problems.append(Finding("config-duplicate", "error", message, "keep one of the two.", *place))
            else:
                own[Written.at(key_node.value, Origin(place, self.folder))] = value
        return inherited | own
