"""The second step towards an experiment: its sources, fields and samples. No model is loaded for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field

from sennit.compat.settings import as_in_format_1
from sennit.config.sets import in_set
from sennit.config.settings import as_list
from sennit.data.fields.base import Field
from sennit.data.fields.protocols import Survey, Surveys
from sennit.data.fields.tabular.base import TabularField
from sennit.data.loading.ledger import Ledger
from sennit.data.loading.prefetcher import Batching, Prefetcher
from sennit.data.loading.samples import Samples
from sennit.data.sampling.sets import SetMix
from sennit.data.sources.base import Source
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.errors import ConfigError, announce, closest, grouped, listing, note, silenced
from sennit.experiment import saved
from sennit.experiment.config import Config, fill_in
from sennit.experiment.schema import SPLITS, ExperimentSettings, SetsSettings, is_share
from sennit.experiment.splits import has_labels, shares
from sennit.experiment.strata import classes_to_balance
from sennit.hashing import number

Sources = Sequence[Source | Stream]

_ROWS_TRIED_FOR_A_LABEL = 200
_WHERE_FROM = (
    *("column", "path", "file", "ids", "cache", "start", "end", "allow_empty"),
    *("prompt", "prompt_template", "response", "images"),
)


@dataclass(frozen=True)
class ExperimentData:
    """Holds the splits that were opened, and the fields as the first of them fitted them."""

    config: Config
    settings: ExperimentSettings
    """The config's, with what the model says about its fields filled in."""
    fields: dict[str, Field]
    """The targets, and the inputs that the model reads."""
    sources_by_split: Mapping[str, Sources]
    samples_by_split: Mapping[str, Samples]
    sets: Mapping[str, "ExperimentData"] = dataclass_field(default_factory=dict, kw_only=True)
    """The data of each of several sets. The splits above are then named `set/split`, and `fields` is empty."""

    @classmethod
    def of_sets(cls, config: Config, sets: Mapping[str, "ExperimentData"]) -> "ExperimentData":
        sources, samples = dict[str, Sources](), dict[str, Samples]()
        for name, data in sets.items():
            sources |= {f"{name}/{split}": opened for split, opened in data.sources_by_split.items()}
            samples |= {f"{name}/{split}": opened for split, opened in data.samples_by_split.items()}
        return ExperimentData(config, fill_in(config), {}, sources, samples, sets=sets)

    def mix(self) -> SetMix:
        """Shares out the training steps among several sets."""
        settings = self.settings
        assert isinstance(settings, SetsSettings)
        sizes = {name: len(data.samples("train")) for name, data in self.sets.items()}
        ratios = {name: stated.ratio for name, stated in settings.sets.items()}
        return SetMix(sizes, settings.trainer.batch_size, settings.mix.weights(sizes, ratios))

    @property
    def splits(self) -> list[str]:
        """Lists the splits that the config names, opened or not."""
        return self.config.splits

    def sources(self, split: str) -> Sources:
        return self.sources_by_split[split]

    def samples(self, split: str) -> Samples:
        return self.samples_by_split[split]

    def batching(self, split: str) -> Batching:
        trainer, trains = self.settings.trainer, split == "train"
        size = None if trainer.batch_tokens else trainer.batch_size
        return Batching(size, trainer.batch_tokens, shuffle=trains, group_by_length=trains and trainer.group_by_length)

    def ledger(self, split: str) -> Ledger:
        """Returns an empty ledger for the bad rows of a split."""
        settings = self.settings.parts[split.rpartition("/")[0]]
        return Ledger(settings.data.max_bad_rows, self.samples(split).count)


def load_data(
    config: Config,
    splits: Sequence[str] | None = None,
    opened: Mapping[str, Sources] | None = None,
    fit_on: Mapping[str, list[Survey]] | None = None,
) -> ExperimentData:
    """Opens these splits, or else all that have labels. Sources that are already `opened` are not read again.

    The training split is opened too where the fields have yet to learn their labels and sizes from it.
    """
    if config.sets:
        return _load_sets(config, splits, opened or {})
    settings = fill_in(config)
    fields = build_fields(config, settings)
    wanted = list(config.splits if splits is None else splits)
    if needs_training_split(config, fields):
        wanted = ["train", *(split for split in wanted if split != "train")]
    sources, samples = dict(opened or {}), {}
    for split in wanted:
        if split not in sources:
            sources |= open_sources(config, split)
        if splits is not None or split != "test" or is_labelled(sources[split], fields):
            samples[split] = open_samples(config, fields, split, sources[split], fit_on)
    return ExperimentData(config, settings, fields, sources, samples)


