"""The balancing loss of a mixture of experts, over all real tokens of a step.

It multiplies how often each expert is chosen by its mean probability. The first factor has no gradient, so once it is
known for the whole step the loss is a sum over tokens, as any other. Knowing it costs one more forward pass, without
gradients, over each micro-batch but the first.
"""

from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from sennit.batch import Batch, to_device
from sennit.models.states import ROUTING, Routing
from sennit.tasks.base import Outputs, TrainStep


class RouterLoss:
    """Stands between a task and its step, and adds the loss to each backward pass if the model reports its routing."""

    def __init__(self, step: TrainStep) -> None:
        self._step = step
        self.step = replace(step, model=self, backward=self._backward)
        self.share: torch.Tensor | None = None
        """This rank's part of the loss, with the model's weight on it."""
        self._totals: torch.Tensor | None = None
        self._pending: torch.Tensor | None = None
        self._passes = 0

    def without_adapters(self) -> AbstractContextManager[None]:
        return self._step.model.without_adapters()

    def __call__(self, batch: Batch) -> Outputs:
        output = self._step.model(batch)
        if routing := output.get(ROUTING):
            if self._totals is None:
                self._totals = self._count(routing)
            self._pending = routing.loss(self._totals[:-1], self._totals[-1]) * self._step.weights[self._passes]
        self._passes += 1
        return output

    @torch.no_grad()
    def _count(self, first: Routing) -> torch.Tensor:
        """Gives each expert's choices and then the number of decisions, over all micro-batches and ranks."""
        step = self._step
        routings = [first, *(step.model(batch)[ROUTING] for batch in step.batches[1:])]
        counted = torch.stack([torch.cat([routing.choices, routing.decisions[None]]) for routing in routings])
        totals = (counted * to_device(torch.tensor(step.weights)[:, None], counted.device)).sum(0)
        return step.ranks.concatenate(totals[None], [1] * step.ranks.size).sum(0)

    def _backward(self, loss: torch.Tensor) -> None:
        if self._pending is not None:
            loss = loss + self._pending
            self.share = self._pending.detach() + (0 if self.share is None else self.share)
        self._step.backward(loss)
