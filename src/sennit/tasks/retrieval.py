"""Recall over a whole split, a block of queries at a time."""

import numpy as np
import torch

_SCORES_AT_ONCE = 1 << 24


def distinct(keys: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each distinct key, and for each row which of those it is."""
    _, firsts, which = np.unique(np.array(keys, np.int64), return_index=True, return_inverse=True)
    return firsts, which


def rank_matches(queries: torch.Tensor, candidates: torch.Tensor, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each query, how many wrong candidates come before its first match, and which candidate comes first.

    `pairs` lists the matches as (query, candidate). A tie counts against the model, so a collapsed one scores nothing.
    """
    ranks, tops, size = [], [], max(1, _SCORES_AT_ONCE // len(candidates))
    for start in range(0, len(queries), size):
        scores = queries[start : start + size] @ candidates.T
        own = torch.from_numpy(pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < start + size)])
        is_match = torch.zeros(scores.shape, dtype=torch.bool)
        is_match[own[:, 0] - start, own[:, 1]] = True
        best = scores.masked_fill(~is_match, -torch.inf).amax(1, keepdim=True)
        ranks.append((~(scores < best) & ~is_match).sum(1))
        tops.append(scores.argmax(1))
    return torch.cat(ranks).numpy(), torch.cat(tops).numpy()
