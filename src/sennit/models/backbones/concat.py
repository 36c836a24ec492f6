"""Each field is pooled to a vector, and a small network reads them together."""

from collections.abc import Collection
from functools import reduce
from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from sennit.batch import Batch
from sennit.models.base import Backbone, Blueprint, ModelSettings
from sennit.models.encoders import Encoder
from sennit.models.encoders.tabular import TABULAR
from sennit.models.states import States, StateSizes

DROPOUT = 0.2


def hidden_layer(width: int, hidden: int) -> list[nn.Module]:
    return [nn.Linear(width, hidden), nn.GELU(), nn.Dropout(DROPOUT)]


def in_full_precision(model: nn.Module) -> torch.autocast:
    """These layers are too small to gain from bf16, whose three digits would make close scores tie."""
    return torch.autocast(next(model.parameters()).device.type, enabled=False)


class PooledSettings(ModelSettings):
    hidden: Annotated[int, Field(ge=1)] = 512
    """The width of the layer between the encoders and the heads."""


class Concat(Backbone):
    """Beside the vectors goes their product, without which a network is slow to learn whether two things agree."""

    Settings = PooledSettings

    def __init__(self, settings: PooledSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.encoders, self.projections = self.build_encoders(), nn.ModuleDict()
        for name, encoder in self.encoders.items():
            layers = nn.LayerNorm(encoder.width), nn.Dropout(DROPOUT), nn.Linear(encoder.width, settings.hidden)
            self.projections[name] = nn.Sequential(*layers)
        self._multiplied = [name for name in self.encoders if self.inputs[name].modality not in TABULAR]
        parts = len(self.encoders) + (len(self._multiplied) > 1)
        self.pooler = nn.Sequential(*hidden_layer(parts * settings.hidden, settings.hidden))
        self.state_sizes = StateSizes({"joint": settings.hidden})
        self._may_be_absent: set[str] = set()

    def allow_absent(self, fields: Collection[str]) -> None:
        """Where a batch lacks one of these fields, its vector is zero and the product is that of the others."""
        self._may_be_absent.update(fields)

    def pooling_encoders(self) -> dict[str, Encoder]:
        return dict(self.encoders)

    def forward(self, batch: Batch) -> States:
        absent = [name for name in self._may_be_absent if not self.encoders[name].has_input(batch)]
        pooled = {name: encoder(batch) for name, encoder in self.encoders.items() if name not in absent}
        with in_full_precision(self):
            vectors = {name: self.projections[name](vector) for name, vector in pooled.items()}
            first = next(iter(vectors.values()))
            parts = [torch.zeros_like(first) if name in absent else vectors[name] for name in self.encoders]
            if len(self._multiplied) > 1:
                factors = [vectors[name] for name in self._multiplied if name in vectors]
                parts.append(reduce(torch.mul, factors) if len(factors) > 1 else torch.zeros_like(first))
            return States({"joint": self.pooler(torch.cat(parts, 1))}, pooled=pooled)
