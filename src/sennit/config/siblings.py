"""The files beside a plugin that it imports. They are part of the plugin: found, compared and copied with it.

They are told from `import` statements without running anything, so a module that is named at run time is not one.
"""

import ast
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from sennit.errors import Place, quote, warn
from sennit.files import display
from sennit.hashing import digest, file_digest


def siblings(plugin: Path) -> list[Path]:
    """Lists the files in the plugin's folder that it imports, directly or through one another."""
    found, waiting = {plugin}, [plugin]
    while waiting:
        for parts in _imported_by(waiting.pop(), plugin.parent):
            files = set(_files_of(parts, plugin.parent)) - found
            found |= files
            waiting += files
    return sorted(found - {plugin})


def _imported_by(file: Path, folder: Path) -> Iterator[list[str]]:
    """Yields the parts of each dotted name that a file imports, counted from `folder`."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return  # Importing the file says what is wrong with it.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(folder).parts[: -node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*package, *module, alias.name] for alias in node.names)


def _files_of(parts: list[str], folder: Path) -> Iterator[Path]:
    if parts[0] in sys.stdlib_module_names or parts[0] == "sennit":
        return
    for part in parts:
        if (folder / part / "__init__.py").is_file():
            yield folder / part / "__init__.py"
        elif (folder / f"{part}.py").is_file():
            yield folder / f"{part}.py"
            return
        folder /= part


class _Finder:
    """Finds siblings by their names. Python asks it last, so it hides no module that could be imported without it."""

    def __init__(self) -> None:
        self.folders: dict[str, Path] = {}
        self.versions: dict[str, str] = {}
        self.served: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.folders:
            return None
        self.served.add(name)
        return PathFinder.find_spec(name, [str(self.folders[name])])


_finder = _Finder()


def make_importable(plugin: Path) -> None:
    """Lets a plugin import its siblings. Those that were edited, or belong to an earlier plugin, are read again."""
    files = {file.relative_to(plugin.parent): file_digest(file) for file in siblings(plugin)}
    if files and _finder not in sys.meta_path:
        sys.meta_path.append(_finder)
    version = digest(sorted(files.items()))
    for name in {Path(file.parts[0]).stem for file in files}:
        if name in _finder.served and _finder.versions[name] != version:
            for module in [module for module in sys.modules if module.partition(".")[0] == name]:
                del sys.modules[module]
            _finder.served.remove(name)
        _finder.folders[name], _finder.versions[name] = plugin.parent, version


def warn_of_hidden(plugin: Path) -> None:
    """Warns where an imported plugin got other code than the sibling of that name."""
    for file in siblings(plugin):
        name = ".".join(file.relative_to(plugin.parent).with_suffix("").parts).removesuffix(".__init__")
        imported = Path(getattr(sys.modules.get(name), "__file__", None) or file)
        if imported.is_file() and file_digest(imported) != file_digest(file):
            message = f"imports {quote(name)} from {display(imported)}, which differs from {display(file)} beside it."
            fix = "rename one of them, or work from a folder that does not hold the other."
            warn("plugin-import", message, fix, Place(display(plugin)))


def sibling_modules() -> list[ModuleType]:
    """Lists the imported siblings that a new process could not import by their names."""
    return [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in _finder.served]
