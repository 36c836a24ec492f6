"""Reads a config file or recipe with its includes and overrides into one tree."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sennit.config.interpolation import interpolate
from sennit.config.parsing import Parser
from sennit.config.tree import Key, Origin, Tree, Written, dotted, from_python, leaves, merge
from sennit.errors import ConfigError, Place, closest, listing, note, quote
from sennit.files import display

RECIPES = Path(__file__).parent.parent / "recipes"

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


def recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_tree(config: ConfigLike, overrides: Sequence[str] = ()) -> Tree:
    """Reads a config, lays the overrides over it in order, and resolves its `${...}`."""
    if isinstance(config, Mapping):
        tree = _with_includes(from_python(config, Origin(Place("config"), Path.cwd())), ())
    else:
        tree = _read(_find(os.fspath(config), Path.cwd(), Place()), ())
    resets = []
    for override in overrides:
        change = _parse_override(override)
        before, tree = tree, merge(tree, change)
        for component in _retyped(change):
            kept = _settings_of(tree, component)
            resets.append((override, component, [name for name in _settings_of(before, component) if name not in kept]))
    for override, component, dropped in resets:
        given_again = _settings_of(tree, component)
        if lost := [name for name in dropped if name not in given_again]:
            message = f"{quote(override)} sets {listing(lost)} back to the new type's defaults."
            note("settings-reset", message, "to keep one, give it again after that override.")
    return interpolate(tree)


def _retyped(change: Tree) -> list[Key]:
    """Lists the components to which an override gives a type."""
    keys = [key for key, _ in leaves(change)]
    by_short_form = [key for key in keys if key in (("task",), ("model",), ("optimizer",))]
    return by_short_form + [key[:-1] for key in keys if key[-1] == "type"]


def _settings_of(tree: Tree, component: Key) -> list[str]:
    """Lists the dotted keys that a component states beside its type."""
    depth = len(component)
    keys = [leaf[: depth + 1] for leaf, _ in leaves(tree) if leaf[:depth] == component and len(leaf) > depth]
    return [dotted(key) for key in dict.fromkeys(keys) if key[-1] != "type"]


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


def _read(path: Path, including: tuple[Path, ...]) -> Tree:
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
    tree = Parser(shown, Path.cwd() if is_recipe else path.absolute().parent).parse(text)
    if not isinstance(tree, dict):
        fix = "write `key: value` lines, such as `task: classify`."
        raise ConfigError("config-syntax", "holds no settings.", fix, Place(shown, 1))
    return _with_includes(tree, (*including, path.resolve()))


def _with_includes(tree: Tree, including: tuple[Path, ...]) -> Tree:
    place = next((key.origin.place for key in tree if isinstance(key, Written) and key == "include"), Place())
    includes = tree.pop("include", None) or []
    merged: Tree = {}
    for name in includes if isinstance(includes, list) else [includes]:
        if not isinstance(name, Written):
            raise ConfigError(
                "config-value", "include takes file or recipe names.", "write `include: [a.yaml]`.", place
            )
        merged = _stack(merged, _read(_find(name, name.origin.folder, name.origin.place), including))
    return _stack(merged, tree)


def _stack(below: Tree, above: Tree) -> Tree:
    merged: Tree = merge(below, above)
    if isinstance(below.get("plugins"), list) and isinstance(above.get("plugins"), list):
        merged["plugins"] = below["plugins"] + above["plugins"]  # The included file still needs its own.
    return merged


def _parse_override(override: str) -> Tree:
    key, equals, text = override.removeprefix("+").partition("=")
    if not equals or not all(key.split(".")):
        fix = "write it as key=value, such as optimizer.lr=5e-5."
        raise ConfigError("config-override", f"{quote(override)} is not an override.", fix)
    origin = Origin(Place("override"), Path.cwd())
    # Only quotes, lists and mappings are YAML here, so that `#`, `: ` and `{id}.jpg` need no escaping.
    is_yaml = re.fullmatch(r"""\[.*\]|\{(.*:.*)?\}|".*"|'.*'|null|~|""", text.strip(), re.DOTALL)
    value = Parser("override", Path.cwd(), lines=False).parse(text) if is_yaml else Written.at(text, origin)
    for part in reversed(key.split(".")):
        value = {Written.at(part, origin): value}
    return value  # type: ignore[return-value]
