"""Which layers of a transformers model are held in 4 bits, and how the model gets them and loses them again."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sennit.errors import ConfigError, listing, quote, require, warn
from sennit.models.pretrained.experts import fused_experts
from sennit.models.pretrained.lora import plain_name
from sennit.models.pretrained.quantized import QuantizedLinear, bitsandbytes

RECORD = "quantized layers"
"""The key in parts.json of the layers' names, each with whether its checkpoint holds it transposed."""
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_KEPT = re.compile(r"vision|visual|(^|\.)(gate|router|shared_expert_gate|dt_proj|x_proj)(\.|$)")
"""Vision towers and state-space layers read their weights directly, and a router's choices suffer from rounding."""


def require_readable(config: Any, name: str, quantize: bool) -> None:
    """Refuses a checkpoint that is quantised already, unless it is in the form that is asked for."""
    stated = getattr(config, "quantization_config", None)
    if not stated:
        return
    method = stated.get("quant_method", "bitsandbytes")
    is_nf4 = method == "bitsandbytes" and stated.get("load_in_4bit") and stated.get("bnb_4bit_quant_type") == "nf4"
    if is_nf4 and not quantize:
        message = f"{quote(name, 300)} holds weights in 4 bits, which cannot be trained."
        raise ConfigError("model-unfit", message, "use it as an `hf` model, with model.quantize=4bit and model.lora.")
    if not is_nf4 and (quantize or method == "bitsandbytes"):
        message = f"{quote(name, 300)} is quantised already, by {method}, and not to NF4."
        raise ConfigError("model-unfit", message, "name the checkpoint that it was made from, with quantize: 4bit.")


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    from transformers.pytorch_utils import Conv1D

    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}


def choose_layers(model: Any, name: str) -> list[str]:
    """Names the linear layers of the repeated blocks, less those that the model's authors keep in fp32."""
    in_fp32 = set(model._keep_in_fp32_modules or ())
    in_body, chosen = set(model.base_model.modules()), []
    for key, layer in _linear_layers(model).items():
        is_plain = type(layer).__name__ in ("Linear", "Conv1D") and QuantizedLinear.like(layer).in_features % 2 == 0
        is_kept = _KEPT.search(key) or in_fp32 & set(key.split("."))
        if is_plain and layer in in_body and _IN_A_BLOCK.search(key) and not is_kept:
            chosen.append(key)
    if not chosen:
        message = f"model.quantize acts on the linear layers of a text model, and {quote(name, 300)} has none."
        raise ConfigError("config-value", message, "remove it.")
    if experts := fused_experts(model):
        share = sum(weight.numel() for weight in experts.values()) / sum(map(torch.numel, model.parameters()))
        kinds = listing(dict.fromkeys(key.rpartition(".")[2] for key in experts))
        message = (
            f"model.quantize leaves {share:.0%} of the weights of {name} as they are: its experts ({kinds}) are fused, "
            "and bitsandbytes quantises only linear layers."
        )
        warn("experts-unquantized", message, "plan for the memory that `sennit check` states, or use a dense model.")
    return chosen


def loading_options(model: nn.Module, layers: list[str]) -> dict[str, Any]:
    """Gives the keys of the BitsAndBytesConfig under which transformers quantises exactly these layers."""
    others = dict.fromkeys(plain_name(key) for key in _linear_layers(model) if ".lora_" not in key)
    skipped = [key for key in others if key not in layers]
    return {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": skipped}


def take_over(model: Any) -> None:
    """Replaces the layers that transformers has quantised, and lets it treat the model as an ordinary one."""
    for key, layer in _linear_layers(model).items():
        if isinstance(layer, bitsandbytes().nn.Linear4bit):
            model.set_submodule(key, QuantizedLinear.of_bitsandbytes(layer))
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False


def without_weights(builder: Any, config: Any, dtype: torch.dtype) -> Any:
    """Builds a model whose parameters are on the meta device. Its buffers, which no file holds, have their values."""
    bitsandbytes()
    with require("accelerate", "quantize").init_empty_weights(include_buffers=False):
        model = builder.from_config(copy.deepcopy(config), dtype=dtype)
    model.tie_weights()
    return model


def make_room(model: Any, layers: list[str]) -> None:
    """Gives a model without weights its quantised layers, and storage on the default device for weights to come."""
    device = torch.get_default_device()
    for key in layers:
        model.set_submodule(key, QuantizedLinear.like(model.get_submodule(key)))
    if hasattr(model.config, "quantization_config"):
        del model.config.quantization_config
    for module in model.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            setattr(module, key, nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad))
    model.tie_weights()


def quantized_layers(model: nn.Module) -> Mapping[str, QuantizedLinear]:
    return {key: layer for key, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}


def dequantize(model: nn.Module) -> None:
    """Puts ordinary layers back, with the values that the quantised ones computed with, so that LoRA can be merged."""
    for key, layer in quantized_layers(model).items():
        model.set_submodule(key, layer.dequantized())
        if key.endswith(".base_layer"):
            adapter: Any = model.get_submodule(key.removesuffix(".base_layer"))
            adapter.fan_in_fan_out = layer.is_transposed
