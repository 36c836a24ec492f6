"""Reads from a mixture of experts how its routers spread the real tokens, which its balancing loss is made of."""

import inspect
from typing import TYPE_CHECKING

import torch
from torch import nn

from sennit.errors import note, warn
from sennit.models.states import Routing

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

_WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef")


def routing_of(logits: tuple[torch.Tensor, ...], mask: torch.Tensor, top_k: int, weight: float) -> Routing:
    """`logits` are each layer's, with a row for each place in `mask` or, if they are packed, for each real token."""
    probabilities = torch.stack([layer.flatten(0, -2) for layer in logits]).softmax(-1)  # [layers, tokens, experts]
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1.0).detach()
    is_padded = probabilities.shape[1] == mask.numel()
    is_real = mask.reshape(-1, 1).float() if is_padded else mask.new_ones(probabilities.shape[1], 1).float()
    choices, shares = ((values.float() * is_real).sum((0, 1)) for values in (chosen, probabilities))
    return Routing(choices, shares, len(logits) * is_real.sum(), weight)


class Routers:
    """It takes the router logits out of the body's output, where transformers would hold them to a padded mask."""

    def __init__(self, body: nn.Module, top_k: int, weight: float) -> None:
        self._top_k, self._weight = top_k, weight
        self._logits: tuple[torch.Tensor, ...] | None = None
        body.register_forward_hook(self._take_logits)

    @classmethod
    def of(cls, model: "PreTrainedModel", body: nn.Module, name: str, is_quiet: bool) -> "Routers | None":
        """Gives them where transformers adds a balancing loss. Says so if it has one that is not added here."""
        config = model.config.get_text_config()
        weight = next((getattr(config, key) for key in _WEIGHT_KEYS if hasattr(config, key)), None)
        reference = getattr(inspect.getmodule(type(model)), "load_balancing_loss_func", None)
        if not weight or reference is None:
            return None
        top_k = getattr(config, "num_experts_per_tok", None) or getattr(model, "num_experts_per_tok", None)
        is_on = getattr(config, "output_router_logits", False) or model.config.is_encoder_decoder
        if top_k and _has_the_usual_loss(reference, top_k):
            if is_on:
                return cls(body, top_k, weight)
            change = "{output_router_logits: true}"
            change = change if config is model.config else f"{{text_config: {change}}}"
            message = f"{name} trains without its routers' balancing loss, as it does in transformers with its config."
            if not is_quiet:
                note("router-loss-off", message, f"to add it, set model.config={change}.")
        elif is_on and not is_quiet:
            message = f"{name} has a router loss of its own kind, which is left out. Experts may fall out of use."
            warn("router-loss-off", message, "train with LoRA, which leaves the routers as they are.")
        return None

    def _take_logits(self, body: nn.Module, args: object, output: "ModelOutput") -> None:
        self._logits, output.router_logits = output.router_logits, None

    def read(self, mask: torch.Tensor) -> Routing | None:
        """Describes the latest pass. A model whose layers are all dense has no routing."""
        logits, self._logits = self._logits, None
        return routing_of(logits, mask, self._top_k, self._weight) if logits else None


def _has_the_usual_loss(reference: object, top_k: int) -> bool:
    """Compares the architecture's own function with `Routing.loss`, on made-up logits."""
    assert callable(reference)
    experts, mask = top_k + 3, torch.tensor([[1, 1, 1], [1, 1, 0]], device="cpu")
    logits = tuple(torch.arange(2 * 6 * experts, device="cpu").square().sin().view(2, 6, experts))
    routing = routing_of(logits, mask, top_k, 1.0)
    try:
        return torch.allclose(reference(logits, experts, top_k, mask), routing.loss(routing.choices, routing.decisions))
    except Exception:  # It takes other arguments, or logits of another shape.
        return False
