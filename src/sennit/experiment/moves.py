"""Where a stored path would be if it had moved with its run."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sennit.config.loading import load_tree
from sennit.config.settings import absolute

_FUNCTION = re.compile(r"(.*\.py)(:\w+)", re.DOTALL)


@dataclass(frozen=True)
class Move:
    """Holds where a run folder was when it stored its config, and where it is."""

    old: Path
    new: Path

    @classmethod
    def of(cls, run_folder: str | Path) -> Self:
        run = Path(absolute(run_folder))
        return cls(Path(absolute(load_tree(run / "config.yaml").get("output", run))), run)

    @property
    def has_happened(self) -> bool:
        return os.path.realpath(self.old) != os.path.realpath(self.new)

    def counterparts(self, value: str) -> list[str]:
        """Returns what a stored path or `file.py:name` would be had it moved with the run. Other values have none."""
        return [str(folder / rest) for folder, rest in self._places(value)]

    def followed(self, value: str, holding: Sequence[str] = ()) -> str | None:
        """Returns the counterpart that exists, if one does. A folder's must have one of the paths in `holding`."""
        for folder, rest in self._places(value):
            function = _FUNCTION.fullmatch(rest)
            if not _exists(folder, function[1] if function else rest):
                continue
            if holding:
                is_same = any(_exists(folder / rest, inner) for inner in holding)
            else:
                is_same = bool(rest) or self._is_copy(Path(value), folder)
            if is_same:
                return str(folder / rest)
        return None

    def shared_folder(self, value: str) -> Path | None:
        """Returns the deepest folder that held both the run and this path. The file system's root is no project."""
        path = Path(value)
        if not path.is_absolute():
            return None
        for folder in (self.old, *self.old.parents[:-1]):
            if path.is_relative_to(folder):
                return folder
        return None

    def _places(self, value: str) -> list[tuple[Path, str]]:
        shared = self.shared_folder(value)
        if shared is None:
            return []
        depth = len(self.old.relative_to(shared).parts)
        rest = os.sep.join(Path(value).relative_to(shared).parts)  # noqa: PTH118
        places = []
        for run in dict.fromkeys([self.new, self.new.resolve()]):
            folders = (run, *run.parents)
            if depth < len(folders):
                places.append((folders[depth], rest))
        return places

    def _is_copy(self, old: Path, new: Path) -> bool:
        """Every run has folders above it, so that one exists proves nothing. Most of what it held must be there."""
        if old == self.old or not old.is_dir():
            return True
        names = {path.name for path in old.glob("[!.]*")} - {self.old.relative_to(old).parts[0]}
        return 2 * sum(os.path.lexists(new / name) for name in names) >= len(names)


def exists(value: str) -> bool:
    """Tells whether a stored path, pattern or `file.py:name` names anything."""
    function = _FUNCTION.fullmatch(value)
    path = Path(function[1] if function else value)
    folder = next((parent for parent in path.parents if parent.is_dir()), path)
    return _exists(folder, str(path.relative_to(folder)))


def _exists(folder: Path, pattern: str) -> bool:
    if os.path.lexists(folder / pattern):
        return True
    pattern = re.sub(r"\{[^{}]*\}", "*", pattern)
    return next(glob.iglob(pattern, root_dir=folder, recursive=True), None) is not None  # noqa: PTH207
