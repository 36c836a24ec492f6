"""Metrics over a whole split. Each row counts once, on any number of ranks."""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice

import torch

from sennit.batch import Batch
from sennit.data.loading.causes import grouped_by_cause
from sennit.data.loading.ledger import Ledger, Skipped
from sennit.data.loading.prefetcher import Position, Prefetcher, Step
from sennit.errors import SennitError, announce, plural
from sennit.memory import is_out_of_memory
from sennit.metrics.base import MeanLoss, Measurement
from sennit.metrics.rows import EvaluationRow
from sennit.metrics.spool import Spool
from sennit.progress import Progress
from sennit.ranks import Ranks
from sennit.tasks.answer_scoring import Answer
from sennit.tasks.base import Task
from sennit.tasks.sets import Tasks
from sennit.training.engine import Engine
from sennit.training.generation import generate_answers

_BYTES_GATHERED_AT_ONCE = 1 << 23


@dataclass
class Evaluation:
    """What a model made of one split."""

    measurements: dict[str, Measurement]
    rows: list[EvaluationRow]
    """They are in the split's order."""
    skipped: list[Skipped]
    answers: list[Answer] = field(default_factory=list)
    """What the model wrote, if a metric scores that."""
    sets: dict[str, "Evaluation"] = field(default_factory=dict)
    """Of a model with several data sets, the part of each that has this split."""

    @classmethod
    def of_sets(cls, tasks: Tasks, sets: Mapping[str, "Evaluation"]) -> "Evaluation":
        measurements = tasks.joined({name: part.measurements for name, part in sets.items()})
        rows = [row for part in sets.values() for row in part.rows]
        return cls(measurements, rows, [row for part in sets.values() for row in part.skipped], sets=dict(sets))

    @property
    def parts(self) -> dict[str, "Evaluation"]:
        """Gives `sets`, or this evaluation under the empty name."""
        return self.sets or {"": self}

    @property
    def group_count(self) -> int:
        """How many groups its rows form. A row whose group is not known counts as one."""
        return sum(
            len({(row.cluster, row.id if row.cluster is None else 0) for row in part.rows})
            for part in self.parts.values()
        )

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The value of each metric that the split defines."""
        return {name: found.value for name, found in self.measurements.items() if found.value is not None}

    @cached_property
    def intervals(self) -> dict[str, list[float]]:
        """The 95% interval of each metric that has one. A bootstrap is slow, so they are made when first asked for."""
        return {name: interval for name, found in self.measurements.items() if (interval := found.interval())}


@dataclass
class _Totals:
    """One rank's bad rows, and its sum and count of each loss term."""

    skipped: list[Skipped] = field(default_factory=list)
    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def with_fillers(step: Step, prefetcher: Prefetcher) -> tuple[list[Batch], list[float]]:
    """Returns as many micro-batches as any other rank has, and their weights."""
    missing = step.slots - len(step.batches)
    return step.batches + [prefetcher.filler for _ in range(missing)], [1.0] * len(step.batches) + [0.0] * missing


def evaluate(
    engine: Engine, task: Task, prefetcher: Prefetcher, ledger: Ledger, micro_batch_size: int | None
) -> Evaluation:
    """Measures the model on a whole split. All ranks must call it."""
    for finding in task.review_columns(prefetcher.samples.sources):
        announce(finding)
    rows, parts = _run_model(engine, task, prefetcher, micro_batch_size)
    skipped = sorted((bad for part in parts for bad in part.skipped), key=lambda bad: bad.id)
    ledger.add(skipped)
    ledger.enforce()
    if not rows:
        raise SennitError.of(grouped_by_cause(bad.finding for bad in skipped))
    measurements, answers = _measure(task, rows, _mean_losses(parts)), []
    if scoring := task.answer_scoring:
        answers = generate_answers(engine, task, prefetcher, scoring.questions(prefetcher.samples), micro_batch_size)
        measurements |= scoring.measurements(answers)
    return Evaluation(measurements, rows, skipped, answers)


def require_fitting_metrics(
    engine: Engine, task: Task, prefetcher: Prefetcher, micro_batch_size: int | None
) -> dict[str, Measurement]:
    """Tries the metrics on a split's first step, which refuses one that does not fit. All ranks must call it."""
    rows, parts = _run_model(engine, task, prefetcher, micro_batch_size, most_steps=1)
    if rows:
        with suppress(ValueError):  # Libraries raise it for too few rows or classes, which the whole split may have.
            return _measure(task, rows, _mean_losses(parts))
    return {}


def seconds_per_row(engine: Engine, task: Task, prefetcher: Prefetcher, micro_batch_size: int | None) -> float:
    """Times a split's first steps, to tell how long all of it will take. All ranks must call it."""
    started = time.monotonic()
    rows, _ = _run_model(engine, task, prefetcher, micro_batch_size, most_steps=2)
    return (time.monotonic() - started) / max(1, len(rows))


