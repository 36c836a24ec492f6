"""The last steps towards an experiment: the task and the model, on data that is open.

config = configure(settings, tree)
data = load_data(config)
experiment = build_experiment(data, build_task(data))
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field

from sennit import registry
from sennit.batch import Input
from sennit.config.sets import in_set
from sennit.data.fields import queries
from sennit.data.fields.base import Field
from sennit.data.loading.prefetcher import Prefetcher
from sennit.data.loading.sets import SetPlan
from sennit.experiment import frozen, model_checks, sharing
from sennit.experiment.data import ExperimentData
from sennit.experiment.new_model import new_model
from sennit.experiment.schema import SetsSettings
from sennit.models import Network
from sennit.models.shared import SharedNetwork
from sennit.ranks import ALONE, Ranks
from sennit.tasks import Task
from sennit.tasks.sets import Tasks
from sennit.training.devices import Compute


@dataclass(frozen=True)
class Experiment(ExperimentData):
    """Holds the data together with the task and the model, ready to train or to score."""

    task: Task
    model: Network
    ranks: Ranks
    through_frozen: Callable[[Field], Field]
    """Wraps a field so that it gives its frozen encoder's output, from the cache."""
    sets: Mapping[str, "Experiment"] = dataclass_field(default_factory=dict, kw_only=True)
    """The experiment of each of several sets, whose model runs on the shared weights."""
    shared: tuple[SharedNetwork, Tasks] | None = None
    """In such an experiment, the whole model with all of its tasks."""

    @property
    def parts(self) -> Mapping[str, "Experiment"]:
        """Gives `sets`, or this experiment under the empty name."""
        return self.sets or {"": self}

    @property
    def compute(self) -> Compute:
        return self.config.compute

    def prefetcher(self, split: str, wrap: Callable[[Field], Field] | None = None) -> Prefetcher:
        """Loads this rank's batches. Each field goes through `wrap`, or else through its frozen encoder."""
        samples = self.samples(split).wrapped(wrap or self.through_frozen)
        samples.hold_if_repeatable()
        set_name, _, split = split.rpartition("/")
        workers, device, ranks = self.parts[set_name].settings.data.workers, self.compute.device, self.ranks
        plan = SetPlan(samples, self.mix(), set_name, ranks.size) if set_name and split == "train" else None
        return Prefetcher(samples, self.batching(split), workers, None, device, ranks.rank, ranks.size, plan)


def build_task(data: ExperimentData) -> Task:
    if isinstance(data.settings, SetsSettings):
        tasks = {}
        for name, part in data.sets.items():
            with in_set(name):
                tasks[name] = build_task(part)
        return join_tasks(data, tasks)
    config, settings = data.config, data.settings.task
    with config.at("task"):
        task_class = registry.lookup("task", settings.type)
        is_as_trained = config.trained and settings.model_dump() == config.trained.task_settings.model_dump()
        if config.resumes or is_as_trained:
            settings = task_class.stored_settings(settings, data.fields)
        return task_class(settings, data.fields)


def join_tasks(data: ExperimentData, tasks: Mapping[str, Task]) -> Tasks:
    """Makes one task of those of several sets."""
    assert isinstance(data.settings, SetsSettings)
    with data.config.at("sets"):
        sharing.require_shareable(tasks, data.settings.model.type)
    return Tasks(tasks, {name: stated.weight for name, stated in data.settings.sets.items()})


def build_experiment(data: ExperimentData, task: Task, ranks: Ranks = ALONE) -> Experiment:
    """Builds the model on the host. Unless it is a trained one, its new weights depend on the seed alone."""
    model = _build_model(data, task, ranks)
    through_frozen = frozen.through_frozen(model, data.config.compute)
    sets = {}
    for name, part in data.sets.items():
        assert isinstance(model, SharedNetwork) and isinstance(task, Tasks)
        with in_set(name):
            of_set = task.tasks[name]
            view = _build_model(part, of_set, ranks) if part.config.trained else model.of_set(name)
        sets[name] = replace(_joined(part, of_set, view, ranks, through_frozen), shared=(model, task))
    return replace(_joined(data, task, model, ranks, through_frozen), sets=sets)


def _joined(
    data: ExperimentData, task: Task, model: Network, ranks: Ranks, through_frozen: Callable[[Field], Field]
) -> Experiment:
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
    inputs = _inputs_of_sets(data, task) if isinstance(task, Tasks) else model_inputs(data)
    with config.at("model"):
        model = new_model(data.settings, inputs, task, config.compute, ranks, config.resumes)
    if ranks.is_first:
        model_checks.report(model, layout, config.placed, may_refuse=not config.resumes)
    return model


def _inputs_of_sets(data: ExperimentData, tasks: Tasks) -> dict[str, Input]:
    by_set = {}
    for name, part in data.sets.items():
        with in_set(name):
            by_set[name] = model_inputs(part)
    with data.config.at("sets"):
        return sharing.shared_inputs(by_set, tasks)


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
