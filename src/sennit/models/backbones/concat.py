"""Each field is pooled to a vector, and a small network reads them together."""

from functools import reduce
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn

from sennit.batch import Batch
from sennit.models.base import Blueprint, Model, ModelSettings

DROPOUT = 0.2


def projection(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Dropout(DROPOUT), nn.Linear(width, hidden))


def classifier(width: int, hidden: int, size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(DROPOUT), nn.Linear(hidden, size))


def in_full_precision(model: nn.Module) -> torch.autocast:
    """These heads are too small to gain from bf16, whose three digits would make close scores tie."""
    return torch.autocast(next(model.parameters()).device.type, enabled=False)


class Concat(Model):
    """Beside the vectors goes their product, without which a network is slow to learn whether two things agree."""

    class Settings(ModelSettings):
        hidden: Annotated[int, Field(ge=1)] = 512
        """The width of the head."""

    heads = ("logits",)

    def __init__(self, settings: Any, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.encoders = self.build_encoders()
        self.projections = nn.ModuleDict(
            {k: projection(each.width, settings.hidden) for k, each in self.encoders.items()}
        )
        parts = len(self.encoders) + (len(self.encoders) > 1)
        self.classifier = classifier(parts * settings.hidden, settings.hidden, self.head.size)

    def forward(self, batch: Batch) -> torch.Tensor:
        pooled = {name: encoder(batch) for name, encoder in self.encoders.items()}
        with in_full_precision(self):
            vectors = [self.projections[name](vector) for name, vector in pooled.items()]
            product = [reduce(torch.mul, vectors)] if len(vectors) > 1 else []
            return self.classifier(torch.cat([*vectors, *product], 1))
