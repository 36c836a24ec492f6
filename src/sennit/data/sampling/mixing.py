"""The order of an epoch that mixes several sources by weight, or several classes evenly."""

from collections.abc import Sequence

import numpy as np

from sennit.data.sampling.order import Order
from sennit.hashing import number

_PERIOD = 10_000
"""The pattern in which sources take turns repeats after about this many draws."""


class WeightedOrder(Order):
    """Draws from sources in fixed shares, spread evenly. Each goes through all of its samples before it repeats one.

    It gives `id + size * passes`, where `passes` counts how often the sample's source has been gone through.
    """

    def __init__(self, orders: Sequence[Order], weights: Sequence[float]) -> None:
        super().__init__(sum(order.size for order in orders), orders[0].seed, orders[0].shuffle)
        self._orders = orders
        self._firsts = np.cumsum([0, *(order.size for order in orders)])
        self._quotas = [max(1, round(weight / sum(weights) * _PERIOD)) for weight in weights]
        turns = []
        for source, quota in enumerate(self._quotas):
            turns += [((draw + 0.5) / quota, source, draw) for draw in range(quota)]
        turns.sort()
        self._sources = np.array([source for _, source, _ in turns])
        self._draws = np.array([draw for _, _, draw in turns])

    def ids(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        periods, turns = np.divmod(positions + epoch * self.size, len(self._sources))
        ids = np.empty_like(positions)
        for source, order in enumerate(self._orders):
            passes, inner = np.divmod(periods * self._quotas[source] + self._draws[turns], order.size)
            is_from_source = self._sources[turns] == source
            for pass_number in np.unique(passes[is_from_source]).tolist():
                chosen = is_from_source & (passes == pass_number)
                ids[chosen] = self._firsts[source] + order.ids(pass_number, inner[chosen]) + pass_number * self.size
        return ids


class BalancedOrder(Order):
    """Draws equally often from each class. It gives `id + size * passes`, as a WeightedOrder does."""

    def __init__(self, classes: np.ndarray, seed: int, shuffle: bool) -> None:
        super().__init__(len(classes), seed, shuffle)
        self._by_class = np.argsort(classes, kind="stable")
        sizes = np.unique(classes, return_counts=True)[1].tolist()
        orders = [Order(size, number(seed, "class", at), shuffle) for at, size in enumerate(sizes)]
        self._mix = WeightedOrder(orders, [1.0] * len(orders))

    def ids(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        passes, places = np.divmod(self._mix.ids(epoch, positions), self.size)
        return self._by_class[places] + passes * self.size
