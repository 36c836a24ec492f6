"""Stops a transformers model before its last layer, the one over the vocabulary, so that it can be run in chunks.

Some models scale, shift or cap their logits after that layer. What a model does is not looked up. It is measured on the
first batch that is large enough, by handing the model known values as that layer's output. A model that does anything
else there gives whole logits, and says so.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from sennit.errors import note
from sennit.memory import is_out_of_memory
from sennit.models.heads.token_scores import DeferredLogits

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

_SMALL, _HUGE, _WIDE = 2.0**-10, 2.0**60, 200.0


@dataclass(frozen=True)
class LogitTransform:
    """logits = cap * tanh(scale * values / cap) + offset"""

    scale: float
    cap: float | None
    offset: torch.Tensor | None

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if self.scale != 1:
            values = values * self.scale
        if self.cap is not None:
            values = torch.tanh(values / self.cap) * self.cap
        return values if self.offset is None else values + self.offset.to(values.device)

    @staticmethod
    def probe(real: torch.Tensor) -> torch.Tensor:
        """Gives [1, 5, vocabulary]: three rows that determine a transform, and two that test it."""
        size, device = real.shape[-1], real.device
        constants = [torch.full((size,), value, device=device) for value in (0.0, _SMALL, _HUGE)]
        wide = _WIDE * torch.arange(size, device=device).float().sin()
        return torch.stack([*constants, wide, real.flatten().float().nan_to_num()])[None]

    @classmethod
    def fit(cls, probe: torch.Tensor, logits: torch.Tensor) -> "LogitTransform | None":
        """Finds the transform that made these logits of the probe, if there is one."""
        if logits.shape != probe.shape:
            return None
        offset = logits[0, 0].float().clone()
        at = int(offset.abs().argmin())
        small, huge = (logits[0, 1:3, at].float() - offset[at]).tolist()
        is_capped = abs(huge) < abs(small) * _HUGE / _SMALL / 2
        scale = float(f"{small / _SMALL if is_capped else huge / _HUGE:.6g}")
        transform = cls(scale, abs(huge) if is_capped else None, offset if offset.any() else None)
        is_same = torch.allclose(transform(probe[0, 3:]), logits[0, 3:].float(), rtol=1e-5, atol=1e-5)
        return transform if is_same else None


class _Inseparable(Exception):
    """Says why a model's logits cannot be made apart from the model."""


class Vocabulary:
    def __init__(self, model: "PreTrainedModel", name: str) -> None:
        self._model, self._name = model, name
        self.size = len(model.get_input_embeddings().weight)
        self.is_refused = False
        """Whether the model has been seen to do something that chunks would not."""
        self._transform: LogitTransform | None = None

    def call(self, **arguments: object) -> "ModelOutput":
        """Gives the model's output with states in place of its logits, unless `is_refused` is set afterwards."""
        if not self.is_refused:
            try:
                return self._with_states(arguments)
            except _Inseparable as cause:
                self.is_refused = True
                message = f"{self._name} makes the logits of a whole micro-batch at once, since {cause}."
                note("logits-whole", f"{message} The results are the same, and take more memory.")
        return self._model(**arguments)

    def _with_states(self, arguments: dict[str, object]) -> "ModelOutput":
        layer = self._model.get_output_embeddings()
        if layer is None:
            raise _Inseparable("it names no layer that makes them")
        with self._tapped(layer) as (states, given):
            try:
                output = self._model(**arguments)
            except Exception as error:
                if not states or is_out_of_memory(error):
                    raise
                raise _Inseparable("what follows its output layer needs all tokens") from error
        key = "prediction_logits" if "prediction_logits" in output else "logits"
        if len(states) != 1 or states[0].ndim != 3:
            raise _Inseparable("they do not come from one call of its output layer")
        if output[key].requires_grad:
            raise _Inseparable("it applies trained weights to them after its output layer")
        if self._transform is None:
            self._transform, self.size = LogitTransform.fit(given[0], output[key]), given[0].shape[-1]
        if self._transform is None:
            raise _Inseparable("it does more than scale, cap or shift them after its output layer")
        output[key] = states[0]
        return output

    @contextmanager
    def _tapped(self, layer: nn.Module) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """Within this, the layer runs on one token. Yields what it was given, and what the model got from it."""
        states: list[torch.Tensor] = []
        given: list[torch.Tensor] = []

        def keep_states(layer: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            states.append(args[0])
            first = args[0].flatten(0, -2)[:1].sum(0)  # It is zero for a batch without labelled tokens.
            return (first[None, None], *args[1:])

        def hand_over(layer: nn.Module, args: object, values: torch.Tensor) -> torch.Tensor:
            values = LogitTransform.probe(values.detach()) if self._transform is None else values.detach()
            given.append(values.clone())
            return values

        with layer.register_forward_pre_hook(keep_states), layer.register_forward_hook(hand_over):
            yield states, given

    def deferred(self, states: torch.Tensor) -> DeferredLogits:
        return DeferredLogits(states, self._model.get_output_embeddings(), self.size, self._transform)
