"""One backbone under the heads of several data sets. A forward pass runs the inputs and heads of one of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from sennit.errors import ConfigError, listing
from sennit.models.base import Backbone
from sennit.models.heads import HeadSpec, TokenLogits
from sennit.models.network import Network, head_key
from sennit.models.states import StateSizes


@dataclass(frozen=True)
class SetModel:
    """Describes the model that one set would have alone."""

    inputs: Collection[str]
    heads: Mapping[str, HeadSpec]
    network_class: type[Network] = Network


@runtime_checkable
class FillsInAbsentFields(Protocol):
    """A backbone that fuses its fields, and can do without some."""

    def allow_absent(self, fields: Collection[str]) -> None: ...


def shared_names(sets: Mapping[str, SetModel]) -> dict[str, dict[str, str]]:
    """Names each set's heads in the shared model, as `set/head`. Equal heads over a vocabulary are one head."""
    vocabulary_heads: dict[TokenLogits, str] = {}
    names: dict[str, dict[str, str]] = {}
    for set_name, model in sets.items():
        names[set_name] = {}
        for name, spec in model.heads.items():
            own = f"{set_name}/{name}"
            names[set_name][name] = vocabulary_heads.setdefault(spec, own) if type(spec) is TokenLogits else own
    return names


def shared_heads(sets: Mapping[str, SetModel]) -> dict[str, HeadSpec]:
    names = shared_names(sets)
    return {names[set_name][name]: spec for set_name, model in sets.items() for name, spec in model.heads.items()}


class SharedNetwork(Network):
    """Holds every set's heads, and is what trains and is saved. It runs as the set that was last selected."""

    def __init__(self, backbone: Backbone, sets: Mapping[str, SetModel]) -> None:
        _allow_absent_fields(backbone, sets)
        names, sizes = shared_names(sets), dict[str, StateSizes]()
        for set_name, model in sets.items():
            sizes |= dict.fromkeys(names[set_name].values(), _sizes_for(backbone.state_sizes, model.inputs))
        super().__init__(backbone, sizes)
        self._sets, self._names = dict(sets), names
        self._views: dict[str, Network] = {}  # In a dict, they are no part of this module.
        self._selected = next(iter(sets))

    def select(self, set_name: str) -> None:
        self._selected = set_name

    def forward(self, tensors: Mapping[str, torch.Tensor], *args: Any, **options: Any) -> Any:
        view = self.of_set(self._selected)
        view.training = self.training
        return view.forward(tensors, *args, **options)

    def of_set(self, set_name: str) -> Network:
        """Returns the network of one set, on the same weights. Call it once the model is built."""
        if set_name not in self._views:
            self._views[set_name] = self._view(self._sets[set_name], self._names[set_name])
        return self._views[set_name]

    def _view(self, model: SetModel, head_names: dict[str, str]) -> Network:
        view = model.network_class.__new__(model.network_class)
        nn.Module.__init__(view)
        keys = [head_key(head) for head in head_names.values() if head_key(head) in self.heads]
        view.backbone, view.heads = self.backbone, nn.ModuleDict({key: self.heads[key] for key in keys})
        view.settings, view.head_names, view.ensemble = self.settings, head_names, None
        view.inputs = {name: self.inputs[name] for name in model.inputs}
        view.blueprint = replace(self.blueprint, inputs=view.inputs, heads=model.heads)
        view.lowers_pretrained_lr, view.pretrained_names = self.lowers_pretrained_lr, self.pretrained_names
        view._still_modules, view.training = self._still_modules, self.training
        return view


def _sizes_for(sizes: StateSizes, inputs: Collection[str]) -> StateSizes:
    if not sizes.separates_fields:
        return sizes
    return replace(sizes, vectors={name: width for name, width in sizes.vectors.items() if name in inputs})


def _allow_absent_fields(backbone: Backbone, sets: Mapping[str, SetModel]) -> None:
    for set_name, model in sets.items():
        absent = [name for name in backbone.inputs if name not in model.inputs]
        if absent and isinstance(backbone, FillsInAbsentFields):
            backbone.allow_absent(absent)
        elif absent and not backbone.state_sizes.separates_fields:
            message = (
                f"the model {backbone.settings.type} needs every input in every row, "
                f'and the set "{set_name}" has no {listing(absent)}.'
            )
            fix = "give the inputs the same names in every set, or set model.type to concat or late."
            raise ConfigError("model-fields", message, fix)
