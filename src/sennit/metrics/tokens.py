"""Metrics over the tokens that a language model had to predict."""

import math

from sennit.metrics.base import Metric, Rows

_LARGEST_LOSS = 80


def _tokens(rows: Rows) -> int:
    return sum(row.tokens or 0 for row in rows)


class TokenAccuracy(Metric):
    """Measures the share of tokens where the likeliest one was right."""

    bounds = (0, 1)
    interval = "wilson"
    needs = ("hits", "tokens")

    def count(self, rows: Rows) -> int:
        return _tokens(rows)

    def compute(self, rows: Rows) -> float | None:
        tokens = _tokens(rows)
        return sum(row.hits or 0 for row in rows) / tokens if tokens else None


class Perplexity(Metric):
    """Measures the exponential of the mean cross-entropy of a token."""

    higher_is_better = False
    bounds = (1, math.inf)
    needs = ("token_loss", "tokens")

    def compute(self, rows: Rows) -> float | None:
        tokens = _tokens(rows)
        if not tokens:
            return None
        loss = sum(row.token_loss or 0 for row in rows) / tokens
        return math.exp(min(loss, _LARGEST_LOSS))
