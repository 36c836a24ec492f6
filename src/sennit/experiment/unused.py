"""Settings of the trainer and the data that are valid, and that this run gives nothing to act on."""

from collections.abc import Iterator
from pathlib import Path

from sennit.config.accepting import unknown_codes
from sennit.config.sets import of_set
from sennit.config.settings import as_list
from sennit.config.tree import Key, dotted, origin_of
from sennit.data.sources.base import SourceSettings
from sennit.errors import Finding, Severity
from sennit.experiment.assembly import Experiment
from sennit.experiment.config import Config
from sennit.experiment.schema import ExperimentSettings, SetsSettings, is_share
from sennit.files import is_run_folder
from sennit.training.settings import TrainerSettings

_OVERRULED_BY = {"epochs": "steps", "batch_size": "batch_tokens"}
_FIELD_OVERRULED_BY = (("column", "path"), ("max_answers", "names"), ("min_count", "names"))


def unused_settings(config: Config, processes: int | None) -> Iterator[Finding]:
    """Finds the unused settings that show in the config alone. `processes` is None where their number is unknown."""
    trainer = config.stated.trainer
    meant = overruling_keys(config.stated, config.tree)
    for key, stronger in _OVERRULED_BY.items():
        if getattr(trainer, stronger) and stronger not in meant:
            fix = f"remove it, or set trainer.{stronger}=null."
            yield from _unused(config, key, f"trainer.{stronger} is stated too, and decides", fix)
    if processes == 1:
        for key in ("strategy", "timeout"):
            yield from _unused(config, key, "there is only one process", "remove it, or raise trainer.nproc.")
    if "val" not in config.splits:
        for key in ("monitor", "patience", "stop_at"):
            yield from _unused(config, key, "there is no validation split", "remove it, or set data.val=10%.")
    if config.stated.ensemble and config.stated.ensemble.refit and not is_share(config.stated.data.val):
        message = "ensemble.refit has no effect: data.val is no share of train, and so is never learned from."
        yield config.placed(Finding("setting-unused", "warning", message, "remove it."), ("ensemble", "refit"))
    for name, part in config.parts.items():
        yield from (of_set(finding, name) for finding in _unused_by_data(part))
    if isinstance(config.stated, SetsSettings):
        yield from _unused_by_sets(config, config.stated)
    for finding in unknown_codes(config.stated.accept, has_plugins=bool(config.stated.plugins)):
        yield config.placed(finding, ("accept",))


def _unused_by_sets(config: Config, settings: SetsSettings) -> Iterator[Finding]:
    for name, stated in settings.sets.items():
        if stated.ratio != 1 and settings.mix.type != "ratio":
            message = f"sets.{name}.ratio has no effect: the sets are mixed by {settings.mix.type}."
            yield config.placed(
                Finding("setting-unused", "warning", message, "set mix=ratio."), ("sets", name, "ratio")
            )
    if settings.data.root and all(stated.data.root != settings.data.root for stated in settings.sets.values()):
        message = "data.root has no effect: each set has a root of its own."
        yield config.placed(Finding("setting-unused", "warning", message, "remove it."), ("data", "root"))


def _unused_by_data(config: Config) -> Iterator[Finding]:
    data, causes = config.stated.data, dict[Key, str]()
    for split in config.splits:
        sources = [] if is_share(getattr(data, split)) else as_list(getattr(data, split))
        for position, source in enumerate(sources):
            key = (split, position) if isinstance(getattr(data, split), list) else (split,)
            if source.weight and (split != "train" or len(sources) == 1):
                causes[*key, "weight"] = "weights share out the steps among several training sources"
    if data.root and config.stated.as_tree()["data"] == data.model_dump(mode="json"):
        causes["root",] = "no source lies under it, and each is read where its path was written"
    origin, _ = origin_of(config.tree, ("data", "group_by"))
    is_from_recipe = origin is not None and str(origin.place).startswith("recipe ")  # It is there for data.val=10%.
    if data.group_by and not is_from_recipe and not any(is_share(getattr(data, split)) for split in config.splits):
        causes["group_by",] = "no split is a share of train"
    if data.stratify and not any(is_share(getattr(data, split)) for split in config.splits):
        causes["stratify",] = "no split is a share of train"
    for name, field in data.fields.items():
        stated = {key for key, value in field if value != type(field).model_fields[key].default}
        for weaker, stronger in _FIELD_OVERRULED_BY:
            if {weaker, stronger} <= stated:
                causes["fields", name, weaker] = f"`{stronger}` is stated too, and decides"
    for unused, cause in causes.items():
        finding = Finding("setting-unused", "warning", f"data.{dotted(unused)} has no effect: {cause}.", "remove it.")
        yield config.placed(finding, ("data", *unused))


