"""Predictions for the regions of a picture that the backbone was not shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from sennit.batch import Batch, Input
from sennit.models.heads.base import HeadSpec, UnfitBackbone
from sennit.models.heads.token_logits import token_layers
from sennit.models.states import States, StateSizes
from sennit.models.unpadded.packing import Padding


class RegionOutputs(TypedDict):
    predicted: torch.Tensor
    """[masked regions, classes or feature width], in row order."""
    features: torch.Tensor
    """[masked regions, feature width]: what was hidden, standardised within each region."""
    is_masked: torch.Tensor
    """[batch, regions], on the host."""


@dataclass(frozen=True)
class MaskedRegions(HeadSpec):
    """Gives RegionOutputs. It chooses the regions itself, since only the model knows how many a picture has."""

    field: str
    rate: float
    trigger_key: str
    """Regions are masked only in batches with this key, which those for prediction lack."""
    classes: int | None = None
    """How many a detector has. Without them the head predicts features."""

    reads_vectors = False

    @property
    def token_fields(self) -> tuple[str, ...]:
        return (self.field,)

    def masked_tokens(self, field: str, batch: Batch, is_real: torch.Tensor) -> torch.Tensor | None:
        """A batch may state them under `<field>_masked`. Otherwise they follow from each sample and the epoch."""
        if field != self.field or self.trigger_key not in batch:
            return None
        if f"{field}_masked" in batch:
            return batch.host(f"{field}_masked").bool()
        marks = np.zeros(is_real.shape, bool)
        for row, sample, real in zip(marks, batch.samples, is_real.numpy(), strict=True):
            places = np.flatnonzero(real)
            row[sample.rng(f"{field} regions").permutation(places)[: self.count(len(places))]] = True
        return torch.from_numpy(marks)

    def count(self, regions: int) -> int:
        """Says how many of a picture's regions are masked."""
        return max(1, round(self.rate * regions)) if self.rate else 0

    def build(self, name: str, sizes: StateSizes, inputs: Mapping[str, Input]) -> nn.Module:
        if self.field not in sizes.features:
            raise UnfitBackbone(f'cannot mask the regions of "{self.field}"', "visual_bert, vilbert or mmbt")
        return RegionHead(self, token_layers(sizes, self.field, self.classes or sizes.features[self.field]))


class RegionHead(nn.Module):
    def __init__(self, spec: MaskedRegions, layers: nn.Sequential) -> None:
        super().__init__()
        self.spec, self.layers = spec, layers

    def forward(self, states: States, batch: Batch) -> RegionOutputs:
        tokens, features = states.tokens[self.spec.field], states.features[self.spec.field]
        is_masked = self.spec.masked_tokens(self.spec.field, batch, features.mask)
        is_masked = torch.zeros_like(features.mask) if is_masked is None else is_masked
        padding = Padding(features.mask, tokens.values.device)
        hidden = padding.select(features.values.detach(), is_masked.numpy()).float()
        return {
            "predicted": self.layers(padding.select(tokens.values, is_masked.numpy())),
            "features": F.layer_norm(hidden, hidden.shape[1:]),
            "is_masked": is_masked,
        }
