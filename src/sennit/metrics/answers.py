"""Metrics of answers to questions."""

from sennit.data.fields.targets import vqa_scoring
from sennit.metrics.base import Metric, Rows
from sennit.metrics.rows import EvaluationRow


class VqaAccuracy(Metric):
    """Measures the mean of the rows' scores, which give an answer credit by how many people gave it."""

    bounds = (0, 1)
    interval = "wilson"
    needs = ("score",)
    of_generated_text = True

    def misfit(self, row: EvaluationRow) -> str | None:
        return super().misfit(row) if row.stopped is None else None

    def compute(self, rows: Rows) -> float:
        return sum(map(_score, rows)) / len(rows)


def _score(row: EvaluationRow) -> float:
    """The benchmark's script leaves a unanimous answer as it is, and would take a generated "Yes." for a miss."""
    if row.stopped is None:
        return row.score or 0
    return vqa_scoring.accuracy(row.prediction.lower().removesuffix("."), [answer.lower() for answer in row.target])
