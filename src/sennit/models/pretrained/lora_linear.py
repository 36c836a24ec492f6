"""peft's LoRA layer, with the same result in fewer passes over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear


class LoraLinear(Linear):
    """Scales the narrow side, and adds the product in place."""

    def forward(self, values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.disable_adapters or self.merged or torch.compiler.is_exporting():
            return super().forward(values, *args, **kwargs)
        (name,), flat = self.active_adapters, values.reshape(-1, values.shape[-1])
        result = self.base_layer(flat)
        narrow = F.linear(self.lora_dropout[name](flat), self.lora_A[name].weight.to(flat.dtype)) * self.scaling[name]
        result.addmm_(narrow.to(result.dtype), self.lora_B[name].weight.to(result.dtype).T)
        return result.unflatten(0, values.shape[:-1])
