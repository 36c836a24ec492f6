"""The errors of predicted quantities."""

import math

import numpy as np

from sennit.metrics.base import Metric, Rows
from sennit.metrics.rows import EvaluationRow


class _OfErrors(Metric):
    higher_is_better = False
    bounds: tuple[float, float] = (0, math.inf)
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


class R2(_OfErrors):
    """Measures the share of the targets' variance that the predictions account for."""

    higher_is_better = True
    bounds = (-math.inf, 1)

    def compute(self, rows: Rows) -> float | None:
        targets = np.array([row.target for row in rows], np.float64)
        return 1 - float(np.square(_errors(rows)).mean() / targets.var()) if np.ptp(targets) else None


class Spearman(_OfErrors):
    """Measures the correlation of the predictions' ranks with the targets'."""

    higher_is_better = True
    bounds = (-1, 1)

    def compute(self, rows: Rows) -> float | None:
        predictions, targets = _ranks([row.prediction for row in rows]), _ranks([row.target for row in rows])
        return float(np.corrcoef(predictions, targets)[0, 1]) if np.ptp(predictions) and np.ptp(targets) else None


def _ranks(values: list[float]) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, which, counts = np.unique(np.ravel(values), return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[which]


class Coverage(Metric):
    """Measures the share of targets that lie within their prediction interval."""

    bounds = (0, 1)
    interval = "wilson"
    needs = ("bounds", "target")

    def compute(self, rows: Rows) -> float:
        return sum(row.bounds[0] <= row.target <= row.bounds[1] for row in rows if row.bounds) / len(rows)


class IntervalWidth(Metric):
    """Measures the mean width of the prediction intervals."""

    higher_is_better = False
    needs = ("bounds",)

    def compute(self, rows: Rows) -> float:
        return sum(row.bounds[1] - row.bounds[0] for row in rows if row.bounds) / len(rows)
