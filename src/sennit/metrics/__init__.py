"""Metrics, which turn the rows of an evaluation into numbers with intervals."""

from sennit.metrics.base import Measurement, Metric
from sennit.metrics.rows import EvaluationRow

__all__ = ["EvaluationRow", "Measurement", "Metric"]
