"""Loss and accuracy for models that give logits at the labelled positions only."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from sennit.batch import IGNORE
from sennit.data.fields.base import Field
from sennit.errors import warn
from sennit.tasks.base import Row


def report_targets(task: str, fields: Mapping[str, Field]) -> None:
    """The text is its own target, so a label field takes no part in the loss."""
    for name, field in fields.items():
        if field.is_target:
            message = f'the task {task} learns from the text alone, and not from the field "{name}".'
            warn("field-unused", message, f"remove it (data.fields.{name}=false), or use the task classify.")


def _targets(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return labels[labels != IGNORE].to(logits.device, non_blocking=True)


def token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """`labels` is [batch, length] on the host, where choosing among them makes nobody wait for a GPU."""
    return F.cross_entropy(logits.float(), _targets(logits, labels), reduction="sum")


def hits_by_row(logits: torch.Tensor, labels: torch.Tensor) -> list[Row]:
    right = (logits.argmax(1) == _targets(logits, labels)).cpu()
    return [{"hits": int(own.sum()), "tokens": len(own)} for own in right.split((labels != IGNORE).sum(1).tolist())]


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 80))
