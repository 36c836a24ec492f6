"""Chat rows in their usual layouts, as one list of messages."""

import json
from collections.abc import Mapping
from typing import Any

from sennit.config.settings import as_list
from sennit.data.columns import Record, find, match
from sennit.data.fields.text.tokens import text_of
from sennit.errors import BadSample, listing, quote

Message = dict[str, Any]

IMAGE = "<image>"
_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model", "chatgpt"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "observation"], "tool"),
}
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question")
_CONTEXTS = ("input", "context")
_RESPONSES = ("output", "response", "completion", "answer")


def _first(record: Record, names: tuple[str, ...]) -> str | None:
    return next((found for name in names if (found := match(name, record)) is not None), None)


def has_messages(record: Record) -> bool:
    return _first(record, _MESSAGES) is not None


def recognise(record: Record, response: str | None = None) -> list[Message] | None:
    """The messages of a chat, ShareGPT, Alpaca, Dolly or Self-Instruct row. None if it is none of these.

    `response` names the column of the answer, for the layouts that have one.
    """
    if column := _first(record, _MESSAGES):
        return from_list(record[column], column)
    if instances := record.get("instances"):
        instance = instances[0] if isinstance(instances, list) else instances
        if not isinstance(instance, Mapping):
            fix = 'write [{"input": ..., "output": ...}].'
            raise BadSample("cell-type", f'"instances" holds {quote(instance)}.', fix)
        record = {**record, **instance}
    prompts = [name for name in (_first(record, _PROMPTS), _first(record, _CONTEXTS)) if name]
    if not prompts:
        return None
    messages = []
    if system := text_of(record.get("system"), "system", allow_empty=True):
        messages.append({"role": "system", "content": system})
    for turn in as_list(record.get("history") or None):
        if not isinstance(turn, list | tuple) or len(turn) != 2:
            raise BadSample("cell-type", f'"history" holds {quote(turn)}.', "write each turn as [question, answer].")
        messages += from_columns([turn[0]], turn[1], "history", "history")
    response = response or _first(record, _RESPONSES)
    asked = from_columns([record[name] for name in prompts], response and find(record, response), prompts[0], response)
    return messages + asked


def from_columns(prompts: list[Any], response: Any, prompt_column: str, response_column: str | None) -> list[Message]:
    if isinstance(prompts[0], list):
        messages = from_list(prompts[0], prompt_column)
    else:
        parts = [text for part in prompts if (text := text_of(part, prompt_column, allow_empty=True)).strip()]
        messages = [{"role": "user", "content": text_of("\n\n".join(parts), prompt_column)}]
    if response_column is None:
        return messages
    if isinstance(response, list):
        return messages + from_list(response, response_column)
    return [*messages, {"role": "assistant", "content": text_of(response, response_column, allow_empty=True)}]


def from_list(value: Any, column: str) -> list[Message]:
    if isinstance(value, str):  # As a CSV cell holds it.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list) or not value or not all(isinstance(message, Mapping) for message in value):
        fix = 'write [{"role": "user", "content": ...}, ...], or set the field\'s `prompt` and `response`.'
        raise BadSample("cell-type", f"column {quote(column)} is not a list of messages.", fix)
    return [_message(message, column) for message in value]


def _message(message: Mapping[str, Any], column: str) -> Message:
    role = message.get("role", message.get("from"))
    if str(role).strip().lower() not in _ROLES:
        fix = f"use one of {listing(dict.fromkeys(_ROLES.values()))}."
        raise BadSample("chat-role", f"a message has the role {quote(role)}.", fix)
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        content = "".join(_part(part, column) for part in content)
    rest = {key: value for key, value in message.items() if key not in ("from", "value") and value is not None}
    return rest | {"role": _ROLES[str(role).strip().lower()], "content": text_of(content, column, allow_empty=True)}


def _part(part: Any, column: str) -> str:
    if isinstance(part, Mapping) and str(part.get("type")).startswith("image"):
        return IMAGE
    return text_of(part.get("text") if isinstance(part, Mapping) else part, column, allow_empty=True)
