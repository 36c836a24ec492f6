"""Metrics over a whole split. Each row counts once, on any number of ranks."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from sennit.data.feed import Feed, Position, Step
from sennit.data.ledger import Ledger, Skipped
from sennit.errors import SennitError, grouped
from sennit.progress import Progress
from sennit.tasks.base import Row, Task
from sennit.training.devices import is_out_of_memory
from sennit.training.engine import Engine


@dataclass
class Evaluation:
    metrics: dict[str, float]
    rows: list[Row]
    """In the split's order, each with its sample's `id`."""
    skipped: list[Skipped]


def with_fillers(step: Step, feed: Feed) -> tuple[list[Any], list[float]]:
    """As many micro-batches as any other rank has, and their weights."""
    missing = step.slots - len(step.batches)
    return step.batches + [feed.filler for _ in range(missing)], [1.0] * len(step.batches) + [0.0] * missing


def evaluate(engine: Engine, task: Task, feed: Feed, ledger: Ledger, micro_batch_size: int | None) -> Evaluation:
    while True:
        try:
            parts = engine.ranks.gather(_own_part(engine, task, feed, micro_batch_size))
            break
        except (RuntimeError, MemoryError) as error:
            size = micro_batch_size or feed.batching.batch_size or 64
            if not is_out_of_memory(error) or size == 1 or engine.is_sharded:
                raise
        engine.compute.release_memory()
        micro_batch_size = size // 2
    rows = sorted((row for part in parts for row in part[0]), key=lambda row: row["id"])
    skipped = sorted((each for part in parts for each in part[1]), key=lambda each: each.id)
    ledger.add(skipped)
    ledger.enforce()
    if not rows:
        raise SennitError.of(grouped(each.finding for each in skipped))
    sums, counts = (
        {term: sum(part[at][term] for part in parts) for each in parts for term in each[at]} for at in (2, 3)
    )
    losses = {term: sums[term] / (counts[term] or 1) for term in sums}
    terms = {f"{term}_loss": value for term, value in losses.items()} if len(losses) > 1 else {}
    return Evaluation({"loss": task.total(losses), **terms, **task.metrics(rows, losses)}, rows, skipped)


def _own_part(engine: Engine, task: Task, feed: Feed, micro_batch_size: int | None) -> tuple[Any, ...]:
    rows: list[Row] = []
    skipped: list[Skipped] = []
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    total = None if feed.samples.stream else len(feed.samples)
    with engine.evaluating(), Progress("Evaluating", total) as progress:
        for step in feed.steps(Position(), 1, micro_batch_size):
            skipped += step.skipped
            batches = with_fillers(step, feed) if engine.is_sharded else (step.batches, [1.0] * len(step.batches))
            for batch, weight in zip(*batches, strict=True):
                output = engine(batch)
                if weight:
                    rows += [row | {"id": at} for row, at in zip(task.judge(output, batch), batch.ids, strict=True)]
                    own = task.counts(batch)
                    for term, value in task.losses(output, batch).items():
                        sums[term] += float(value.sum())
                        counts[term] += own[term]
            progress.advance(step.size)
    return rows, skipped, sums, counts
