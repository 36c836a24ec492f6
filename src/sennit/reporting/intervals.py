"""The intervals of the built-in metrics by their names, for a caller that has no Evaluation."""

from collections.abc import Mapping

from sennit.metrics.base import Measurement, Metric, Rows
from sennit.metrics.classes import Accuracy, Auroc
from sennit.metrics.tokens import TokenAccuracy


def intervals(metrics: Mapping[str, float], rows: Rows) -> dict[str, list[float]]:
    """Returns 95% intervals, for the metrics that are a share of something countable, and for a binary AUROC."""
    found = {}
    by_text = next((name for name in metrics if name.endswith("_r1")), "").removesuffix("1")
    for name, value in metrics.items():
        counted = rows
        metric: Metric = Accuracy()
        if name in ("mlm_accuracy", "token_accuracy"):
            metric = TokenAccuracy()
        elif name == "auroc":
            metric = Auroc()
        elif name.startswith("vqa_accuracy_"):
            counted = [row for row in rows if row.group == name.removeprefix("vqa_accuracy_")]
        elif "_to_" in name and isinstance(rows[0].extra, tuple):
            counted = rows if name.startswith(by_text) else list({row.extra[0][0]: row for row in rows}.values())
        elif not name.endswith("accuracy"):
            continue
        if interval := Measurement(metric, counted, value).interval():
            found[name] = interval
    return found
