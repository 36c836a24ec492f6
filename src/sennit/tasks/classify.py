"""Binary, multi-class and multi-label classification, with a head for each label field."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
import torch.nn.functional as F

from sennit.batch import IGNORE, Batch, to_device
from sennit.data.fields.base import Field
from sennit.data.fields.targets.label import LabelField
from sennit.ensemble.problem import TargetKind
from sennit.errors import ConfigError, SennitError, quote, warn
from sennit.metrics.base import MeanOverTargets, Measurement, Metric, Rows
from sennit.metrics.classes import F1, Accuracy, Auroc, CalibrationError, MacroF1, Precision, Recall, Tally, majority
from sennit.metrics.rows import EvaluationRow
from sennit.models import Network
from sennit.models.heads import Logits
from sennit.tasks.base import Baseline, HeadTargets, Outputs, Task
from sennit.tasks.class_weights import ClassWeights, class_weights, weighted_loss
from sennit.tasks.decisions import EVEN_ODDS, Calibration, Threshold, decision_for, fit_decisions, has_threshold
from sennit.tasks.graph_results import GraphResult, class_decisions, class_probabilities
from sennit.tasks.losses import FocalLoss, Loss, LossChoice, SigmoidFocalLoss, build_loss
from sennit.tasks.ranked import as_values, confidence, ranked

_MOST_LABELS_SHOWN = 20
_RANKS_WELL = 0.75
"""An AUROC at which a model has learned something, whatever its accuracy."""


class Classify(Task):
    class Settings(Task.Settings):
        label_smoothing: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
        """The share of each target that is spread over all labels."""
        threshold: Threshold = EVEN_ODDS
        """The probability from which a multi-label head says yes, and one of two classes says the second.

        `f1`, `{precision: 0.9}` or `{recall: 0.9}` has one chosen on val, for each label.
        """
        calibrate: bool | None = None
        """Rescale the probabilities on val, so that of the rows given 0.8 about 80% are right.

        Unless stated, it is on with an ensemble, where the classes are not weighed or balanced.
        """
        class_weights: ClassWeights = None
        """How much the rows of each class count: `balanced`, or by label as in `{spam: 5}`."""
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
        self._class_weights = class_weights(settings.class_weights, self.labels)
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
        return settings.changed(threshold=EVEN_ODDS)

    def _logits(self, output: Outputs) -> list[tuple[LabelField, torch.Tensor]]:
        return [(field, output[name].float()) for name, field in self.labels.items()]

    def head_targets(self, batch: Batch) -> dict[str, HeadTargets]:
        found = {}
        for name, field in self.labels.items():
            labels = batch[field.key("labels")]
            values = labels.float() if field.settings.multi else _one_hot(labels, len(field.names))
            known = (labels != IGNORE).reshape(len(labels), -1).expand_as(values)
            kind: TargetKind = "labels" if self.loss_of[name].activation == "sigmoid" else "choice"
            found[name] = HeadTargets(kind, values, known, self._class_weights.get(name))
        return found

    def counts(self, batch: Batch) -> dict[str, float]:
        return {name: int((batch.host(field.key("labels")) != IGNORE).sum()) for name, field in self.labels.items()}

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        sums, smoothing = {}, self.settings.label_smoothing
        for field, logits in self._logits(output):
            loss, labels = self.loss_of[field.name], batch[field.key("labels")]
            targets = truths = labels.float() if field.settings.multi else _one_hot(labels, len(field.names))
            if smoothing:
                outcomes = 2 if loss.activation == "sigmoid" else len(field.names)
                targets = targets * (1 - smoothing) + smoothing / outcomes
            if field.name in self._class_weights and batch.samples[0].training:
                weights = to_device(self._class_weights[field.name], logits.device)
                values = weighted_loss(loss, logits, targets, truths * weights, field.is_multi_label)
            else:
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
                probabilities = logits.sigmoid().numpy()
            elif self.loss_of[field.name].activation == "sigmoid":
                probabilities = F.logsigmoid(logits).softmax(1).numpy()  # The sigmoids, scaled to add up to 1.
            else:
                probabilities = logits.softmax(1).numpy()
            if self.settings.calibrate and (stored := self.decisions.get("calibrations", {}).get(field.name)):
                probabilities = Calibration(**stored).apply(probabilities, field.is_multi_label)
            yield field, probabilities

    def _threshold(self, field: LabelField) -> float | np.ndarray:
        """Until one has been chosen on val, a rule stands for even odds."""
        if isinstance(self.settings.threshold, float):
            return self.settings.threshold
        chosen = self.decisions.get("thresholds", {}).get(field.name)
        return np.array([EVEN_ODDS] if chosen is None else list(chosen.values())).squeeze()

    def thresholds(self, name: str) -> list[float]:
        """Returns the probability from which each class of a field is said. Among many, the likeliest is said."""
        field = self.labels[name]
        return np.broadcast_to(self._threshold(field), len(field.names)).tolist() if has_threshold(field) else []

    @property
    def decided_on_val(self) -> list[str]:
        return ["calibrate"] * bool(self.settings.calibrate) + ["threshold"] * (
            not isinstance(self.settings.threshold, float)
        )

    def decide(self, rows: Rows) -> dict[str, Any]:
        rule = self.settings.threshold if "threshold" in self.decided_on_val else None
        decisions = fit_decisions(self.labels, rows, bool(self.settings.calibrate), rule)
        return decisions | {"settings": self._deciding_settings()}

    def _deciding_settings(self) -> dict[str, Any]:
        threshold = self.settings.model_dump(mode="json")["threshold"]
        return {"calibrate": bool(self.settings.calibrate), "threshold": threshold}

    def export_limits(self) -> list[str]:
        return [f"transformers does not apply what task.{key} learned on val" for key in self.decided_on_val]

    def graph_results(self, output: Outputs) -> dict[str, GraphResult]:
        results = {}
        for field, logits in self._logits(output):
            prefix, is_multi = self._prefix(field), field.is_multi_label
            if self.loss_of[field.name].activation == "sigmoid" and not is_multi:
                logits = -F.softplus(-logits)
            stored = self.settings.calibrate and self.decisions.get("calibrations", {}).get(field.name)
            probabilities = class_probabilities(logits, is_multi, Calibration(**stored) if stored else None)
            decisions = class_decisions(probabilities, is_multi, np.asarray(self._threshold(field)).tolist())
            labels = as_values(tuple(field.names))
            if len(labels) == 2 and not is_multi:
                results[f"{prefix}proba"] = GraphResult(probabilities[:, 1])
            results[prefix[:-1] or "label"] = GraphResult(decisions, labels)
            results[f"{prefix}probabilities"] = GraphResult(probabilities, field.names)
        return results

    def review_decisions(self) -> None:
        before, now = self.decisions.get("settings", {}), self._deciding_settings()
        needed = ["calibrate", "threshold"] if "threshold" in self.decided_on_val else self.decided_on_val
        for key in needed:
            if before.get(key, False) != now[key]:
                trained, asked = quote(before.get(key, "without it")), quote(now[key])
                message = f"task.{key} is {asked}, and the model's decisions were learned on val under {trained}."
                raise ConfigError("config-value", message, "train with it, or give task.threshold a number.")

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
        rows, threshold = [], self._threshold(field)
        for sample, probabilities, target in zip(batch.samples, all_probabilities, targets, strict=True):
            given = field.variant_for(sample).values(sample)
            numbers = [field.number(value) for value in given]
            expected = [value if n == IGNORE else field.names[n] for value, n in zip(given, numbers, strict=True)]
            prediction = decision_for(field, probabilities, threshold)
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
            for name, metric in (_usual_metrics(field, self.settings) | self.added_metrics).items():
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
        if not is_beaten and self.settings.threshold != EVEN_ODDS:  # It may trade accuracy for recall.
            at_even_odds = (replace(row, prediction=decision_for(field, row.output, EVEN_ODDS)) for row in rows)
            is_beaten = _beats(Tally(at_even_odds), best)
        first = _classes(rows[0].prediction)
        only = _named(field, first) if all(_classes(row.prediction) == first for row in rows) else None
        fix = ""
        if has_threshold(field) and auroc >= _RANKS_WELL:
            fix = f"it ranks the rows well (auroc {auroc:.3f}), so adjust task.threshold, or train for longer."
        return Baseline(
            field.name, "accuracy", tally.accuracy(), best["accuracy"], _named(field, answer), only, is_beaten, fix
        )

    @property
    def prediction_keys(self) -> Sequence[str]:
        prefixes, keys = map(self._prefix, self.labels.values()), ("proba", "probabilities", "confidence", "top")
        return [name for prefix in prefixes for name in (prefix[:-1] or "label", *(prefix + key for key in keys))]

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        """`confidence` is the probability of the label, or of the least certain yes or no where there can be many."""
        results: list[dict[str, Any]] = [{} for _ in batch.samples]
        for field, all_probabilities in self._probabilities(model(batch)):
            prefix, threshold, labels = self._prefix(field), self._threshold(field), as_values(tuple(field.names))
            for result, probabilities in zip(results, all_probabilities, strict=True):
                decision = decision_for(field, probabilities, threshold)
                chosen = [labels[number] for number in _classes(decision)]
                if len(probabilities) == 2 and not field.settings.multi:
                    result[f"{prefix}proba"] = float(probabilities[1])
                result[prefix[:-1] or "label"] = chosen if field.settings.multi else chosen[0]
                for key, value in ranked(labels, probabilities, options.get("top_k")).items():
                    result[prefix + key] = value
                result[f"{prefix}confidence"] = confidence(probabilities, decision)
        return results


def _loss_for(field: LabelField, settings: Classify.Settings) -> Loss:
    loss = build_loss(settings.loss or ("bce" if field.settings.multi else "softmax"))
    if field.settings.multi and type(loss) is FocalLoss:
        loss = SigmoidFocalLoss(loss.settings)
    if field.settings.multi and loss.activation != "sigmoid":
        message = f'the loss {loss.settings.type} chooses one class, and a row of "{field.name}" may have many labels.'
        raise ConfigError("loss-unfit", message, 'remove task.loss, or name a loss whose activation is "sigmoid".')
    return loss


def _usual_metrics(field: LabelField, settings: Classify.Settings) -> dict[str, Metric]:
    metrics: dict[str, Metric]
    if field.settings.multi:
        metrics = {"accuracy": Accuracy(), "f1": F1(), "macro_f1": MacroF1(), "auroc": Auroc()}
    elif len(field.names) == 2:
        metrics = {"accuracy": Accuracy(), "macro_f1": MacroF1(), "f1": F1(), "auroc": Auroc()}
    else:
        metrics = {"accuracy": Accuracy(), "macro_f1": MacroF1(), "auroc": Auroc()}
    if has_threshold(field) and not isinstance(settings.threshold, float):
        metrics |= {"precision": Precision(), "recall": Recall()}
    return metrics | ({"calibration_error": CalibrationError()} if settings.calibrate else {})


def _one_hot(labels: torch.Tensor, classes: int) -> torch.Tensor:
    return labels.new_zeros(len(labels), classes, dtype=torch.float32).scatter_(1, labels.clamp(min=0)[:, None], 1.0)


def _classes(prediction: int | np.ndarray) -> list[int]:
    return [prediction] if isinstance(prediction, int) else np.flatnonzero(prediction).tolist()


def _beats(tally: Tally, best: Mapping[str, float]) -> bool:
    """A good multi-label model may get few rows wholly right, so its F1 counts too."""
    return tally.accuracy() > best["accuracy"] or ("f1" in best and tally.f1() > best["f1"])


def _ignores_threshold(settings: Classify.Settings, fields: Mapping[str, Field]) -> bool:
    labels = [field for field in fields.values() if isinstance(field, LabelField)]
    return settings.threshold != EVEN_ODDS and not any(map(has_threshold, labels))


def _threshold_problem(settings: Classify.Settings) -> tuple[str, str]:
    stated = quote(settings.model_dump(mode="json", exclude_none=True)["threshold"])
    message = f"task.threshold is {stated}, but among more than two classes the likeliest is chosen."
    return message, "remove it. It is for two classes, and for labels with `multi: true`."


def _shown(labels: Sequence[str]) -> str:
    """Joins the first labels only, since an untrained multi-label head says yes to half of all in every row."""
    rest = len(labels) - _MOST_LABELS_SHOWN
    return ", ".join(labels[:_MOST_LABELS_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def _named(field: LabelField, classes: Sequence[int]) -> str:
    return quote(_shown([field.names[n] for n in classes])) if classes else "no label"
