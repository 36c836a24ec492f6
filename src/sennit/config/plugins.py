"""Imports the modules and files that register a user's components."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import xxhash

from sennit.config.settings import absolute, as_list
from sennit.errors import ConfigError, Place, SennitError, first_line, quote

MODULE_PREFIX = "sennit_plugin_"


def load_plugins(plugins: Any) -> list[str]:
    """Import each, and return them with files as absolute paths."""
    loaded = []
    for plugin in as_list(plugins):
        name = absolute(plugin) if str(plugin).endswith(".py") else str(plugin)
        try:
            _import_file(Path(name)) if name.endswith(".py") else importlib.import_module(name)
        except SennitError:
            raise
        except Exception as error:
            raise ConfigError(
                "plugin-import",
                f"the plugin {quote(name, 300)} cannot be imported: {type(error).__name__}: {first_line(error)}.",
                "give a .py file or an installed module. --debug shows the traceback.",
                plugin.origin.place if hasattr(plugin, "origin") else Place(),
            ) from error
        loaded.append(name)
    return list(dict.fromkeys(loaded))


def _import_file(path: Path) -> None:
    # Named by content: two files with one name stay apart, and an edited file is read again.
    name = f"{MODULE_PREFIX}{path.stem}_{xxhash.xxh3_64_hexdigest(path.read_bytes())}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