def unused_by_parts(experiment: Experiment) -> Iterator[Finding]:
    """Finds the unused settings that show once the data is open and the model is built."""
    for name, part in experiment.parts.items():
        yield from (of_set(finding, name) for finding in _unused_by_task(part))
    yield from _unused_by_model(experiment)


def _unused_by_task(experiment: Experiment) -> Iterator[Finding]:
    config = experiment.config
    for name in experiment.task.decided_on_val if "val" not in experiment.splits else ():
        severity: Severity = "warning" if name in config.stated.task.model_fields_set else "info"
        message = f"task.{name} has no effect: it is learned on val, and there is none."
        yield config.placed(Finding("setting-unused", severity, message, "set data.val=10%."), ("task", name))
    if experiment.samples("train").count is None:
        fix = "remove it, or read the source without `stream`."
        yield from _unused(config, "group_by_length", "a stream cannot be sorted", fix)
    else:
        buffers = {source.shuffle_buffer for source in experiment.samples("train").settings}
        if buffers != {SourceSettings().shuffle_buffer}:
            message = "`shuffle_buffer` has no effect: the source is no stream, and is shuffled as a whole."
            yield config.placed(Finding("setting-unused", "warning", message, "remove it."), ("data", "train"))


def _unused_by_model(experiment: Experiment) -> Iterator[Finding]:
    config = experiment.config
    trained = {name for name, weight in experiment.model.named_parameters() if weight.requires_grad}
    if config.stated.optimizer.pretrained_lr is not None and not trained & experiment.model.pretrained_names:
        message = "optimizer.pretrained_lr has no effect: no pretrained weight trains."
        finding = Finding("setting-unused", "warning", message, "remove it, or unfreeze an encoder.")
        yield config.placed(finding, ("optimizer", "pretrained_lr"))
    model = config.stated.model
    rates = {("dropout",): model.dropout, ("lora", "dropout"): getattr(getattr(model, "lora", None), "dropout", 0)}
    for key, rate in rates.items():
        if rate and not experiment.task.uses_dropout:
            message = (
                f"model.{dotted(key)} has no effect: the task {experiment.task.settings.type} trains without dropout."
            )
            yield config.placed(Finding("setting-unused", "warning", message, "remove it."), ("model", *key))
    if not experiment.model.blocks():
        for setting in ("activation_checkpointing", "compile"):
            yield from _unused(config, setting, "the model has no repeated layers", "remove it.")


def overruling_keys(settings: ExperimentSettings, tree: dict[str, object]) -> list[str]:
    """Names those of `steps` and `batch_tokens` that were laid over the weaker key, and so are meant to win."""
    stated = tree.get("trainer")
    order = list(stated) if isinstance(stated, dict) else []
    keys = []
    for weaker, stronger in _OVERRULED_BY.items():
        if not getattr(settings.trainer, stronger) or weaker not in order or stronger not in order:
            continue
        below, above = _file_of(tree, weaker), _file_of(tree, stronger)
        if below == "override":
            continue
        is_stored = Path(below).name == "config.yaml" and is_run_folder(Path(below).parent)  # It states every key.
        is_included = below != above and order.index(weaker) < order.index(stronger)
        if above == "override" or is_stored or is_included:
            keys.append(stronger)
    return keys


def _file_of(tree: dict[str, object], key: str) -> str:
    origin, _ = origin_of(tree, ("trainer", key))
    return (origin and origin.place.file) or ""


def _unused(config: Config, key: str, cause: str, fix: str) -> Iterator[Finding]:
    if getattr(config.stated.trainer, key) != TrainerSettings.model_fields[key].default:
        finding = Finding("setting-unused", "warning", f"trainer.{key} has no effect: {cause}.", fix)
        yield config.placed(finding, ("trainer", key))
