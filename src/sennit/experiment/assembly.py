"""The last steps towards an experiment: the task and the model, on data that is open.

config = configure(settings, tree)
data = load_data(config)
experiment = build_experiment(data, build_task(data))
"""

from collections.abc import Callable
from dataclasses import dataclass

from sennit import registry
from sennit.batch import Input
from sennit.data.fields import queries
from sennit.data.fields.base import Field
from sennit.data.loading.prefetcher import Prefetcher
from sennit.experiment import frozen, model_checks
from sennit.experiment.data import ExperimentData
from sennit.experiment.new_model import new_model
from sennit.models import Network
from sennit.ranks import ALONE, Ranks
from sennit.tasks import Task
from sennit.training.devices import Compute


@dataclass(frozen=True)
class Experiment(ExperimentData):
    """Holds the data together with the task and the model, ready to train or to score."""

    task: Task
    model: Network
    ranks: Ranks
    through_frozen: Callable[[Field], Field]
    """Wraps a field so that it gives its frozen encoder's output, from the cache."""

    @property
    def compute(self) -> Compute:
        return self.config.compute

    def prefetcher(self, split: str, wrap: Callable[[Field], Field] | None = None) -> Prefetcher:
        """Loads this rank's batches. Each field goes through `wrap`, or else through its frozen encoder."""
        samples = self.samples(split).wrapped(wrap or self.through_frozen)
        samples.hold_if_repeatable()
        workers, device = self.settings.data.workers, self.compute.device
        return Prefetcher(samples, self.batching(split), workers, None, device, self.ranks.rank, self.ranks.size)


def build_task(data: ExperimentData) -> Task:
    config, settings = data.config, data.settings.task
    with config.at("task"):
        task_class = registry.lookup("task", settings.type)
        is_as_trained = config.trained and settings.model_dump() == config.trained.task_settings.model_dump()
        if config.resumes or is_as_trained:
            settings = task_class.stored_settings(settings, data.fields)
        return task_class(settings, data.fields)


def build_experiment(data: ExperimentData, task: Task, ranks: Ranks = ALONE) -> Experiment:
    """Builds the model on the host. Unless it is a trained one, its new weights depend on the seed alone."""
    model = _build_model(data, task, ranks)
    through_frozen = frozen.through_frozen(model, data.config.compute)
    return Experiment(
        config=data.config,
        settings=data.settings,
        fields=data.fields,
        sources_by_split=data.sources_by_split,
        samples_by_split=data.samples_by_split,
        task=task,
        model=model,
        ranks=ranks,
        through_frozen=through_frozen,
    )


def _build_model(data: ExperimentData, task: Task, ranks: Ranks) -> Network:
    config, layout = data.config, data.settings.data.layout
    if config.trained:
        return config.trained.model(task, layout != "padded", config.compute)
    inputs = model_inputs(data)
    with config.at("model"):
        model = new_model(data.settings, inputs, task, config.compute, ranks, config.resumes)
    if ranks.is_first:
        model_checks.report(model, layout, config.placed, may_refuse=not config.resumes)
    return model


def model_inputs(data: ExperimentData) -> dict[str, Input]:
    """Describes each input field to the model, from the first sample that loads."""
    samples = next(iter(data.samples_by_split.values()))
    example = samples.example
    with data.config.at("data", "fields"):
        samples.collate(example.samples, example.items)
    return {
        name: queries.model_input(field, example.items[0][name])
        for name, field in data.fields.items()
        if not field.is_target
    }
