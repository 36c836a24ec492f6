"""The errors of predicted quantities."""

import math

import numpy as np

from sennit.metrics.base import Metric, Rows
from sennit.metrics.rows import EvaluationRow


class _OfErrors(Metric):
    higher_is_better = False
    bounds = (0, math.inf)
    interval = "bootstrap"
    needs = ("prediction", "target")

    def misfit(self, row: EvaluationRow) -> str | None:
        if lacking := super().misfit(row):
            return lacking
        prediction, target = np.asarray(row.prediction), np.asarray(row.target)
        if prediction.dtype.kind != "f" or target.dtype.kind not in "fiu" or prediction.size != target.size:
            return "a float as `prediction` and a number as `target`, or arrays of them of one size"
        return None


def _errors(rows: Rows) -> np.ndarray:
    predictions = np.array([row.prediction for row in rows], np.float64)
    targets = np.array([row.target for row in rows], np.float64)
    return predictions.ravel() - targets.ravel()


class MeanAbsoluteError(_OfErrors):
    """Measures the mean distance between the prediction and the target."""

    def compute(self, rows: Rows) -> float:
        return float(np.abs(_errors(rows)).mean())


class RootMeanSquaredError(_OfErrors):
    """Measures the root of the mean squared distance between the prediction and the target."""

    def compute(self, rows: Rows) -> float:
        return math.sqrt(np.square(_errors(rows)).mean())
