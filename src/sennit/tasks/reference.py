"""What a task needs in order to compare its model with the one that the run started from."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch

from sennit.batch import Batch
from sennit.tasks.base import Outputs

Reference = Callable[[Sequence[Batch]], list[torch.Tensor]]
"""Gives the starting model's `scores` of each batch. No forward pass may be waiting for its backward pass."""


@runtime_checkable
class UsesReference(Protocol):
    reference: Reference | None
    """Training and evaluation set it. While it is None, the model has not been trained."""

    def scores(self, output: Outputs, batch: Batch) -> torch.Tensor:
        """Returns a number for each row of the batch, which depends on no other row and on no setting."""
