"""Losses that `task.loss` can name. Each gives a value for every row, so that accumulation stays exact."""

import math
from typing import Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PlainValidator

from sennit import registry
from sennit.config.settings import ComponentSettings, component
from sennit.errors import ConfigError, SennitError, quote


class Loss:
    """Turns logits and targets into a loss for each row. A subclass gives `compute`."""

    kind: ClassVar[str] = "loss"
    Settings: ClassVar[type[ComponentSettings]] = ComponentSettings
    activation: ClassVar[Literal["softmax", "sigmoid"]] = "softmax"
    """How logits become probabilities. Under `softmax` a row's targets share 1; under `sigmoid` each is from 0 to 1."""

    def __init__(self, settings: ComponentSettings) -> None:
        self.settings = settings

    def compute(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Returns [rows] from two float tensors of [rows, classes]. A row's value must not depend on other rows."""
        raise NotImplementedError

    def untrained(self, classes: int) -> float | None:
        """Returns the loss of a row for a model that guesses, if that is known."""
        return None

    def __call__(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        values = self.compute(logits, targets)
        if not isinstance(values, torch.Tensor) or values.shape != (len(logits),):
            given = f"the shape {list(values.shape)}" if isinstance(values, torch.Tensor) else type(values).__name__
            message = f"the loss {self.settings.type} gave {given} for logits of the shape {list(logits.shape)}."
            fix = 'return a tensor with one value for each row: use reduction="none", and sum over the classes.'
            raise SennitError("loss-shape", message, fix)
        return values


class SoftmaxLoss(Loss):
    """Gives the cross-entropy of one choice among the classes."""

    def compute(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits, targets, reduction="none")

    def untrained(self, classes: int) -> float:
        return math.log(classes)


class SigmoidLoss(Loss):
    """Gives the sum of the binary cross-entropies of a decision for each class."""

    activation = "sigmoid"

    def compute(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)

    def untrained(self, classes: int) -> float:
        return classes * math.log(2)


class FocalLoss(Loss):
    """Gives the cross-entropy, lessened for the rows that the model already gets right (Lin et al. 2017)."""

    class Settings(ComponentSettings):
        gamma: Annotated[float, Field(ge=0)] = 2.0
        """The loss is multiplied by (1 - p) to this power, where p is the probability of the truth."""

    settings: Settings

    def _focal(self, log_probabilities: torch.Tensor) -> torch.Tensor:
        # A power under 1 has no finite gradient at 0.
        return -((1 - log_probabilities.exp()).clamp(min=1e-12) ** self.settings.gamma) * log_probabilities

    def compute(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (targets * self._focal(logits.log_softmax(1))).sum(1)


class SigmoidFocalLoss(FocalLoss):
    """Gives the sum of the focal losses of a decision for each class."""

    activation = "sigmoid"

    def compute(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (targets * self._focal(F.logsigmoid(logits)) + (1 - targets) * self._focal(F.logsigmoid(-logits))).sum(1)


def _name_or_settings(value: object) -> str | ComponentSettings:
    settings: ComponentSettings = component("loss", value)
    return str(settings.type) if settings.model_fields_set == {"type"} else settings


LossChoice = Annotated[Any, PlainValidator(_name_or_settings)]
"""A loss's name as a plain string, or its settings where the config states some."""


def build_loss(choice: str | ComponentSettings) -> Loss:
    """Returns the registered loss that `task.loss` names."""
    settings = component("loss", choice)
    loss: Loss = registry.lookup("loss", settings.type)(settings)
    if loss.activation not in ("softmax", "sigmoid"):
        message = f"the loss {settings.type} has the activation {quote(loss.activation)}."
        raise ConfigError("config-value", message, 'set it to "softmax" or "sigmoid".')
    if any(_is_trainable(value) for value in (loss, *vars(loss).values())):
        message = f"the loss {settings.type} has parameters, which would be neither trained nor saved."
        raise ConfigError("loss-unfit", message, "make them settings, or put them in a head of your own.")
    return loss


def _is_trainable(value: object) -> bool:
    if isinstance(value, torch.nn.Module):
        return any(parameter.requires_grad for parameter in value.parameters())
    return isinstance(value, torch.Tensor) and value.requires_grad
