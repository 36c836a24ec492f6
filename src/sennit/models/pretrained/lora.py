"""Low-rank adapters, through peft."""

import re
from functools import partial
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field

from sennit.config.settings import Settings
from sennit.errors import ConfigError, first_line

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


def add_lora(model: Any, settings: LoraSettings, within: Any = None, **options: Any) -> Any:
    """Freeze `model` and give it adapters, in place. Returns peft's wrapper, which can save and merge them."""
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import Linear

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
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        fix = "name linear layers of the model in lora.targets, or leave it out."
        raise ConfigError("config-value", f"LoRA cannot be added: {first_line(error)[:200]}.", fix) from error
    for module in model.modules():
        if type(module) is Linear:
            module.forward = partial(_adapted, module)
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


def _adapted(layer: Any, values: torch.Tensor) -> torch.Tensor:
    """peft's result in fewer passes over memory: the narrow side is scaled, and the product is added in place."""
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, values)
    (name,), flat = layer.active_adapters, values.reshape(-1, values.shape[-1])
    result = layer.base_layer(flat)
    narrow = F.linear(layer.lora_dropout[name](flat), layer.lora_A[name].weight.to(flat.dtype)) * layer.scaling[name]
    result.addmm_(narrow.to(result.dtype), layer.lora_B[name].weight.to(result.dtype).T)
    return result.unflatten(0, values.shape[:-1])
