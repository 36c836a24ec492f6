"""Fields as points in one space, where those that belong together lie close."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import nn

from sennit.batch import Batch, Input
from sennit.models.heads.base import HeadSpec, UnfitBackbone
from sennit.models.states import States, StateSizes

FIRST_TEMPERATURE, FIRST_BIAS = 0.07, -10.0
LARGEST_LOG_SCALE = math.log(100)


class Embedded(TypedDict):
    """The logit of a pair is `scale` times the product of its embeddings, plus `bias`."""

    embeddings: dict[str, torch.Tensor]
    """By field, [batch, width] of unit length, for those fields that the batch has."""
    scale: torch.Tensor
    bias: torch.Tensor


def embedded(vectors: Mapping[str, torch.Tensor], log_scale: torch.Tensor, bias: torch.Tensor) -> Embedded:
    embeddings = {name: F.normalize(vector.float(), dim=-1) for name, vector in vectors.items()}
    # The product makes the bias an output of the forward pass, which DDP and FSDP need, and no bare parameter.
    return {"embeddings": embeddings, "scale": log_scale.exp().reshape(()), "bias": bias.reshape(()) * 1}


@dataclass(frozen=True)
class Embeddings(HeadSpec):
    """Describes a head that gives a unit vector for each field. Gives an Embedded."""

    learns_bias: bool = False
    """A loss over single pairs needs the bias. It cancels in a softmax."""

    def build(self, name: str, sizes: StateSizes, inputs: Mapping[str, Input]) -> nn.Module:
        if not sizes.separates_fields:
            raise UnfitBackbone("mixes its fields, so it cannot embed one without the other", "dual_encoder")
        return EmbeddingHead(sizes.vectors, self.learns_bias)


class EmbeddingHead(nn.Module):
    def __init__(self, widths: Mapping[str, int], learns_bias: bool) -> None:
        super().__init__()
        shared = min(widths.values())
        self.layers = nn.ModuleDict({name: nn.Linear(width, shared, bias=False) for name, width in widths.items()})
        self.logit_scale = nn.Parameter(torch.tensor(-math.log(FIRST_TEMPERATURE)))
        self.logit_bias = nn.Parameter(torch.tensor(FIRST_BIAS), requires_grad=learns_bias)

    def forward(self, states: States, batch: Batch) -> Embedded:
        vectors = {name: self.layers[name](vector) for name, vector in states.vectors.items()}
        return embedded(vectors, self.logit_scale.clamp(max=LARGEST_LOG_SCALE), self.logit_bias)
