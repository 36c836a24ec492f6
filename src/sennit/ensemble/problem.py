"""What a member of an ensemble learns from: a matrix in blocks of columns, targets, and a loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
import torch.nn.functional as F

TargetKind = Literal["choice", "labels", "value"]
"""One of several classes, a yes or no for each label, or a standardised quantity."""
BlockKind = Literal["number", "category", "embedding"]

_LEAST_PROBABILITY = 0.02
"""Shared among the classes, so that a member which has ruled out the truth can be outvoted."""


class Block(NamedTuple):
    """Names the columns that are weighed as one: a number, a category's indicators, or an embedding."""

    kind: BlockKind
    columns: slice


@dataclass(frozen=True)
class Problem:
    inputs: torch.Tensor
    """[rows, columns]. Each block is centred, and has a mean squared length of 1."""
    blocks: list[Block]
    targets: torch.Tensor
    """[rows, outputs]"""
    kind: TargetKind
    folds: torch.Tensor
    """[rows]: the fold that holds each row out."""

    def __len__(self) -> int:
        return len(self.inputs)

    def only(self, rows: torch.Tensor) -> Self:
        return replace(self, inputs=self.inputs[rows], targets=self.targets[rows], folds=self.folds[rows])

    def at_most(self, rows: int) -> Self:
        if len(self) <= rows:
            return self
        return self.only(torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:rows])

    def parted(self, fold: int) -> tuple[Self, Self]:
        """Returns the rows to learn from, and those of the fold."""
        return self.only(self.folds != fold), self.only(self.folds == fold)

    def fold_numbers(self) -> list[int]:
        return self.folds.unique().tolist()

    def loss(self, scores: torch.Tensor) -> torch.Tensor:
        return row_losses(self.kind, scores, self.targets).mean()

    def as_scores(self, means: torch.Tensor) -> torch.Tensor:
        return as_scores(self.kind, means)


Predictor = Callable[[torch.Tensor], torch.Tensor]
"""[rows, columns] to the logits or values, [rows, outputs]."""
Learner = Callable[[Problem], Predictor]
"""Fits one member, whose hyperparameters are already chosen."""


def row_losses(kind: TargetKind, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if kind == "choice":
        return F.cross_entropy(scores, targets, reduction="none")
    if kind == "labels":
        return F.binary_cross_entropy_with_logits(scores, targets, reduction="none").sum(1)
    return F.huber_loss(scores, targets, reduction="none").sum(1)


def as_means(kind: TargetKind, scores: torch.Tensor) -> torch.Tensor:
    """Turns logits into probabilities, and leaves values as they are."""
    return scores.softmax(1) if kind == "choice" else scores.sigmoid() if kind == "labels" else scores


def as_scores(kind: TargetKind, means: torch.Tensor) -> torch.Tensor:
    """Is the reverse of `as_means`, for estimates that may lie outside 0 to 1."""
    if kind == "choice":
        return (means.clamp(min=0) + _LEAST_PROBABILITY / means.shape[1]).log()
    return means.logit(_LEAST_PROBABILITY / 4) if kind == "labels" else means


def minimise(loss: Callable[[], torch.Tensor], parameters: list[torch.Tensor], steps: int) -> None:
    """Runs L-BFGS on tensors that need no gradient before or after."""
    optimizer = torch.optim.LBFGS(
        [parameter.requires_grad_() for parameter in parameters],
        max_iter=steps,
        history_size=10,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    )

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value.detach()

    optimizer.step(closure)
    for parameter in parameters:
        parameter.requires_grad_(False).grad = None
