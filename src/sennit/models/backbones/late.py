"""Each field has its own vector, so a classifier averages a prediction from each. It cannot learn how they interact."""

from torch import nn

from sennit.batch import Batch
from sennit.models.backbones.concat import PooledSettings, hidden_layer, in_full_precision
from sennit.models.base import Backbone, Blueprint
from sennit.models.encoders import Encoder
from sennit.models.states import States, StateSizes


class Late(Backbone):
    Settings = PooledSettings

    def __init__(self, settings: PooledSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.encoders, self.poolers = self.build_encoders(), nn.ModuleDict()
        for name, encoder in self.encoders.items():
            self.poolers[name] = nn.Sequential(
                nn.LayerNorm(encoder.width), *hidden_layer(encoder.width, settings.hidden)
            )
        self.state_sizes = StateSizes(dict.fromkeys(self.encoders, settings.hidden), separates_fields=True)

    def pooling_encoders(self) -> dict[str, Encoder]:
        return dict(self.encoders)

    def forward(self, batch: Batch) -> States:
        pooled = {name: encoder(batch) for name, encoder in self.encoders.items() if encoder.has_input(batch)}
        with in_full_precision(self):
            return States({name: self.poolers[name](vector) for name, vector in pooled.items()}, pooled=pooled)
