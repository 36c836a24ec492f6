"""The multimodal bottleneck transformer (Nagrani et al. 2021), over any two or more fields.

Each field has its own transformer on top of its encoder. In the later layers they share a few tokens, and nothing else.
"""

from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import nn

from sennit.batch import Batch
from sennit.config.settings import invalid_at
from sennit.errors import ConfigError
from sennit.models.backbones.layers import PreNormLayer
from sennit.models.base import Backbone, Blueprint, ModelSettings
from sennit.models.encoders.text import heads_for
from sennit.models.states import States, StateSizes, Tokens
from sennit.models.unpadded.packing import layout

_GRID = 2


class _Stream(nn.Module):
    def __init__(self, encoded: int, width: int, layers: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.LayerNorm(encoded), nn.Linear(encoded, width))
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.layers = nn.ModuleList(PreNormLayer(width, heads_for(width)) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def embed(self, tokens: Tokens) -> Tokens:
        values = self.projection(tokens.values).float()
        count, width = values.shape[1:]
        rates = 10_000 ** -(torch.arange(0, width, 2, device=values.device) / width)
        angles = torch.arange(count, device=values.device)[:, None] * rates
        values = values + torch.cat([angles.sin(), angles.cos()], 1)
        return Tokens(
            torch.cat([self.class_token.expand(values.shape[0], -1, -1), values], 1),
            F.pad(tokens.mask, (1, 0), value=True),
        )


class Mbt(Backbone):
    class Settings(ModelSettings):
        width: Annotated[int, Field(ge=8, multiple_of=8)] = 128
        """Of each field's transformer."""
        layers: Annotated[int, Field(ge=2)] = 4
        """In each field's transformer."""
        fusion_layer: Annotated[int, Field(ge=0)] | None = None
        """The layers before this one run apart. Two thirds of them unless stated."""
        bottlenecks: Annotated[int, Field(ge=1)] = 4
        """How many tokens the fields share."""

        @model_validator(mode="after")
        def _leaves_two_layers(self) -> Self:
            if (self.fusion_layer or 0) > self.layers - 2:
                message = "leaves fewer than two layers to fuse in, so nothing would pass between the fields."
                raise invalid_at(("fusion_layer",), message, f"set it to {self.layers - 2} or less.")
            return self

    settings: Settings

    @property
    def runs_packed(self) -> bool:
        return self.blueprint.packed

    def __init__(self, settings: Settings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        if len(self.inputs) < 2:
            raise ConfigError("model-fields", "mbt fuses two or more fields.", "list each under model.encoders.")
        usual = min(settings.layers * 2 // 3, settings.layers - 2)
        self.fusion_layer = usual if settings.fusion_layer is None else settings.fusion_layer
        self.encoders = self.build_encoders(_GRID)
        self.streams = nn.ModuleDict(
            {name: _Stream(encoder.width, settings.width, settings.layers) for name, encoder in self.encoders.items()}
        )
        self.bottleneck = nn.Parameter(0.02 * torch.randn(1, settings.bottlenecks, settings.width))
        widths = dict.fromkeys(self.inputs, settings.width)
        self.state_sizes = StateSizes(widths, widths)

    def forward(self, batch: Batch) -> States:
        streams: Any = self.streams
        tokens = {name: stream.embed(self.encoders[name](batch)) for name, stream in streams.items()}
        hidden, packings, count = {}, {}, self.settings.bottlenecks
        for name, (values, mask, _, _) in tokens.items():
            packing = layout(mask, values.device, self.blueprint.packed)
            values = packing.pack(values)
            for layer in streams[name].layers[: self.fusion_layer]:
                values = layer(values, packing)
            hidden[name] = packing.unpack(values)
            packings[name] = layout(F.pad(mask, (count, 0), value=True), values.device, self.blueprint.packed)
        shared = self.bottleneck.expand(mask.shape[0], -1, -1)
        for at in range(self.fusion_layer, self.settings.layers):
            versions = []
            for name, packing in packings.items():
                joined = streams[name].layers[at](packing.pack(torch.cat([shared, hidden[name]], 1)), packing)
                version, hidden[name] = packing.unpack(joined).tensor_split([count], 1)
                versions.append(version)
            shared = torch.stack(versions).mean(0)
        vectors = {name: streams[name].norm(values[:, 0]) for name, values in hidden.items()}
        wanted = self.blueprint.token_fields
        by_field = {name: Tokens(streams[name].norm(hidden[name][:, 1:]), tokens[name].mask[:, 1:]) for name in wanted}
        return States(vectors, by_field)
