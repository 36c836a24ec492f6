"""The checkpoint that an exported adapter goes on, in the form that the adapter was trained with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from sennit.errors import log
from sennit.files import write_json
from sennit.models import Network
from sennit.models.pretrained import quantizing
from sennit.models.pretrained.lora import plain_name

QUANTIZATION = "quantization_config.json"


@dataclass(frozen=True)
class AdapterBase:
    name: str
    dtype: torch.dtype
    """What its weights were rounded to as they were loaded."""
    quantization: dict[str, Any] | None
    """The keys of its BitsAndBytesConfig."""

    @classmethod
    def of(cls, network: Network, model: torch.nn.Module) -> Self:
        layers = [plain_name(name) for name in quantizing.quantized_layers(model)]
        quantization = quantizing.loading_options(model, layers) if layers else None
        dtype = network.blueprint.pretrained.dtype_in_training("model")
        return cls(network.settings.model_dump()["name"], dtype, quantization)

    def describe(self, folder: Path) -> None:
        """Tells the user how to load it, where that is not plain."""
        arguments = [f"dtype={self.dtype}"] if self.dtype != torch.float32 else []
        if self.quantization:
            write_json(folder / QUANTIZATION, self.quantization)
            arguments.append(f"the BitsAndBytesConfig in {QUANTIZATION}")
        if arguments:
            log.info("The adapter was trained on %s as it loads with %s.", self.name, " and ".join(arguments))

    def load(self, auto: Any, folder: Path) -> Any:
        """Loads it as a user is told to, and then computes in fp32, so that a difference is not lost in rounding."""
        from transformers import AutoConfig, BitsAndBytesConfig

        options = {"config": AutoConfig.from_pretrained(folder), "ignore_mismatched_sizes": True, "use_kernels": False}
        if self.quantization:
            options["device_map"] = {"": "cpu"}
            if stated := getattr(AutoConfig.from_pretrained(self.name), "quantization_config", None):
                options["config"].quantization_config = stated
            else:
                options["quantization_config"] = BitsAndBytesConfig(**self.quantization)
        model = auto.from_pretrained(self.name, dtype=self.dtype, trust_remote_code=False, **options)
        for layer in model.modules():
            if hasattr(layer, "support_avx512bf16_for_cpu"):  # That kernel of bitsandbytes computes in bf16.
                layer.support_avx512bf16_for_cpu = False
        return torch.nn.Module.float(model)  # transformers' own method refuses a quantised model.
