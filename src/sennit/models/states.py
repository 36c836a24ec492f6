"""What a backbone gives its heads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from sennit.batch import to_device


class Tokens(NamedTuple):
    """Holds a row of vectors for each sample, padded to the longest."""

    values: torch.Tensor
    """[batch, tokens, width]"""
    mask: torch.Tensor
    """[batch, tokens], true for real tokens, on the host."""
    boxes: torch.Tensor | None = None
    """[batch, tokens, 4], as shares of the picture."""
    pictures: torch.Tensor | None = None
    """[batch, tokens]: which image of a pair, or which frame."""

    def mean(self) -> torch.Tensor:
        """Averages each row's real tokens."""
        weights = to_device(self.mask, self.values.device)[..., None]
        return self.values.float().masked_fill(~weights, 0).sum(1) / weights.sum(1)


ROUTING = "routing"
"""The key of a mixture's Routing among the outputs."""


class Routing(NamedTuple):
    """How the routers of a mixture of experts spread a batch's real tokens, summed over tokens and layers."""

    choices: torch.Tensor
    """[experts]: how often each was chosen."""
    probabilities: torch.Tensor
    """[experts]"""
    decisions: torch.Tensor
    """Tokens times layers."""
    weight: float
    """The model's weight on its balancing loss."""

    @classmethod
    def joined(cls, parts: Sequence["Routing"]) -> "Routing":
        choices, probabilities, decisions, weights = zip(*parts, strict=True)
        return cls(
            torch.stack(choices).sum(0), torch.stack(probabilities).sum(0), torch.stack(decisions).sum(0), weights[0]
        )

    def loss(self, all_choices: torch.Tensor, all_decisions: torch.Tensor) -> torch.Tensor:
        """Gives this batch's part of the balancing loss of a set of batches, from their totals."""
        shares, probabilities = all_choices / all_decisions, self.probabilities / all_decisions
        return self.weight * len(shares) * (shares * probabilities).sum()


@dataclass
class States:
    """Holds a backbone's view of a batch, from which heads make their outputs."""

    vectors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """[batch, width] for each row. A backbone that fuses its fields gives one vector, and others one for each field."""
    tokens: Mapping[str, Tokens] = field(default_factory=dict)
    """By field, for those that a head asks for."""
    outputs: Mapping[str, Any] = field(default_factory=dict)
    """By head, for the heads that came attached to a pretrained model."""
    pooled: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """By field, [batch, width] as its encoder gave it. An ensemble reads these."""
    features: Mapping[str, Tokens] = field(default_factory=dict)
    """By field, a picture's tokens as its encoder gave them, before any was masked."""


@dataclass(frozen=True)
class StateSizes:
    """Gives the widths of the states that a backbone can give."""

    vectors: Mapping[str, int] = field(default_factory=dict)
    tokens: Mapping[str, int] = field(default_factory=dict)
    separates_fields: bool = False
    """Whether each vector is that of one field, and depends on no other."""
    features: Mapping[str, int] = field(default_factory=dict)
    token_layers: Callable[[str, int], nn.Sequential] | None = None
    """Makes the layers from a field's token states to so many outputs, where the backbone has its own kind."""
