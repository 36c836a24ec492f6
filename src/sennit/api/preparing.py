"""The work that comes before a model runs, shared among the ranks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from sennit.config.settings import as_list
from sennit.data.loading.prefetcher import worker_count
from sennit.data.loading.prefill import fill_features
from sennit.data.sources.base import SourceSettings
from sennit.data.sources.opening import index_shards
from sennit.errors import SennitError
from sennit.experiment.assembly import Experiment
from sennit.experiment.schema import ExperimentSettings
from sennit.ranks import Ranks

T = TypeVar("T")


def on_every_rank(ranks: Ranks, build: Callable[[], T]) -> T:
    """Returns what this rank built, which is not sent to the others. If one rank fails, all do."""
    built: list[T] = []
    ranks.together(lambda: built.append(build()))
    return built[0]


def help_to_index(settings: ExperimentSettings) -> None:
    """Indexes this rank's part of any training shards, while the first rank opens the data."""
    for part in settings.parts.values():
        for source in as_list(part.data.train):
            with suppress(SennitError):  # The first rank meets it too, and explains it.
                if isinstance(source, SourceSettings):
                    index_shards(source)


def fill_caches(experiment: Experiment, splits: Sequence[str]) -> None:
    """Runs the frozen encoders over these splits.

    Ranks that see one cache folder share the work. What is missing from another machine's is made as it is met.
    """
    if not experiment.model.cacheable():
        return
    ranks, workers = experiment.ranks, worker_count(experiment.settings.data.workers)
    on_gpu = experiment.compute.device.type != "cpu"
    for split in splits:
        samples = experiment.samples(split).wrapped(experiment.through_frozen)
        ranks.together(partial(fill_features, samples, workers, ranks.rank, ranks.size, on_gpu))
