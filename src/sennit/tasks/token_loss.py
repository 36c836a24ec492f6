"""Loss and accuracy for models that give logits at the labelled positions only."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from sennit.batch import IGNORE, to_device
from sennit.data.fields.base import Field
from sennit.errors import warn
from sennit.metrics.rows import EvaluationRow


def report_targets(task: str, fields: Mapping[str, Field]) -> None:
    """Warns of each target field: the text is its own target, so a label takes no part in the loss."""
    for name, field in fields.items():
        if field.is_target:
            message = f'the task {task} learns from the text alone, and not from the field "{name}".'
            warn("field-unused", message, f"remove it (data.fields.{name}=false), or use the task classify.")


def _targets(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return to_device(labels[labels != IGNORE], logits.device)


def token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """`labels` is [batch, length] on the host, where choosing among them makes nobody wait for a GPU."""
    return F.cross_entropy(logits.float(), _targets(logits, labels), reduction="sum")


def token_rows(logits: torch.Tensor, labels: torch.Tensor) -> list[EvaluationRow]:
    """Returns each sample's number of labelled tokens, with their hits and their loss."""
    targets, lengths = _targets(logits, labels), (labels != IGNORE).sum(1).tolist()
    hits = (logits.argmax(1) == targets).cpu().split(lengths)
    losses = F.cross_entropy(logits.float(), targets, reduction="none").cpu().double().split(lengths)
    rows = []
    for row_hits, row_losses in zip(hits, losses, strict=True):
        rows.append(EvaluationRow(tokens=len(row_hits), hits=int(row_hits.sum()), token_loss=float(row_losses.sum())))
    return rows