def _load_sets(config: Config, splits: Sequence[str] | None, opened: Mapping[str, Sources]) -> ExperimentData:
    """Each set opens those of the splits that it has."""
    for split in splits or ():
        require_split(config, split)
    sources = {name: sources_of_set(opened, name) for name in config.sets}
    surveys, sets = joint_surveys(config, sources), {}
    for name, part in config.sets.items():
        wanted = None if splits is None else [split for split in splits if split in part.splits]
        if wanted == [] and not config.trained:  # A new model takes the sizes of its inputs from a row.
            wanted = part.splits[:1]
        with in_set(name):
            if not part.splits or "train" in (splits or ()):
                require_split(part, "train")
            sets[name] = load_data(part, wanted, sources[name], surveys)
    return ExperimentData.of_sets(config, sets)


def sources_of_set(opened: Mapping[str, Sources], name: str) -> dict[str, Sources]:
    return {key.partition("/")[2]: sources for key, sources in opened.items() if key.startswith(f"{name}/")}


def joint_surveys(config: Config, sources: Mapping[str, dict[str, Sources]]) -> dict[str, list[Survey]]:
    """Surveys the training splits for the inputs that several sets share, so that each learns one vocabulary or scale.

    The sources that this opens are added to each set's in `sources`.
    """
    surveys: dict[str, list[Survey]] = {}
    for name, part in {} if config.trained else config.sets.items():
        with in_set(name):
            with silenced():  # The fields that are kept say the same.
                fields = build_fields(part, fill_in(part))
            shared = [key for key, field in fields.items() if part.shared_fields.count(key) > 1 and _learns(field)]
            if not shared or "train" not in part.splits:
                continue
            if "train" not in sources[name]:
                sources[name].update(open_sources(part, "train"))
            with silenced():
                samples = open_samples(part, fields, "train", sources[name]["train"])
        for key in shared:
            surveys[key] = surveys.get(key, []) + samples.surveys[key]
    return surveys


def _learns(field: Field) -> bool:
    return not field.is_target and isinstance(field, Surveys) and field.needs_survey()


def build_fields(config: Config, settings: ExperimentSettings) -> dict[str, Field]:
    """Builds the targets, and the inputs that the model reads."""
    if config.trained:
        locations = {}
        for name, stated in config.stated.data.fields.items():
            locations[name] = {key: value for key, value in stated if key in _WHERE_FROM}
        return config.trained.fields(locations)
    if not settings.data.fields:
        with config.at("data"):
            fix = "say what to read, as in `fields: {image: {column: img}, text: {}, label: {}}`."
            raise ConfigError("config-required", "data.fields is missing.", fix)
    fields = {}
    for name, stated in settings.data.fields.items():
        fields[name] = saved.build_field(name, as_in_format_1(stated) if config.run_format == 1 else stated)
    used = _inputs_used(config, settings, {name: field for name, field in fields.items() if not field.is_target})
    return {name: field for name, field in fields.items() if field.is_target or name in used}


def _inputs_used(config: Config, settings: ExperimentSettings, inputs: Mapping[str, Field]) -> list[str]:
    for name in settings.model.encoders:
        is_of_another_set = name in config.shared_fields and name not in settings.data.fields
        if name not in inputs and not is_of_another_set:
            near = closest(name, [*inputs, *config.shared_fields])
            fix = f'did you mean "{near}"?' if near else f"use the keys of data.fields: {listing(inputs)}."
            with config.at("model", "encoders", name):
                raise ConfigError("config-unknown-key", f'model.encoders has "{name}", which is no input field.', fix)
    used = config.model_class.fields_used(settings.model, list(inputs))
    # Numbers and categories have no encoder to choose, so they need not be listed.
    used += [name for name, field in inputs.items() if isinstance(field, TabularField) and name not in used]
    for name in inputs:
        if name not in used:
            fix = f"to use it, add `{name}: {{}}` to model.encoders."
            note("field-unused", f'the model does not read the field "{name}", since model.encoders omits it.', fix)
    return used


def needs_training_split(config: Config, fields: Mapping[str, Field]) -> bool:
    """Tells whether the fields must be fitted on the training split before another is opened."""
    return "train" in config.splits and not all(field.is_fitted for field in fields.values())


