"""Fingerprints of the user's code that an experiment runs: its plugins, and its fields' transforms.

A file counts whole, comments included. So do the files beside it that it imports, but no installed package.
"""

import importlib.util
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

from sennit.config.settings import absolute, as_list
from sennit.config.siblings import siblings
from sennit.config.tree import Written
from sennit.experiment.schema import ExperimentSettings
from sennit.hashing import digest
from sennit.training.run_folder import RunFolder

Code = list[list[str]]
"""Pairs of a name and a fingerprint, in order. Two files may have one name."""


def code_of(settings: ExperimentSettings) -> Code:
    pairs = set()
    for piece in [*settings.plugins, *(home for part in settings.parts.values() for home in _transforms(part))]:
        with suppress(OSError, TypeError, ValueError, ImportError):  # Code without a source cannot be compared.
            if callable(piece):
                function = piece if inspect.isroutine(piece) else type(piece)
                if not _is_installed(Path(inspect.getfile(function))):
                    pairs.add((f"{function.__qualname__}()", digest(inspect.getsource(function))))
            elif piece.endswith(".py"):
                pairs.update((file.name, _fingerprint(file)) for file in (Path(piece), *siblings(Path(piece))))
            elif (spec := importlib.util.find_spec(piece)) and spec.origin and not _is_installed(Path(spec.origin)):
                pairs.add((piece, _fingerprint(Path(spec.origin))))
    return sorted(map(list, pairs))


def trained_code(folder: RunFolder) -> Code:
    """Returns the code that a run was trained with.

    A run in format 1 did not record it, but has copies of the files in its model folder.
    """
    summary = folder.summary()
    if "code" in summary:
        return summary["code"]
    copies = {(file.name, _fingerprint(file)) for file in folder.model.glob("plugins/[0-9]*/*.py")}
    return sorted(map(list, copies))


def edited(before: Code, now: Code) -> list[str]:
    """Returns the names of code that has taken the place of other code.

    A plugin that was only added or dropped is none.
    """
    known, kept = {fingerprint for _, fingerprint in before}, {fingerprint for _, fingerprint in now}
    gone = {name for name, fingerprint in before if fingerprint not in kept}
    new = [name for name, fingerprint in now if fingerprint not in known]
    return [name for name in new if name in gone] or (new if gone else [])


def _transforms(settings: ExperimentSettings) -> list[Any]:
    """Finds each transform, as a callable or as the file or module that holds it."""
    transforms = [getattr(field, "transform", None) for field in settings.data.fields.values()]
    for source in [*as_list(settings.data.train), *as_list(settings.data.val)]:
        transforms += [keys.get("transform") for keys in getattr(source, "fields", {}).values()]
    homes = []
    for transform in filter(None, transforms):
        home = transform if callable(transform) else str(transform).rpartition(":")[0]
        if isinstance(transform, Written) and home.endswith(".py"):
            home = absolute(Written.at(home, transform.origin))
        homes.append(home)
    return homes


def _is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts))


def _fingerprint(file: Path) -> str:
    return digest(file.read_text("latin-1"))  # Any bytes decode, and the kind of line ending drops out.
