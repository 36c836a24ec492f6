"""An MMF config with its includes and defaults. It records which keys are read, so that the others can be named."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sennit.config.parsing import Parser
from sennit.config.settings import as_list
from sennit.config.tree import typed
from sennit.errors import ConfigError, Place, SennitError, listing, quote
from sennit.files import display
from sennit.interop.mmf import defaults
from sennit.interop.mmf.defaults import Node

_REFERENCE = re.compile(r"\$\{([^${}]*)\}")
_MOST_REFERENCES, _MOST_FILES = 1000, 1000
_OLD_KEYS = {
    "model_attributes": "model_config",
    "dataset_attributes": "dataset_config",
    "training_parameters": "training",
    "optimizer_attributes": "optimizer",
    "scheduler_attributes": "scheduler",
    "dataset": "datasets",
    "data_root_dir": "data_dir",
    "imdb_files": "annotations",
    "image_features": "features",
    "features_max_len": "max_features",
    "max_iterations": "max_updates",
}


class MmfConfig:
    """Keys are dotted. `stated` is what the user's files say, and MMF's defaults lie beneath it."""

    def __init__(self, stated: Node, file: Path, package: Path | None = None) -> None:
        self.stated = self._values = stated
        self.file, self.place = file.absolute(), Place(display(file))
        self._read: set[str] = set()
        self._references = 0
        self.model = self._chosen("model", "model_config")[0]
        if self.model not in defaults.MODELS:
            message = f"is for MMF's model {quote(self.model)}, and only {listing(defaults.MODELS)} can be imported."
            fix = "train one of sennit's own models on the same data, as `sennit init` sets up."
            raise SennitError("mmf-unsupported", message, fix, self.place)
        self.datasets = self._chosen("datasets", "dataset_config")
        values = merged(defaults.GLOBAL, {"model_config": {self.model: defaults.MODELS[self.model]}})
        for own in ("defaults.yaml", f"models/{self.model}/defaults.yaml"):
            values = merged(values, _defaults_in(package, own))
        for name in self.datasets:
            values = merged(values, {"dataset_config": {name: defaults.ANY_DATASET | defaults.DATASETS.get(name, {})}})
            values = merged(values, _defaults_in(package, f"datasets/{name}/defaults.yaml"))
        self._values = merged(values, stated)

    def _chosen(self, key: str, section: str) -> list[str]:
        """MMF takes these from its command line, so an experiment's file may only have a section for each."""
        names = [name.strip() for value in as_list(self.get(key)) for name in str(value).split(",")]
        sections = list(self.peek(section) or {})
        if not names and len(sections) != 1:
            message = f"does not say which `{key}` to use, and has {listing(sections) or 'none'} under `{section}`."
            raise ConfigError("config-required", message, f"add {key}=NAME to the command, as for MMF.", self.place)
        return names or sections

    def peek(self, key: str) -> Any:
        """Returns a value as it stands, which does not count as reading it."""
        node: Any = self._values
        for part in key.split("."):
            node = node.get(part) if isinstance(node, Mapping) else None
        return node

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._resolved(self.peek(key), key)
        return default if value is None else value

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float):
            cause = "is missing" if value is None else f"is {quote(value)}, and not a number"
            raise ConfigError("config-value", f"{key} {cause}.", f"add {key}=NUMBER to the command.", self.place)
        return value

    def one_of(self, key: str, supported: Sequence[Any], default: Any = None) -> Any:
        """Reads a key, and refuses it by name unless it has one of these values. Unstated, it has the first."""
        value = self.get(key, supported[0] if default is None else default)
        if value not in supported:
            raise self.unsupported(key, f"is {quote(value)}", f"only {listing(supported)} can be imported.")
        return value

    def unsupported(self, key: str, cause: str, fix: str) -> SennitError:
        return SennitError("mmf-unsupported", f"{key} {cause}, which sennit does not implement.", fix, self.place)

    def settle(self, key: str, *translated: object) -> None:
        """Counts a key as read if it has one of these values, and otherwise leaves it to be named."""
        if self.peek(key) in translated:
            self._read.add(key)

    def replace(self, key: str, value: object) -> None:
        self._values = merged(self._values, _nested(key, value))

    def unread(self) -> list[str]:
        return [key for key in _leaves(self.stated) if not any(f"{key}.".startswith(f"{read}.") for read in self._read)]

    def located(self, path: str) -> Path:
        """Finds a relative path beside the config, beside its folder, or where the command is run."""
        places = [folder / Path(path).expanduser() for folder in (*self.file.parents[:2], Path.cwd())]
        return Path(os.path.normpath(next((place for place in places if place.exists()), places[0])))

    def _resolved(self, value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {name: self._resolved(item, key) for name, item in value.items()}
        if isinstance(value, list):
            return [self._resolved(item, key) for item in value]
        while isinstance(value, str) and (found := _REFERENCE.search(value)):
            self._references += 1
            if self._references > _MOST_REFERENCES:
                raise ConfigError("config-cycle", f"{key} refers to itself.", "write its value out.", self.place)
            target = self._target(found[1], key)
            is_whole = found[0] == value and not isinstance(target, str)
            value = self._resolved(target, key) if is_whole else value.replace(found[0], str(target), 1)
        return value

    def _target(self, reference: str, key: str) -> Any:
        resolver, colon, arguments = reference.partition(":")
        if not colon:
            self._read.add(reference)
            target = self.peek(reference)
        else:
            name, comma, fallback = (part.strip(" '\"") for part in arguments.partition(","))
            fallback = f"~/.cache/torch/mmf/{fallback}" if resolver == "resolve_dir" else fallback
            is_variable = resolver in ("oc.env", "env", "resolve_dir")
            target = typed(os.environ.get(name, fallback if comma else None)) if is_variable else None
        if target is None:
            message = f"{key} refers to ${{{reference}}}, which has no value."
            raise ConfigError("config-value", message, f"add {key}=VALUE to the command.", self.place)
        return target


def _defaults_in(package: Path | None, name: str) -> Node:
    """The user's copy of MMF may have been edited, so its own defaults go over the known ones."""
    file = package and package / "configs" / name
    return read_yaml(file, package) if file and file.is_file() else {}


def open_config(file: Path, below: Node | None, package: Path | None, overrides: Sequence[str]) -> MmfConfig:
    """Reads `file` over a checkpoint's own config. `package` is MMF's folder, and `overrides` are MMF's keys."""
    if package and not package.is_dir():
        raise ConfigError("config-missing", "is no folder.", "give MMF's folder.", Place(display(package)))
    if package and (package / "mmf").is_dir():
        package = package / "mmf"
    stated = _with_new_names(below or {})
    if file.suffix in (".yaml", ".yml"):
        stated = merged(stated, read_yaml(file, package))
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            fix = "write it as for MMF, such as training.batch_size=32."
            raise ConfigError("config-override", f"{quote(override)} is not an override.", fix)
        value = typed(Parser("override", Path.cwd(), lines=False).parse(text))
        stated = merged(stated, _with_new_names(_nested(key, value)))
    return MmfConfig(stated, file, package)


def read_yaml(file: Path, package: Path | None) -> Node:
    """Merges a file's includes in order, and the file itself last."""
    budget = iter(range(_MOST_FILES))

    def read(path: Path, including: tuple[Path, ...]) -> Node:
        place = Place(display(path))
        if path.resolve() in including or next(budget, None) is None:
            raise ConfigError("config-cycle", "includes itself.", "remove one of the includes.", place)
        if not path.is_file():
            raise ConfigError("config-missing", "does not exist.", "give MMF's config file.", place)
        node = typed(Parser(display(path), path.parent).parse(path.read_bytes()))
        if isinstance(node, str) and (path.parent / node).is_file():  # A link, as git writes it on Windows.
            node = {"includes": node}
        if not isinstance(node, dict):
            raise ConfigError("config-syntax", "holds no settings.", "give MMF's config file.", place)
        result: Node = {}
        for name in map(str, as_list(node.pop("includes", None))):
            found = _included(name, path, package)
            result = merged(result, read(found, (*including, path.resolve())) if isinstance(found, Path) else found)
        return merged(result, _with_new_names(node))

    return read(file, ())


def _included(name: str, including: Path, package: Path | None) -> Path | Node:
    """MMF looks in its own package first. The folder that was given may also be the one above that."""
    tries = [package / name, package / name.removeprefix("../")] if package else []
    tries += [including.parent / name, including.resolve().parent / name]
    found = next((path for path in map(Path, map(os.path.normpath, tries)) if path.is_file()), None)
    if found or name in defaults.INCLUDED:
        return found or defaults.INCLUDED[name]
    fix = "name MMF's folder with --includes, or import the config.yaml that MMF saved beside its checkpoints."
    raise ConfigError(
        "config-missing", f"includes {quote(name, 200)}, which was not found.", fix, Place(display(including))
    )


def merged(below: Node, above: Node) -> Node:
    """Mappings merge, and all else is replaced."""
    result = dict(below)
    for key, value in above.items():
        are_mappings = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if are_mappings else value
    return result


def _nested(key: str, value: object) -> Node:
    first, dot, rest = key.partition(".")
    return {first: _nested(rest, value) if dot else value}


def _with_new_names(node: Any, depth: int = 3) -> Any:
    """Renames the keys of before April 2020."""
    if not isinstance(node, dict) or not depth:
        return node
    return {_OLD_KEYS.get(key, str(key)): _with_new_names(value, depth - 1) for key, value in node.items()}


def _leaves(node: Node, prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"
