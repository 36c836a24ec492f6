"""Low-rank adapters, through peft."""

import re
import warnings
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field
from torch import nn

from sennit.config.settings import Settings
from sennit.errors import ConfigError, first_line
from sennit.models.pretrained import experts

if TYPE_CHECKING:
    from peft import PeftModel

    from sennit.models.pretrained.loading import Pretrained

_LINEAR = ("Linear", "Conv1D", "QuantizedLinear")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save\.default)(?=\.|$)")


class LoraSettings(Settings):
    r: Annotated[int, Field(ge=1)] = 16
    """The rank."""
    alpha: Annotated[float, Field(gt=0)] | None = None
    """Twice `r` unless stated."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On the adapters' input."""
    targets: list[str] | None = None
    """Names of the layers to adapt. Every linear layer of the body, and a mixture's `experts`, unless stated."""


def add_lora(
    model: nn.Module,
    settings: LoraSettings,
    within: nn.Module | None = None,
    pretrained: "Pretrained | None" = None,
    **options: Any,
) -> "PeftModel":
    """Freezes `model` and gives it adapters, in place. Returns peft's wrapper, which can save and merge them.

    Fused experts are adapted only given `pretrained`, which records them, and not in a run of the first release.
    """
    from peft import LoraConfig, get_peft_model

    from sennit.models.pretrained.lora_linear import LoraLinear

    inside = set((model if within is None else within).modules())
    kinds = {name: type(module).__name__ for name, module in model.named_modules() if module in inside}
    linear = [name for name, kind in kinds.items() if kind in _LINEAR and "pooler" not in name]
    fused = {name: weight for name, weight in experts.fused_experts(model).items() if name.rpartition(".")[0] in kinds}
    stacks = experts.experts_to_adapt(fused, settings.targets) if pretrained and pretrained.trains_new else []
    config = LoraConfig(
        r=settings.r,
        lora_alpha=settings.alpha or 2 * settings.r,
        lora_dropout=0.0 if stacks else settings.dropout,
        target_modules=_layer_targets(settings.targets, linear, stacks) if settings.targets else linear,
        target_parameters=stacks or None,
        fan_in_fan_out="Conv1D" in kinds.values(),
        **options,
    )
    if not config.fan_in_fan_out:
        config._register_custom_module({nn.Linear: LoraLinear})  # peft's documented way to supply a layer's class.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsupported layer type")  # peft says it of experts that it then adapts.
            adapted = get_peft_model(model, config)
    except ValueError as error:
        fix = "name linear layers of the model in lora.targets, or leave it out."
        raise ConfigError("config-value", f"LoRA cannot be added: {first_line(error)[:200]}.", fix) from error
    if stacks and settings.dropout:  # peft refuses dropout for experts, whose adapters never see their input.
        for layer in model.modules():
            if isinstance(layer, LoraLinear):
                layer.lora_dropout["default"] = nn.Dropout(settings.dropout)
    if pretrained and (described := experts.describe_adapted(model)):
        pretrained.record(experts.RECORD, described)
    experts.report_unadapted(model, fused, is_by_choice=bool(settings.targets))
    return adapted


def _layer_targets(targets: list[str], linear: list[str], stacks: list[str]) -> list[str]:
    """Leaves out the targets that name experts alone, which peft would take for layers that it cannot adapt."""
    kept = []
    for target in targets:
        names_a_layer = any(f".{name}".endswith(f".{target}") for name in linear)
        if names_a_layer or not any(experts.is_named(stack, target) for stack in stacks):
            kept.append(target)
    return kept


def train_rows(model: Any, ids: list[int]) -> None:
    """Freezes a transformers model, but for these rows of its embedding table."""
    from peft import TrainableTokensConfig, inject_adapter_in_model

    table = model.get_input_embeddings()
    names = [name for name, module in model.named_modules() if module is table]
    model.requires_grad_(False)
    inject_adapter_in_model(TrainableTokensConfig(token_indices=ids, target_modules=names), model)


def plain_name(name: str) -> str:
    """Gives what a weight or module is called without peft's wrappers."""
    return _WRAPPERS.sub("", name)
