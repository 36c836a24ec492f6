"""`sennit.Task`: the core Task, with the first release's one `head`, and its `judge` and `metrics` over dicts."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from sennit import registry
from sennit.batch import Batch, Head
from sennit.compat.model import has_named_heads
from sennit.metrics.base import Measurement, Metric, Rows
from sennit.metrics.rows import EvaluationRow
from sennit.models import Network
from sennit.tasks import base

_NUMBERS = {"score": float, "confidence": float, "rank": int, "retrieved": int, "tokens": int, "hits": int}


class Task(base.Task):
    """Turns a model's outputs into losses, evaluation rows and predictions.

    A subclass gives `heads` and `losses`, and to be scored `evaluation_rows` and `default_metrics`. It may give `head`,
    `judge` and `metrics` in their place.
    """

    head = Head()
    """Stands for `heads` where a task has one output, which it is then handed without a name."""

    @cached_property
    def needs_negatives(self) -> bool:  # type: ignore[override]
        return not has_named_heads(self) and self.head.kind == "embeddings"

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        if has_named_heads(self):
            return super().predict(model, batch, **options)
        return [{"output": row} for row in model(batch).float().tolist()]

    def judge(self, output: Any, batch: Batch) -> list[dict[str, Any]]:
        """Returns a dict for each sample. A key that is named as a field of EvaluationRow also fills that field."""
        return [{} for _ in batch.samples]

    def metrics(self, rows: list[dict[str, Any]], losses: Mapping[str, float]) -> dict[str, float]:
        """Returns numbers by name, from the dicts of a whole split and the mean of each loss term over it."""
        return {}

    def may_measure(self, name: str) -> bool:
        """`metrics` may leave out what a few rows do not define."""
        return type(self).metrics is not Task.metrics and (name.endswith("auroc") or name.startswith("vqa_accuracy_"))

    @cached_property
    def added_metrics(self) -> dict[str, Metric]:
        setting = type(self.settings).model_fields.get("metrics")
        is_the_plugins_key = (
            setting is None or setting.annotation != base.Task.Settings.model_fields["metrics"].annotation
        )
        return {} if is_the_plugins_key else super().added_metrics

    def evaluation_rows(self, output: Any, batch: Batch) -> list[EvaluationRow]:
        return [EvaluationRow(extra=dict(judged)) for judged in self.judge(output, batch)]

    def measurements(self, rows: Rows, losses: Mapping[str, float]) -> dict[str, Measurement]:
        is_judged = type(self).evaluation_rows is Task.evaluation_rows and isinstance(rows[0].extra, dict)
        if not is_judged:
            reported = self.metrics(rows, losses)  # type: ignore[arg-type]
        else:
            for row in rows:
                row.extra["id"] = row.id
            reported = self.metrics([row.extra for row in rows], losses)
            for row in rows:  # Only here, since `metrics` may add keys to the dicts.
                _fill(row, row.extra)
        measured = {name: Measurement(_Reported(name), rows, float(value)) for name, value in reported.items()}
        return measured | super().measurements(rows, losses)


class _Reported(Metric):
    """Stands for a number that `metrics` gave, of which only the name is known."""

    def __init__(self, name: str) -> None:
        super().__init__()
        if name in registry.names("metric"):
            self.higher_is_better = registry.lookup("metric", name).higher_is_better
        else:
            self.higher_is_better = not name.endswith(("loss", "perplexity"))
        self.interval = "wilson" if name.endswith("accuracy") else None
        self._is_of_tokens = name in ("mlm_accuracy", "token_accuracy")

    def count(self, rows: Rows) -> int:
        return sum(row.tokens or 0 for row in rows) if self._is_of_tokens else len(rows)


def _fill(row: EvaluationRow, judged: Mapping[str, Any]) -> None:
    """Copies the keys that mean what the row's fields do. A plugin may use such a key for a value of another kind."""
    for key, value in judged.items():
        if key in ("output", "target", "prediction"):
            setattr(row, key, value)
        elif key in ("expected", "predicted"):
            setattr(row, key, str(value))
        elif key in _NUMBERS and _is_number(value):
            setattr(row, key, _NUMBERS[key](value))


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, int | float | np.number | np.bool_)