def metric_names(engine: Engine, task: Task, batches: list[Batch]) -> list[str]:
    """Returns the names of what is measured on some batches, including the metrics that so few rows do not define."""
    rows: list[EvaluationRow] = []
    sums: dict[str, torch.Tensor] = {}
    for batch in batches:
        with torch.no_grad():
            batch_rows, batch_sums = _evaluate_batch(engine, task, batch)
        rows += batch_rows
        sums |= batch_sums
    return list(_measure(task, rows, dict.fromkeys(sums, 0.0)))


def _measure(task: Task, rows: list[EvaluationRow], losses: Mapping[str, float]) -> dict[str, Measurement]:
    measured = {"loss": Measurement(MeanLoss(), rows, task.total(losses))}
    if len(losses) > 1:
        measured |= {f"{term}_loss": Measurement(MeanLoss(), rows, value) for term, value in losses.items()}
    return measured | task.measurements(rows, losses)


def _mean_losses(parts: list[_Totals]) -> dict[str, float]:
    losses = {}
    for term in dict.fromkeys(term for part in parts for term in part.sums):
        losses[term] = sum(part.sums[term] for part in parts) / (sum(part.counts[term] for part in parts) or 1)
    return losses


def _run_model(
    engine: Engine, task: Task, prefetcher: Prefetcher, micro_batch_size: int | None, most_steps: int | None = None
) -> tuple[list[EvaluationRow], list[_Totals]]:
    """Returns the rows of all ranks in order, and each rank's totals. Micro-batches shrink if memory runs out."""
    while True:
        try:
            spool = Spool()
            rows, totals = _rank_part(engine, task, prefetcher, micro_batch_size, most_steps, spool)
            break
        except (RuntimeError, MemoryError) as error:
            size = micro_batch_size or prefetcher.batching.batch_size or 64
            if not is_out_of_memory(error) or size == 1 or engine.is_sharded:
                raise
        engine.compute.release_memory()
        micro_batch_size = size // 2
    parts = engine.ranks.gather(totals)
    rows += _rows_of_other_ranks(engine.ranks, rows, spool)
    rows.sort(key=lambda row: row.id)
    return rows, parts


def _rank_part(
    engine: Engine,
    task: Task,
    prefetcher: Prefetcher,
    micro_batch_size: int | None,
    most_steps: int | None,
    spool: Spool,
) -> tuple[list[EvaluationRow], _Totals]:
    rows: list[EvaluationRow] = []
    totals = _Totals()
    with (
        engine.evaluating(),
        Progress("Evaluating", prefetcher.samples.count) as progress,
        closing(prefetcher.steps(Position(), 1, micro_batch_size)) as steps,
    ):
        for step in islice(steps, most_steps):
            totals.skipped += step.skipped
            batches = with_fillers(step, prefetcher) if engine.is_sharded else (step.batches, [1.0] * len(step.batches))
            for batch, weight in zip(*batches, strict=True):
                batch_rows, sums = _evaluate_batch(engine, task, batch)
                if not weight:
                    continue
                for row in batch_rows:
                    row.move_to(spool)
                rows += batch_rows
                counts = task.counts(batch)
                for term, value in sums.items():
                    totals.sums[term] += float(value.sum())
                    totals.counts[term] += counts[term]
            progress.advance(step.size)
    return rows, totals


def _evaluate_batch(engine: Engine, task: Task, batch: Batch) -> tuple[list[EvaluationRow], dict[str, torch.Tensor]]:
    rows, sums = task.evaluation_step(engine, batch)
    fix = "return one sennit.EvaluationRow for each sample of the batch, or from `judge` one dict."
    if len(rows) != len(batch.samples):
        message = f"the task's evaluation gave {plural(len(rows), 'row')} for {plural(len(batch.samples), 'sample')}."
        raise SennitError("model-failed", message, fix)
    for row, sample_id in zip(rows, batch.ids, strict=True):
        if not isinstance(row, EvaluationRow):
            raise SennitError("model-failed", f"the task's evaluation gave a {type(row).__name__} as a row.", fix)
        row.id = sample_id
    return rows, sums


def _rows_of_other_ranks(ranks: Ranks, rows: list[EvaluationRow], spool: Spool) -> list[EvaluationRow]:
    """Spooled arrays travel with their rows, so the rows go in rounds, and each round into this rank's spool."""
    if ranks.size == 1:
        return []
    (spooled_bytes,) = ranks.add([spool.size])
    rounds = int(spooled_bytes // _BYTES_GATHERED_AT_ONCE) + 1
    received = []
    for first in range(rounds):
        parts = ranks.gather(rows[first::rounds])
        del parts[ranks.rank]
        for row in chain.from_iterable(parts):
            row.move_to(spool)
            received.append(row)
    return received
