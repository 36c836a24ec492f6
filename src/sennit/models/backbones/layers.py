"""Transformer layers for the parts of a model that no checkpoint provides."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import nn

from sennit.models.unpadded.attention import attend
from sennit.models.unpadded.packing import Layout

_DROPOUT = 0.1

Activation = Literal["gelu", "gelu_new", "relu", "silu"]
_ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


class LayerStyle(NamedTuple):
    """Holds what a model's new layers have in common."""

    activation: Activation = "gelu"
    norm_eps: float = 1e-5

    def norm(self, width: int) -> nn.LayerNorm:
        return nn.LayerNorm(width, self.norm_eps)

    def transform(self, width: int, outputs: int) -> list[nn.Module]:
        """Makes the layers that BERT puts before an output layer."""
        return [nn.Linear(width, outputs), _ACTIVATIONS[self.activation](), self.norm(outputs)]

    def feed_forward(self, width: int, inner: int) -> nn.Module:
        activation = _ACTIVATIONS[self.activation]()
        return nn.Sequential(nn.Linear(width, inner), activation, nn.Linear(inner, width), nn.Dropout(_DROPOUT))


class Attention(nn.Module):
    """Queries from one stream, keys and values from the same or another."""

    def __init__(self, width: int, heads: int, other_width: int | None = None, inner: int | None = None) -> None:
        super().__init__()
        self.heads, inner = heads, inner or width
        self.query = nn.Linear(width, inner)
        self.key = nn.Linear(other_width or width, inner, bias=False)  # A bias here would cancel in the softmax.
        self.value = nn.Linear(other_width or width, inner)
        self.out = nn.Linear(inner, width)
        self.dropout = nn.Dropout(_DROPOUT)

    def forward(
        self, states: torch.Tensor, packing: Layout, other: torch.Tensor, other_packing: Layout
    ) -> torch.Tensor:
        query, key, value = (
            projected.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projected in (self.query(states), self.key(other), self.value(other))
        )
        rate = self.dropout.p if self.training else 0.0
        return self.dropout(self.out(attend(query, key, value, packing, other_packing, rate=rate).flatten(2)))


class PostNormLayer(nn.Module):
    """Normalises after each block, as BERT does. Given another stream, it attends to that one instead."""

    def __init__(
        self,
        style: LayerStyle,
        width: int,
        heads: int,
        hidden: int,
        other_width: int | None = None,
        inner: int | None = None,
    ) -> None:
        super().__init__()
        self.attention, self.attention_norm = Attention(width, heads, other_width, inner), style.norm(width)
        self.feed_forward, self.output_norm = style.feed_forward(width, hidden), style.norm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear):  # Small, so that a new layer between pretrained ones changes little.
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(
        self,
        states: torch.Tensor,
        packing: Layout,
        other: torch.Tensor | None = None,
        other_packing: Layout | None = None,
    ) -> torch.Tensor:
        attended = self.attention(states, packing, states if other is None else other, other_packing or packing)
        hidden = self.attention_norm(states + attended)
        return self.output_norm(hidden + self.feed_forward(hidden))


class PreNormLayer(nn.Module):
    """Normalises before attention and before the feed-forward block, as a ViT does."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), LayerStyle().feed_forward(width, 4 * width))

    def forward(self, hidden: torch.Tensor, packing: Layout) -> torch.Tensor:
        normalised = self.attention_norm(hidden)
        hidden = hidden + self.attention(normalised, packing, normalised, packing)
        return hidden + self.feed_forward(hidden)
