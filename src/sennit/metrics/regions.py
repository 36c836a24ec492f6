"""A metric over the masked regions of pictures."""

from sennit.metrics.base import Metric, Rows


class RegionSimilarity(Metric):
    """Measures the mean cosine between predicted and hidden features. A row's `score` is that over its `tokens`."""

    bounds = (-1, 1)
    interval = "bootstrap"
    needs = ("tokens",)

    def compute(self, rows: Rows) -> float:
        return sum((row.score or 0) * (row.tokens or 0) for row in rows) / sum(row.tokens or 0 for row in rows)
