"""The description of a head, from which its layers are built once the backbone's sizes are known."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from sennit.batch import Batch, Input
from sennit.models.states import StateSizes


class UnfitBackbone(Exception):
    """The backbone has no states that a head could be built on."""

    def __init__(self, lack: str, fitting_type: str) -> None:
        super().__init__(lack)
        self.lack, self.fitting_type = lack, fitting_type


class HeadSpec:
    """Describes one head. A subclass gives `build`."""

    reads_vectors = True

    @property
    def token_fields(self) -> tuple[str, ...]:
        """Names the fields whose token states the head reads."""
        return ()

    def build(self, name: str, sizes: StateSizes, inputs: Mapping[str, Input]) -> nn.Module:
        """Makes a module that is called with the States and the Batch. Raises UnfitBackbone if they will not do."""
        raise NotImplementedError

    def positions(self, batch: Batch) -> np.ndarray | None:
        """Marks the tokens, as [batch, length], at which an output is wanted. None asks for all."""
        return None

    def masked_tokens(self, field: str, batch: Batch, is_real: torch.Tensor) -> torch.Tensor | None:
        """Marks those of a picture's tokens that the head predicts. Both masks are [batch, tokens], on the host."""
        return None

    def finish(self, output: Any, batch: Batch, is_training: bool) -> Any:
        """Turns what the head's layers gave into what the task reads."""
        return output
