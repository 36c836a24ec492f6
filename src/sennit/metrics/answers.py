"""Metrics of answers to questions."""

from sennit.metrics.base import Metric, Rows


class VqaAccuracy(Metric):
    """Measures the mean of the rows' scores, which give an answer credit by how many people gave it."""

    bounds = (0, 1)
    interval = "wilson"
    needs = ("score",)

    def compute(self, rows: Rows) -> float:
        return sum(row.score or 0 for row in rows) / len(rows)
