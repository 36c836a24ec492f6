"""The base of tasks, which turn a model's outputs into losses, metrics and predictions.

A loss term is a sum and a count. Counts are added over all micro-batches and ranks before any forward pass, so the
gradient is that of one large batch however the step is cut up.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch

from sennit.batch import Batch, Head
from sennit.config.settings import ComponentSettings
from sennit.data.fields.base import Field
from sennit.data.sources.base import Source
from sennit.errors import ConfigError, Finding
from sennit.ranks import Ranks
from sennit.tasks.spool import Spool

F = TypeVar("F", bound=Field)
Row = dict[str, Any]
"""What evaluation keeps of one sample. `score`, from 0 to 1, says how right the model was."""


@dataclass(frozen=True)
class Baseline:
    """How a model did on one target, beside the best answer that takes no notice of the input."""

    target: str
    metric: str
    score: float
    majority_score: float
    majority: str
    only_prediction: str | None
    """What the model said, if it said the same for every row."""
    is_beaten: bool
    """Whether the model did better than the majority, by this metric or by another that suits the target."""
    fix: str = ""
    """Where the task knows a likelier cause than too little learning."""


@dataclass
class TrainStep:
    """This rank's part of one optimizer step. Iterate it, and call `backward` once for each micro-batch."""

    batches: Sequence[Batch]
    weights: Sequence[float]
    """1, or 0 for a filler that only keeps this rank in step with the others."""
    model: Callable[[Batch], Any]
    backward: Callable[[torch.Tensor], None]
    """Gradients are summed over micro-batches and ranks."""
    ranks: Ranks
    accumulating: Callable[[bool], AbstractContextManager[Any]]

    def __iter__(self) -> Iterator[tuple[Batch, float]]:
        for at, (batch, weight) in enumerate(zip(self.batches, self.weights, strict=True)):
            with self.accumulating(at < len(self.batches) - 1):
                yield batch, weight


class Task:
    """A subclass gives `losses`, and for metrics `judge`. It may replace `step` to do the training step its own way."""

    kind: ClassVar[str] = "task"
    Settings: ClassVar[Any] = ComponentSettings
    default_fields: ClassVar[Mapping[str, Any]] = {}
    """For a config that names none."""
    head = Head()
    """What the model must give."""
    monitor = "loss"
    """The metric that picks the best model."""
    weights: Mapping[str, float] = {}
    """Of the loss terms. 1 for those not listed."""

    def __init__(self, settings: Any, fields: Mapping[str, Field]) -> None:
        self.settings, self.fields = settings, fields

    def counts(self, batch: Batch) -> dict[str, float]:
        """What each loss term is to be divided by."""
        return {"loss": len(batch.samples)}

    def losses(self, output: Any, batch: Batch) -> dict[str, torch.Tensor]:
        """Each term's sum over the batch."""
        raise NotImplementedError

    def step(self, step: TrainStep) -> dict[str, torch.Tensor]:
        """Run forward and backward, and return this rank's share of each term."""
        counted = [self.counts(batch) for batch in step.batches]
        own = [
            sum(each[term] * weight for each, weight in zip(counted, step.weights, strict=True)) for term in counted[0]
        ]
        totals = dict(zip(counted[0], step.ranks.add(own), strict=True))
        shares: dict[str, Any] = dict.fromkeys(totals, 0)
        for batch, weight in step:
            sums = self.losses(step.model(batch), batch)
            terms = {term: sums[term].sum() * (weight / (total or 1)) for term, total in totals.items()}
            step.backward(self.total(terms))
            shares = {term: shares[term] + value.detach() for term, value in terms.items()}
        return shares

    def total(self, terms: Mapping[str, Any]) -> Any:
        return sum(value * self.weights.get(term, 1) for term, value in terms.items())

    def untrained_loss(self) -> float | None:
        """The loss of a model that guesses."""
        return None

    def judge(self, output: Any, batch: Batch) -> list[Row]:
        return [{} for _ in batch.samples]

    def metrics(self, rows: list[Row], losses: Mapping[str, float]) -> dict[str, float]:
        """From the rows of a whole split, and the mean of each loss term over it."""
        return {}

    def spool_row(self, row: Row, spool: Spool) -> None:
        """Move what is large in a row of `judge` to the spool, so that a split's rows fit in memory."""

    def majority_baselines(self, rows: list[Row], metrics: Mapping[str, float]) -> list[Baseline]:
        """From the rows and metrics of a whole split, for each target that has a majority to compare with."""
        return []

    def review_columns(self, sources: Sequence[Source]) -> list[Finding]:
        """The settings that name a column which the sources of a scored split lack."""
        return []

    @classmethod
    def stored_settings(cls, settings: Any, fields: Mapping[str, Field]) -> Any:
        """The settings of a run that is already trained, less those that never acted and would be refused."""
        return settings

    def predict(self, model: Any, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        """A JSON object for each row."""
        return [{"output": row} for row in model(batch).float().tolist()]

    def fields_of(self, kind: type[F], example: str, most: int | None = 1) -> dict[str, F]:
        found = {name: field for name, field in self.fields.items() if isinstance(field, kind)}
        if not found or len(found) > (most or len(found)):
            message = (
                f"the task {self.settings.type} needs {'one' if most else 'a'} {kind.__name__}, and has {len(found)}."
            )
            raise ConfigError("task-fields", message, f"give data.fields an entry such as `{example}`.")
        return found


def mean(rows: Sequence[Row], key: str) -> float:
    return sum(row[key] for row in rows) / len(rows)
