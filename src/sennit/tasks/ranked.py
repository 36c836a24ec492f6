"""The likeliest classes of a row, as a prediction lists them."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from sennit.batch import Batch
from sennit.errors import ConfigError, quote, warn

_MOST_LISTED = 100


@lru_cache(maxsize=64)
def as_values(names: tuple[str, ...]) -> Sequence[str | int]:
    """Returns the classes as numbers, if all of them are written as numbers."""
    are_numbers = all(re.fullmatch(r"0|-?[1-9]\d{0,14}", name) for name in names)
    return tuple(map(int, names)) if are_numbers else names


def confidence(probabilities: np.ndarray, decision: int | np.ndarray) -> float:
    """`decision` is a class, or a yes or no for each label."""
    if isinstance(decision, int):
        return float(probabilities[decision])
    return float(np.where(decision, probabilities, 1 - probabilities).min())


def checked_top_k(top_k: object) -> int | None:
    if top_k is None:
        return None
    if isinstance(top_k, bool) or not isinstance(top_k, int | np.integer) or top_k < 1:
        raise ConfigError("config-value", f"top_k is {quote(top_k)}.", "give a whole number from 1.")
    return int(top_k)


def warn_of_top_k(top_k: object, task: object, batch: Batch) -> None:
    """Says so at the first batch."""
    if top_k is not None and 0 in batch.ids:
        warn("setting-unused", f"top_k has no effect: the task {task} has no classes to rank.", "leave it out.")


def ranked(
    labels: Sequence[str | int], probabilities: np.ndarray, top_k: object, most: int = _MOST_LISTED
) -> dict[str, Any]:
    """Returns the `probabilities` of the `most` likeliest in the model's order, or those of the `top_k` and `top`."""
    order, count = np.argsort(-probabilities, kind="stable"), checked_top_k(top_k)
    listed = order[:count] if count else np.sort(order[:most])
    pairs = [(labels[number], float(probabilities[number])) for number in listed]
    result: dict[str, Any] = {"probabilities": {str(label): probability for label, probability in pairs}}
    if count:
        result["top"] = [{"label": label, "probability": probability} for label, probability in pairs]
    return result
