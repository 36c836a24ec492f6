"""The loss at each labelled token, made a chunk of tokens at a time, so that the logits of a batch never exist.

For 4,096 tokens of Qwen2.5 those are 2.5 GB in fp32, and a backward pass holds three such tensors. A frozen head costs
no more arithmetic in chunks. One that trains is computed again in the backward pass, which adds a third to its cost.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

MOST_LOGITS_AT_ONCE = 1 << 26
"""Up to this many, which are 268 MB in fp32, a batch is scored whole."""
CHUNK = 1 << 25
"""In logits."""


class TokenScores(NamedTuple):
    """Both are [labelled tokens], in row order."""

    losses: torch.Tensor
    """The cross-entropy in fp32, which is minus the label's log-probability."""
    hits: torch.Tensor | None
    """Whether the label is the likeliest token. None in a training step."""


class DeferredLogits(NamedTuple):
    """States, and what would turn them into logits."""

    states: torch.Tensor
    """[tokens, width]"""
    layer: nn.Module
    vocab_size: int
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None
    """What a model does to each token's logits after that layer, such as capping them."""

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        logits = self.layer(states)
        return self.finish(logits) if self.finish else logits


def is_large(tokens: int, vocab_size: int) -> bool:
    return tokens * vocab_size > MOST_LOGITS_AT_ONCE


def scores_of_logits(logits: torch.Tensor, targets: torch.Tensor, with_hits: bool) -> TokenScores:
    hits = logits.argmax(1) == targets if with_hits else None
    return TokenScores(F.cross_entropy(logits.float(), targets, reduction="none"), hits)


def scores_in_chunks(deferred: DeferredLogits, targets: torch.Tensor, with_hits: bool) -> TokenScores:
    """Gives the values and gradients that `scores_of_logits` would."""
    states, device = deferred.states, deferred.states.device.type

    def score(chunk: torch.Tensor, chunk_targets: torch.Tensor) -> TokenScores:
        return scores_of_logits(deferred.logits(chunk), chunk_targets, with_hits)

    if not is_large(len(states), deferred.vocab_size):
        return score(states, targets)
    layer_trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in deferred.layer.parameters())
    # Each chunk reads and adds to the whole gradient of a layer that trains, so there it is worth a quarter of that.
    size = max(1, CHUNK // deferred.vocab_size, states.shape[1] // 4 if layer_trains else 0)
    chunks = list(zip(states.split(size), targets.split(size), strict=True))
    is_autocast = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_autocast else states.dtype
    if not (layer_trains or (torch.is_grad_enabled() and states.requires_grad)):
        parts = [score(*chunk) for chunk in chunks]
    elif layer_trains or dtype == torch.float16:  # Gradients in fp16 need the loss scale, which comes later.
        # With autocast's cached copy of the weight, the chunks' gradients would be added up in half precision.
        with torch.autocast(device, dtype, cache_enabled=False) if is_autocast else nullcontext():
            parts = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks]
    else:
        parts = [_with_gradient_at_once(score, *chunk) for chunk in chunks]
    hits = [part.hits for part in parts if part.hits is not None]
    return TokenScores(torch.cat([part.losses for part in parts]), torch.cat(hits) if hits else None)


def _with_gradient_at_once(
    score: Callable[[torch.Tensor, torch.Tensor], TokenScores], states: torch.Tensor, targets: torch.Tensor
) -> TokenScores:
    """A token's loss depends on its own state alone, so that gradient can be taken while its logits are at hand."""
    detached = states.detach().requires_grad_()
    losses, hits = score(detached, targets)
    (gradient,) = torch.autograd.grad(losses.sum(), detached)
    linear = (states.float() * gradient).sum(1)
    return TokenScores(losses.detach() + (linear - linear.detach()), hits)
