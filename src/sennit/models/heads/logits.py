"""A fixed number of outputs for each row: the scores of classes or answers, or the values of a regression."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from sennit.batch import Batch, Input
from sennit.models.heads.base import HeadSpec, UnfitBackbone
from sennit.models.states import States, StateSizes


@dataclass(frozen=True)
class Logits(HeadSpec):
    """Describes a head that gives a fixed number of outputs. Gives [batch, size]."""

    size: int
    labels: tuple[str, ...] = ()
    """What each output stands for. `init_from` and exports go by them."""
    independent: bool = False
    """Whether each output is a yes or no of its own, rather than one choice among all."""

    def build(self, name: str, sizes: StateSizes, inputs: Mapping[str, Input]) -> nn.Module:
        if not sizes.vectors:
            raise UnfitBackbone("gives no vector for each row", "concat")
        return LinearHead(sizes.vectors, self.size)


class LinearHead(nn.Module):
    """Has a linear layer for each of the backbone's vectors, and averages their outputs."""

    def __init__(self, widths: Mapping[str, int], size: int) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(width, size) for name, width in widths.items()})

    def forward(self, states: States, batch: Batch) -> torch.Tensor:
        device = next(iter(states.vectors.values())).device
        with torch.autocast(device.type, enabled=False):  # The three digits of bf16 would make close scores tie.
            outputs = [layer(states.vectors[name].float()) for name, layer in self.layers.items()]
        return outputs[0] if len(outputs) == 1 else torch.stack(outputs).mean(0)


def joined_labels(heads: Mapping[str, Logits]) -> tuple[str, ...]:
    """Names the outputs of one layer that serves several heads."""
    if len(heads) == 1:
        return next(iter(heads.values())).labels
    return tuple(f"{name}: {label}" for name, spec in heads.items() for label in spec.labels)


def logit_sizes(heads: Mapping[str, HeadSpec]) -> dict[str, int]:
    return {name: spec.size for name, spec in heads.items() if isinstance(spec, Logits)}


def split_logits(logits: torch.Tensor, heads: Mapping[str, HeadSpec]) -> dict[str, torch.Tensor]:
    """Gives each head its part of the output of one layer that serves them all."""
    sizes = logit_sizes(heads)
    return dict(zip(sizes, logits.split(list(sizes.values()), 1) if len(sizes) > 1 else [logits], strict=True))