def require_split(config: Config, split: str) -> None:
    if split not in config.splits and config.sets:
        raise ConfigError("config-required", f"no set has a {split} split.", f"give sets.NAME.data.{split}=FILE.")
    if split not in config.splits:
        with config.at("data", split):
            raise ConfigError("config-required", f"data.{split} is not set.", f"add it, or give data.{split}=FILE.")


def open_sources(config: Config, split: str) -> dict[str, Sources]:
    """Opens the sources of a split. `train` and its shares are cut from one another, so they come together."""
    data = config.stated.data
    require_split(config, split)
    with config.at("data", split):
        if split == "train" or is_share(getattr(data, split)):
            return dict(shares(data, config.run_format))
        return {split: [read(source) for source in as_list(getattr(data, split))]}


def open_all_sources(config: Config) -> dict[str, Sources]:
    sources: dict[str, Sources] = {}
    for name, part in config.sets.items():
        with in_set(name):
            sources |= {f"{name}/{split}": opened for split, opened in open_all_sources(part).items()}
    for split in () if config.sets else config.splits:
        if split not in sources:
            sources |= open_sources(config, split)
    return sources


def open_samples(
    config: Config,
    fields: Mapping[str, Field],
    split: str,
    sources: Sources,
    fit_on: Mapping[str, list[Survey]] | None = None,
) -> Samples:
    """Numbers the samples of a split, and fits the fields that are not fitted yet."""
    data, seed = config.stated.data, config.stated.seed
    if config.set_name and split == "train":
        seed = number(seed, config.set_name) >> 1  # Two sets on one file would bring the same rows to each step.
        if any(isinstance(source, Stream) for source in sources):
            with config.at("data", "train"):
                message = "data.train is a stream, which has no size to mix it with other sets by."
                raise ConfigError("config-value", message, "read it without `stream`.")
    with config.at("data", "fields"):
        samples = Samples(sources, fields, seed, split == "train", [*data.fields, *data.split_by], fit_on)
    samples.repeats_differ = config.run_format > 1
    if data.balance and split == "train":
        with config.at("data", "balance"):
            if getattr(config.stated.task, "class_weights", None) == "balanced":
                message = "data.balance and task.class_weights=balanced each even out the classes, and both overshoot."
                raise ConfigError("config-value", message, "remove one of the two.")
            samples.balanced_classes = classes_to_balance(samples, data)
    for finding in grouped(samples.findings):
        announce(finding)
    return samples


def is_labelled(sources: Sources, fields: Mapping[str, Field]) -> bool:
    """Says whether a split can be scored.

    Test splits often come without their labels: with no such column, an empty one, or one that is all -1.
    """
    first = sources[0]
    source = first.head(_ROWS_TRIED_FOR_A_LABEL) if isinstance(first, Stream) else first
    for field in fields.values():
        if field.is_target and not has_labels(source, field.variant(**source.settings.fields.get(field.name, {}))):
            return False
    return True


def count_steps(data: ExperimentData) -> int:
    """Counts the optimizer steps of the whole run."""
    trainer = data.settings.trainer
    if trainer.steps:
        return trainer.steps
    if data.sets:
        return trainer.epochs * data.mix().steps_per_epoch
    with data.config.at("trainer"):
        if data.samples("train").count is None:
            raise ConfigError("config-required", "a stream has no length to count epochs by.", "set trainer.steps.")
        plan = Prefetcher(data.samples("train"), data.batching("train"), workers=0).plan
        return sum(plan.count(epoch) or 0 for epoch in range(trainer.epochs))


def fingerprints(sources_by_split: Mapping[str, Sources], run_format: int) -> dict[str, list[str | int]]:
    """Names the rows of each source, so that a run can tell when they have changed."""
    prints: dict[str, list[str | int]] = {}
    for split in SPLITS:
        for source in sources_of_split(sources_by_split, split):
            mark = "stream" if isinstance(source, Stream) else source.fingerprint_in(run_format) or len(source)
            prints.setdefault(split, []).append(mark)
    return prints


def sources_of_split(sources_by_split: Mapping[str, Sources], split: str) -> Sources:
    """Returns a split's sources, which with several sets are those of all of them."""
    keys = [key for key in sources_by_split if key.rpartition("/")[2] == split]
    return [source for key in keys for source in sources_by_split[key]]
