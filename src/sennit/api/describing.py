"""The config described: resolved values with their origins, and a schema for editors and for the docs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from sennit import registry
from sennit.config.loading import ConfigLike
from sennit.config.tree import dotted, leaves, origin_of
from sennit.errors import SennitError
from sennit.experiment.config import configure, fill_in
from sennit.experiment.schema import SPLITS, ExperimentSettings, SetsSettings
from sennit.experiment.stored_config import read_config_or_run
from sennit.training.run_folder import FORMAT


def resolved(config: ConfigLike, overrides: Sequence[str]) -> tuple[dict[str, Any], list[tuple[str, Any, str]]]:
    """Returns the whole tree, and a row for each value with where it comes from."""
    stated, tree = read_config_or_run(config, overrides)
    settings = stated
    with suppress(SennitError):  # Without the model at hand, the fields show their own defaults.
        settings = fill_in(configure(stated, tree, run_format=FORMAT))
    before, rows = dict(leaves(stated.as_tree())), []
    for key, value in leaves(whole := settings.as_tree()):
        origin, is_stated = origin_of(tree, key)
        source = (
            "the model" if before.get(key, value) != value else str(origin.place) if origin and is_stated else "default"
        )
        rows.append((dotted(key), value, source))
    return whole, rows


class _Lenient(GenerateJsonSchema):
    """A value that a function validates may be anything, as far as an editor is concerned."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


def _schema_of(settings: type[BaseModel]) -> dict[str, Any]:
    schema = settings.model_json_schema(schema_generator=_Lenient)
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inlined, node))
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            node = definitions[node["$ref"].rpartition("/")[2]] | {k: v for k, v in node.items() if k != "$ref"}
        if isinstance(node.get("properties"), dict):
            # Any key may come from an included file, and a bare string may stand for a mapping.
            return {key: inlined(value) for key, value in node.items() if key not in ("required", "type", "title")}
        if node.get("type") in ("array", "number", "integer"):
            # One item may stand for a list, and YAML reads 1e-4 as text.
            rest = {key: inlined(value) for key, value in node.items() if key not in ("title", "type", "items")}
            return rest if node["type"] == "array" else rest | {"type": [node["type"], "string"]}
        return {key: inlined(value) for key, value in node.items() if key != "title" or isinstance(value, dict)}

    return inlined(schema)


def _choice(kind: str) -> dict[str, Any]:
    """Returns a name, or a mapping whose keys depend on its `type`."""
    cases = []
    for name in registry.built_in(kind):
        condition = {"properties": {"type": {"const": name}}, "required": ["type"]}
        cases.append({"if": condition, "then": _schema_of(registry.lookup(kind, name).Settings)})
    return {
        "properties": {"type": {"examples": registry.built_in(kind)}},
        "examples": registry.built_in(kind),
        "allOf": cases,
    }


def json_schema() -> dict[str, Any]:
    schema = _schema_of(ExperimentSettings)
    top = schema["properties"]
    top["include"] = {"description": "Files or recipes to merge beneath this one."}
    top["task"], top["model"] = _choice("task"), _choice("model")
    data = top["data"]["properties"]
    for split in SPLITS:
        data[split] |= {"$ref": "#/$defs/source", "items": {"$ref": "#/$defs/source"}}
    by_key = {
        name: {"if": {"required": ["type"]}, "then": {"$ref": "#/$defs/field"}, "else": {"$ref": f"#/$defs/{name}"}}
        for name in registry.built_in("field")
    }
    data["fields"] = {"properties": by_key, "additionalProperties": {"$ref": "#/$defs/field"}}
    of_sets = _schema_of(SetsSettings)["properties"]
    top["sets"], top["mix"] = of_sets["sets"], of_sets["mix"]
    top["sets"]["additionalProperties"]["properties"] |= {
        key: {"$ref": f"#/properties/{key}"} for key in ("task", "data")
    }
    fields = {name: _schema_of(registry.lookup("field", name).Settings) for name in registry.built_in("field")}
    definitions = {"source": _choice("source"), "field": _choice("field"), **fields}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "sennit config",
        **schema,
        "$defs": definitions,
    }
