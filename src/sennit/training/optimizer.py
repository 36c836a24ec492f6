"""The optimizer with its parameter groups, and the learning rate as a function of the step."""

import inspect
import math
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator

from sennit.config.settings import CountOrShare, Settings, invalid_at, share_of
from sennit.config.tree import typed
from sennit.errors import ConfigError, closest, first_line, listing, quote
from sennit.models import Network

_SAFE_FOR_PRETRAINED = 5e-5
_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name not in ("Optimizer", "LBFGS")
}


class OptimizerSettings(Settings, extra="allow"):
    """Other keys go to the optimizer, such as `betas` or `momentum`."""

    shorthand = "type"

    type: str = "adamw"
    """Any torch.optim name."""
    lr: Annotated[float, Field(ge=0)] = 1e-4
    """The peak learning rate."""
    pretrained_lr: Annotated[float, Field(ge=0)] | None = None
    """For pretrained parts beside new ones. Unless stated, a tenth of `lr`, but not under 5e-5 if `lr` is above it."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """Not on biases and norms."""

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.type.lower() not in _OPTIMIZERS:
            near = closest(self.type, _OPTIMIZERS)
            fix = f'did you mean "{near}"?' if near else f"choose one of {listing(_OPTIMIZERS, 20)}."
            raise invalid_at(("type",), f"is {quote(self.type)}, which torch.optim does not have.", fix)
        known = [*type(self).model_fields, *list(inspect.signature(self.kind).parameters)[1:]]
        extra = self.model_extra or {}
        for key in extra:
            extra[key] = typed(extra[key])
            if key not in known:
                near = "lr" if key == "learning_rate" else closest(key, known)
                fix = (
                    f'did you mean "{near}"?'
                    if near
                    else f"remove it. {self.type} takes {listing(dict.fromkeys(known), 20)}."
                )
                raise invalid_at((key,), "is not a setting.", fix, "config-unknown-key")
        return self

    @property
    def kind(self) -> Any:
        return _OPTIMIZERS[self.type.lower()]

    def rate_for_pretrained(self, model: Network) -> float:
        if self.pretrained_lr is not None:
            return self.pretrained_lr
        return max(self.lr / 10, min(self.lr, _SAFE_FOR_PRETRAINED)) if model.lowers_pretrained_lr else self.lr


class ScheduleSettings(Settings):
    shorthand = "type"

    type: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: CountOrShare = "10%"
    """Steps, or a share of them."""
    steps: Annotated[int, Field(ge=1)] | None = None
    """The step after which the rate has fallen to 0. The run's last unless stated."""

    def factor(self, step: int, total: int) -> float:
        """For step 1 to `total`. It is not 0 before the schedule's end, so that no step is wasted."""
        total = self.steps or total
        warmup = share_of(self.warmup, total)
        if step <= warmup:
            return step / warmup
        done = min(1, (step - 1 - warmup) / max(1, total - warmup))
        return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.type]


def build_optimizer(settings: OptimizerSettings, model: Network) -> torch.optim.Optimizer:
    """Each group keeps its full rate as `peak_lr`, and the new weights' group comes first."""
    groups: dict[tuple[bool, bool], list[torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_matrix = parameter.ndim > 1 and name.endswith("weight")
            groups.setdefault((name in model.pretrained_names, is_matrix), []).append(parameter)
    if not groups:
        raise ConfigError("nothing-to-train", "every weight of the model is frozen.", "unfreeze one, or use `eval`.")
    accepted, options = inspect.signature(settings.kind).parameters, dict(settings.model_extra or {})
    if "fused" in accepted and settings.type.lower() in ("adam", "adamw") and "foreach" not in options:
        options.setdefault("fused", True)
    listed = []
    for (is_pretrained, decays), parameters in sorted(groups.items(), key=lambda group: group[0]):
        rate = settings.rate_for_pretrained(model) if is_pretrained else settings.lr
        decay = {"weight_decay": settings.weight_decay * decays} if "weight_decay" in accepted else {}
        listed.append({"params": parameters, "lr": rate, "peak_lr": rate, **decay})
    try:
        return settings.kind(listed, **{key: tuple(v) if isinstance(v, list) else v for key, v in options.items()})
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(
            "config-value", f"the optimizer refuses its settings: {first_line(error)}.", "correct them."
        ) from error
