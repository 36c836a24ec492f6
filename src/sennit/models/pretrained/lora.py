"""Low-rank adapters, through peft."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field
from torch import nn

from sennit.config.settings import Settings
from sennit.errors import ConfigError, first_line

if TYPE_CHECKING:
    from peft import PeftModel

_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save\.default)(?=\.|$)")


class LoraSettings(Settings):
    r: Annotated[int, Field(ge=1)] = 16
    """The rank."""
    alpha: Annotated[float, Field(gt=0)] | None = None
    """Twice `r` unless stated."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On the adapters' input."""
    targets: list[str] | None = None
    """Names of the layers to adapt. Every linear layer of the body unless stated."""


def add_lora(model: nn.Module, settings: LoraSettings, within: nn.Module | None = None, **options: Any) -> "PeftModel":
    """Freeze `model` and give it adapters, in place. Returns peft's wrapper, which can save and merge them."""
    from peft import LoraConfig, get_peft_model

    from sennit.models.pretrained.lora_linear import LoraLinear

    inside = set(map(id, (model if within is None else within).modules()))
    linear = {name: type(module).__name__ for name, module in model.named_modules() if id(module) in inside}
    targets = [name for name, kind in linear.items() if kind in ("Linear", "Conv1D") and "pooler" not in name]
    config = LoraConfig(
        r=settings.r,
        lora_alpha=settings.alpha or 2 * settings.r,
        lora_dropout=settings.dropout,
        target_modules=settings.targets or targets,
        fan_in_fan_out="Conv1D" in linear.values(),
        **options,
    )
    if not config.fan_in_fan_out:
        config._register_custom_module({nn.Linear: LoraLinear})  # peft's documented way to supply a layer's class.
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        fix = "name linear layers of the model in lora.targets, or leave it out."
        raise ConfigError("config-value", f"LoRA cannot be added: {first_line(error)[:200]}.", fix) from error
    return adapted


def train_rows(model: Any, ids: list[int]) -> None:
    """Freeze a transformers model, but for these rows of its embedding table."""
    from peft import TrainableTokensConfig, inject_adapter_in_model

    table = model.get_input_embeddings()
    names = [name for name, module in model.named_modules() if module is table]
    model.requires_grad_(False)
    inject_adapter_in_model(TrainableTokensConfig(token_indices=ids, target_modules=names), model)


def plain_name(name: str) -> str:
    """What a weight or module is called without peft's wrappers."""
    return _WRAPPERS.sub("", name)
