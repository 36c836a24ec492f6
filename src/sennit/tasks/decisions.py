"""What a classifier learns from val once its weights are fixed: a calibration, and thresholds."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import torch

from sennit.config.settings import Settings, invalid
from sennit.data.fields.targets.label import LabelField
from sennit.ensemble.problem import minimise, row_losses
from sennit.errors import listing, quote, warn
from sennit.metrics.base import Rows

Share = Annotated[float, pydantic.Field(gt=0, le=1)]
EVEN_ODDS = 0.5
_TINY, _MOST_SCORES = 1e-15, 10_000_000


class Wanted(Settings):
    """Asks for the threshold that gives at least this precision, or this recall, and the most of the other."""

    precision: Share | None = None
    recall: Share | None = None

    @pydantic.model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.precision is None) == (self.recall is None):
            raise invalid(
                "takes one of `precision` and `recall`.", "state one. To replace the other, set that to null."
            )
        return self


Rule = Literal["f1"] | Wanted
_FIXED = pydantic.TypeAdapter(Annotated[float, pydantic.Field(gt=0, lt=1)])


def _threshold(value: object) -> float | Rule:
    if isinstance(value, Mapping | Wanted):
        return Wanted.model_validate(value)
    if value == "f1":
        return "f1"
    if isinstance(value, str) and value[:1].isalpha():
        raise invalid(f"is {quote(value)}.", "write a probability, `f1`, {precision: 0.9} or {recall: 0.9}.")
    return _FIXED.validate_python(value)


Threshold = Annotated[Any, pydantic.PlainValidator(_threshold)]


@dataclass(frozen=True)
class Calibration:
    """Multiplies the logits by `scale`, and adds an offset to that of each decision between two outcomes."""

    scale: float
    offsets: list[float]

    @classmethod
    def of(cls, probabilities: np.ndarray, targets: np.ndarray, is_multi_label: bool) -> Self:
        """Fits Platt's scaling, or among more than two classes a temperature.

        A weak prior keeps a few rows that are all right from making the model certain. That of the offsets has heavy
        tails: most models need none, and one that was trained to favour rare classes needs a large one.
        """
        is_choice = not is_multi_label and probabilities.shape[1] > 2
        logits = torch.from_numpy(_logits(probabilities, is_multi_label))
        truths = torch.from_numpy(targets) if is_choice else torch.from_numpy(targets).reshape(logits.shape).double()
        log_scale, offsets = logits.new_zeros(()), logits.new_zeros(0 if is_choice else logits.shape[1])

        def loss() -> torch.Tensor:
            scaled = logits * log_scale.exp() + (0 if is_choice else offsets)
            prior = 2 * log_scale.square() + torch.log1p(offsets.square() / 0.1).sum()
            return row_losses("choice" if is_choice else "labels", scaled, truths).sum() + prior

        minimise(loss, [log_scale, offsets], 100)
        return cls(float(log_scale.exp()), offsets.tolist())

    def apply(self, probabilities: np.ndarray, is_multi_label: bool) -> np.ndarray:
        logits = torch.from_numpy(_logits(probabilities, is_multi_label)) * self.scale
        if not self.offsets:
            return logits.softmax(1).numpy()
        logits = logits + logits.new_tensor(self.offsets)
        return (logits if is_multi_label else torch.cat([-logits, logits], 1)).sigmoid().numpy()


def _logits(probabilities: np.ndarray, is_multi_label: bool) -> np.ndarray:
    logs = np.log(probabilities.clip(min=1e-300))
    if is_multi_label:
        return logs - np.log((1 - probabilities).clip(min=_TINY))
    return logs[:, 1:] - logs[:, :1] if logs.shape[1] == 2 else logs


def has_threshold(field: LabelField) -> bool:
    return field.is_multi_label or len(field.names) == 2


def decision_for(field: LabelField, probabilities: np.ndarray, threshold: float | np.ndarray) -> int | np.ndarray:
    """Returns a class, or a boolean for each label. Of two classes, a tie at even odds goes to the first."""
    if field.settings.multi:
        return probabilities >= threshold
    if len(probabilities) == 2 and threshold != EVEN_ODDS:
        return int(probabilities[1] >= threshold)
    return int(probabilities.argmax())


def fit_decisions(labels: Mapping[str, LabelField], rows: Rows, calibrate: bool, rule: Rule | None) -> dict[str, Any]:
    """Returns each field's calibration, and the thresholds for its calibrated probabilities, as JSON."""
    calibrations, thresholds = {}, {}
    for name, field in labels.items():
        parts = [row.part(name) for row in rows if field.is_multi_label or not row.part(name).has_unknown_label]
        parts = parts[:: len(parts) * len(field.names) // _MOST_SCORES + 1]
        if not parts:
            continue
        scores, targets = np.array([row.output for row in parts]), np.array([row.target for row in parts])
        if calibrate:
            calibration = Calibration.of(scores, targets, field.is_multi_label)
            calibrations[name], scores = asdict(calibration), calibration.apply(scores, field.is_multi_label)
        if rule and has_threshold(field):
            thresholds[name] = choose_thresholds(field, scores, targets, rule)
    return {"calibrations": calibrations, "thresholds": thresholds}


def choose_thresholds(field: LabelField, scores: np.ndarray, targets: np.ndarray, rule: Rule) -> dict[str, float]:
    """Returns a threshold for each label, or for the second of two classes."""
    names = field.names if field.is_multi_label else field.names[1:]
    columns = zip(names, scores.T[-len(names) :], targets.reshape(len(targets), -1).T, strict=True)
    thresholds, unmet = {}, []
    for name, label_scores, truths in columns:
        thresholds[name], is_met = choose_threshold(label_scores, truths > 0, rule)
        unmet += [name] * (not is_met)
    if unmet:
        message = (
            f"on val, no threshold does what task.threshold asks for {listing(unmet, 6)}. The most precise one is "
            "used, or 0.5 where val lacks a yes or a no."
        )
        warn("threshold-unmet", message, "ask for less, or give val more rows of each kind.")
    return thresholds


def choose_threshold(scores: np.ndarray, truths: np.ndarray, rule: Rule) -> tuple[float, bool]:
    """Returns a threshold that lies midway between two rows' scores, and whether the rule could be met."""
    if truths.all() or not truths.any():
        return EVEN_ODDS, False
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order], 0.0)
    lasts = np.flatnonzero(np.append(ranked[:-2] > ranked[1:-1], True))  # Rows with equal scores go together.
    hits = np.cumsum(truths[order])[lasts]
    precision, recall = hits / (lasts + 1), hits / truths.sum()
    if not isinstance(rule, Wanted):
        merit, is_met = hits / (lasts + 1 + truths.sum()), np.ones(len(lasts), bool)
    elif rule.precision:
        merit, is_met = recall, precision >= rule.precision
    else:
        merit, is_met = precision, recall >= rule.recall
    best = lasts[np.where(is_met, merit, -1).argmax() if is_met.any() else precision.argmax()]
    return float(ranked[best] + ranked[best + 1]) / 2, bool(is_met.any())
