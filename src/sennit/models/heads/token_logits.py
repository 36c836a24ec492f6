"""Scores over the vocabulary. They cost more than all else in a small model, so they are made only where needed."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from sennit.batch import IGNORE, Batch, Input
from sennit.models.heads.base import HeadSpec, UnfitBackbone
from sennit.models.states import States, StateSizes
from sennit.models.unpadded.packing import Padding


@dataclass(frozen=True)
class TokenLogits(HeadSpec):
    """Gives [labelled tokens, vocabulary] in row order, or [batch, length, vocabulary] for a batch without labels."""

    field: str
    labels_key: str = "labels"
    causal: bool = False
    """Whether each position predicts the next token, rather than its own."""

    reads_vectors = False

    @property
    def token_fields(self) -> tuple[str, ...]:
        return (self.field,)

    def positions(self, batch: Batch) -> np.ndarray | None:
        if self.labels_key not in batch:
            return None
        is_labelled = batch.host(self.labels_key).numpy() != IGNORE
        return np.pad(is_labelled[:, 1:], ((0, 0), (0, 1))) if self.causal else is_labelled

    def build(self, name: str, sizes: StateSizes, inputs: Mapping[str, Input]) -> nn.Module:
        if self.causal:
            raise UnfitBackbone("is no decoder", "hf")
        if self.field not in sizes.tokens:
            raise UnfitBackbone(f'gives no state for each token of "{self.field}"', "hf")
        return VocabularyHead(name, self.field, sizes.tokens[self.field], inputs[self.field].vocab_size or 0)


class VocabularyHead(nn.Module):
    """Has the layers of BERT's head for masked tokens."""

    def __init__(self, name: str, field: str, width: int, vocab_size: int) -> None:
        super().__init__()
        self.name, self.field = name, field
        self.layers = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, vocab_size)
        )

    def forward(self, states: States, batch: Batch) -> torch.Tensor:
        tokens, positions = states.tokens[self.field], batch.positions.get(self.name)
        if positions is None:
            return self.layers(tokens.values)
        return self.layers(Padding(tokens.mask, tokens.values.device).select(tokens.values, positions))
