"""Metrics of generated answers that do not compare words: whether they end, and the tools that they call."""

import json
from collections.abc import Iterable

from sennit.data.fields.chat.conversations import ToolCall
from sennit.metrics.base import Metric, Rows


class Stopped(Metric):
    """Measures the share of answers that end by themselves, before `max_new_tokens`."""

    bounds = (0, 1)
    interval = "wilson"
    needs = ("stopped",)
    of_generated_text = True

    def compute(self, rows: Rows) -> float:
        return sum(bool(row.stopped) for row in rows) / len(rows)


class ToolCallAccuracy(Metric):
    """Measures the share of answers that make exactly the calls of a reference, in any order."""

    bounds = (0, 1)
    interval = "wilson"
    needs = ("prediction", "target", "stopped")
    of_tool_calls = True

    def compute(self, rows: Rows) -> float:
        return sum(_as_data(row.prediction) in map(_as_data, row.target) for row in rows) / len(rows)


def _as_data(calls: Iterable[ToolCall]) -> list[str]:
    """The order of keys does not count, and 2.0 is 2. Python's own comparison would also take true for 1."""
    texts = []
    for call in calls:
        arguments = json.loads(json.dumps(call.arguments), parse_float=_number)
        texts.append(json.dumps([call.name, arguments], sort_keys=True))
    return sorted(texts)


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value
