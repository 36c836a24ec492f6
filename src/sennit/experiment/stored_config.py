"""The config that a run stored, read where the run is now.

It holds absolute paths, among them the run's own as `output`. If the run stands elsewhere, each path is looked for at
the same place relative to it, so a project that was moved or copied uses its own files. A name such as train.csv proves
little, so those files are taken only if the config or some of the trained rows came too, or if the originals are gone.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sennit.config.loading import ConfigLike, load_tree
from sennit.config.sets import set_trees
from sennit.config.settings import absolute, as_list, is_url
from sennit.config.tree import Key, Tree, Written, leaves
from sennit.config.validation import validated
from sennit.data.sources.opening import read
from sennit.errors import Finding, Place, SennitError, Severity, announce, listener, listing
from sennit.experiment.data import Sources, fingerprints
from sennit.experiment.moves import Move, exists
from sennit.experiment.schema import DataSettings, ExperimentSettings, from_tree, is_share, read_config
from sennit.experiment.splits import shares
from sennit.files import display, is_run_folder
from sennit.training.run_files import CONFIG
from sennit.training.run_folder import RunFolder

_OVERRIDE_FIX = "name the file that you mean with an override, such as data.train=FILE or data.val=FILE."


def read_run_config(run_folder: str | Path, overrides: Sequence[str] = ()) -> tuple[ExperimentSettings, Tree]:
    """Reads the config.yaml of a run, as `read_config` reads any other."""
    tree = run_tree(run_folder, overrides)
    return from_tree(tree), tree


def read_config_or_run(config: ConfigLike, overrides: Sequence[str] = ()) -> tuple[ExperimentSettings, Tree]:
    """Reads a command's CONFIG, which may be a run folder or the config.yaml in one."""
    if not isinstance(config, Mapping):
        path = Path(config).expanduser()
        run = path.parent if path.name == CONFIG else path
        if is_run_folder(run):
            return read_run_config(run, overrides)
    return read_config(config, overrides)


def run_tree(run_folder: str | Path, overrides: Sequence[str] = (), quiet: bool = False) -> Tree:
    """Returns the run's config before validation, so no plugin has been imported for it."""
    move = Move.of(run_folder)
    tree = load_tree(move.new / CONFIG, overrides)
    output = tree["output"] if _is_override(tree.get("output")) else str(move.new)
    if move.has_happened:
        neighbours = _Neighbours.of(move)
        if not quiet and "run-moved" not in as_list(tree.get("accept")):
            for finding in neighbours.findings(_stored_paths(tree, move)):
                announce(finding)
        if neighbours.are_the_project:
            tree = _with_counterparts(tree, neighbours.counterparts)
    return tree | {"output": output}


def path_now(run_folder: str | Path, path: str) -> str:
    """Returns where a run now reads a file that it stored the path of."""
    move = Move.of(run_folder)
    counterpart = move.followed(path) if move.has_happened else None
    return counterpart if counterpart and (not exists(path) or _Neighbours.of(move).are_the_project) else path


@dataclass(frozen=True)
class _Neighbours:
    """Holds the files that stand around a moved run as its own stood around it, and the signs that they are those."""

    move: Move
    counterparts: dict[str, str]
    """By stored path, for the paths that have one."""
    summary: dict[str, Any]

    @classmethod
    def of(cls, move: Move) -> "_Neighbours":
        tree, counterparts = load_tree(move.new / CONFIG), {}
        for path, key in _stored_paths(tree, move).items():
            counterpart = move.followed(path, _under_root(tree, path) if key[-2:] == ("data", "root") else ())
            if counterpart and counterpart != path:
                counterparts[path] = counterpart
        return cls(move, counterparts, RunFolder(move.new).summary() if is_run_folder(move.new) else {})

    @cached_property
    def has_config(self) -> bool:
        """Whether the config that the run was trained from came too."""
        return any(_came_along(self.move, name) for name in self.summary.get("configs", ()))

    @cached_property
    def has_other_rows(self) -> bool:
        """Whether the counterparts hold data, and no split of it has the rows that the run recorded."""
        return _has_other_rows(load_tree(self.move.new / CONFIG), self.counterparts, self.summary)

    @property
    def are_the_project(self) -> bool:
        return self.has_config or not all(map(exists, self.counterparts)) or not self.has_other_rows

    def findings(self, stored: Mapping[str, Key]) -> list[Finding]:
        """Says where each of these stored paths is read."""
        followed = [path for path in stored if path in self.counterparts]
        stayed = [path for path in stored if not self.move.followed(path) and exists(path)]
        found = listing((display(self.counterparts[path]) for path in followed), 4)
        said: list[tuple[Severity, str, str]] = []
        if followed and not self.are_the_project:
            message = f"reads {listing(followed, 4)} as in training, and not {found} near it, whose rows differ."
            said.append(("warning", message, _OVERRIDE_FIX))
        elif followed and self.has_other_rows:
            said.append(("warning", f"reads {found} near it, whose rows are not those of its training.", _OVERRIDE_FIX))
        elif followed:
            said.append(("info", f"reads the files that came with it: {found}.", ""))
        projects = set(map(self.move.shared_folder, self.counterparts)) if self.are_the_project else set()
        if stayed and (self.has_config or projects & set(map(self.move.shared_folder, stayed))):
            message = f"reads {listing(stayed, 4)} from the old place, since this one has no copy."
            said.append(("warning", message, f"copy that too, or {_OVERRIDE_FIX}"))
        elif stayed:
            said.append(("info", f"still reads {listing(stayed, 4)}.", ""))
        start, place = f"was trained in {self.move.old}, and ", Place(display(self.move.new))
        return [Finding("run-moved", severity, start + message, fix, *place) for severity, message, fix in said]


