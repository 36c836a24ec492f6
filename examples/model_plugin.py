"""A backbone of your own: a gated multimodal unit, which learns how far to trust each field.

sennit train CONFIG plugins=examples/model_plugin.py model.type=gated
"""

import torch
from torch import nn

import sennit


@sennit.register("gated")
class Gated(sennit.Backbone):
    class Settings(sennit.Backbone.Settings):
        hidden: int = 256

    def __init__(self, settings, blueprint):
        super().__init__(settings, blueprint)
        self.encoders = self.build_encoders()
        widths = [encoder.width for encoder in self.encoders.values()]
        self.projections = nn.ModuleList(nn.Linear(width, settings.hidden) for width in widths)
        self.gates = nn.Linear(sum(widths), len(widths) * settings.hidden)
        self.state_sizes = sennit.StateSizes(vectors={"joint": settings.hidden})

    def forward(self, batch):
        vectors = [encoder(batch) for encoder in self.encoders.values()]
        views = torch.stack([layer(vector).tanh() for layer, vector in zip(self.projections, vectors, strict=True)], 1)
        gates = self.gates(torch.cat(vectors, 1)).view(views.shape).softmax(1)
        return sennit.States(vectors={"joint": (gates * views).sum(1)})
