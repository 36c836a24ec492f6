"""A frozen linear layer in 4 bits (NF4), computed by bitsandbytes. It takes 4.5 bits for a weight, with its scales.

bitsandbytes' own layer keeps its scales outside of the module's parameters, and on some CPUs repacks its weight at the
first evaluation into a form that has no backward pass. This one holds two ordinary frozen parameters, so it is moved,
saved and restored as any other layer is.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import nn

from sennit.errors import require

BLOCK = 64
"""How many weights share a scale."""


def bitsandbytes() -> Any:
    return require("bitsandbytes", "quantize")


class QuantizedWeight(NamedTuple):
    packed: torch.Tensor
    """[outputs, inputs / 2] bytes."""
    scales: torch.Tensor
    is_transposed: bool
    """Whether its checkpoint holds it as [inputs, outputs], as GPT-2's does."""

    @property
    def shape(self) -> torch.Size:
        """The shape that its checkpoint gives it."""
        outputs, inputs = len(self.packed), 2 * self.packed.shape[1]
        return torch.Size((inputs, outputs) if self.is_transposed else (outputs, inputs))

    def state(self, dtype: torch.dtype) -> Any:
        shape = torch.Size((len(self.packed), 2 * self.packed.shape[1]))
        return bitsandbytes().functional.QuantState(self.scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)

    def dense(self) -> torch.Tensor:
        """Gives the values that it stands for, in fp32 and in its checkpoint's shape."""
        values = bitsandbytes().functional.dequantize_4bit(self.packed.view(-1, 1), self.state(torch.float32))
        return values.T.contiguous() if self.is_transposed else values


class QuantizedLinear(nn.Linear):
    """It is a Linear so that peft adapts it. A new one has no storage, until its weights are assigned."""

    def __init__(self, in_features: int, out_features: int, bias: nn.Parameter | None, is_transposed: bool) -> None:
        super().__init__(in_features, out_features, bias=False, device="meta")
        self.is_transposed, self.bias = is_transposed, bias  # type: ignore[assignment]
        packed = torch.empty(out_features, in_features // 2, dtype=torch.uint8, device="meta")
        self._assign(packed, torch.empty(-(-in_features * out_features // BLOCK), device="meta", dtype=torch.float32))

    @classmethod
    def like(cls, layer: Any) -> Self:
        """Makes one of the size of a Linear or of transformers' Conv1D."""
        if isinstance(layer, nn.Linear):
            return cls(layer.in_features, layer.out_features, layer.bias, is_transposed=False)
        return cls(layer.weight.shape[0], layer.weight.shape[1], layer.bias, is_transposed=True)

    @classmethod
    def of_bitsandbytes(cls, source: Any) -> Self:
        """Takes over the weights of a `Linear4bit` that transformers has loaded."""
        layer = cls(source.in_features, source.out_features, source.bias, source.source_cls is not nn.Linear)
        state = source.weight.quant_state
        scales = state.absmax
        if state.nested:  # The checkpoint has quantised its scales too.
            scales = bitsandbytes().functional.dequantize_blockwise(scales, state.state2) + state.offset
        layer._assign(source.weight.data.view(torch.uint8), scales.float().repeat_interleave(state.blocksize // BLOCK))
        return layer

    def _assign(self, packed: torch.Tensor, scales: torch.Tensor) -> None:
        self.weight = nn.Parameter(packed.view(self.out_features, -1), requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)

    @property
    def quantized(self) -> QuantizedWeight:
        return QuantizedWeight(self.weight.data, self.scales.data, self.is_transposed)

    def quantize(self, values: torch.Tensor) -> None:
        """Takes new values, in its checkpoint's shape. Those of `QuantizedWeight.dense` come back unchanged."""
        values = (values.T if self.is_transposed else values).contiguous()
        packed, state = bitsandbytes().functional.quantize_4bit(values, blocksize=BLOCK, quant_type="nf4")
        self.weight.data.copy_(packed.view_as(self.weight))
        self.scales.data.copy_(state.absmax)

    def dequantized(self) -> nn.Module:
        """Gives the layer that its checkpoint has, with the values that this one computes with."""
        from transformers.pytorch_utils import Conv1D

        with torch.device("meta"):
            inputs, outputs = self.in_features, self.out_features
            layer = Conv1D(outputs, inputs) if self.is_transposed else nn.Linear(inputs, outputs)
        layer.weight, layer.bias = nn.Parameter(self.quantized.dense(), requires_grad=False), self.bias
        return layer

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        device = input.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
        weight, bias = self.quantized, None if self.bias is None else self.bias.to(dtype)
        return bitsandbytes().matmul_4bit(input.to(dtype), weight.packed.view(-1, 1), weight.state(dtype), bias=bias)
