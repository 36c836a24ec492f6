"""Binary, multi-class and multi-label classification, with a head for each label field."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
import torch.nn.functional as F

from sennit.batch import IGNORE, Batch, Head
from sennit.config.settings import ComponentSettings
from sennit.data.fields.base import Field
from sennit.data.fields.targets.label import LabelField
from sennit.errors import ConfigError, SennitError, quote, warn
from sennit.tasks import class_metrics
from sennit.tasks.base import Baseline, Row, Task, mean
from sennit.tasks.spool import Spool

_MOST_PROBABILITIES_LISTED = 100
_MOST_LABELS_SHOWN = 20
_RANKS_WELL = 0.75
"""An AUROC at which a model has learned something, whatever its accuracy."""


class Classify(Task):
    class Settings(ComponentSettings):
        label_smoothing: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
        """The share of each target that is spread over all labels."""
        threshold: Annotated[float, pydantic.Field(gt=0, lt=1)] = class_metrics.EVEN_ODDS
        """The probability from which a multi-label head says yes, and one of two classes says the second."""

    def __init__(self, settings: Any, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        self.labels = self.fields_of(LabelField, "label: {column: category}", most=None)
        for name, field in self.labels.items():
            if len(field.names) < 2 and not field.settings.multi:
                message = f"the only label is {quote(field.names[0])}, so there is nothing to tell apart."
                raise SennitError("label-single", message, f"check data.fields.{name}.column and the source's `where`.")
        if _ignores_threshold(settings, self.labels):
            if type(self) is Classify:
                raise ConfigError("config-value", *_threshold_problem(settings))
            warn("setting-unused", *_threshold_problem(settings))  # A subclass may have a use of its own for it.
        heads = list(self.labels.values())
        names = [f"{each.name}: {label}" if len(heads) > 1 else label for each in heads for label in each.names]
        self.head = Head("logits", len(names), tuple(names), all(each.settings.multi for each in heads))
        self.weights = {name: field.settings.weight for name, field in self.labels.items()}
        is_binary = len(names) == 2 and not self.head.multi_label
        self.monitor = "auroc" if is_binary else "macro_f1" if self.head.multi_label else "accuracy"

    @classmethod
    def stored_settings(cls, settings: Any, fields: Mapping[str, Field]) -> Any:
        if cls is not Classify or not _ignores_threshold(settings, fields):
            return settings
        warn("setting-unused", *_threshold_problem(settings))
        return settings.changed(threshold=class_metrics.EVEN_ODDS)

    def _heads(self, logits: torch.Tensor) -> Iterator[tuple[LabelField, torch.Tensor]]:
        fields = self.labels.values()
        return zip(fields, logits.float().split([len(field.names) for field in fields], 1), strict=True)

    def counts(self, batch: Batch) -> dict[str, float]:
        return {name: int((batch.host(field.key("labels")) != IGNORE).sum()) for name, field in self.labels.items()}

    def losses(self, output: torch.Tensor, batch: Batch) -> dict[str, torch.Tensor]:
        sums, smoothing = {}, self.settings.label_smoothing
        for field, logits in self._heads(output):
            labels = batch[field.key("labels")]
            if field.settings.multi:
                soft = labels * (1 - smoothing) + smoothing / 2
                sums[field.name] = F.binary_cross_entropy_with_logits(logits, soft, reduction="sum")
            else:
                sums[field.name] = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        return sums

    def untrained_loss(self) -> float:
        return self.total(
            {k: math.log(2 if each.settings.multi else len(each.names)) for k, each in self.labels.items()}
        )

    def _probabilities(self, output: torch.Tensor) -> Iterator[tuple[LabelField, np.ndarray]]:
        for field, logits in self._heads(output):
            logits = logits.cpu().double()  # In fp32, confident rows would tie at 1, and AUROC would drop.
            yield field, (logits.sigmoid() if field.settings.multi else logits.softmax(1)).numpy()

    def _said(self, field: LabelField, probabilities: np.ndarray) -> list[int]:
        if field.settings.multi:
            return np.flatnonzero(probabilities >= self.settings.threshold).tolist()
        return class_metrics.chosen(probabilities[None], self.settings.threshold).tolist()

    def judge(self, output: torch.Tensor, batch: Batch) -> list[Row]:
        rows: list[Row] = [{"heads": {}} for _ in batch.samples]
        for field, probabilities in self._probabilities(output):
            labels = batch.host(field.key("labels")).numpy()
            for row, sample, own, label in zip(rows, batch.samples, probabilities, labels, strict=True):
                given = field.variant_for(sample).values(sample)
                numbers, said = [field.number(value) for value in given], self._said(field, own)
                row["heads"][field.name] = {"probabilities": own, "label": label, "unknown": IGNORE in numbers}
                row["score"] = row.get("score", 0) + (set(said) == set(numbers)) / len(self.labels)
                expected = [value if n == IGNORE else field.names[n] for value, n in zip(given, numbers, strict=True)]
                row.setdefault("expected", _shown(expected))
                row.setdefault("predicted", _shown([field.names[n] for n in said]))
                row.setdefault("confidence", float(own.max() if field.settings.multi else own[said[0]]))
        return rows

    def spool_row(self, row: Row, spool: Spool) -> None:
        for name, head in row.get("heads", {}).items():
            row["heads"][name] = spool.stored(head)

    def metrics(self, rows: list[Row], losses: Mapping[str, float]) -> dict[str, float]:
        by_head = {name: _head_metrics(field, rows, self.settings.threshold) for name, field in self.labels.items()}
        if len(by_head) == 1:
            return next(iter(by_head.values()))
        means = {key: mean(list(by_head.values()), key) for key in ("accuracy", "macro_f1")}
        return means | {f"{name}_{key}": value for name, own in by_head.items() for key, value in own.items()}

    def majority_baselines(self, rows: list[Row], metrics: Mapping[str, float]) -> list[Baseline]:
        baselines = []
        for name, field in self.labels.items():
            lead = f"{name}_" if len(self.labels) > 1 else ""
            # A subclass may judge and measure in its own way.
            if field.settings.weight and "heads" in rows[0] and f"{lead}accuracy" in metrics:
                measured = {key: metrics[lead + key] for key in ("accuracy", "f1", "auroc") if lead + key in metrics}
                baselines.append(self._baseline(field, rows, measured))
        return baselines

    def _baseline(self, field: LabelField, rows: list[Row], metrics: Mapping[str, float]) -> Baseline:
        majority, best = class_metrics.majority(_values(field, rows, "label"), _values(field, rows, "unknown"))
        # A good multi-label model may get few rows wholly right, so its F1 counts too.
        is_beaten = any(metrics.get(name, 0) > value for name, value in best.items())
        if not is_beaten and self.settings.threshold != class_metrics.EVEN_ODDS:  # It may trade accuracy for recall.
            at_even_odds = _head_metrics(field, rows, class_metrics.EVEN_ODDS)
            is_beaten = any(at_even_odds[name] > value for name, value in best.items())
        predictions = (self._said(field, probabilities) for probabilities in _values(field, rows, "probabilities"))
        first = next(predictions)
        only = _named(field, first) if all(said == first for said in predictions) else None
        fix = ""
        if _has_threshold(field) and metrics.get("auroc", 0) >= _RANKS_WELL:
            fix = (
                f"it ranks the rows well (auroc {metrics['auroc']:.3f}), so adjust task.threshold, or train for longer."
            )
        return Baseline(
            field.name, "accuracy", metrics["accuracy"], best["accuracy"], _named(field, majority), only, is_beaten, fix
        )

    def predict(self, model: Any, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = [{} for _ in batch.samples]
        for field, probabilities in self._probabilities(model(batch)):
            lead = f"{field.name}_" if len(self.labels) > 1 else ""
            are_numbers = all(re.fullmatch(r"0|-?[1-9]\d{0,14}", name) for name in field.names)
            for result, own in zip(results, probabilities, strict=True):
                said = [int(field.names[n]) if are_numbers else field.names[n] for n in self._said(field, own)]
                if len(own) == 2 and not field.settings.multi:
                    result[f"{lead}proba"] = float(own[1])
                result[lead[:-1] or "label"] = said if field.settings.multi else said[0]
                listed = np.sort(np.argsort(-own)[:_MOST_PROBABILITIES_LISTED])
                result[f"{lead}probabilities"] = {field.names[n]: float(own[n]) for n in listed}
        return results


def _values(field: LabelField, rows: list[Row], key: str) -> Iterator[Any]:
    """One at a time, since they may come from the spool."""
    return (row["heads"][field.name][key] for row in rows)


def _head_metrics(field: LabelField, rows: list[Row], threshold: float) -> dict[str, float]:
    probabilities, labels = _values(field, rows, "probabilities"), _values(field, rows, "label")
    if field.settings.multi:
        return class_metrics.multi_label(probabilities, labels, _values(field, rows, "unknown"), threshold)
    return class_metrics.single_label(probabilities, labels, threshold)


def _has_threshold(field: LabelField) -> bool:
    return field.settings.multi or len(field.names) == 2


def _ignores_threshold(settings: Classify.Settings, fields: Mapping[str, Field]) -> bool:
    labels = [field for field in fields.values() if isinstance(field, LabelField)]
    return settings.threshold != class_metrics.EVEN_ODDS and not any(map(_has_threshold, labels))


def _threshold_problem(settings: Classify.Settings) -> tuple[str, str]:
    message = f"task.threshold is {settings.threshold:g}, but among more than two classes the likeliest is chosen."
    return message, "remove it. It is for two classes, and for labels with `multi: true`."


def _shown(labels: Sequence[str]) -> str:
    """Cut short, since an untrained multi-label head says yes to half of all labels in every row."""
    rest = len(labels) - _MOST_LABELS_SHOWN
    return ", ".join(labels[:_MOST_LABELS_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def _named(field: LabelField, classes: Sequence[int]) -> str:
    return quote(_shown([field.names[n] for n in classes])) if classes else "no label"
