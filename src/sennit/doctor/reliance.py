"""How much a model's score depends on each field, found by giving each row another row's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sennit.batch import Batch
from sennit.data.fields.base import Field, Item
from sennit.data.loading.ledger import Ledger
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.data.sampling.order import permuted
from sennit.errors import BadSample, ConfigError
from sennit.experiment.assembly import Experiment
from sennit.metrics import intervals
from sennit.training.engine import Engine
from sennit.training.evaluation import Evaluation, evaluate

Reliance = dict[str, dict[str, float]]
"""By field, the `drop` in the score, with the `low` and `high` end of its interval."""


class _Shuffled(Field):
    threadsafe = True

    def __init__(self, inner: Field, samples: Samples) -> None:
        super().__init__(prefix=inner.settings.prefix)
        self._wrapped, self.inner, self.name = inner, getattr(inner, "inner", inner), inner.name
        self._samples = samples.only(inner.name)

    def load_many(self, samples: Sequence[Sample]) -> list[Item | BadSample]:
        ids = permuted(np.array([sample.id for sample in samples]), len(self._samples), 1)
        loaded = self._samples.load(self._samples.pick(ids))
        items = {sample.id: item[self.name] for sample, item in zip(loaded.samples, loaded.items, strict=True)}
        return [items.get(at) or BadSample("media-missing", "its partner is a bad row.") for at in ids.tolist()]

    def collate(self, items: Sequence[Item]) -> Any:
        return self._wrapped.collate(items)

    def finish(self, batch: Batch) -> None:
        self._wrapped.finish(batch)


def can_measure_reliance(experiment: Experiment, split: str, whole: Evaluation) -> bool:
    has_index = experiment.samples(split).count is not None
    return has_index and whole.rows[0].score is not None and experiment.task.scores_rows_alone


def reliance(
    experiment: Experiment, engine: Engine, split: str, whole: Evaluation, micro_batch_size: int | None = None
) -> Reliance:
    """Returns by field the drop in the rows' mean score, with a 95% interval from the paired differences."""
    if not can_measure_reliance(experiment, split, whole):
        message = "--reliance needs a task that scores rows alone, such as `classify` or `vqa`, and data with an index."
        raise ConfigError("config-value", message, "leave it out.")
    before, drops = {row.id: row for row in whole.rows}, {}
    plain = experiment.samples(split).wrapped(experiment.through_frozen)
    for name in experiment.model.inputs:

        def wrap(field: Field, name: str = name) -> Field:
            field = experiment.through_frozen(field)
            return _Shuffled(field, plain) if field.name == name else field

        quiet = Ledger("100%", len(plain), is_quiet=True)
        after = evaluate(engine, experiment.task, experiment.prefetcher(split, wrap), quiet, micro_batch_size).rows
        pairs = [(before[row.id], row) for row in after if row.id in before]
        changes = np.array([(old.score or 0) - (new.score or 0) for old, new in pairs])
        groups = np.array([old.id if old.cluster is None else old.cluster for old, _ in pairs])
        low, high = intervals.of_mean(changes, groups) or (-1.0, 1.0)
        drops[name] = {"drop": float(changes.mean()), "low": low, "high": high}
    return drops
