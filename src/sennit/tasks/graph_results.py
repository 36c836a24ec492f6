"""A task's predictions as tensors, which an exported graph can compute. Nothing here may branch on their values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sennit.data.fields.tabular.scaling import LARGEST_EXPONENT, Scale
from sennit.tasks.decisions import EVEN_ODDS, Calibration

_LARGEST_LOGIT = 34.538776
"""Where a calibration holds the logit of a probability that has become 1."""


class GraphResult(NamedTuple):
    values: torch.Tensor
    """[batch, ...]"""
    labels: Sequence[str | int] = ()
    """What a row's integer chooses among, or what each of its booleans or probabilities is for."""
    is_quantity: bool = False
    """Whether it is in the user's units."""


def class_probabilities(logits: torch.Tensor, is_multi_label: bool, calibration: Calibration | None) -> torch.Tensor:
    if calibration is None:
        return logits.sigmoid() if is_multi_label else logits.softmax(1)
    if not calibration.offsets:
        return (logits * calibration.scale).softmax(1)
    odds = logits.clamp(max=_LARGEST_LOGIT) if is_multi_label else logits[:, 1:] - logits[:, :1]
    odds = odds * calibration.scale + torch.tensor(calibration.offsets)
    return (odds if is_multi_label else torch.cat([-odds, odds], 1)).sigmoid()


def class_decisions(probabilities: torch.Tensor, is_multi_label: bool, threshold: float | list[float]) -> torch.Tensor:
    if is_multi_label:
        return probabilities >= torch.tensor(threshold)
    if probabilities.shape[1] == 2 and threshold != EVEN_ODDS:
        return (probabilities[:, 1] >= torch.tensor(threshold)).long()
    return probabilities.argmax(1)


def in_units(scaled: torch.Tensor, scale: Scale, shift: float) -> torch.Tensor:
    """It works in float64, which a price or a timestamp needs."""
    shift_by, std, mean, unit = torch.tensor([shift, scale.std, scale.mean, scale.log_unit or 0], dtype=torch.float64)
    values = (scaled.double() + shift_by) * std + mean
    if not scale.log_unit:
        return values
    values = values.clamp(-LARGEST_EXPONENT, LARGEST_EXPONENT)
    return (values.exp() - (-values).exp()) / 2 * unit  # onnxruntime has Sinh for float32 alone.
