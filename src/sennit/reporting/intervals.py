"""How far a metric could be from its value on much more data of the same kind."""

import math
from collections.abc import Mapping, Sequence

from sennit.tasks.base import Row

_Z = 1.96


def intervals(metrics: Mapping[str, float], rows: Sequence[Row]) -> dict[str, list[float]]:
    """95% intervals, for the metrics that are a share of something countable, and for a binary AUROC."""
    found = {}
    for name, value in metrics.items():
        if count := _count(name, rows, next((key for key in metrics if key.endswith("_r1")), "")):
            centre, spread = (
                value + _Z**2 / (2 * count),
                _Z * math.sqrt(max(0, value * (1 - value)) / count + (_Z / (2 * count)) ** 2),
            )
            found[name] = [(centre + sign * spread) / (1 + _Z**2 / count) for sign in (-1, 1)]  # Wilson's
        elif name == "auroc" and _is_binary(rows[0]):
            positives = sum(int(next(iter(row["heads"].values()))["label"] == 1) for row in rows)
            spread = _Z * _auroc_error(value, positives, len(rows) - positives)
            found[name] = [max(0.0, value - spread), min(1.0, value + spread)]
    return found


def _is_binary(row: Row) -> bool:
    """A plugin's task may have an `auroc` with rows of its own making."""
    head = next(iter(row.get("heads", {}).values()), None)
    return head is not None and len(head["probabilities"]) == 2 and not head["label"].ndim


def _count(name: str, rows: Sequence[Row], by_text: str) -> int:
    if name in ("mlm_accuracy", "token_accuracy"):
        return sum(row.get("tokens", 0) for row in rows)
    if name.startswith("vqa_accuracy_"):
        return sum(row.get("type") == name.removeprefix("vqa_accuracy_") for row in rows)
    if "_to_" in name and "keys" in rows[0]:
        return len(rows) if name.startswith(by_text.removesuffix("1")) else len({row["keys"][0] for row in rows})
    return len(rows) if name.endswith("accuracy") else 0


def _auroc_error(area: float, positives: int, negatives: int) -> float:
    """After Hanley and McNeil, 1982."""
    both = (positives - 1) * (area / (2 - area) - area**2) + (negatives - 1) * (2 * area**2 / (1 + area) - area**2)
    return math.sqrt(max(0, area * (1 - area) + both) / (positives * negatives))
