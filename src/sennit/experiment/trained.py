"""A run's best model with the run's data, under overrides that each act, are refused, or are named as unused."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sennit.config.plugins import plugin_names
from sennit.config.sets import in_set
from sennit.config.tree import differences
from sennit.data.fields.base import Field
from sennit.errors import ConfigError, SennitError, closest, listing, quote, warn
from sennit.experiment.config import Config, configure
from sennit.experiment.saved import SavedModel, require_trust
from sennit.experiment.schema import ExperimentSettings, from_tree
from sennit.experiment.stored_config import run_tree

_WITHOUT_CODE = ("plugins=[]", "trainer.callbacks=[]", "trainer.trackers=[]")
_FIXED = re.compile(r"model(\..*)?|task\.type|data\.fields\.[^.]+\.type")
_ONLY_FOR_TRAINING = re.compile(
    r"""output | (optimizer|schedule)\..* | ensemble(\..*)? | mix\..* | sets\.[^.]+\.ratio
    | trainer\.(epochs|steps|max_grad_norm|log_every|eval_every|save_every|keep|monitor|patience|nproc|strategy
                |stop_at|time_limit|activation_checkpointing|compile|callbacks|trackers|check)(\..*)?""",
    re.VERBOSE,
)


class _ChangedModel(SavedModel):
    """Opens a model whose fields take the overrides of a command."""

    def __init__(self, path: Path, trust_code: bool) -> None:
        super().__init__(path, trust_code)
        self.overrides: dict[str, dict[str, dict[str, Any]]] = {}
        """By set, and then by field."""

    def fields(self, changes: Mapping[str, Mapping[str, Any]] | None = None) -> dict[str, Field]:
        merged = {name: dict(keys) for name, keys in (changes or {}).items()}
        for name, keys in self.overrides.get(self.set_name, {}).items():
            merged[name] = merged.get(name, {}) | keys
        return super().fields(merged)


def open_run(run: Path, overrides: Sequence[str] = (), trust_code: bool = False) -> Config:
    """Reads the config of a run folder, or of the run that a model folder is in."""
    trained = _ChangedModel(run, trust_code)
    folder = run if (run / "config.yaml").exists() else trained.folder.parent
    if not (folder / "config.yaml").is_file():
        fix = "evaluate its run folder, or use `sennit predict`."
        raise SennitError("run-missing", f"{run} is a model without its run, so it names no data.", fix)
    tree = run_tree(folder, [*_WITHOUT_CODE, *overrides])
    require_trust(plugin_names(tree.get("plugins")), trust_code, folder)
    settings = from_tree(tree)
    if overrides:
        stored = from_tree(run_tree(folder, _WITHOUT_CODE, quiet=True))
        _review(stored, settings)
        for name, part in settings.parts.items():
            known = list((trained.of_set(name) if name else trained).about["fields"])
            with in_set(name):
                trained.overrides[name] = _field_changes(stored.parts[name], part, known)
        settings = settings.model_copy(update={"output": stored.output})
    return configure(settings, tree, trained=trained)


def require_field(name: str, known: list[str]) -> None:
    """Checks that a trained model has the field that an override names."""
    if name not in known:
        near = closest(name, known)
        fix = f'did you mean "{near}"?' if near else f"name one of its fields: {listing(known)}."
        raise ConfigError("config-unknown-key", f"the trained model has no field {quote(name)}.", fix)


def _review(stored: ExperimentSettings, settings: ExperimentSettings) -> None:
    if stored.parts.keys() != settings.parts.keys():
        raise _fixed("sets")
    for name, part in settings.parts.items():
        with in_set(name):
            _require_same_model(stored.parts[name], part)
    changed = differences(stored.model_dump(mode="json"), settings.model_dump(mode="json"))
    unused = [key for key in changed if _ONLY_FOR_TRAINING.fullmatch(key)]
    if unused and "setting-unused" not in settings.accept:
        warn("setting-unused", f"{listing(unused, 4)} has no effect: nothing is trained here.", "leave it out.")


def _require_same_model(stored: ExperimentSettings, settings: ExperimentSettings) -> None:
    changed = differences(stored.model_dump(mode="json"), settings.model_dump(mode="json"))
    dropped = [f"data.fields.{name}" for name in stored.data.fields if name not in settings.data.fields]
    if fixed := dropped or [key for key in changed if _FIXED.fullmatch(key) and not _is_new_field(key, stored)]:
        raise _fixed(fixed[0])


def _fixed(key: str) -> ConfigError:
    message = f"{key} cannot be changed, since the model was trained with it."
    return ConfigError("config-value", message, "leave the override out, or train another run with it.")


def _is_new_field(key: str, stored: ExperimentSettings) -> bool:
    return key.startswith("data.fields.") and key.split(".")[2] not in stored.data.fields


def _field_changes(
    stored: ExperimentSettings, settings: ExperimentSettings, known: list[str]
) -> dict[str, dict[str, Any]]:
    changes = {}
    for name, field in settings.data.fields.items():
        before = dict(stored.data.fields.get(name, {}))
        if keys := {key: value for key, value in field if key not in before or before[key] != value}:
            require_field(name, known)
            # A `path` that the run was trained with would win over the column.
            changes[name] = ({"path": None} if "column" in keys and "path" in before else {}) | keys
    return changes
