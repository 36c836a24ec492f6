"""The tasks of several data sets, as the one task of their model."""

from collections.abc import Mapping
from typing import Any

from sennit.metrics.base import MeanLoss, Measurement, Metric
from sennit.tasks.base import Task

SCORE = "score"


class MeanScore(Metric):
    """The mean over the sets of the metric that each would be monitored by."""

    bounds = (0, 1)
    interval = None


class Tasks(Task):
    """Holds each set's task. Its fields are the inputs of all sets, and its metrics are named `set/metric`."""

    monitor = SCORE

    def __init__(self, tasks: Mapping[str, Task], weights: Mapping[str, float] | None = None) -> None:
        """`weights` are on the sets' losses."""
        inputs: dict[str, Any] = {}
        for task in tasks.values():
            inputs = {name: field for name, field in task.fields.items() if not field.is_target} | inputs
        super().__init__(Task.Settings(type="sets"), inputs)
        self.tasks, self.weights = dict(tasks), dict(weights or dict.fromkeys(tasks, 1.0))
        self.uses_dropout = all(task.uses_dropout for task in tasks.values())

    @property
    def decided_on_val(self) -> list[str]:
        return [f"{name}/{key}" for name, task in self.tasks.items() for key in task.decided_on_val]

    @property
    def decisions(self) -> dict[str, Mapping[str, Any]]:  # type: ignore[override]
        """Gives those of each set that has any."""
        return {name: task.decisions for name, task in self.tasks.items() if task.decisions}

    def joined(self, by_set: Mapping[str, Mapping[str, Measurement]]) -> dict[str, Measurement]:
        """Returns the measurements of some sets together, after two that sum them up.

        `loss` is the weighted mean of their losses. `score` exists where each set's main metric goes from 0 to 1.
        """
        total = sum(self.weights[name] * (measured["loss"].value or 0) for name, measured in by_set.items())
        joined = {"loss": Measurement(MeanLoss(), [], total / sum(self.weights[name] for name in by_set))}
        mains = [measured.get(self.tasks[name].monitor) for name, measured in by_set.items()]
        scores = [main.value if main and is_score(main.metric) else None for main in mains]
        if None not in scores:
            joined[SCORE] = Measurement(MeanScore(), [], sum(filter(None, scores)) / len(scores))
        for name, measured in by_set.items():
            joined |= {f"{name}/{metric}": found for metric, found in measured.items()}
        return joined


def is_score(metric: Metric) -> bool:
    """Says whether a metric can be averaged with those of other sets."""
    return metric.higher_is_better and metric.bounds == (0, 1)
