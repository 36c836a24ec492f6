"""The processes of one run, and the few things that they say to each other. Alone, each call returns at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sennit.errors import SennitError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the others. Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None
    """A gloo group for small values on the host, so that agreeing on them never waits for a GPU."""
    patient_group: "dist.ProcessGroup | None" = None
    """The same with no useful timeout, for waiting while one rank indexes files or writes a model."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def add(self, values: Sequence[float]) -> list[float]:
        """Returns the sum of each value over the ranks."""
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.group)
        return totals.tolist()

    def gather(self, value: T, patient: bool = False) -> list[T]:
        """Returns every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.patient_group if patient else self.group)
        return values

    def concatenate(self, rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """Joins every rank's rows, in rank order, without leaving their device. `counts` says how many each has."""
        if self.size == 1:
            return rows
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def together(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, however long it takes. If it fails on one, it fails on all with that message."""
        outcome: Any
        try:
            outcome = work()
        except SennitError as error:
            outcome = error
        outcomes = self.gather(outcome, patient=True)
        for result in (outcome, *outcomes):
            if isinstance(result, SennitError):
                result.is_shared = True
                raise result
        return outcomes

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank, and gives all ranks its result or its error."""
        return self.together(lambda: work() if self.is_first else None)[0]  # type: ignore[return-value]


ALONE = Ranks()