def _came_along(move: Move, name: str) -> bool:
    """Tells whether a file, named relative to the run, was moved or copied with it."""
    old, new = move.old / name, move.new / name
    if not new.is_file() or not move.old.exists():  # Moving the run alone leaves the file behind.
        return new.is_file() and not Path(absolute(old)).exists()
    return old.is_file() and not old.samefile(new) and old.read_bytes() == new.read_bytes()


def _has_other_rows(tree: Tree, counterparts: Mapping[str, str], summary: Mapping[str, Any]) -> bool:
    """Returns False where that cannot be told, as for a stream or a source whose plugin is not imported."""
    splits = []
    for stored, moved in zip(_data_of(tree), _data_of(_with_counterparts(tree, counterparts)), strict=True):
        for split in summary.get("data", {}):
            has_moved = any(stored.get(key) != moved.get(key) for key in (split, "root"))
            if has_moved and stored.get(split) and not is_share(stored.get(split)):
                splits.append((split, moved))
    token = listener.set(lambda finding: False)  # The sources are announced when they are opened for use.
    try:
        for split, moved in reversed(splits):  # The training split is the largest, and may not be needed.
            data = validated(DataSettings.model_validate, moved)
            prints = fingerprints({split: _opened(data, split, summary["format"])}, summary["format"])[split]
            if all(mark in summary["data"][split] for mark in prints):
                return False
    except SennitError as error:
        return error.findings[0].code != "config-value"  # Files that its settings do not fit hold other rows.
    finally:
        listener.reset(token)
    return bool(splits)


def _opened(data: DataSettings, split: str, run_format: int) -> Sources:
    return shares(data, run_format)[split] if split == "train" else list(map(read, as_list(getattr(data, split))))


def _is_override(value: object) -> bool:
    return isinstance(value, Written) and value.origin.place.file == "override"


def _data_of(tree: Tree) -> list[Tree]:
    """Returns the `data` section of a config, or that of each of its sets."""
    return [part.get("data") or {} for part in (set_trees(tree) or {"": tree}).values()]


def _under_root(tree: Tree, root: str) -> list[str]:
    """Lists the sources' paths that start at this `data.root`."""
    paths = []
    for key, value in leaves([data for data in _data_of(tree) if data.get("root") == root]):
        if key[-1:] == ("path",) and key[1] != "fields":
            paths += [path for path in as_list(value) if path and not is_url(path) and not Path(path).is_absolute()]
    return paths


def _stored_paths(tree: Tree, move: Move) -> dict[str, Key]:
    """Returns the stored paths that share a folder with the run, each with its key."""
    paths: dict[str, Key] = {}

    def collect(key: Key, text: Written) -> Written:
        if key != ("output",) and move.shared_folder(text):
            paths.setdefault(text, key)
        return text

    _map_stored(tree, collect)
    return paths


def _with_counterparts(tree: Tree, counterparts: Mapping[str, str]) -> Tree:
    return _map_stored(tree, lambda _, text: Written.at(counterparts.get(text, text), text.origin, text.quoted))


def _map_stored(node: Any, change: Callable[[Key, Written], Written], key: Key = ()) -> Any:
    """Changes each text of a tree that could be a path and is no override."""
    if isinstance(node, dict):
        return {
            name: item if name == "where" else _map_stored(item, change, (*key, name)) for name, item in node.items()
        }
    if isinstance(node, list):
        return [_map_stored(item, change, key) for item in node]
    return change(key, node) if isinstance(node, Written) and not _is_override(node) else node
