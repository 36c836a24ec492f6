"""Metrics of preference pairs. An answer's reward is beta times the log of how much likelier tuning has made it."""

import numpy as np

from sennit.metrics.base import IntervalKind, Metric, Rows


class _MeanOfRewards(Metric):
    needs = ("rewards",)
    interval: IntervalKind = "bootstrap"

    def of_pairs(self, chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def compute(self, rows: Rows) -> float:
        return float(self.of_pairs(*np.array([row.rewards for row in rows]).T).mean())


class RewardAccuracy(_MeanOfRewards):
    """Measures the share of pairs whose chosen answer has the higher reward. A tie is a miss."""

    bounds = (0, 1)
    interval = "wilson"

    def of_pairs(self, chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
        return chosen > rejected


class RewardMargin(_MeanOfRewards):
    """Measures by how much the chosen answer's reward exceeds the rejected one's."""

    def of_pairs(self, chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
        return chosen - rejected


class ChosenReward(_MeanOfRewards):
    """Measures the reward of the chosen answers, which is negative if they have become less likely."""

    def of_pairs(self, chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
        return chosen


class RejectedReward(_MeanOfRewards):
    """Measures the reward of the rejected answers."""

    higher_is_better = False

    def of_pairs(self, chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
        return rejected
