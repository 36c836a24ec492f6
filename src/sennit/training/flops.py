"""The arithmetic of a training step, and the most that the device can do."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from sennit.memory import is_out_of_memory
from sennit.training.devices import Compute

_PRODUCTS = {torch.matmul, torch.mm, torch.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.mm, F.linear}
_ADDED_PRODUCTS = {torch.addmm, torch.baddbmm, torch.Tensor.addmm, torch.Tensor.addmm_}
_CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d}
_SIDES = (512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_SECONDS = 0.01


class FlopCounter(TorchFunctionMode):
    """Counts the matrix products, convolutions and attention of a forward pass, and of the backward pass they imply.

    Work that is done twice to save memory counts once, and a fused kernel that it does not know counts as nothing.
    torch's own counter would run the step through other kernels, and so could change its result.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _PRODUCTS and len(args) > 1:
            self._add(result.numel() * args[0].shape[-1], args[0], args[1])
        elif func in _ADDED_PRODUCTS and len(args) > 2:
            self._add(result.numel() * args[1].shape[-1], args[1], args[2])
        elif func in _CONVOLUTIONS and len(args) > 1:
            self._add(result.numel() * math.prod(args[1].shape[1:]), args[0], args[1])
        elif func is F.scaled_dot_product_attention and len(args) > 1:
            self._add(2 * result.numel() * args[1].shape[-2], args[0], args[1])
        return result

    def _add(self, multiplications: int, *factors: torch.Tensor) -> None:
        gradients = sum(factor.requires_grad for factor in factors) if torch.is_grad_enabled() else 0
        self.flops += 2 * multiplications * (1 + gradients)


def peak_flops(compute: Compute) -> float:
    """Returns the best rate of square matrix products in this precision. It takes well under a second."""
    tile = torch.randn(_SIDES[0], _SIDES[0], generator=torch.Generator().manual_seed(0))
    best = 0.0
    for side in _SIDES:
        try:
            matrix = tile.to(compute.device, compute.dtype).repeat(side // len(tile), side // len(tile))
            seconds = min(_seconds_to_square(matrix) for _ in range(4))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            break
        best = max(best, 2 * side**3 / seconds)
        if seconds > _LONG_ENOUGH_SECONDS:
            break
    return best


def _seconds_to_square(matrix: torch.Tensor) -> float:
    began = time.perf_counter()
    (matrix @ matrix)[0, 0].item()  # Reading it waits for the device.
    return time.perf_counter() - began
