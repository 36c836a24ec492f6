"""The base of metrics, and a metric's value on one split."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np

from sennit import registry
from sennit.config.settings import ComponentSettings
from sennit.errors import ConfigError, first_line, listing, quote
from sennit.metrics import intervals
from sennit.metrics.rows import EvaluationRow

Rows = Sequence[EvaluationRow]
IntervalKind = Literal["wilson", "hanley-mcneil", "bootstrap"] | None
_INTERVALS = ("wilson", "hanley-mcneil", "bootstrap", None)


class Metric:
    """Turns the rows of a whole split into a number. A subclass gives `compute`."""

    kind: ClassVar[str] = "metric"

    class Settings(ComponentSettings):
        name: str | None = None
        """The name that it is reported under. Its type unless stated."""

    higher_is_better: bool = True
    """Which way the best model lies, when this is `trainer.monitor`."""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """The least and the greatest value. An interval ends there."""
    interval: IntervalKind = None
    """How the 95% interval is made. `wilson` is for a share of `count(rows)`, and `bootstrap` suits any metric."""
    needs: tuple[str, ...] = ()
    """The fields of a row that it reads. A task that does not fill them is refused."""
    of_generated_text: bool = False
    """Whether it scores what a language model writes: `prediction` is then that text, and `target` the references."""
    of_tool_calls: bool = False
    """Whether it scores the calls that a model makes: `prediction` is then those, and `target` each reference's."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or self.Settings()

    @property
    def needs_generation(self) -> bool:
        return self.of_generated_text or self.of_tool_calls

    def compute(self, rows: Rows) -> float | None:
        """Returns the value, or None where these rows cannot define it."""
        raise NotImplementedError

    def misfit(self, row: EvaluationRow) -> str | None:
        """Returns what the metric needs and rows like this one lack, or None if it fits them."""
        missing = [f"`{name}`" for name in self.needs if getattr(row, name, None) is None]
        return f"rows with {' and '.join(missing)}" if missing else None

    def count(self, rows: Rows) -> int:
        """Returns the number of trials that the value is a share of."""
        return len(rows)

    def value(self, rows: Rows) -> float | None:
        """Returns `compute` as a plain float. NaN or a division by zero means that the rows do not define it."""
        try:
            value = self.compute(rows)
        except ZeroDivisionError:
            return None
        return None if value is None or math.isnan(value) else float(value)

    def interval_of(self, value: float, rows: Rows) -> intervals.Interval | None:
        """Returns the 95% interval in the way that `interval` names."""
        if self.interval == "wilson":
            return intervals.wilson(value, self.count(rows))
        if self.interval == "bootstrap":
            return intervals.bootstrap(self.value, rows)
        if self.interval == "hanley-mcneil" and is_binary(rows[0]):
            positives = sum(int(row.target == 1) for row in rows)
            return intervals.hanley_mcneil(value, positives, len(rows) - positives)
        return None


class MeanLoss(Metric):
    """Stands for a loss, whose value comes from the task's sums and counts and not from its rows."""

    higher_is_better = False


class MeanOverTargets(Metric):
    """Averages a metric over the targets of a task that has several."""

    def __init__(self, metric: Metric, targets: Sequence[str]) -> None:
        super().__init__(metric.settings)
        self.metric, self.targets = metric, targets
        self.higher_is_better, self.bounds, self.interval = metric.higher_is_better, metric.bounds, metric.interval

    def compute(self, rows: Rows) -> float | None:
        total = 0.0
        for target in self.targets:
            value = self.metric.value(parts) if (parts := _parts(rows, target)) else None
            if value is None:
                return None
            total += value
        return total / len(self.targets)


def _parts(rows: Rows, target: str) -> Rows:
    """A row may lack some of its targets."""
    return [row.part(target) for row in rows if row.parts is None or target in row.parts]


@dataclass(frozen=True)
class Measurement:
    """Holds a metric's value, with the rows that it came from. The value is None where they do not define it."""

    metric: Metric
    rows: Rows
    value: float | None

    @classmethod
    def of(cls, name: str, metric: Metric, rows: Rows) -> Self:
        """Computes the metric, or refuses one that does not fit the rows."""
        if lacking := metric.misfit(rows[0]):
            raise _unfit(name, f"it needs {lacking}", rows[0])
        try:
            return cls(metric, rows, metric.value(rows))
        except TypeError as error:
            raise _unfit(name, f"it raised TypeError: {first_line(error)}", rows[0]) from error

    def interval(self) -> list[float] | None:
        """Returns the 95% interval, within the metric's bounds. It allows for groups of rows."""
        if self.value is None or not math.isfinite(self.value):
            return None
        interval = self.metric.interval_of(self.value, self.rows)
        if interval is not None and all(row.cluster is not None for row in self.rows):
            interval = self._over_groups(self.value, interval)
        if interval is None:
            return None
        least, greatest = self.metric.bounds
        return [float(max(least, interval[0])), float(min(greatest, interval[1]))]

    def _over_groups(self, value: float, plain: intervals.Interval) -> intervals.Interval | None:
        metric, groups = self.metric, np.array([row.cluster for row in self.rows])
        if len(np.unique(groups)) < 2:
            return None

        def statistic(kept: np.ndarray) -> float | None:
            with suppress(NotImplementedError, ValueError):  # Libraries raise the second for too few classes.
                return metric.value([self.rows[at] for at in kept.tolist()])
            return None

        trials = metric.count(self.rows) if metric.interval == "wilson" else 0
        factor = intervals.widening(groups, statistic, plain, trials)
        if trials:
            return intervals.wilson(value, trials / factor**2)
        return plain if factor == 1 else (value - factor * (value - plain[0]), value + factor * (plain[1] - value))


def build_metric(settings: Metric.Settings) -> Metric:
    """Returns the registered metric that the settings name."""
    metric: Metric = registry.lookup("metric", settings.type)(settings)
    if metric.interval not in _INTERVALS:
        message = f"the metric {settings.type} has the interval {quote(metric.interval)}."
        raise ConfigError("config-value", message, 'set it to "wilson", "hanley-mcneil", "bootstrap" or None.')
    return metric


def is_binary(row: EvaluationRow) -> bool:
    """Returns whether the row's target is one of two classes."""
    return row.target is not None and np.ndim(row.target) == 0 and np.size(row.output) <= 2


def _unfit(name: str, reason: str, row: EvaluationRow) -> ConfigError:
    message = f"the metric {quote(name)} does not fit this task: {reason}. Its rows have {listing(row.filled(), 20)}."
    return ConfigError("metric-unfit", message, "remove it from task.metrics, or choose a task that it fits.")
