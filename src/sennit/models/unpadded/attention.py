"""Attention over packed tokens.

Flash attention is told where samples begin. Where it cannot run (fp32, a CPU, MPS, a GPU before Ampere), samples of
like length are padded together for this one operation. A block-diagonal mask was slower.
"""

import torch
import torch.nn.functional as F

from sennit.models.dropout import attention_with_dropout
from sennit.models.unpadded.flash import flash_attention
from sennit.models.unpadded.packing import Layout, Packing, Padding, take_rows

_LONGEST_IN_FP32 = 512
"""On a CPU, the backward pass of short rows is up to five times as slow in half precision."""


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Layout,
    keys: Layout | None = None,
    scale: float | None = None,
    causal: bool = False,
    rate: float = 0.0,
) -> torch.Tensor:
    """Takes [rows, heads, tokens, width], and gives [rows, tokens, heads, width].

    `keys` is the layout of the other stream in cross-attention, and `rate` is that of dropout.
    """
    keys, scale = keys or packing, scale or query.shape[-1] ** -0.5
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (heads.to(torch.get_autocast_dtype(query.device.type)) for heads in (query, key, value))
    if isinstance(keys, Padding):
        assert not causal
        return _padded(query, key, value, keys.is_real[:, None, None], scale, False, rate).transpose(1, 2)
    assert isinstance(packing, Packing)
    if (output := flash_attention(query, key, value, packing, keys, scale, causal, rate)) is not None:
        return output
    groups = packing.groups(keys)
    parts = zip(
        groups.queries.spread(query), groups.keys.spread(key), groups.keys.spread(value), groups.masks, strict=True
    )
    # Padding comes last, so under a causal mask no real token sees it.
    outputs = [_padded(q, k, v, None if causal else mask, scale, causal, rate) for q, k, v, mask in parts]
    return take_rows(torch.cat([part.transpose(1, 2).flatten(0, 1) for part in outputs]), groups.queries.slots)[None]


def _padded(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    causal: bool,
    rate: float,
) -> torch.Tensor:
    shared = query.shape[1] // key.shape[1]
    if rate and not query.is_cuda:
        return attention_with_dropout(query, key, value, mask, rate, causal, scale=scale, enable_gqa=shared > 1)
    if query.is_cpu and query.requires_grad and query.dtype.itemsize == 2 and key.shape[2] <= _LONGEST_IN_FP32:
        with torch.autocast("cpu", enabled=False):
            return _padded(query.float(), key.float(), value.float(), mask, scale, causal, rate).to(query.dtype)
    if shared > 1 and query.is_cuda:
        # Given shared heads, CUDA would leave its memory-efficient kernel for one that holds every score.
        key, value, shared = key.repeat_interleave(shared, 1), value.repeat_interleave(shared, 1), 1
    return F.scaled_dot_product_attention(
        query, key, value, mask, rate, causal, scale=scale, enable_gqa=bool(shared > 1)
    )
