"""The errors of predicted quantities, and how their intervals do."""

import math
from collections.abc import Sequence

import numpy as np

from sennit.metrics import intervals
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

    def of_arrays(self, predictions: np.ndarray, targets: np.ndarray) -> float | None:
        raise NotImplementedError

    def compute(self, rows: Rows) -> float | None:
        return self.of_arrays(*_arrays(rows))

    def interval_of(self, value: float, rows: Rows) -> intervals.Interval | None:
        """Resamples the arrays, which is many times faster than to read the rows for each resample."""
        predictions, targets = _arrays(rows)

        def statistic(drawn: Sequence[int]) -> float | None:
            chosen = np.array(drawn)
            return self.of_arrays(predictions[chosen], targets[chosen])

        return intervals.bootstrap(statistic, range(len(rows)))


def _arrays(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    predictions = np.array([row.prediction for row in rows], np.float64)
    return predictions, np.array([row.target for row in rows], np.float64).reshape(predictions.shape)


class MeanAbsoluteError(_OfErrors):
    """Measures the mean distance between the prediction and the target."""

    def of_arrays(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return float(np.abs(predictions - targets).mean())


class RootMeanSquaredError(_OfErrors):
    """Measures the root of the mean squared distance between the prediction and the target."""

    def of_arrays(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return math.sqrt(np.square(predictions - targets).mean())


class R2(_OfErrors):
    """Measures the share of the targets' variance that the predictions account for."""

    higher_is_better = True
    bounds = (-math.inf, 1)

    def of_arrays(self, predictions: np.ndarray, targets: np.ndarray) -> float | None:
        return 1 - float(np.square(predictions - targets).mean() / targets.var()) if np.ptp(targets) else None


class Spearman(_OfErrors):
    """Measures the correlation of the predictions' ranks with the targets'."""

    higher_is_better = True
    bounds = (-1, 1)

    def of_arrays(self, predictions: np.ndarray, targets: np.ndarray) -> float | None:
        is_defined = np.ptp(predictions) and np.ptp(targets)
        return float(np.corrcoef(_ranks(predictions), _ranks(targets))[0, 1]) if is_defined else None


def _ranks(values: np.ndarray) -> np.ndarray:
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
