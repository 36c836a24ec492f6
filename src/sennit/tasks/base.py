"""The base of tasks, which turn a model's outputs into losses, evaluation rows and predictions.

A loss term is a sum and a count. Counts are added over all micro-batches and ranks before any forward pass, so the
gradient is that of one large batch however the step is cut up.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from pydantic import AfterValidator, BeforeValidator, PlainValidator

from sennit.batch import Batch
from sennit.config.settings import ComponentSettings, as_list, component, invalid
from sennit.data.fields.base import Field
from sennit.data.sources.base import Source
from sennit.ensemble.problem import TargetKind
from sennit.errors import ConfigError, Finding, SennitError, listing, quote
from sennit.metrics.base import Measurement, Metric, Rows, build_metric
from sennit.metrics.rows import EvaluationRow
from sennit.models import Network
from sennit.models.heads import HeadSpec
from sennit.ranks import Ranks
from sennit.tasks.answer_scoring import AnswerScoring

F = TypeVar("F", bound=Field)
Outputs = Mapping[str, Any]
"""What each head gave, by its name."""


class Forward(Protocol):
    """Runs the model on a batch, on its device and in its precision."""

    def __call__(self, batch: Batch) -> Any:
        """Returns each head's output by name."""

    def without_adapters(self) -> AbstractContextManager[None]:
        """Within this, LoRA adapters are off, so the pretrained model answers."""
        ...


@dataclass(frozen=True)
class Baseline:
    """Says how a model did on one target, beside the best answer that takes no notice of the input."""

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


class HeadTargets(NamedTuple):
    """Holds what one head should give for a batch, for models that are fitted without the task's loss."""

    kind: TargetKind
    values: torch.Tensor
    """[rows, outputs]"""
    known: torch.Tensor
    """[rows, outputs]: false where a row has no target."""
    class_weights: torch.Tensor | None = None
    """[outputs]: how much more each class, or each label's yes, counts than it would by its rows."""


@dataclass
class TrainStep:
    """Holds this rank's part of one optimizer step. Iterate it, and call `backward` once for each micro-batch."""

    batches: Sequence[Batch]
    """The micro-batches."""
    weights: Sequence[float]
    """1, or 0 for a filler that only keeps this rank in step with the others."""
    model: Forward
    backward: Callable[[torch.Tensor], None]
    """Gradients are summed over micro-batches and ranks."""
    ranks: Ranks
    """Adds and gathers values over the processes of the run."""
    accumulating: Callable[[bool], AbstractContextManager[Any]]
    """Holds back the exchange of gradients while more micro-batches follow. Iterating the step applies it."""

    def __iter__(self) -> Iterator[tuple[Batch, float]]:
        """Yields each micro-batch with its weight."""
        for at, (batch, weight) in enumerate(zip(self.batches, self.weights, strict=True)):
            with self.accumulating(at < len(self.batches) - 1):
                yield batch, weight


def _metric_name(settings: Metric.Settings) -> str:
    return str(settings.name or settings.type)


def _with_distinct_names(metrics: list[Metric.Settings]) -> list[Metric.Settings]:
    taken = {"loss", "step", "split"}  # A line of metrics.jsonl has these keys.
    for name in map(_metric_name, metrics):
        if name in taken:
            raise invalid(f"would report two values as {quote(name)}.", "give one as {type: ..., name: ANOTHER}.")
        taken.add(name)
    return metrics


MetricChoices = Annotated[
    list[Annotated[Any, PlainValidator(lambda value: component("metric", value))]],
    BeforeValidator(as_list),
    AfterValidator(_with_distinct_names),
]


