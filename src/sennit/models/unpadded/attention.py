"""Attention over packed tokens."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from sennit.models.dropout import dropout
from sennit.models.unpadded.packing import Layout, Packing, Padding, _Rows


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
    """[rows, heads, tokens, width] in, [rows, tokens, heads, width] out. `keys` is the other stream's packing."""
    keys, scale = keys or packing, scale or query.shape[-1] ** -0.5
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (heads.to(torch.get_autocast_dtype(query.device.type)) for heads in (query, key, value))
    if isinstance(keys, Padding):
        assert not causal
        return _padded(query, key, value, keys.is_real[:, None, None], scale, False, rate).transpose(1, 2)
    assert isinstance(packing, Packing)
    if query.is_cuda and (result := _varlen(query, key, value, packing, keys, scale, causal, rate)) is not None:
        return result
    groups = packing.groups(keys)
    parts = zip(
        groups.queries.spread(query), groups.keys.spread(key), groups.keys.spread(value), groups.masks, strict=True
    )
    # Padding comes last, so under a causal mask no real token sees it.
    outputs = [_padded(q, k, v, None if causal else mask, scale, causal, rate) for q, k, v, mask in parts]
    return _Rows.apply(torch.cat([part.transpose(1, 2).flatten(0, 1) for part in outputs]), groups.queries.slots)[None]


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
    if not (rate and query.is_cpu):
        return F.scaled_dot_product_attention(
            query, key, value, mask, rate, causal, scale=scale, enable_gqa=bool(shared > 1)
        )
    # With dropout, torch's CPU kernel falls back to a slow path in fp32.
    if shared > 1:
        key, value = key.repeat_interleave(shared, 1), value.repeat_interleave(shared, 1)
    if causal:
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    scores = (query * scale) @ key.transpose(2, 3)
    if mask is not None:
        scores = scores + torch.zeros(mask.shape, dtype=scores.dtype).masked_fill_(~mask, -torch.inf)
    return dropout(scores.softmax(-1), rate) @ value


def _varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Packing,
    keys: Packing,
    scale: float,
    causal: bool,
    rate: float,
) -> torch.Tensor | None:
    """Flash attention on the flat tokens, or None where it does not apply."""
    width = query.shape[-1]
    if rate or query.dtype == torch.float32 or width % 8 or width > 256 or not _varlen_works(query.device):
        return None
    from torch.nn.attention.varlen import varlen_attn

    shared = query.shape[1] // key.shape[1]
    query, key, value = (
        heads[0].transpose(0, 1).repeat_interleave(times, 1) if times > 1 else heads[0].transpose(0, 1).contiguous()
        for heads, times in ((query, 1), (key, shared), (value, shared))
    )
    longest = int(packing.lengths.max()), int(keys.lengths.max())
    window = (-1, 0) if causal else (-1, -1)
    output: Any = varlen_attn(query, key, value, packing.edges, keys.edges, *longest, scale=scale, window_size=window)
    return output[None]


@cache
def _varlen_works(device: torch.device) -> bool:
    """Try the kernel against plain attention, since it depends on the GPU and on torch's version."""
    try:
        from torch.nn.attention.varlen import varlen_attn

        x = torch.arange(5 * 2 * 16, device=device).sin().view(5, 2, 16).half()
        edges = torch.tensor([0, 2, 5], dtype=torch.int32, device=device)
        output: Any = varlen_attn(x, x, x, edges, edges, 3, 3, scale=0.5, window_size=(-1, 0))
        last = x[2:].transpose(0, 1).float()
        expected = F.scaled_dot_product_attention(last, last, last, is_causal=True, scale=0.5)
        return torch.allclose(output[2:].transpose(0, 1).float(), expected.float(), atol=0.03)
    except (ImportError, RuntimeError, TypeError, NotImplementedError):
        return False
