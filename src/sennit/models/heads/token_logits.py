"""Scores over the vocabulary. They cost more than all else in a small model, so they are made only where needed."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from sennit.batch import IGNORE, Batch, Input, to_device
from sennit.models.heads.base import HeadSpec, UnfitBackbone
from sennit.models.heads.token_scores import DeferredLogits, TokenScores, scores_in_chunks, scores_of_logits
from sennit.models.states import States, StateSizes
from sennit.models.unpadded.packing import Padding


@dataclass(frozen=True)
class TokenLogits(HeadSpec):
    """Describes a head that gives scores over the vocabulary.

    Gives [labelled tokens, vocabulary] in row order, or [batch, length, vocabulary] for a batch without labels.
    """

    field: str
    labels_key: str = "labels"
    causal: bool = False
    """Whether each position predicts the next token, rather than its own."""
    scored: bool = False
    """Whether to give TokenScores for a batch with labels, for which the logits need never exist all at once."""
    labels_apart: bool = False
    """Whether the labels are a sequence of their own, which the decoder of an encoder-decoder writes."""

    reads_vectors = False

    @property
    def token_fields(self) -> tuple[str, ...]:
        return (self.field,)

    def positions(self, batch: Batch) -> np.ndarray | None:
        if self.labels_key not in batch:
            return None
        is_labelled = batch.host(self.labels_key).numpy() != IGNORE
        return np.pad(is_labelled[:, 1:], ((0, 0), (0, 1))) if self._is_shifted else is_labelled

    @property
    def _is_shifted(self) -> bool:
        return self.causal and not self.labels_apart

    def targets(self, batch: Batch) -> torch.Tensor:
        """Gives, on the host, the labels that some position predicts."""
        return batch.host(self.labels_key)[:, int(self._is_shifted) :]

    def finish(
        self, output: torch.Tensor | DeferredLogits, batch: Batch, is_training: bool
    ) -> torch.Tensor | TokenScores:
        if not self.scored or self.labels_key not in batch or torch.compiler.is_exporting():
            return whole_logits(output)
        labels, with_hits = self.targets(batch), not is_training
        if isinstance(output, DeferredLogits):
            return scores_in_chunks(output, to_device(labels[labels != IGNORE], output.states.device), with_hits)
        return scores_of_logits(output, to_device(labels[labels != IGNORE], output.device), with_hits)

    def build(self, name: str, sizes: StateSizes, inputs: Mapping[str, Input]) -> nn.Module:
        if self.causal:
            raise UnfitBackbone("is no decoder", "hf")
        if self.field not in sizes.tokens:
            raise UnfitBackbone(f'gives no state for each token of "{self.field}"', "hf")
        size = inputs[self.field].vocab_size or 0
        return VocabularyHead(name, self.field, token_layers(sizes, self.field, size), size)


def token_layers(sizes: StateSizes, field: str, outputs: int) -> nn.Sequential:
    """Makes the backbone's own layers for a head on tokens, or else those of BERT's head for masked tokens."""
    if sizes.token_layers:
        return sizes.token_layers(field, outputs)
    width = sizes.tokens[field]
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, outputs))


def whole_logits(output: torch.Tensor | DeferredLogits) -> torch.Tensor:
    return output.logits(output.states) if isinstance(output, DeferredLogits) else output


class VocabularyHead(nn.Module):
    def __init__(self, name: str, field: str, layers: nn.Sequential, vocab_size: int) -> None:
        super().__init__()
        self.name, self.field, self.layers, self.vocab_size = name, field, layers, vocab_size

    def forward(self, states: States, batch: Batch) -> torch.Tensor | DeferredLogits:
        tokens, positions = states.tokens[self.field], batch.positions.get(self.name)
        if positions is None:
            return self.layers(tokens.values)
        selected = Padding(tokens.mask, tokens.values.device).select(tokens.values, positions)
        return DeferredLogits(self.layers[:-1](selected), self.layers[-1], self.vocab_size)
