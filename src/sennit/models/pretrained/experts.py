"""The experts of a mixture. transformers holds all of a layer's experts in one parameter, and not as linear layers."""

from typing import Any, NamedTuple

import torch
from torch import nn

from sennit.errors import listing, note, warn

RECORD = "adapted experts"
"""The key in parts.json that gives, for each of peft's wrappers, its parameter's name and whether it is transposed."""


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """Gives the experts' weight matrices that belong to no linear layer, by name."""
    found = {}
    for name, module in model.named_modules():
        is_of_experts = "experts" in f"{name} {type(module).__name__}".lower()
        if not is_of_experts or isinstance(module, nn.Linear | nn.Embedding):
            continue
        for key, weight in module.named_parameters(recurse=False):
            if weight.ndim > 1 and "bias" not in key:
                found[f"{name}.{key}"] = weight
    return found


def experts_to_adapt(experts: dict[str, nn.Parameter], targets: list[str] | None) -> list[str]:
    """peft adapts a stack of matrices. A target names one as "experts", or by the end of its name."""
    stacks = [name for name, weight in experts.items() if weight.ndim == 3]
    if not targets:
        return stacks
    return [name for name in stacks if any(is_named(name, target) for target in targets)]


def is_named(parameter: str, target: str) -> bool:
    """The two halves of `gate_up_proj` have one adapter, which either half's name asks for."""
    names = [parameter, parameter.rpartition(".")[0]]
    names += [parameter.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]
    return any(f".{name}".endswith(f".{target}") for name in names)


def adapted_experts(model: nn.Module) -> dict[str, Any]:
    """Gives peft's wrapper of each stack of matrices, by the wrapper's name. Those of one module are nested."""
    wrappers = {name: module for name, module in model.named_modules() if hasattr(module, "parameter_name")}
    return {name: wrapper for name, wrapper in wrappers.items() if wrapper.get_param().ndim == 3}


def describe_adapted(model: nn.Module) -> dict[str, tuple[str, bool]]:
    described = {}
    for name, wrapper in adapted_experts(model).items():
        described[name] = (wrapper.parameter_name, getattr(wrapper.get_base_layer(), "is_transposed", False))
    return described


def report_unadapted(model: nn.Module, experts: dict[str, nn.Parameter], is_by_choice: bool) -> None:
    adapted = {id(wrapper.get_param()) for wrapper in adapted_experts(model).values()}
    left_out = {name: weight for name, weight in experts.items() if id(weight) not in adapted}
    if not left_out:
        return
    kinds = listing(dict.fromkeys(".".join(name.split(".")[-2:]) for name in left_out))
    message = f"LoRA does not adapt the experts of this mixture ({kinds}), which stay as they are."
    if any(weight.ndim != 3 for weight in left_out.values()):
        warn("experts-unadapted", message, "to change them, train without LoRA.")
    else:
        fix = 'add "experts" to lora.targets' if is_by_choice else "start a new run"
        note("experts-unadapted", message, f"to adapt those of an `hf` model, {fix}.")


class ExpertAdapter(NamedTuple):
    """The LoRA of a stack of experts, each of which has its own."""

    down: torch.Tensor
    """[experts, rank, inputs]"""
    up: torch.Tensor
    """[experts, outputs, rank]"""
    is_transposed: bool = False

    @classmethod
    def of_peft(cls, down: torch.Tensor, up: torch.Tensor, experts: int, is_transposed: bool) -> "ExpertAdapter":
        """Gives views of peft's two matrices, which interleave the experts in different ways."""
        return cls(down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1), is_transposed)

    def change(self) -> torch.Tensor:
        product = self.up @ self.down
        return product.mT if self.is_transposed else product
