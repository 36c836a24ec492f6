"""An experiment: sources, fields, task and model, each made when it is first needed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from sennit import registry
from sennit.batch import Input
from sennit.config.settings import as_list
from sennit.config.tree import Key, origin_of
from sennit.data.fields.base import Field
from sennit.data.loading.ledger import Ledger
from sennit.data.loading.prefetcher import Batching, Prefetcher
from sennit.data.loading.samples import Samples
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.errors import ConfigError, Finding, SennitError, announce, closest, grouped, listing, note
from sennit.experiment import frozen, model_checks, saved
from sennit.experiment.new_model import new_model
from sennit.experiment.schema import SPLITS, ExperimentSettings, is_share
from sennit.experiment.splits import has_labels, shares
from sennit.models import Backbone as Model
from sennit.ranks import ALONE, Ranks
from sennit.tasks import Task
from sennit.training.devices import Compute
from sennit.training.run_folder import FORMAT, RunFolder

_ROWS_TRIED_FOR_A_LABEL = 200
_WHERE_FROM = ("column", "path", "file", "ids", "cache", "prompt", "response", "images", "start", "end", "allow_empty")


class Experiment:
    """With `trained`, the fields and the model are those of a model folder, and only the data is the config's."""

    def __init__(
        self,
        settings: ExperimentSettings,
        tree: Any = None,
        trained: saved.SavedModel | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self.stated, self.tree, self.trained, self.ranks = settings, tree or {}, trained, ranks
        self.model_class: type[Model] = registry.lookup("model", settings.model.type)
        self.compute = Compute.choose(settings.trainer.device, settings.trainer.precision)
        self.resumes = False
        """Whether the run in `output` goes on. Set it before the model is built."""
        self._samples: dict[str, Samples] = {}
        self._sources: dict[str, list[Any]] = {}

    @contextmanager
    def at(self, *key: str) -> Iterator[None]:
        """Give an error that has no place the place of this key in the config."""
        try:
            yield
        except SennitError as error:
            error.findings = [self.placed(finding, key) for finding in error.findings]
            raise

    def placed(self, finding: Finding, key: Key) -> Finding:
        origin, _ = origin_of(self.tree, key)
        return (
            finding if finding.file or not origin else replace(finding, file=origin.place.file, line=origin.place.line)
        )

    @cached_property
    def run_format(self) -> int:
        """That of the run in `output`. One of format 1 keeps the split, labels and augmentation that it began with."""
        run = RunFolder(self.stated.output)
        return run.summary()["format"] if run.exists() and run.has_results() else FORMAT

    @cached_property
    def settings(self) -> ExperimentSettings:
        """With what the model says about its fields filled in."""
        if self.trained:
            return self.stated
        fields = {}
        for name, own in self.stated.data.fields.items():
            with self.at("model", "encoders" if self.stated.model.encoders else "name", name):
                told = self.model_class.field_defaults(
                    self.stated.model, name, registry.lookup("field", own.type).modality
                )
            known = type(own).model_fields
            fields[name] = own.changed(**{k: v for k, v in told.items() if k in known and not _is_stated(own, k)})
        return self.stated.model_copy(update={"data": self.stated.data.model_copy(update={"fields": fields})})

    @cached_property
    def _all_fields(self) -> dict[str, Field]:
        with self.at("data"):
            if not self.settings.data.fields:
                fix = "say what to read, as in `fields: {image: {column: img}, text: {}, label: {}}`."
                raise ConfigError("config-required", "data.fields is missing.", fix)
        fields = {}
        for name, settings in self.settings.data.fields.items():
            is_literal = self.run_format == 1 and "literal" in type(settings).model_fields
            fields[name] = saved.build_field(name, settings.changed(literal=True) if is_literal else settings)
        return fields

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The targets, and the inputs that the model reads."""
        if self.trained:
            stated = {name: dict(own) for name, own in self.stated.data.fields.items()}
            return self.trained.fields(
                {name: {k: own[k] for k in _WHERE_FROM if k in own} for name, own in stated.items()}
            )
        inputs = [name for name, field in self._all_fields.items() if not field.is_target]
        for name in self.settings.model.encoders:
            with self.at("model", "encoders", name):
                if name not in inputs:
                    near = closest(name, inputs)
                    fix = f'did you mean "{near}"?' if near else f"use the keys of data.fields: {listing(inputs)}."
                    raise ConfigError(
                        "config-unknown-key", f'model.encoders has "{name}", which is no input field.', fix
                    )
        used = self.model_class.fields_used(self.settings.model, inputs)
        for name in inputs:
            if name not in used:
                fix = f"to use it, add `{name}: {{}}` to model.encoders."
                note("field-unused", f'the model does not read the field "{name}", since model.encoders omits it.', fix)
        return {name: field for name, field in self._all_fields.items() if field.is_target or name in used}

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if getattr(self.stated.data, split)]

    def sources(self, split: str) -> list[Any]:
        data = self.stated.data
        with self.at("data", split):
            if split not in self.splits:
                raise ConfigError("config-required", f"data.{split} is not set.", f"add it, or give data.{split}=FILE.")
            if split not in self._sources and (split == "train" or is_share(getattr(data, split))):
                self._sources |= shares(data, self.run_format)
            elif split not in self._sources:
                self._sources[split] = list(map(read, as_list(getattr(data, split))))
        return self._sources[split]

    def samples(self, split: str) -> Samples:
        if split not in self._samples:
            fields = self.fields
            if split != "train" and not all(field.is_fitted for field in fields.values()) and "train" in self.splits:
                self.samples("train")
            with self.at("data", "fields"):
                unread = [*self.stated.data.fields, *self.stated.data.split_by]
                made = Samples(self.sources(split), fields, self.settings.seed, split == "train", unread)
            made.repeats_differ, self._samples[split] = self.run_format > 1, made
            for finding in grouped(made.findings):
                announce(finding)
        return self._samples[split]

    def is_labelled(self, split: str) -> bool:
        """Test splits often come without their labels: with no such column, an empty one, or one that is all -1."""
        source = self.sources(split)[0]
        source = source.head(_ROWS_TRIED_FOR_A_LABEL) if isinstance(source, Stream) else source
        targets = [f.variant(**source.settings.fields.get(f.name, {})) for f in self.fields.values() if f.is_target]
        return all(has_labels(source, target) for target in targets)

    @property
    def scored_splits(self) -> list[str]:
        return [split for split in self.splits if split != "test" or self.is_labelled(split)]

    @cached_property
    def _first_samples(self) -> Samples:
        return next(iter(self._samples.values()), None) or self.samples((self.splits or SPLITS)[0])

    @cached_property
    def task(self) -> Task:
        self._first_samples  # noqa: B018 - the task needs fitted fields
        with self.at("task"):
            task_class, settings = registry.lookup("task", self.settings.task.type), self.settings.task
            if self.resumes or (self.trained and settings.model_dump() == self.trained.task_settings.model_dump()):
                settings = task_class.stored_settings(settings, self.fields)
            return task_class(settings, self.fields)

    @cached_property
    def inputs(self) -> dict[str, Input]:
        example = self._first_samples.example
        with self.at("data", "fields"):
            self._first_samples.collate(example.samples, example.items)
        return {name: field.input(example.items[0][name]) for name, field in self.fields.items() if not field.is_target}

    @cached_property
    def model(self) -> Model:
        """On the host. Without a trained one, new weights depend on the seed alone."""
        if self.trained:
            return self.trained.model(self.task, self.settings.data.layout != "padded", self.compute)
        inputs, task = self.inputs, self.task
        with self.at("model"):
            model = new_model(self.settings, inputs, task, self.compute, self.ranks, self.resumes)
        if self.ranks.is_first:
            model_checks.report(model, self.settings.data.layout, self.placed, may_refuse=not self.resumes)
        return model

    def batching(self, split: str) -> Batching:
        trainer, trains = self.settings.trainer, split == "train"
        size = None if trainer.batch_tokens else trainer.batch_size
        return Batching(size, trainer.batch_tokens, shuffle=trains, group_by_length=trains and trainer.group_by_length)

    def feed(self, split: str, wrap: Callable[[Field], Field] | None = None) -> Prefetcher:
        """With the frozen encoders' output from the cache, unless `wrap` says what to make of each field."""
        samples = self.samples(split).wrapped(wrap or self.through_frozen)
        workers, device = self.settings.data.workers, self.compute.device
        return Prefetcher(samples, self.batching(split), workers, None, device, self.ranks.rank, self.ranks.size)

    @cached_property
    def through_frozen(self) -> Callable[[Field], Field]:
        return frozen.through_frozen(self.model, self.compute)

    def ledger(self, split: str) -> Ledger:
        samples = self.samples(split)
        return Ledger(self.settings.data.max_bad_rows, None if samples.stream else len(samples))

    @cached_property
    def total_steps(self) -> int:
        trainer = self.settings.trainer
        if trainer.steps:
            return trainer.steps
        with self.at("trainer"):
            if self.samples("train").stream:
                raise ConfigError("config-required", "a stream has no length to count epochs by.", "set trainer.steps.")
            plan = Prefetcher(self.samples("train"), self.batching("train"), workers=0).plan
            return sum(map(plan.count, range(trainer.epochs)))

    def fingerprints(self) -> Mapping[str, Any]:
        return {
            split: [
                "stream" if isinstance(each, Stream) else each.fingerprint or len(each) for each in self.sources(split)
            ]
            for split in self.splits
        }


def _is_stated(settings: Any, key: str) -> bool:
    """For all but `size`, null means "as the model says"."""
    return key in settings.model_fields_set and (key == "size" or getattr(settings, key) is not None)
