"""Weights that make the rows of some classes count for more in training."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
import torch

from sennit.batch import IGNORE
from sennit.config.settings import invalid
from sennit.data.columns import as_text
from sennit.data.fields.targets.label import LabelField
from sennit.errors import ConfigError, closest, listing, quote
from sennit.tasks.losses import Loss

Stated = Literal["balanced"] | dict[str, float] | None
_BY_LABEL = pydantic.TypeAdapter(dict[str, Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]])


def _validated(value: object) -> Stated:
    if isinstance(value, Mapping):
        return _BY_LABEL.validate_python({as_text(label): weight for label, weight in value.items()})
    if value is not None and value != "balanced":
        raise invalid(f"is {quote(value)}.", "write `balanced`, or a weight for some labels, as in {spam: 5}.")
    return None if value is None else "balanced"


ClassWeights = Annotated[Any, pydantic.PlainValidator(_validated)]


def class_weights(stated: Stated, fields: Mapping[str, LabelField]) -> dict[str, torch.Tensor]:
    """Returns each class's weight, by field. For a multi-label field it is that of the label's yes against its no."""
    if stated is None:
        return {}
    if stated == "balanced":  # A saved model has no counts, and is not trained.
        return {name: balanced_weights(field) for name, field in fields.items() if field.counts}
    weights = {name: torch.ones(len(field.names)) for name, field in fields.items()}
    for label, weight in stated.items():
        numbers = {name: field.number(label) for name, field in fields.items() if field.number(label) != IGNORE}
        if not numbers:
            known = [name for field in fields.values() for name in field.names]
            fix = f'did you mean "{near}"?' if (near := closest(label, known)) else f"name one of {listing(known)}."
            raise ConfigError("config-value", f"task.class_weights has {quote(label)}, which is no label.", fix)
        for name, number in numbers.items():
            weights[name][number] = weight
    return weights


def balanced_weights(field: LabelField) -> torch.Tensor:
    """Makes all classes count alike in total, with a mean of 1 over the rows."""
    counts = torch.tensor(field.counts).clamp(min=1)
    if field.is_multi_label:
        return (field.rows - counts).clamp(min=1) / counts
    return field.rows / (len(counts) * counts)


def weighted_loss(
    loss: Loss, logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, is_multi_label: bool
) -> torch.Tensor:
    """Returns each row's loss. `weights` is [rows, classes], with the weight of each true class and otherwise 0."""
    if not is_multi_label:
        return loss(logits, targets) * weights.sum(1)
    by_decision = loss(logits.reshape(-1, 1), targets.reshape(-1, 1)).view_as(logits)
    return (by_decision * weights.where(weights > 0, 1)).sum(1)
