"""Recall over a whole split, a block of queries at a time."""

from typing import Annotated

import numpy as np
import pydantic
import torch

from sennit.metrics.base import Metric, Rows

_SCORES_AT_ONCE = 1 << 24


class RecallAtK(Metric):
    """Measures the share of queries that have a match among their first k candidates."""

    class Settings(Metric.Settings):
        k: Annotated[int, pydantic.Field(ge=1)] = 1
        """How many candidates count."""

    settings: Settings
    bounds = (0, 1)
    interval = "wilson"
    needs = ("rank",)

    def compute(self, rows: Rows) -> float:
        return sum(row.rank is not None and row.rank <= self.settings.k for row in rows) / len(rows)


def distinct(keys: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first row of each distinct key, and for each row which of those it is."""
    _, firsts, which = np.unique(np.array(keys, np.int64), return_index=True, return_inverse=True)
    return firsts, which


def rank_matches(queries: torch.Tensor, candidates: torch.Tensor, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns for each query how many wrong candidates precede its first match, and which candidate comes first.

    `pairs` lists the matches as (query, candidate). A tie counts against the model, so a collapsed one scores nothing.
    """
    size = max(1, min(len(queries), _SCORES_AT_ONCE // len(candidates)))
    # All arrays are made once. Small results between large blocks would keep the allocator from reusing the blocks.
    ranks, tops = np.empty((2, len(queries)), np.int64)
    score_buffer, mask_buffer = queries.new_empty(size, len(candidates)), np.empty((size, len(candidates)), bool)
    for start in range(0, len(queries), size):
        block = queries[start : start + size]
        end = start + len(block)
        scores = torch.mm(block, candidates.T, out=score_buffer[: len(block)]).numpy()
        query, candidate = (pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < end)] - [start, 0]).T
        best = np.full(len(block), -np.inf, scores.dtype)
        with np.errstate(invalid="ignore"):
            np.maximum.at(best, query, scores[query, candidate])
        is_harmless = np.less(scores, best[:, None], out=mask_buffer[: len(block)])
        is_harmless[query, candidate] = True
        ranks[start:end] = len(candidates) - is_harmless.sum(1)
        tops[start:end] = scores.argmax(1)
    return ranks, tops
