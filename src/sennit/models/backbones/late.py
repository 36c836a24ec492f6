"""Each field makes its own prediction, and the logits are averaged. It cannot learn how fields interact."""

from typing import Any

import torch
from torch import nn

from sennit.batch import Batch
from sennit.models.backbones.concat import Concat, classifier, in_full_precision
from sennit.models.base import Blueprint, Model


class Late(Model):
    Settings = Concat.Settings
    heads = ("logits",)

    def __init__(self, settings: Any, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.encoders = self.build_encoders()
        self.classifiers = nn.ModuleDict(
            {
                name: nn.Sequential(nn.LayerNorm(each.width), classifier(each.width, settings.hidden, self.head.size))
                for name, each in self.encoders.items()
            }
        )

    def forward(self, batch: Batch) -> torch.Tensor:
        pooled = {name: encoder(batch) for name, encoder in self.encoders.items()}
        with in_full_precision(self):
            return torch.stack([self.classifiers[name](vector) for name, vector in pooled.items()]).mean(0)
