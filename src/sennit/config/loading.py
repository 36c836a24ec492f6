"""Reads a config file or recipe with its includes and overrides into one tree."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from sennit.config.tree import Origin, Written, leaves, merge
from sennit.errors import ConfigError, Finding, Place, closest, first_line, listing, quote
from sennit.files import display

RECIPES = Path(__file__).parent.parent / "recipes"
_MAX_VALUES = 1_000_000

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


def recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_tree(config: ConfigLike, overrides: Sequence[str] = ()) -> dict[str, Any]:
    if isinstance(config, Mapping):
        tree = _with_includes(_from_python(config, Origin(Place("config"), Path.cwd())), ())
    else:
        tree = _read(_find(os.fspath(config), Path.cwd(), Place()), ())
    for override in overrides:
        tree = merge(tree, _parse_override(override))
    return _interpolate(tree)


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
        chain = " -> ".join(file.name for file in (*including, path))
        raise ConfigError("config-cycle", f"includes itself: {chain}.", "remove one of the includes.", Place(shown))
    try:
        text = _decode(path.read_bytes())
    except (OSError, UnicodeError) as error:
        fix = "check that you may read it, and save it as UTF-8."
        raise ConfigError("config-syntax", f"cannot be read: {error}.", fix, Place(shown)) from error
    tree = _Parser(shown, Path.cwd() if is_recipe else path.absolute().parent).parse(text)
    if not isinstance(tree, dict):
        fix = "write `key: value` lines, such as `task: classify`."
        raise ConfigError("config-syntax", "holds no settings.", fix, Place(shown, 1))
    return _with_includes(tree, (*including, path.resolve()))


def _decode(data: bytes) -> str:
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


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


def _from_python(value: Any, origin: Origin) -> Any:
    if isinstance(value, Mapping):
        return {Written.at(str(key), origin): _from_python(item, origin) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_from_python(item, origin) for item in value]
    return Written.at(os.fspath(value), origin, quoted=True) if isinstance(value, str | os.PathLike) else value


class _Parser:
    """YAML text -> a tree of Written scalars."""

    def __init__(self, file: str, folder: Path, lines: bool = True) -> None:
        self.file, self.folder, self.lines = file, folder, lines
        self.values = 0
        self.problems: list[Finding] = []

    def parse(self, text: str) -> Any:
        try:
            node = yaml.compose(text, Loader=yaml.SafeLoader)
            tree = node and self._convert(node)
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
        self.values += 1
        if self.values > _MAX_VALUES:
            raise yaml.YAMLError(f"its aliases expand to over {_MAX_VALUES:,} values")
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


def _interpolate(tree: dict[str, Any]) -> dict[str, Any]:
    """Resolve `${a.b}` and `${oc.env:NAME}`."""
    pending = [(key, value) for key, value in leaves(tree) if "${" in str(value)]
    if not pending:
        return tree
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list) else value and _untagged(value)

    for key, value in pending:
        origin = next(item.origin for item in (value if isinstance(value, list) else [value]) if "${" in str(item))
        try:
            resolved: Any = OmegaConf.create(plain(tree))
            for part in key:
                resolved = resolved[_untagged(part)]
            if OmegaConf.is_config(resolved):
                resolved = OmegaConf.to_container(resolved, resolve=True)
        except OmegaConfBaseException as error:
            message = f"{quote(value)} cannot be resolved: {first_line(error)}."
            fix = "name a key that the config states, or an environment variable as ${oc.env:NAME}."
            raise ConfigError("config-interpolation", message, fix, origin.place) from error
        parent: Any = tree
        for part in key[:-1]:
            parent = parent[part]
        parent[key[-1]] = Written.at(resolved, origin) if isinstance(resolved, str) else _from_python(resolved, origin)
    return tree


def _untagged(value: Any) -> Any:
    return str(value) if isinstance(value, Written) else value
