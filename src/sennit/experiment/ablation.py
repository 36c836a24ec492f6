"""Dropping a field with one override: its encoder goes with it, and the validation split stays as it was."""

from collections.abc import Mapping
from typing import Any

from sennit import registry
from sennit.config.sets import in_set, set_trees
from sennit.config.tree import Dropped, Written, is_false
from sennit.data.fields.tabular.base import TabularField
from sennit.errors import ConfigError, Place, closest, listing, warn

_MEDIA = ("image", "video", "audio", "regions")
_ALSO_COLUMNS = ("number", "category", "date", "target")
"""`label: category` names a column, though there is such a type."""


def field_node(name: str, node: Any) -> Any:
    """Returns a field as it is written, with its short forms spelled out: nothing, a type, or a column."""
    types = registry.names("field")
    if isinstance(node, str) and name in types:
        is_usual_column = node in _ALSO_COLUMNS and not registry.is_plugin("field", node)
        if node not in types or is_usual_column:
            return {"column": node}
    return {"type": node} if isinstance(node, str) else {} if node is None else node


def splitting_field(types: Mapping[str, str]) -> str:
    """Names the field whose content stays on one side of a share. Media come before the rest."""

    def rank(name: str) -> tuple[bool, bool, bool]:
        field = registry.lookup("field", types[name])
        return field.is_target, field.modality not in _MEDIA, issubclass(field, TabularField)

    return min(types, key=rank)


def without_dropped_fields(tree: dict[str, Any]) -> dict[str, Any]:
    """Returns a config without the fields and encoders that are `false`, and without what else names them."""
    data, model = _mapping(tree.get("data")), _mapping(tree.get("model"))
    fields, encoders = _mapping(data.get("fields")), _mapping(model.get("encoders"))
    dropped = {name for nodes in (fields, encoders) for name, node in nodes.items() if is_false(node)}
    if not dropped:
        return tree
    before = {name: node.was if isinstance(node, Dropped) else node for name, node in fields.items()}
    before = {name: field_node(name, node) for name, node in before.items() if not is_false(node)}
    for name in sorted(dropped - before.keys()):
        _name_absent(name, before)
    data = data | {"fields": _without(fields, dropped)}
    types = {name: _mapping(node).get("type") or name for name, node in before.items()}
    types = {name: kind for name, kind in types.items() if kind in registry.names("field")}
    splits_by = splitting_field(types) if types and not data.get("split_by") else None
    if splits_by in dropped:
        data["split_by"] = {splits_by: before[splits_by]}
    for split in data.keys() & {"train", "val", "test"}:
        data[split] = _sources_without(data[split], dropped - {splits_by})
    return tree | {"data": data} | ({"model": model | {"encoders": _without(encoders, dropped)}} if encoders else {})


def without_fields_dropped_from_sets(tree: dict[str, Any]) -> dict[str, Any]:
    """Does the same for a config with `sets`, each of which also gets the top level's `data`.

    An encoder that is `false` takes its field from every set, and one goes when the last set has dropped its field.
    """
    if not isinstance(tree["sets"], Mapping):
        return tree
    sets, model = dict(tree["sets"]), _mapping(tree.get("model"))
    encoders, stated, kept = _mapping(model.get("encoders")), dict[str, Any](), set[str]()
    for name, alone in set_trees(tree).items():
        fields = _mapping(alone["data"].get("fields"))
        own_encoders = {key: node for key, node in encoders.items() if key in fields}
        with in_set(name):
            data = without_dropped_fields(alone | {"model": {"encoders": own_encoders}})["data"]
        sets[name] = sets[name] | {"data": data}
        stated, kept = stated | fields, kept | _mapping(data.get("fields")).keys()
    switched_off = {name for name, node in encoders.items() if is_false(node)}
    for name in sorted(switched_off - stated.keys()):
        _name_absent(name, stated)
    encoders_left = _without(encoders, switched_off | (stated.keys() - kept))
    return tree | {"sets": sets} | ({"model": model | {"encoders": encoders_left}} if encoders else {})


def _name_absent(name: str, fields: Mapping[str, Any]) -> None:
    """Refuses an override that would train the whole model as an ablation.

    A file may switch off a field that it never describes, and one command line may serve configs with and without
    an `image`, so those are no errors.
    """
    place = name.origin.place if isinstance(name, Written) else Place()
    by_column = [key for key, node in fields.items() if _mapping(node).get("column") == name]
    near = by_column[0] if by_column else closest(name, fields)
    message = f'"{name}" is set to false, and there is no such field to drop.'
    fix = f'did you mean "{near}"?' if near else f"remove it. The fields are {listing(fields)}."
    if place.file == "override" and (near or name not in registry.names("field")):
        raise ConfigError("config-unknown-key", message, fix, place)
    if near or place.file == "override":
        warn("setting-unused", message, fix, place)


def _mapping(node: Any) -> dict[str, Any]:
    return dict(node) if isinstance(node, Mapping) else {}


def _without(nodes: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: node for name, node in nodes.items() if name not in names}


def _sources_without(node: Any, names: set[str]) -> Any:
    if isinstance(node, list):
        return [_sources_without(source, names) for source in node]
    if isinstance(node, Mapping) and isinstance(node.get("fields"), Mapping):
        return {**node, "fields": _without(node["fields"], names)}
    return node
