"""The first release's models, each of which gave its task one output and held its own classifier.

A plugin's `Model` becomes a backbone with every head attached. A task with one `head`, and a program that calls
`Predictor.model`, get a FlatNetwork, which joins the named outputs into the one that they expect.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import torch
from torch import nn

from sennit.batch import Batch, Head, Input
from sennit.errors import ConfigError
from sennit.models import Backbone, Blueprint, Network
from sennit.models.base import ModelSettings
from sennit.models.heads import Embeddings, HeadSpec, Logits, TokenLogits, UnfitBackbone
from sennit.models.heads.logits import joined_labels, split_logits
from sennit.models.states import States, StateSizes


@dataclass(frozen=True)
class _AsStated(HeadSpec):
    """Describes a kind of head that only a plugin's own model knows."""

    head: Head

    def build(self, name: str, sizes: StateSizes, inputs: Mapping[str, Input]) -> nn.Module:
        raise UnfitBackbone(f'has no head of the kind "{self.head.kind}"', "your own model")


def named_heads(head: Head, inputs: Mapping[str, Input]) -> dict[str, HeadSpec]:
    """Describes a task's one `head` as the named heads that it stands for."""
    if head.kind == "logits":
        return {"logits": Logits(head.size, head.labels, head.multi_label)}
    if head.kind == "embeddings":
        return {"embeddings": Embeddings(learns_bias=head.multi_label)}
    text = next((name for name, field_input in inputs.items() if field_input.modality == "text"), None)
    if text is None or head.kind not in ("masked_tokens", "sentence_pairs", "next_tokens"):
        return {"output": _AsStated(head)}
    tokens = TokenLogits(text, f"{inputs[text].prefix}labels", causal=head.kind == "next_tokens")
    return {"logits": tokens, "next_sentence": Logits(2)} if head.kind == "sentence_pairs" else {"logits": tokens}


def single_head(heads: Mapping[str, HeadSpec]) -> Head:
    """This is the reverse of `named_heads`."""
    first = next(iter(heads.values()))
    if isinstance(first, _AsStated):
        return first.head
    if isinstance(first, Embeddings):
        return Head("embeddings", multi_label=first.learns_bias)
    if isinstance(first, TokenLogits):
        return Head("next_tokens" if first.causal else "sentence_pairs" if len(heads) > 1 else "masked_tokens")
    specs = {name: spec for name, spec in heads.items() if isinstance(spec, Logits)}
    size = sum(spec.size for spec in specs.values())
    return Head("logits", size, joined_labels(specs), all(spec.independent for spec in specs.values()))


@dataclass(frozen=True)
class _BlueprintWithHead(Blueprint):
    @property
    def head(self) -> Head:
        return single_head(self.heads)


class Model(Backbone):
    """Holds its own classifier. `forward(batch)` returns [batch, self.head.size] logits, for most tasks."""

    heads: ClassVar[tuple[str, ...] | None] = None
    """The kinds of Head that it can give. None leaves that unchecked."""

    def __init__(self, settings: ModelSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.head, self.attached_heads = single_head(blueprint.heads), tuple(blueprint.heads)

    @classmethod
    def build(cls, settings: ModelSettings, blueprint: Blueprint) -> Self:
        with_head = _BlueprintWithHead(**{field.name: getattr(blueprint, field.name) for field in fields(blueprint)})
        if cls.heads and with_head.head.kind not in cls.heads:
            message = (
                f'the model {settings.type} has no head of the kind "{with_head.head.kind}", which this task needs.'
            )
            raise ConfigError("model-unfit", message, "choose another model.type.")
        return cls(settings, with_head)

    def forward(self, batch: Batch) -> Any:
        """Returns the head's output."""
        raise NotImplementedError

    def states(self, batch: Batch) -> States:
        output, specs = self(batch), self.blueprint.heads
        first, *others = specs
        kind = single_head(specs).kind
        if kind == "logits":
            return States(outputs=split_logits(output, specs))
        if isinstance(specs[first], TokenLogits):
            return States(outputs={first: output["logits"]} | dict.fromkeys(others, output["next_sentence"]))
        return States(outputs={first: output})


class FlatNetwork(Network):
    """Gives one output, and has its backbone's attributes as its own, as the one module of the first release did."""

    @classmethod
    def of(cls, network: Network) -> Network:
        """Makes a view that shares the network's weights, if one output can stand for all of its heads."""
        kinds = [type(spec) for spec in network.blueprint.heads.values()]
        if set(kinds) != {Logits} and kinds not in ([Embeddings], [TokenLogits], [TokenLogits, Logits]):
            return network
        view = cls.__new__(cls)
        view.__dict__ = network.__dict__
        return view

    def forward(self, tensors: Mapping[str, torch.Tensor], as_logits: bool = True) -> Any:
        if isinstance(self.backbone, Model) and self.blueprint is self.backbone.blueprint:  # It serves one set.
            return self.backbone(tensors if isinstance(tensors, Batch) else Batch(tensors))
        outputs, kind = super().forward(tensors, as_logits), self.head.kind
        first, *others = (outputs[name] for name in self.blueprint.heads)
        if kind == "logits":
            return torch.cat([first, *others], 1) if others else first
        if kind == "embeddings":
            return first
        return {"logits": first, "next_sentence": others[0]} if others else {"logits": first}

    @property
    def head(self) -> Head:
        return single_head(self.blueprint.heads)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "backbone":
                raise
            return getattr(self.backbone, name)


def has_named_heads(task: Any) -> bool:
    """A task of the first release may have an attribute `heads` that means something else."""
    heads = task.heads
    return isinstance(heads, Mapping) and bool(heads) and all(isinstance(spec, HeadSpec) for spec in heads.values())


def heads_and_network(task: Any, inputs: Mapping[str, Input]) -> tuple[Mapping[str, HeadSpec], type[Network]]:
    """Gives a task's named heads, and the class of network whose output it reads."""
    if has_named_heads(task):
        return task.heads, Network
    return named_heads(task.head, inputs), FlatNetwork
