"""Which of two models is the better one on the validation split, and whether one is good enough."""

import math
from collections.abc import Mapping

from sennit.errors import ConfigError, listing, warn
from sennit.training.evaluation import Evaluation


def is_better(result: Evaluation, best: Mapping[str, float], monitor: str | None, usual: str) -> bool:
    """`monitor` is the metric that the config names, and `usual` is the task's."""
    return _merit(result.metrics, result, monitor, usual) > _merit(best, result, monitor, usual)


def reaches(result: Evaluation, goal: Mapping[str, float]) -> bool:
    """Tells whether each metric of `trainer.stop_at` is at least as good as it asks."""
    for name in goal.keys() - result.measurements.keys():
        message = f'trainer.stop_at has "{name}", which this task does not measure, so it never stops the run.'
        warn("setting-unused", message, f"choose one of {listing(result.metrics, 20)}, or set trainer.stop_at=null.")
    if not goal.keys() <= result.metrics.keys():
        return False
    signs = {name: 1 if result.measurements[name].metric.higher_is_better else -1 for name in goal}
    return all(signs[name] * (result.metrics[name] - value) >= 0 for name, value in goal.items())


def _merit(metrics: Mapping[str, float], result: Evaluation, monitor: str | None, usual: str) -> tuple[float, float]:
    """Returns a pair that is greater for a better model. The loss breaks ties, and `result` knows the direction."""
    name = monitor or (usual if usual in metrics else "loss")
    if name in result.measurements and name not in metrics:  # This model leaves it undefined.
        return -math.inf, -metrics["loss"]
    if name not in metrics:
        message = f'trainer.monitor is "{name}", which this task does not measure.'
        raise ConfigError("config-value", message, f"choose one of {listing(metrics, 20)}, or add to task.metrics.")
    if name not in result.measurements:  # Only the earlier model had it, so that one stays the best.
        return math.inf, 0
    sign = 1 if result.measurements[name].metric.higher_is_better else -1
    merit = (sign * metrics[name], -metrics["loss"])
    return merit if all(map(math.isfinite, merit)) else (-math.inf, -math.inf)
