"""The overrides that a trained model takes when it is loaded to predict."""

from collections.abc import Mapping
from typing import Any

from sennit.config.tree import dotted, leaves, merge
from sennit.errors import ConfigError, quote, warn
from sennit.experiment.saved import SavedModel
from sennit.experiment.stored_config import path_now
from sennit.experiment.trained import require_field
from sennit.files import is_run_folder


def split_by_set(saved: SavedModel, changes: dict[str, Any], task: str | None) -> dict[str, dict[str, Any]]:
    """Returns each set's overrides. Those that name no set are for `task`."""
    by_set = changes.pop("sets", {})
    if not isinstance(by_set, dict) or not all(isinstance(of_set, dict) for of_set in by_set.values()):
        raise ConfigError("config-value", "a trained model keeps its sets.", "change a setting of one.")
    for name in [*by_set, *([] if task is None else [task])]:
        saved.require_set(name)
    if task is not None:
        by_set[task] = merge(by_set.get(task, {}), changes)
        for name in by_set.keys() - {task}:
            warn("setting-unused", f"sets.{name} has no effect: this predicts for {quote(task)}.", "leave it out.")
    elif changes:
        key = dotted(next(leaves(changes))[0])
        raise ConfigError("config-value", f"{key} does not say which set it is for.", f"write sets.NAME.{key}.")
    return by_set


def with_moved_files(saved: SavedModel, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A field's feature file, where it has moved with the project that the run is in."""
    run, merged = saved.folder.parent, dict(changes)
    for name, stored in saved.about["fields"].items():
        for key in ("file", "ids"):
            if isinstance(stored.get(key), str) and is_run_folder(run) and (run / "config.yaml").is_file():
                merged[name] = {key: path_now(run, stored[key])} | merged.get(name, {})
    return merged


def require_fit_changes(saved: SavedModel, task: Any, fields: Any) -> None:
    if not isinstance(task, Mapping) or task.get("type", saved.task_settings.type) != saved.task_settings.type:
        raise ConfigError("config-value", "a trained model keeps its task.", "change its settings, as task.KEY=VALUE.")
    for name, changes in fields.items() if isinstance(fields, Mapping) else [("", None)]:
        if not isinstance(changes, Mapping):
            fix = f"change a setting of one, as in data.fields.{name or 'text'}.column=NAME."
            raise ConfigError("config-value", "a trained model keeps its fields.", fix)
        require_field(name, list(saved.about["fields"]))
