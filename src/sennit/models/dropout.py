"""Dropout for the CPU, where torch draws a random number for each element and spends a quarter of a BERT step on it.

Here 16 random bits decide each element. They are seeded from torch's generator, so its state replays them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

_LEVELS = 1 << 16


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    if not rate:
        return values
    threshold = round(rate * _LEVELS)
    if not values.is_cpu or threshold >= _LEVELS or torch.compiler.is_compiling():
        return F.dropout(values, rate)
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-values.numel() // 4))
    kept = torch.from_numpy((bits.view(np.uint16)[: values.numel()] >= threshold).view(np.uint8))
    return _Masked.apply(values, kept.view(values.shape).to(values.dtype), _LEVELS / (_LEVELS - threshold))


class _Masked(torch.autograd.Function):
    """The scale is applied apart from the mask: rounded to bf16, 1 / 0.9 would be off by 0.2% in every layer."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return (values * mask).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return (gradient * ctx.saved_tensors[0]).mul_(ctx.scale), None, None


def attention_with_dropout(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Stands in for `scaled_dot_product_attention`, whose dropout is slow on a CPU and missing from MPS's kernel."""
    if enable_gqa:
        shared = query.shape[-3] // key.shape[-3]
        key, value = key.repeat_interleave(shared, -3), value.repeat_interleave(shared, -3)
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.transpose(-2, -1)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        # Minus infinity would give NaN for a padding token that may see nothing.
        attn_mask = scores.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, torch.finfo(scores.dtype).min)
    if attn_mask is not None:
        scores = scores + attn_mask
    return dropout(scores.softmax(-1), dropout_p) @ value


class PlainAttentionDropout(TorchFunctionMode):
    """Within this, every model's attention with dropout goes through `attention_with_dropout`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return attention_with_dropout(*args, **kwargs)
        return func(*args, **kwargs)


class Dropout(nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p) if self.training else input


def replace_dropouts(model: nn.Module, rate: float | None) -> None:
    """Puts the cheaper dropout in throughout, at `rate` if one is given."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Dropout, Dropout):
                setattr(parent, name, Dropout(child.p if rate is None else rate))  # type: ignore[arg-type]
        if rate is not None and getattr(parent, "drop_prob", None):  # timm's stochastic depth
            parent.drop_prob = rate  # type: ignore[assignment]
