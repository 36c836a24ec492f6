"""Imports the modules and files that register a user's components."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from sennit.config.settings import absolute, as_list, invalid
from sennit.config.siblings import make_importable, sibling_modules, siblings, warn_of_hidden
from sennit.config.tree import Written
from sennit.errors import ConfigError, Place, SennitError, first_line, quote
from sennit.hashing import digest, file_digest

_MODULE_PREFIX = "sennit_plugin_"


def plugin_names(plugins: object) -> list[str]:
    """Lists modules by their names, and files by their absolute paths."""
    return [absolute(plugin) if str(plugin).endswith(".py") else str(plugin) for plugin in as_list(plugins)]


def load_plugins(plugins: object) -> list[str]:
    """Imports one plugin or a list of them, and returns their names."""
    for plugin, name in zip(as_list(plugins), plugin_names(plugins), strict=True):
        _import(name, plugin.origin.place if isinstance(plugin, Written) else Place())
    return list(dict.fromkeys(plugin_names(plugins)))


def _import(name: str, place: Place) -> ModuleType:
    try:
        return _import_file(Path(name)) if name.endswith(".py") else importlib.import_module(name)
    except SennitError:
        raise
    except Exception as error:
        message = f"the plugin {quote(name, 300)} cannot be imported: {type(error).__name__}: {first_line(error)}."
        raise ConfigError("plugin-import", message, _import_fix(name, error), place) from error


def _import_fix(plugin: str, error: Exception) -> str:
    if not plugin.endswith(".py") or not Path(plugin).is_file():
        return "give a .py file or an installed module. --debug shows the traceback."
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return "mend the file. --debug shows the traceback."
    folder, module = Path(plugin).parent, error.name.partition(".")[0]
    if (folder / f"{module}.py").is_file() or (folder / module).is_dir():
        return f"name {quote(error.name)} in an `import` statement, so that it is found and kept with the model."
    return f"install the package that has {quote(error.name)}."


def is_imported(plugin: str) -> bool:
    is_file = plugin.endswith(".py") and Path(plugin).is_file()
    return (_module_name(Path(plugin)) if is_file else plugin) in sys.modules


def _module_name(path: Path) -> str:
    # By content: two files with one name stay apart, and an edited file is read again.
    content = digest([file_digest(file) for file in (path, *siblings(path))])
    return f"{_MODULE_PREFIX}{path.stem}_{content[:16]}"


def modules_from_files() -> list[ModuleType]:
    """Lists the imported plugins and their siblings, which a new process could not import by their names."""
    plugins = [module for name, module in list(sys.modules.items()) if name.startswith(_MODULE_PREFIX)]
    return plugins + sibling_modules()


def _import_file(path: Path) -> ModuleType:
    name = _module_name(path)
    make_importable(path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
        warn_of_hidden(path)
    return sys.modules[name]


def _function(value: object) -> Callable[..., Any] | str:
    if callable(value):
        return value
    home, colon, name = str(value).rpartition(":")
    if not (colon and name.isidentifier()):
        raise invalid(f"is {quote(value)}.", "name a function as file.py:name or module:name.")
    home = Written.at(home, value.origin) if isinstance(value, Written) else home
    return f"{absolute(home) if home.endswith('.py') else home}:{name}"


def _function_name(value: Callable[..., Any] | str) -> str:
    return value if isinstance(value, str) else f"{value.__module__}:{getattr(value, '__name__', type(value).__name__)}"


Function = Annotated[Any, PlainValidator(_function), PlainSerializer(_function_name, when_used="json")]
"""A callable, or its name as `file.py:name` or `module:name`."""


def load_function(function: Callable[..., Any] | str) -> Callable[..., Any]:
    """Returns the callable that a Function setting names."""
    if callable(function):
        return function
    home, _, name = function.rpartition(":")
    found = getattr(_import(home, Place()), name, None)
    if not callable(found):
        raise ConfigError("plugin-import", f"{home} has no function {quote(name)}.", "correct the name.")
    return found
