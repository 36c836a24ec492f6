"""A fitted ensemble: how it answers, and how it is stored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from sennit.batch import Batch
from sennit.ensemble.inputs import Standardiser, input_parts, joined
from sennit.ensemble.kernel import KernelModel
from sennit.ensemble.linear import LinearModel
from sennit.ensemble.problem import TargetKind, row_losses
from sennit.ensemble.stack import Member, Stack
from sennit.ensemble.trees import TreeModel
from sennit.models import Backbone
from sennit.models.states import States

_MODELS = {"kernel": KernelModel, "linear": LinearModel, "forest": TreeModel, "boosting": TreeModel}
_SHARES = torch.linspace(0, 1, 21)


@dataclass(frozen=True)
class Answer:
    """Holds the stack for one head, or for one column of a head of quantities."""

    head: str
    column: int | None
    stack: Stack
    offsets: torch.Tensor
    """Added to the stack's logits, so that it leans towards rare classes as the network was trained to."""
    network_share: float = 0.0

    @property
    def columns(self) -> slice:
        return slice(None) if self.column is None else slice(self.column, self.column + 1)

    def scores(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.stack(inputs) + self.offsets


@dataclass(frozen=True)
class Ensemble:
    standardiser: Standardiser
    answers: list[Answer]

    def __call__(
        self, outputs: Mapping[str, torch.Tensor], backbone: Backbone, states: States, batch: Batch
    ) -> dict[str, torch.Tensor]:
        """Returns the network's outputs, blended with the members'."""
        blended = {answer.head: outputs[answer.head].float().clone() for answer in self.answers}
        with torch.autocast("cpu", enabled=False):
            inputs = self.standardiser(joined(input_parts(backbone.pooling_encoders(), states.pooled, batch)))
            for answer in self.answers:
                of_network = blended[answer.head][:, answer.columns]
                of_network.copy_(answer.scores(inputs).to(of_network.device).lerp(of_network, answer.network_share))
        return {**outputs, **blended}

    def with_shares(self, shares: list[float]) -> "Ensemble":
        pairs = zip(self.answers, shares, strict=True)
        return replace(self, answers=[replace(answer, network_share=share) for answer, share in pairs])

    def description(self) -> list[dict[str, Any]]:
        """Returns all but the tensors, as JSON."""
        return [
            {
                "head": answer.head,
                "column": answer.column,
                "kind": answer.stack.kind,
                "network_share": answer.network_share,
                "members": {one.name: {"weights": one.weights, "loss": one.loss} for one in answer.stack.members},
            }
            for answer in self.answers
        ]

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = _tensors_of(self.standardiser, "inputs")
        for at, answer in enumerate(self.answers):
            tensors[f"{at}.offsets"] = answer.offsets.clone()
            for member in answer.stack.members:
                tensors |= _tensors_of(member.model, f"{at}.{member.name}")
        return tensors

    @classmethod
    def restored(cls, description: list[dict[str, Any]], tensors: Mapping[str, torch.Tensor]) -> "Ensemble":
        answers = []
        for at, about in enumerate(description):
            members = [
                Member(name, _made_of(_MODELS[name], tensors, f"{at}.{name}"), member["weights"], member["loss"])
                for name, member in about["members"].items()
            ]
            stack, offsets = Stack(about["kind"], members), tensors[f"{at}.offsets"]
            answers.append(Answer(about["head"], about["column"], stack, offsets, about["network_share"]))
        return cls(_made_of(Standardiser, tensors, "inputs"), answers)


def _tensors_of(part: Any, prefix: str) -> dict[str, torch.Tensor]:
    return {f"{prefix}.{field.name}": getattr(part, field.name).contiguous().clone() for field in fields(part)}


def _made_of(part_class: Any, tensors: Mapping[str, torch.Tensor], prefix: str) -> Any:
    """Trees that were stored before they had a `band` keep its default, and so their answers."""
    keys = {field.name: f"{prefix}.{field.name}" for field in fields(part_class)}
    return part_class(**{name: tensors[key] for name, key in keys.items() if key in tensors})


def network_share(kind: TargetKind, of_stack: torch.Tensor, of_network: torch.Tensor, targets: torch.Tensor) -> float:
    """Returns the posterior mean of the network's share, from held-out rows.

    The prior favours the stack, which cross-validation has vouched for and a few such rows cannot overrule.
    """
    losses = torch.stack([row_losses(kind, of_stack.lerp(of_network, share), targets).sum() for share in _SHARES])
    surprise = len(targets) / 2 * losses.clamp(min=1e-9).log() if kind == "value" else losses
    share = float((-8 * _SHARES - surprise).softmax(0) @ _SHARES)
    return share if math.isfinite(share) else 0.0
