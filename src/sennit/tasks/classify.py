"""Binary, multi-class and multi-label classification, with a head for each label field."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
import torch.nn.functional as F

from sennit.batch import IGNORE, Batch
from sennit.data.fields.base import Field
from sennit.data.fields.targets.label import LabelField
from sennit.errors import ConfigError, SennitError, quote, warn
from sennit.metrics.base import MeanOverTargets, Measurement, Metric, Rows
from sennit.metrics.classes import F1, Accuracy, Auroc, MacroF1, Tally, majority
from sennit.metrics.rows import EvaluationRow
from sennit.models import Network
from sennit.models.heads import Logits
from sennit.tasks.base import Baseline, Outputs, Task
from sennit.tasks.losses import Loss, LossChoice, build_loss

_EVEN_ODDS = 0.5
_MOST_PROBABILITIES_LISTED = 100
_MOST_LABELS_SHOWN = 20
_RANKS_WELL = 0.75
"""An AUROC at which a model has learned something, whatever its accuracy."""


class Classify(Task):
    class Settings(Task.Settings):
        label_smoothing: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
        """The share of each target that is spread over all labels."""
        threshold: Annotated[float, pydantic.Field(gt=0, lt=1)] = _EVEN_ODDS
        """The probability from which a multi-label head says yes, and one of two classes says the second."""
        loss: LossChoice | None = None
        """A registered Loss. Unless stated it is `softmax`, or `bce` for a label with `multi: true`."""

    settings: Settings

    def __init__(self, settings: Settings, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        self.labels = self.fields_of(LabelField, "label: {column: category}", most=None)
        for name, field in self.labels.items():
            if len(field.names) < 2 and not field.settings.multi:
                message = (
                    f"the training split's only label is {quote(field.names[0])}, so there is nothing to tell apart."
                )
                fix = f"check data.fields.{name}.column, the source's `where`, and whether a share took the other rows."
                raise SennitError("label-single", message, fix)
        if _ignores_threshold(settings, self.labels):
            if type(self) is Classify:
                raise ConfigError("config-value", *_threshold_problem(settings))
            warn("setting-unused", *_threshold_problem(settings))  # A subclass may have a use of its own for it.
        self.loss_of = {name: _loss_for(field, settings) for name, field in self.labels.items()}
        self.heads = {
            name: Logits(len(field.names), tuple(field.names), independent=field.is_multi_label)
            for name, field in self.labels.items()
        }
        self.weights = {name: field.settings.weight for name, field in self.labels.items()}
        is_multi_label = all(field.settings.multi for field in self.labels.values())
        is_binary = sum(len(field.names) for field in self.labels.values()) == 2 and not is_multi_label
        self.monitor = "auroc" if is_binary else "macro_f1" if is_multi_label else "accuracy"

    @classmethod
    def stored_settings(cls, settings: Task.Settings, fields: Mapping[str, Field]) -> Task.Settings:
        assert isinstance(settings, Classify.Settings)
        if cls is not Classify or not _ignores_threshold(settings, fields):
            return settings
        warn("setting-unused", *_threshold_problem(settings))
        return settings.changed(threshold=_EVEN_ODDS)

    def _logits(self, output: Outputs) -> list[tuple[LabelField, torch.Tensor]]:
        return [(field, output[name].float()) for name, field in self.labels.items()]

    def counts(self, batch: Batch) -> dict[str, float]:
        return {name: int((batch.host(field.key("labels")) != IGNORE).sum()) for name, field in self.labels.items()}

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        sums, smoothing = {}, self.settings.label_smoothing
        for field, logits in self._logits(output):
            loss, labels = self.loss_of[field.name], batch[field.key("labels")]
            if field.settings.multi:
                targets = labels.float()
            else:
                targets = torch.zeros_like(logits).scatter_(1, labels.clamp(min=0)[:, None], 1.0)
            if smoothing:
                outcomes = 2 if loss.activation == "sigmoid" else len(field.names)
                targets = targets * (1 - smoothing) + smoothing / outcomes
            values = loss(logits, targets)
            sums[field.name] = (values if field.settings.multi else values.masked_fill(labels == IGNORE, 0)).sum()
        return sums

    @property
    def uses_sigmoid(self) -> bool:
        return all(loss.activation == "sigmoid" for loss in self.loss_of.values())

    def untrained_loss(self) -> float | None:
        terms = {}
        for name, field in self.labels.items():
            row_loss = self.loss_of[name].untrained(len(field.names))
            if row_loss is None:
                return None
            terms[name] = row_loss / len(field.names) if field.settings.multi else row_loss
        return self.total(terms)

    def _probabilities(self, output: Outputs) -> Iterator[tuple[LabelField, np.ndarray]]:
        for field, logits in self._logits(output):
            logits = logits.cpu().double()  # In fp32, confident rows would tie at 1, and AUROC would drop.
            if field.settings.multi:
                yield field, logits.sigmoid().numpy()
            elif self.loss_of[field.name].activation == "sigmoid":
                yield field, F.logsigmoid(logits).softmax(1).numpy()  # The sigmoids, scaled to add up to 1.
            else:
                yield field, logits.softmax(1).numpy()

    def evaluation_rows(self, output: Outputs, batch: Batch) -> list[EvaluationRow]:
        """With several label fields, each has a row in `parts`, and the report shows the first."""
        by_field = [self._field_rows(field, found, batch) for field, found in self._probabilities(output)]
        if len(by_field) == 1:
            return by_field[0]
        rows = []
        for parts in zip(*by_field, strict=True):
            row = EvaluationRow(
                score=sum((part.score or 0) / len(parts) for part in parts),
                expected=parts[0].expected,
                predicted=parts[0].predicted,
                confidence=parts[0].confidence,
                parts=dict(zip(self.labels, parts, strict=True)),
            )
            rows.append(row)
        return rows

    def _field_rows(self, field: LabelField, all_probabilities: np.ndarray, batch: Batch) -> list[EvaluationRow]:
        labels = batch.host(field.key("labels"))
        targets = labels.numpy() if field.settings.multi else labels.tolist()
        rows = []
        for sample, probabilities, target in zip(batch.samples, all_probabilities, targets, strict=True):
            given = field.variant_for(sample).values(sample)
            numbers = [field.number(value) for value in given]
            expected = [value if n == IGNORE else field.names[n] for value, n in zip(given, numbers, strict=True)]
            prediction = _decide(field, probabilities, self.settings.threshold)
            classes = _classes(prediction)
            row = EvaluationRow(
                output=probabilities,
                target=target,
                prediction=prediction,
                has_unknown_label=IGNORE in numbers,
                score=float(set(classes) == set(numbers)),
                expected=_shown(expected),
                predicted=_shown([field.names[number] for number in classes]),
                confidence=float(probabilities.max() if field.settings.multi else probabilities[prediction]),
            )
            rows.append(row)
        return rows

    def _prefix(self, field: LabelField) -> str:
        return f"{field.name}_" if len(self.labels) > 1 else ""

    def measurements(self, rows: Rows, losses: Mapping[str, float]) -> dict[str, Measurement]:
        """With several label fields, each is measured under its name, and the plain name is the mean over them."""
        by_field = {}
        for field in self.labels.values():
            parts = [row.part(field.name) for row in rows]
            for name, metric in (_usual_metrics(field) | self.added_metrics).items():
                by_field[self._prefix(field) + name] = Measurement.of(name, metric, parts)
        if len(self.labels) == 1:
            return by_field
        averaged: dict[str, Metric] = {"accuracy": Accuracy(), "macro_f1": MacroF1(), **self.added_metrics}
        means = {}
        for name, metric in averaged.items():
            means[name] = Measurement.of(name, MeanOverTargets(metric, list(self.labels)), rows)
        return means | by_field

    def majority_baselines(self, rows: Rows, metrics: Mapping[str, float]) -> list[Baseline]:
        baselines = []
        for name, field in self.labels.items():
            if field.settings.weight:
                auroc = metrics.get(f"{self._prefix(field)}auroc", 0)
                baselines.append(self._baseline(field, [row.part(name) for row in rows], auroc))
        return baselines

    def _baseline(self, field: LabelField, rows: Rows, auroc: float) -> Baseline:
        answer, best = majority(rows)
        tally = Tally(rows)
        is_beaten = _beats(tally, best)
        if not is_beaten and self.settings.threshold != _EVEN_ODDS:  # It may trade accuracy for recall.
            at_even_odds = (replace(row, prediction=_decide(field, row.output, _EVEN_ODDS)) for row in rows)
            is_beaten = _beats(Tally(at_even_odds), best)
        first = _classes(rows[0].prediction)
        only = _named(field, first) if all(_classes(row.prediction) == first for row in rows) else None
        fix = ""
        if _has_threshold(field) and auroc >= _RANKS_WELL:
            fix = f"it ranks the rows well (auroc {auroc:.3f}), so adjust task.threshold, or train for longer."
        return Baseline(
            field.name, "accuracy", tally.accuracy(), best["accuracy"], _named(field, answer), only, is_beaten, fix
        )

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = [{} for _ in batch.samples]
        for field, all_probabilities in self._probabilities(model(batch)):
            prefix = self._prefix(field)
            are_numbers = all(re.fullmatch(r"0|-?[1-9]\d{0,14}", name) for name in field.names)
            for result, probabilities in zip(results, all_probabilities, strict=True):
                classes = _classes(_decide(field, probabilities, self.settings.threshold))
                labels = [int(field.names[n]) if are_numbers else field.names[n] for n in classes]
                if len(probabilities) == 2 and not field.settings.multi:
                    result[f"{prefix}proba"] = float(probabilities[1])
                result[prefix[:-1] or "label"] = labels if field.settings.multi else labels[0]
                listed = np.sort(np.argsort(-probabilities)[:_MOST_PROBABILITIES_LISTED])
                result[f"{prefix}probabilities"] = {field.names[n]: float(probabilities[n]) for n in listed}
        return results


def _loss_for(field: LabelField, settings: Classify.Settings) -> Loss:
    loss = build_loss(settings.loss or ("bce" if field.settings.multi else "softmax"))
    if field.settings.multi and loss.activation != "sigmoid":
        message = f'the loss {loss.settings.type} chooses one class, and a row of "{field.name}" may have many labels.'
        raise ConfigError("loss-unfit", message, 'remove task.loss, or name a loss whose activation is "sigmoid".')
    return loss


def _usual_metrics(field: LabelField) -> dict[str, Metric]:
    if field.settings.multi:
        return {"accuracy": Accuracy(), "f1": F1(), "macro_f1": MacroF1(), "auroc": Auroc()}
    if len(field.names) == 2:
        return {"accuracy": Accuracy(), "macro_f1": MacroF1(), "f1": F1(), "auroc": Auroc()}
    return {"accuracy": Accuracy(), "macro_f1": MacroF1(), "auroc": Auroc()}


def _decide(field: LabelField, probabilities: np.ndarray, threshold: float) -> int | np.ndarray:
    """Returns a class, or a boolean for each label. Of two classes, a tie at even odds goes to the first."""
    if field.settings.multi:
        return probabilities >= threshold
    if len(probabilities) == 2 and threshold != _EVEN_ODDS:
        return int(probabilities[1] >= threshold)
    return int(probabilities.argmax())


def _classes(prediction: int | np.ndarray) -> list[int]:
    return [prediction] if isinstance(prediction, int) else np.flatnonzero(prediction).tolist()


def _beats(tally: Tally, best: Mapping[str, float]) -> bool:
    """A good multi-label model may get few rows wholly right, so its F1 counts too."""
    return tally.accuracy() > best["accuracy"] or ("f1" in best and tally.f1() > best["f1"])


def _has_threshold(field: LabelField) -> bool:
    return field.settings.multi or len(field.names) == 2


def _ignores_threshold(settings: Classify.Settings, fields: Mapping[str, Field]) -> bool:
    labels = [field for field in fields.values() if isinstance(field, LabelField)]
    return settings.threshold != _EVEN_ODDS and not any(map(_has_threshold, labels))


def _threshold_problem(settings: Classify.Settings) -> tuple[str, str]:
    message = f"task.threshold is {settings.threshold:g}, but among more than two classes the likeliest is chosen."
    return message, "remove it. It is for two classes, and for labels with `multi: true`."


def _shown(labels: Sequence[str]) -> str:
    """Joins the first labels only, since an untrained multi-label head says yes to half of all in every row."""
    rest = len(labels) - _MOST_LABELS_SHOWN
    return ", ".join(labels[:_MOST_LABELS_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def _named(field: LabelField, classes: Sequence[int]) -> str:
    return quote(_shown([field.names[n] for n in classes])) if classes else "no label"
