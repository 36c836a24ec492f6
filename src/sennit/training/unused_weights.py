"""Weights that a rank's batch does not use, as a vision tower where the batch has no image.

Every rank must exchange every gradient, so such a weight takes part with zeros. If no rank has used it, its gradient
is dropped again: alone it would have none, and the optimizer would neither decay it nor move it by its momentum.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import nn
from torch.autograd.function import FunctionCtx

from sennit.ranks import Ranks


class WeightUse:
    """Records which of some weights have had a gradient since the last `drop_unused`."""

    def __init__(self, weights: Mapping[str, nn.Parameter], ranks: Ranks) -> None:
        self.weights, self._ranks = dict(weights), ranks
        self._used: set[str] = set()
        self._watched: dict[str, torch.Tensor] = {}

    def watch(self, name: str, weight: torch.Tensor) -> None:
        """`weight` is the tensor that the model computes with, which under FSDP is not the stored shard."""
        if self._watched.get(name) is not weight:
            self._watched[name] = weight
            weight.register_hook(partial(self._record, name))

    def _record(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._used.add(name)

    def drop_unused(self) -> None:
        """All ranks must call it. They agree on the host, so nobody waits for a GPU."""
        users = self._ranks.add([name in self._used for name in self.weights])
        for weight, count in zip(self.weights.values(), users, strict=True):
            if not count:
                weight.grad = None
        self._used.clear()

    def reaching_all(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the same loss, whose backward pass reaches every weight, so that DDP waits for none.

        DDP's `find_unused_parameters` would search the graph in every pass, and wait for the GPU if it found one.
        """
        return _Reach.apply(loss, *self.weights.values())


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, loss: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.weight_count = len(weights)  # type: ignore[attr-defined]
        return loss.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, *[None] * ctx.weight_count  # type: ignore[attr-defined]
