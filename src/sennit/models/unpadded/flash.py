"""Flash attention on packed tokens, taken only once it has equalled plain attention on this GPU.

torch's `varlen_attn` has no dropout, which BERT trains with, and on an H100 it hands long bidirectional rows to cuDNN,
which plans every new shape. So this calls the operator beneath it. That operator is not public: if it changes, the
trial fails, and the padded groups take over.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sennit.errors import first_line, log
from sennit.models.unpadded.packing import Packing

_WIDTH_STEP, _LARGEST_WIDTH = 8, 256
_TRIAL_LENGTHS = (300, 1, 131, 17)
"""The kernel works in blocks of up to 128 tokens, so these rows span several blocks, and parts of one."""
_TRIAL_TOLERANCE = 0.03
"""As a share of a tensor's norm. Rounding to bf16 costs about 0.005."""


class _Variant(NamedTuple):
    """What decides which of flash attention's kernels runs, and whether this GPU has it."""

    device: torch.device
    dtype: torch.dtype
    queries_per_key: int
    width: int
    causal: bool
    has_dropout: bool


_verdicts: dict[_Variant, bool] = {}


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Packing,
    keys: Packing,
    scale: float,
    causal: bool,
    rate: float,
) -> torch.Tensor | None:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width], or None where it does not apply."""
    if not query.is_cuda or query.dtype == torch.float32 or not query.dtype == key.dtype == value.dtype:
        return None
    # The kernel wants one width for all three. Zeros add nothing to a score, and their outputs are cut off.
    width = -(-max(query.shape[-1], value.shape[-1]) // _WIDTH_STEP) * _WIDTH_STEP
    variant = _Variant(query.device, query.dtype, query.shape[1] // key.shape[1], width, causal, rate > 0)
    # Rows of one query each go to a kernel for decoding, which the trial does not cover.
    if width > _LARGEST_WIDTH or packing.lengths.max() < 2 or not _works(variant):
        return None
    flat = [_widened(heads[0].transpose(0, 1), width) for heads in (query, key, value)]
    return _kernel(flat, packing, keys, scale, causal, rate)[None, ..., : value.shape[-1]]


def _widened(heads: torch.Tensor, width: int) -> torch.Tensor:
    return heads.contiguous() if heads.shape[-1] == width else F.pad(heads, (0, width - heads.shape[-1])).contiguous()


def _kernel(
    inputs: list[torch.Tensor], packing: Packing, keys: Packing, scale: float, causal: bool, rate: float
) -> torch.Tensor:
    """`inputs` are the query, key and value, each [tokens, heads, width]."""
    longest = int(packing.lengths.max()), int(keys.lengths.max())
    forward = torch.ops.aten._flash_attention_forward
    return forward(*inputs, packing.edges, keys.edges, *longest, rate, causal, False, scale=scale)[0]


def _works(variant: _Variant) -> bool:
    if variant not in _verdicts:
        # A new thread is free of the caller's autocast, inference mode and activation checkpointing.
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(variant.device,)) as thread:
            obstacle = thread.submit(_obstacle, variant).result()
        if obstacle:
            log.debug("Flash attention is not used for %s: %s", variant, obstacle)
        _verdicts[variant] = obstacle is None
    return _verdicts[variant]


def _obstacle(variant: _Variant) -> str | None:
    try:
        with torch.random.fork_rng([variant.device.index]):  # The step that is under way must draw what it would have.
            error = _largest_error(variant)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, AttributeError) as refusal:
        return first_line(refusal)
    return None if error < _TRIAL_TOLERANCE else f"it differs from plain attention by {error:.1%}"


def _largest_error(variant: _Variant) -> float:
    """Compares the output and the three gradients with plain attention on the host."""
    mask = torch.arange(max(_TRIAL_LENGTHS)) < torch.tensor(_TRIAL_LENGTHS)[:, None]
    packing, scale = Packing(mask, variant.device), 0.7 * variant.width**-0.5
    generator, query_heads = torch.Generator().manual_seed(0), variant.queries_per_key
    *exact, upstream = (
        torch.randn(sum(_TRIAL_LENGTHS), heads, variant.width, generator=generator).to(variant.dtype).float()
        for heads in (query_heads, 1, 1, query_heads)
    )

    def results(rate: float) -> list[torch.Tensor]:
        inputs = [tensor.to(variant.device, variant.dtype).requires_grad_() for tensor in exact]
        output = _kernel(inputs, packing, packing, scale, variant.causal, rate)
        gradients = torch.autograd.grad(output, inputs, upstream.to(variant.device, variant.dtype))
        return [tensor.detach().cpu().float() for tensor in (output, *gradients)]

    expected = _plain_results(exact, upstream, scale, variant.causal)
    pairs = list(zip(results(0.0), expected, strict=True))
    if variant.has_dropout:
        output, _, _, value_gradient = results(0.5)
        if _error(output, expected[0]) < _TRIAL_TOLERANCE:
            raise NotImplementedError("it ignores dropout")
        # The output is linear in the values, so these agree only if both passes dropped the same scores.
        pairs.append(((exact[2] * value_gradient).sum((0, 1)), (output * upstream).sum((0, 1))))
    return float(torch.tensor([_error(found, wanted) for found, wanted in pairs]).max())  # torch's max keeps a NaN.


def _plain_results(exact: list[torch.Tensor], upstream: torch.Tensor, scale: float, causal: bool) -> list[torch.Tensor]:
    inputs = [tensor.clone().requires_grad_() for tensor in exact]
    rows = zip(*(tensor.transpose(0, 1).split(_TRIAL_LENGTHS, 1) for tensor in inputs), strict=True)
    outputs = [
        F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=True)
        for query, key, value in rows
    ]
    output = torch.cat(outputs, 1).transpose(0, 1)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]


def _error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())
