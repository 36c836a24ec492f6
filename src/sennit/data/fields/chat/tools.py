"""Reads tool schemas and tool calls in the forms that OpenAI, Anthropic, TRL and LLaMA-Factory write."""

import datetime
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sennit.data.fields.chat.conversations import Json, ToolCall
from sennit.errors import BadSample, first_line, listing, quote

_ARGUMENTS = ("arguments", "parameters", "input", "args")
_CALL_KEYS = {"type", "id", "call_id", "index", "function", "name", "tool_name", *_ARGUMENTS}
_CALL_FIX = 'write each call as {"name": ..., "arguments": {...}}.'
_SCHEMA_FIX = 'write a list of {"name": ..., "description": ..., "parameters": {...}}, or add the column to `ignore`.'


def is_missing(value: object) -> bool:
    """Tells whether a cell is null, blank, an empty list or mapping, or the NaN that pandas writes for those."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | Mapping):
        return not value
    if isinstance(value, np.ndarray):
        return not value.size
    return value is None or (isinstance(value, float) and value != value)


def structure(value: object, what: str, fix: str, padded: bool = False) -> Any:
    """Returns lists and dicts for a value that may be JSON text. With `padded`, null keys are a table's filling."""
    if not isinstance(value, str):
        return plain(value, padded)
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        raise BadSample("cell-type", f"{what} cannot be read as JSON: {first_line(error)}.", fix) from error


def plain(value: object, padded: bool) -> object:
    """Returns a value in JSON's own types."""
    if isinstance(value, Mapping):
        return {key: plain(item, padded) for key, item in value.items() if not (padded and item is None)}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item, padded) for item in value]
    if isinstance(value, datetime.date | datetime.time):  # Arrow takes a text such as 2024-05-01 for one.
        return value.isoformat().removesuffix("T00:00:00")
    return value.item() if isinstance(value, np.generic) else value


def _entries(value: object, what: str, fix: str, padded: bool) -> list[Json]:
    found = structure(value, what, fix, padded)
    entries = []
    for entry in found if isinstance(found, list) else [] if found is None else [found]:
        entry = structure(entry, what, fix) if isinstance(entry, str) else entry
        if not isinstance(entry, dict):
            raise BadSample("cell-type", f"{what} holds {quote(entry)}.", fix)
        entries.append(entry)
    return entries


def schemas(value: object, column: str, padded: bool) -> tuple[Json, ...]:
    """Returns each tool as transformers takes it, with its keys in the row's order."""
    tools = []
    for tool in _entries(value, f"column {quote(column)}", _SCHEMA_FIX, padded):
        if "function" not in tool:
            renamed = {"parameters" if key == "input_schema" else key: item for key, item in tool.items()}
            tool = {"function": {key: item for key, item in renamed.items() if (key, item) != ("type", "function")}}
        function = tool["function"]
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadSample("cell-type", f"column {quote(column)} holds a tool without a name.", _SCHEMA_FIX)
        if isinstance(function.get("parameters"), str):
            function["parameters"] = structure(function["parameters"] or "{}", "a tool's `parameters`", _SCHEMA_FIX)
        tools.append(tool if "type" in tool else {"type": "function", **tool})
    return tuple(tools)


def calls(value: object, padded: bool, leave: Callable[[str, str], None]) -> list[ToolCall]:
    """Reads one call or a list of them. `leave` is told of each key beside `function` that is not read."""
    entries = _entries(value, "a tool call", _CALL_FIX, padded)
    for entry in entries:
        for key in sorted(entry.keys() - _CALL_KEYS):
            if not is_missing(entry[key]):
                leave(f"the key {quote(key)} of a tool call", key)
    return list(map(_call, entries))


def _call(entry: Json) -> ToolCall:
    function = entry["function"] if isinstance(entry.get("function"), dict) else entry
    name = function.get("name") or function.get("tool_name")
    if not isinstance(name, str):
        raise BadSample("cell-type", f"the tool call {quote(entry)} has no name.", _CALL_FIX)
    # Arguments under another key would be trained as a call without any.
    if unknown := [key for key, item in function.items() if key not in _CALL_KEYS and item is not None]:
        raise BadSample("cell-type", f"a tool call has the unknown key {listing(unknown)}.", _CALL_FIX)
    stated: object = next((function[key] for key in _ARGUMENTS if not is_missing(function.get(key))), {})
    arguments = structure(stated, "the arguments of a tool call", _CALL_FIX)
    if not isinstance(arguments, dict):
        raise BadSample("cell-type", f"a tool call has the arguments {quote(arguments)}.", _CALL_FIX)
    call_id = entry.get("id") or entry.get("call_id")
    return ToolCall(name, arguments, str(call_id) if call_id else None)
