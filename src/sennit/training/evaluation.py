"""Metrics over a whole split. Each row counts once, on any number of ranks."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from sennit.data.loading.causes import grouped_by_cause
from sennit.data.loading.ledger import Ledger, Skipped
from sennit.data.loading.prefetcher import Position, Prefetcher, Step
from sennit.errors import SennitError, announce
from sennit.progress import Progress
from sennit.ranks import Ranks
from sennit.tasks.base import Row, Task
from sennit.tasks.spool import Spool
from sennit.training.devices import is_out_of_memory
from sennit.training.engine import Engine

_BYTES_GATHERED_AT_ONCE = 1 << 23


@dataclass
class Evaluation:
    metrics: dict[str, float]
    rows: list[Row]
    """In the split's order, each with its sample's `id`."""
    skipped: list[Skipped]


@dataclass
class _Totals:
    """One rank's bad rows, and its sum and count of each loss term."""

    skipped: list[Skipped] = field(default_factory=list)
    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def with_fillers(step: Step, feed: Prefetcher) -> tuple[list[Any], list[float]]:
    """As many micro-batches as any other rank has, and their weights."""
    missing = step.slots - len(step.batches)
    return step.batches + [feed.filler for _ in range(missing)], [1.0] * len(step.batches) + [0.0] * missing


def evaluate(engine: Engine, task: Task, feed: Prefetcher, ledger: Ledger, micro_batch_size: int | None) -> Evaluation:
    for finding in task.review_columns(feed.samples.sources):
        announce(finding)
    while True:
        try:
            spool = Spool()
            rows, totals = _own_part(engine, task, feed, micro_batch_size, spool)
            break
        except (RuntimeError, MemoryError) as error:
            size = micro_batch_size or feed.batching.batch_size or 64
            if not is_out_of_memory(error) or size == 1 or engine.is_sharded:
                raise
        engine.compute.release_memory()
        micro_batch_size = size // 2
    parts = engine.ranks.gather(totals)
    skipped = sorted((bad for part in parts for bad in part.skipped), key=lambda bad: bad.id)
    ledger.add(skipped)
    ledger.enforce()
    rows += _rows_of_other_ranks(engine.ranks, task, rows, spool)
    if not rows:
        raise SennitError.of(grouped_by_cause(bad.finding for bad in skipped))
    rows.sort(key=lambda row: row["id"])
    losses = {}
    for term in dict.fromkeys(term for part in parts for term in part.sums):
        losses[term] = sum(part.sums[term] for part in parts) / (sum(part.counts[term] for part in parts) or 1)
    terms = {f"{term}_loss": value for term, value in losses.items()} if len(losses) > 1 else {}
    return Evaluation({"loss": task.total(losses), **terms, **task.metrics(rows, losses)}, rows, skipped)


def _own_part(
    engine: Engine, task: Task, feed: Prefetcher, micro_batch_size: int | None, spool: Spool
) -> tuple[list[Row], _Totals]:
    rows: list[Row] = []
    totals = _Totals()
    total = None if feed.samples.stream else len(feed.samples)
    with engine.evaluating(), Progress("Evaluating", total) as progress:
        for step in feed.steps(Position(), 1, micro_batch_size):
            totals.skipped += step.skipped
            batches = with_fillers(step, feed) if engine.is_sharded else (step.batches, [1.0] * len(step.batches))
            for batch, weight in zip(*batches, strict=True):
                output = engine(batch)
                if not weight:
                    continue
                for row, sample in zip(task.judge(output, batch), batch.ids, strict=True):
                    task.spool_row(row, spool)
                    rows.append(row | {"id": sample})
                counts = task.counts(batch)
                for term, value in task.losses(output, batch).items():
                    totals.sums[term] += float(value.sum())
                    totals.counts[term] += counts[term]
            progress.advance(step.size)
    return rows, totals


def _rows_of_other_ranks(ranks: Ranks, task: Task, rows: list[Row], spool: Spool) -> list[Row]:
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
            task.spool_row(row, spool)
            received.append(row)
    return received
