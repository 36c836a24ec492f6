"""Reads what a field's `describe` returned, which can be any JSON, for the terminal and the report."""

from collections.abc import Mapping
from typing import TypedDict

from sennit.errors import quote

_ROLES = ("plain", "trained", "masked")
_LONGEST_VALUE = 100


class TokenRun(TypedDict):
    text: str
    role: str


def token_runs(description: object) -> list[TokenRun] | None:
    """Returns the stretches of a text, if the description has them under `runs`."""
    runs = description.get("runs") if isinstance(description, Mapping) else None
    return runs if isinstance(runs, list) and runs and all(map(_is_run, runs)) else None


def written_texts(description: object) -> str:
    """Returns the user's own texts, one on a line, if the description has them under `written`."""
    texts = description.get("written") if isinstance(description, Mapping) else None
    return "\n".join(map(str, texts)) if isinstance(texts, list) else ""


def _is_run(run: object) -> bool:
    return isinstance(run, Mapping) and isinstance(run.get("text"), str) and run.get("role") in _ROLES


def one_line(description: object) -> str:
    if not isinstance(description, Mapping):
        return quote(description, _LONGEST_VALUE)
    return "  ".join(f"{key} {quote(value, _LONGEST_VALUE)}" for key, value in description.items())


def headline(description: object) -> str:
    """Returns the first entry, which for a target is its value."""
    value = next(iter(description.values()), "") if isinstance(description, Mapping) else description
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