class Task:
    """Turns a model's outputs into losses, evaluation rows and predictions.

    A subclass gives `heads` and `losses`, and to be scored `evaluation_rows` and `default_metrics`. It may
    replace `step` and `evaluation_step` to run the model in its own way.
    """

    kind: ClassVar[str] = "task"

    class Settings(ComponentSettings):
        metrics: MetricChoices = []
        """Registered Metrics to report beside the task's own, by name or as {type: ...}."""

    default_fields: ClassVar[Mapping[str, Any]] = {}
    """The fields of a config that names none."""
    field_types: ClassVar[Mapping[str, str]] = {}
    """Types of fields that stand for another under this task."""
    default_metrics: Sequence[str] | Mapping[str, Metric] = ()
    """What is always reported: the names of registered metrics, or metrics by name."""
    heads: Mapping[str, HeadSpec] = {}
    """The outputs that the model must give, by name."""
    monitor = "loss"
    """The metric that picks the best model."""
    main_metric = ""
    """The metric that `compare` and a search go by, if that is another."""
    weights: Mapping[str, float] = {}
    """The weights of the loss terms. It is 1 for those not listed."""
    scores_rows_alone = True
    """Whether a row's `score` depends on no other row."""
    needs_negatives = False
    """Whether the other samples of a step are what each sample is told apart from."""
    uses_dropout = True
    """False keeps the backbone in evaluation mode while it trains."""
    decisions: Mapping[str, Any] = {}
    """What `decide` returned. It is saved with the model."""

    def __init__(self, settings: Settings, fields: Mapping[str, Field]) -> None:
        self.settings, self.fields = settings, fields

    def counts(self, batch: Batch) -> dict[str, float]:
        """Returns what each loss term is to be divided by."""
        return {"loss": len(batch.samples)}

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns each term's sum over the batch."""
        raise NotImplementedError

    def step(self, step: TrainStep) -> dict[str, torch.Tensor]:
        """Runs forward and backward, and returns this rank's share of each term."""
        counted = [self.counts(batch) for batch in step.batches]
        rank_counts = dict.fromkeys(counted[0], 0.0)
        for counts, weight in zip(counted, step.weights, strict=True):
            for term in rank_counts:
                rank_counts[term] += counts[term] * weight
        totals = dict(zip(rank_counts, step.ranks.add(list(rank_counts.values())), strict=True))
        shares: dict[str, Any] = dict.fromkeys(totals, 0)
        for batch, weight in step:
            sums = self.losses(step.model(batch), batch)
            require_counted(self, sums, totals)
            terms = {term: sums[term].sum() * (weight / (total or 1)) for term, total in totals.items()}
            step.backward(self.total(terms))
            shares = {term: shares[term] + value.detach() for term, value in terms.items()}
        return shares

    def total(self, terms: Mapping[str, Any]) -> Any:
        """Returns the weighted sum of the terms, which are all tensors or all floats."""
        if not isinstance(terms, Mapping):
            message = f"{type(self).__name__}.step returned {type(terms).__name__}."
            raise SennitError("task-contract", message, 'return each term\'s share, as in {"loss": loss.detach()}.')
        return sum(value * self.weights.get(term, 1) for term, value in terms.items())

    def untrained_loss(self) -> float | None:
        """Returns the loss of a model that guesses."""
        return None

    def evaluation_step(self, model: Forward, batch: Batch) -> tuple[list[EvaluationRow], dict[str, torch.Tensor]]:
        """Runs the model without gradients, and returns a row for each sample and the sum of each loss term."""
        output = model(batch)
        return self.evaluation_rows(output, batch), self.losses(output, batch)

    def evaluation_rows(self, output: Outputs, batch: Batch) -> list[EvaluationRow]:
        """Returns a row for each sample, which metrics and the report read."""
        return [EvaluationRow() for _ in batch.samples]

    @cached_property
    def added_metrics(self) -> dict[str, Metric]:
        """Builds the metrics that `task.metrics` names."""
        return {_metric_name(settings): build_metric(settings) for settings in self.settings.metrics}

    @cached_property
    def answer_scoring(self) -> AnswerScoring | None:
        """Holds the metrics of generated answers, for a task whose `predict` gives a `response` and `stopped`."""
        return None

    def measurements(self, rows: Rows, losses: Mapping[str, float]) -> dict[str, Measurement]:
        """Measures the rows of a whole split. `losses` has the mean of each loss term over it."""
        if isinstance(self.default_metrics, Mapping):
            metrics = dict(self.default_metrics)
        else:
            metrics = {name: build_metric(component("metric", name)) for name in self.default_metrics}
        awaited = self.answer_scoring.measurements([]) if self.answer_scoring else {}  # They have no values yet.
        metrics |= {name: metric for name, metric in self.added_metrics.items() if name not in awaited}
        return {name: Measurement.of(name, metric, rows) for name, metric in metrics.items()} | awaited

    def head_targets(self, batch: Batch) -> dict[str, HeadTargets]:
        """Returns the targets by head. A task that has them can have an ensemble, and be audited."""
        return {}

    @property
    def decided_on_val(self) -> list[str]:
        """Names the settings that ask for something to be learned from val after training, such as a threshold."""
        return []

    def decide(self, rows: Rows) -> dict[str, Any]:
        """Returns what those settings ask for as JSON, from the best model's rows of val."""
        return {}

    def review_decisions(self) -> None:
        """Refuses the settings of a trained model that ask for other `decisions` than it has."""

    def may_measure(self, name: str) -> bool:
        """Says whether a metric that a few rows do not give could appear on a whole split."""
        return False

    def majority_baselines(self, rows: Rows, metrics: Mapping[str, float]) -> list[Baseline]:
        """Returns a baseline for each target that has a majority to compare with, from a whole split."""
        return []

    def chance_scores(self, rows: Rows) -> dict[str, float]:
        """Returns, by metric, what guessing would score on these rows. The report sets the model beside it."""
        loss = self.untrained_loss()
        return {} if loss is None else {"loss": loss}

    def review_columns(self, sources: Sequence[Source]) -> list[Finding]:
        """Returns a finding for each setting that names a column which the sources of a scored split lack."""
        return []

    @classmethod
    def stored_settings(cls, settings: Settings, fields: Mapping[str, Field]) -> Settings:
        """Returns the settings of a run that is already trained, less those that never acted and would be refused."""
        return settings

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        """Returns a JSON object for each row. Unless it is replaced, that holds each head's output."""
        columns = {name: output.float().tolist() for name, output in model(batch).items()}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    @property
    def prediction_keys(self) -> Sequence[str]:
        """Names the keys that `predict` may give. A column of the input that is kept beside them gets another name."""
        return list(self.heads)

    def fields_of(self, kind: type[F], example: str, most: int | None = 1) -> dict[str, F]:
        """Returns the fields of one class by name, and refuses a config with none or with too many."""
        found = {name: field for name, field in self.fields.items() if isinstance(field, kind)}
        if not found or len(found) > (most or len(found)):
            message = (
                f"the task {self.settings.type} needs {'one' if most else 'a'} {kind.__name__}, and has {len(found)}."
            )
            raise ConfigError("task-fields", message, f"give data.fields an entry such as `{example}`.")
        return found


def require_counted(task: Task, sums: object, counts: Mapping[str, float]) -> None:
    """Refuses loss terms other than those that `counts` names, since they could not be divided."""
    name = type(task).__name__
    if not isinstance(sums, Mapping):
        message = f"{name}.losses returned {type(sums).__name__}."
        raise SennitError("task-contract", message, 'return a dict of sums, as in {"loss": values.sum()}.')
    if sums.keys() != counts.keys():
        message = f"{name}.losses gives the terms {listing(sums)}, and {name}.counts {listing(counts)}."
        raise SennitError("task-contract", message, "return a count for each term from `counts(batch)`.")
