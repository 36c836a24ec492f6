"""A run that starts from an imported model takes from it the settings that its own config leaves open.

An imported model has a dozen settings that its user never chose, and its weights mean nothing under others.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sennit.config.settings import absolute
from sennit.experiment.weight_files import ABOUT, FORMAT
from sennit.files import read_versioned

RECORD, RECORD_FORMAT = "imported.json", 1
TEXT_ENCODER = Path("encoders/text")
_OF_THE_MODEL = (
    "allow_empty",
    "max_length",
    "max_regions",
    "padding",
    "use_num_boxes",
    "profile",
    "resize",
    "size",
    "mean",
    "std",
)
"""The settings of fields that the weights depend on."""


def with_imported_settings(tree: dict[str, Any]) -> dict[str, Any]:
    model = tree.get("model")
    if not isinstance(model, Mapping) or not isinstance(model.get("init_from"), str):
        return tree
    stated = Path(absolute(model["init_from"]))
    folder = next((path for path in (stated, stated / "model") if (path / RECORD).is_file()), None)
    if folder is None:
        return tree
    read_versioned(folder / RECORD, RECORD_FORMAT)
    about = read_versioned(folder / ABOUT, FORMAT)
    if model.get("type", about["model"]["type"]) != about["model"]["type"]:
        return tree
    tree = _with_field_settings(tree, about["fields"])
    if isinstance(sets := tree.get("sets"), Mapping):
        tree = tree | {"sets": {name: _with_field_settings(node, about["fields"]) for name, node in sets.items()}}
    encoders = _encoders(about["model"]["encoders"], model.get("encoders") or {}, folder)
    return tree | {"model": about["model"] | dict(model) | {"encoders": encoders}}


def _encoders(stored: dict[str, Any], stated: Any, folder: Path) -> Any:
    """An encoder that the config names is taken as it stands. One without a name changes the imported one."""
    if not isinstance(stated, Mapping):
        return stated
    encoders = dict(stated)
    for name, settings in stored.items():
        kept = {key: settings[key] for key in ("name", "pretrained", "grid", "grid_pooling")}
        kept |= {"name": str(folder / TEXT_ENCODER)} if name == "text" else {}
        changes = stated.get(name) or {}
        if isinstance(changes, Mapping) and not changes.keys() & {"name", "type"}:
            encoders[name] = kept | dict(changes)
    return encoders


def _with_field_settings(node: Any, stored: Mapping[str, Any]) -> Any:
    data = node.get("data") if isinstance(node, Mapping) else None
    if not isinstance(data, Mapping) or not isinstance(data.get("fields"), Mapping):
        return node
    fields = dict(data["fields"])
    for name, field in fields.items():
        if name in stored and (field is None or isinstance(field, Mapping)):
            kept = {key: value for key, value in stored[name].items() if key in _OF_THE_MODEL and value is not None}
            fields[name] = kept | dict(field or {})
    return {**node, "data": {**data, "fields": fields}}
