"""Binary, multi-class and multi-label classification, with a head for each label field."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
import torch.nn.functional as F

from sennit.batch import IGNORE, Batch, Head
from sennit.config.settings import ComponentSettings
from sennit.data.fields.base import Field
from sennit.data.fields.label import LabelField
from sennit.errors import SennitError, quote
from sennit.tasks import class_metrics
from sennit.tasks.base import Row, Task, mean

_MOST_PROBABILITIES_LISTED = 100


class Classify(Task):
    class Settings(ComponentSettings):
        label_smoothing: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
        """The share of each target that is spread over all labels."""
        threshold: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.5
        """The probability from which a multi-label head says yes."""

    def __init__(self, settings: Any, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        self.labels = self.fields_of(LabelField, "label: {column: category}", most=None)
        for name, field in self.labels.items():
            if len(field.names) < 2 and not field.settings.multi:
                message = f"the only label is {quote(field.names[0])}, so there is nothing to tell apart."
                raise SennitError("label-single", message, f"check data.fields.{name}.column and the source's `where`.")
        heads = list(self.labels.values())
        names = [f"{each.name}: {label}" if len(heads) > 1 else label for each in heads for label in each.names]
        self.head = Head("logits", len(names), tuple(names), all(each.settings.multi for each in heads))
        self.weights = {name: field.settings.weight for name, field in self.labels.items()}
        is_binary = len(names) == 2 and not self.head.multi_label
        self.monitor = "auroc" if is_binary else "macro_f1" if self.head.multi_label else "accuracy"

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
        return [int(probabilities.argmax())]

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
                row.setdefault("expected", ", ".join(expected))
                row.setdefault("predicted", ", ".join(field.names[n] for n in said))
                row.setdefault("confidence", float(own.max()))
        return rows

    def metrics(self, rows: list[Row], losses: Mapping[str, float]) -> dict[str, float]:
        by_head = {}
        for name, field in self.labels.items():
            chances, labels, unknown = [
                np.array([row["heads"][name][key] for row in rows]) for key in ("probabilities", "label", "unknown")
            ]
            if field.settings.multi:
                by_head[name] = class_metrics.multi_label(chances, labels, unknown, self.settings.threshold)
            else:
                by_head[name] = class_metrics.single_label(chances, labels)
        if len(by_head) == 1:
            return by_head[name]
        means = {key: mean(list(by_head.values()), key) for key in ("accuracy", "macro_f1")}
        return means | {f"{name}_{key}": value for name, own in by_head.items() for key, value in own.items()}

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
