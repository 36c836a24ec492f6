"""The config that a run stored, read where the run is now.

It holds absolute paths, among them the run's own as `output`. If the run stands elsewhere, each path is looked for at
the same place relative to it, so a project that was moved or copied uses its own files. A file that did not come along,
as when the run alone was moved, is read where it was.
"""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sennit.config.loading import ConfigLike, load_tree
from sennit.config.settings import absolute, as_list, is_url
from sennit.config.tree import Written, leaves
from sennit.errors import Place, listing, note, warn
from sennit.experiment.schema import ExperimentSettings, from_tree, read_config
from sennit.files import display, is_run_folder

_FUNCTION = re.compile(r"(.*\.py)(:\w+)", re.DOTALL)


def read_run_config(run_folder: str | Path, overrides: Sequence[str] = ()) -> tuple[ExperimentSettings, dict[str, Any]]:
    """As `read_config`, for the config.yaml of a run."""
    tree = run_tree(run_folder, overrides)
    return from_tree(tree), tree


def read_config_or_run(config: ConfigLike, overrides: Sequence[str] = ()) -> tuple[ExperimentSettings, dict[str, Any]]:
    """For a command's CONFIG, which may be a run folder or the config.yaml in one."""
    if not isinstance(config, Mapping):
        path = Path(config).expanduser()
        run = path.parent if path.name == "config.yaml" else path
        if is_run_folder(run):
            return read_run_config(run, overrides)
    return read_config(config, overrides)


def run_tree(run_folder: str | Path, overrides: Sequence[str] = (), quiet: bool = False) -> dict[str, Any]:
    """The run's config before validation, so no plugin has been imported for it."""
    run = Path(absolute(run_folder))
    tree = load_tree(run / "config.yaml", overrides)
    move = Move.of(run)
    if "output" not in tree or not _is_override(tree["output"]):
        tree["output"] = str(run)
    if move.has_happened:
        followed, stayed = _follow(tree, move)
        if followed and not quiet and "run-moved" not in as_list(tree.get("accept")):
            _tell(move, followed, stayed)
    return tree


@dataclass(frozen=True)
class Move:
    """Where a run folder was when it stored its config, and where it is."""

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
        """What a stored path or `file.py:name` would be had it moved with the run. Other values have none."""
        return [str(folder / rest) for folder, rest in self._places(value)]

    def followed(self, value: str, holding: Sequence[str] = ()) -> str | None:
        """The counterpart that exists, if one does. A folder's must have one of the paths in `holding`."""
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
        """The deepest folder that held both the run and this path. The file system's root is no project."""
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


def _exists(folder: Path, pattern: str) -> bool:
    if os.path.lexists(folder / pattern):
        return True
    pattern = re.sub(r"\{[^{}]*\}", "*", pattern)
    return next(glob.iglob(pattern, root_dir=folder, recursive=True), None) is not None  # noqa: PTH207


def _is_override(value: Any) -> bool:
    return isinstance(value, Written) and value.origin.place.file == "override"


def _follow(tree: dict[str, Any], move: Move) -> tuple[dict[str, str], list[str]]:
    """Point the stored paths of `tree` at their counterparts. Returns those by the old paths, and the paths without."""
    under_root = []
    for key, value in leaves(tree.get("data")):
        if key[-1:] == ("path",) and key[0] != "fields":
            paths = value if isinstance(value, list) else [value]
            under_root += [path for path in paths if path and not is_url(path) and not Path(path).is_absolute()]
    followed: dict[str, str] = {}
    stayed: list[str] = []

    def visit(node: Any, key: tuple[str, ...]) -> Any:
        if isinstance(node, dict):
            return {name: item if name == "where" else visit(item, (*key, name)) for name, item in node.items()}
        if isinstance(node, list):
            return [visit(item, key) for item in node]
        if not isinstance(node, Written) or _is_override(node) or not move.shared_folder(node):
            return node
        path = move.followed(node, under_root if key == ("data", "root") else ())
        if path is None:
            stayed.append(node)
        if path is None or path == node:
            return node
        followed[node] = path
        return Written.at(path, node.origin, node.quoted)

    tree.update(visit(tree, ()))
    return followed, stayed


def _tell(move: Move, followed: dict[str, str], stayed: list[str]) -> None:
    place = Place(display(move.new))
    shown = listing(map(display, followed.values()), 4)
    note("run-moved", f"was trained in {move.old}, and reads the files that came with it: {shown}.", place=place)
    projects = {move.shared_folder(path) for path in followed}
    if left_behind := [path for path in stayed if move.shared_folder(path) in projects]:
        message = f"reads {listing(left_behind, 4)} from the folder that it came from, since this one has no copy."
        warn("run-moved", message, "copy that too, or name it with an override such as data.val=FILE.", place)
