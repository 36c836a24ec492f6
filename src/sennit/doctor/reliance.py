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
from sennit.training.engine import Engine
from sennit.training.evaluation import Evaluation, evaluate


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


def reliance(experiment: Experiment, engine: Engine, split: str, whole: Evaluation) -> dict[str, dict[str, float]]:
    """Returns by field the drop in the rows' mean score, with a 95% interval from the paired differences."""
    if whole.rows[0].score is None or experiment.samples(split).count is None or not experiment.task.scores_rows_alone:
        message = "--reliance needs a task that scores rows alone, such as `classify` or `vqa`, and data with an index."
        raise ConfigError("config-value", message, "leave it out.")
    scores, drops = {row.id: row.score or 0 for row in whole.rows}, {}
    plain = experiment.samples(split).wrapped(experiment.through_frozen)
    for name in experiment.model.inputs:

        def wrap(field: Field, name: str = name) -> Field:
            field = experiment.through_frozen(field)
            return _Shuffled(field, plain) if field.name == name else field

        quiet = Ledger("100%", len(plain), is_quiet=True)
        rows = evaluate(engine, experiment.task, experiment.prefetcher(split, wrap), quiet, None).rows
        changes = np.array([scores[row.id] - (row.score or 0) for row in rows if row.id in scores])
        drop, margin = float(changes.mean()), 1.96 * float(changes.std()) / max(len(changes) - 1, 1) ** 0.5
        drops[name] = {"drop": drop, "low": drop - margin, "high": drop + margin}
    return drops
