"""The first step towards an experiment: a config, with what is decided before any data or model is opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sennit import registry
from sennit.config.sets import in_set, set_trees
from sennit.config.settings import Settings
from sennit.config.tree import Key, origin_of
from sennit.data.fields.base import FieldSettings
from sennit.errors import Finding, SennitError
from sennit.experiment.saved import SavedModel
from sennit.experiment.schema import SPLITS, ExperimentSettings, SetsSettings
from sennit.models import Backbone
from sennit.training.devices import Compute
from sennit.training.run_folder import FORMAT, RunFolder

_WITH_FIXED_KEYS = ("image", "text", "label")
"""A second field of such a type gets a prefix, since its batch keys would be those of the first."""


@dataclass(frozen=True)
class Config:
    """Holds the settings as the user stated them, and the tree that knows the line of each."""

    stated: ExperimentSettings
    tree: dict[str, Any]
    compute: Compute
    run_format: int
    """A run of format 1 keeps the split, labels and augmentation that it began with."""
    resumes: bool
    """Whether the run in `output` goes on."""
    trained: SavedModel | None
    """With a model folder, the fields and the model come from it, and only the data comes from the config."""
    set_name: str = ""
    """Where this is the config of one of several data sets."""
    shared_fields: tuple[str, ...] = ()
    """There, the fields of all the sets."""

    @property
    def splits(self) -> list[str]:
        """Lists those that any set has."""
        return [split for split in SPLITS if any(getattr(part.data, split) for part in self.stated.parts.values())]

    @cached_property
    def sets(self) -> dict[str, "Config"]:
        """Gives each of several data sets the config that it would have alone. A config with one task has none."""
        if not isinstance(self.stated, SetsSettings):
            return {}
        parts, trees, configs = _with_prefixes(self.stated.parts), set_trees(self.tree), {}
        fields = tuple(name for part in parts.values() for name in part.data.fields)
        for name, stated in parts.items():
            monitored_set, _, metric = (stated.trainer.monitor or "").partition("/")
            trainer = stated.trainer.model_copy(update={"monitor": metric if monitored_set == name else None})
            configs[name] = replace(
                self,
                stated=stated.model_copy(update={"trainer": trainer}),
                tree=trees[name],
                trained=self.trained and self.trained.of_set(name),
                set_name=name,
                shared_fields=fields,
            )
        return configs

    @property
    def parts(self) -> dict[str, "Config"]:
        """Gives `sets`, or this config under the empty name."""
        return self.sets or {"": self}

    @property
    def model_class(self) -> type[Backbone]:
        return registry.lookup("model", self.stated.model.type)

    @contextmanager
    def at(self, *key: str) -> Iterator[None]:
        """Gives an error that has no place the place of this key in the config."""
        try:
            yield
        except SennitError as error:
            error.findings = [self.placed(finding, key) for finding in error.findings]
            raise

    def placed(self, finding: Finding, key: Key) -> Finding:
        origin, _ = origin_of(self.tree, key)
        if finding.file or not origin:
            return finding
        return replace(finding, file=origin.place.file, line=origin.place.line)


def configure(
    stated: ExperimentSettings,
    tree: dict[str, Any],
    *,
    run_format: int | None = None,
    resumes: bool = False,
    trained: SavedModel | None = None,
) -> Config:
    """Chooses the device. Unless it is given, the format is that of the run in `output`."""
    compute = Compute.choose(stated.trainer.device, stated.trainer.precision)
    if run_format is None:
        run = RunFolder(stated.output)
        run_format = run.summary()["format"] if run.exists() and run.has_results() else FORMAT
    return Config(stated, tree, compute, run_format, resumes, trained)


def fill_in(config: Config) -> ExperimentSettings:
    """Returns the settings with what the model says about its fields, such as their tokenizer and image size."""
    stated = config.stated
    if config.trained:
        return stated
    if isinstance(stated, SetsSettings):
        parts = {}
        for name, part in config.sets.items():
            with in_set(name):
                parts[name] = fill_in(part)
        return stated.with_parts(parts)
    fields: dict[str, FieldSettings] = {}
    for name, field in stated.data.fields.items():
        with config.at("model", "encoders" if stated.model.encoders else "name", name):
            modality = registry.lookup("field", field.type).modality
            defaults = config.model_class.field_defaults(stated.model, name, modality)
            field = field.changed(type=config.model_class.field_type(stated.model, field.type))
        known = type(field).model_fields
        changes = {key: value for key, value in defaults.items() if key in known and not _is_stated(field, key)}
        is_repeat = field.type in _WITH_FIXED_KEYS and any(
            (other.type, other.prefix) == (field.type, "") for other in fields.values()
        )
        if is_repeat and not field.prefix and stated.model.type != "hf" and not config.set_name:
            changes["prefix"] = f"{name}_"
        fields[name] = field.changed(**changes)
    return stated.model_copy(update={"data": stated.data.model_copy(update={"fields": fields})})


def _with_prefixes(parts: dict[str, ExperimentSettings]) -> dict[str, ExperimentSettings]:
    """Keeps the batch keys of different inputs apart over all sets, since an encoder finds its input by them.

    Targets need that only within their set.
    """
    first_inputs: dict[str, str] = {}
    changed = {}
    for set_name, part in parts.items():
        first_targets: dict[str, str] = {}
        fields = dict(part.data.fields)
        for name, field in part.data.fields.items():
            kind = registry.lookup("field", field.type)
            has_fixed_keys = (field.type if kind.is_target else kind.modality) in _WITH_FIXED_KEYS
            if has_fixed_keys and not field.prefix and part.model.type != "hf":
                firsts = first_targets if kind.is_target else first_inputs
                if firsts.setdefault(kind.modality, name) != name:
                    fields[name] = field.changed(prefix=f"{name}_")
        changed[set_name] = part.model_copy(update={"data": part.data.model_copy(update={"fields": fields})})
    return changed


def _is_stated(settings: Settings, key: str) -> bool:
    """For every key but `size`, null means "as the model says"."""
    return key in settings.model_fields_set and (key == "size" or getattr(settings, key) is not None)
