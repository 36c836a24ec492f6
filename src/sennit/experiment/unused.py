"""Settings of the trainer that are valid, and that this run gives nothing to act on."""

from collections.abc import Iterator
from pathlib import Path

from sennit.config.tree import origin_of
from sennit.errors import Finding
from sennit.experiment.assembly import Experiment
from sennit.experiment.schema import ExperimentSettings
from sennit.files import is_run_folder
from sennit.training.settings import TrainerSettings

_OVERRULED_BY = {"epochs": "steps", "batch_size": "batch_tokens"}


def unused_settings(experiment: Experiment, processes: int | None) -> Iterator[Finding]:
    """What shows in the config alone. `processes` is None where it is not known how many will train."""
    trainer = experiment.stated.trainer
    meant = overruling_keys(experiment.stated, experiment.tree)
    for key, stronger in _OVERRULED_BY.items():
        if getattr(trainer, stronger) and stronger not in meant:
            fix = f"remove it, or set trainer.{stronger}=null."
            yield from _unused(experiment, key, f"trainer.{stronger} is stated too, and decides", fix)
    if processes == 1:
        for key in ("strategy", "timeout"):
            yield from _unused(experiment, key, "there is only one process", "remove it, or raise trainer.nproc.")
    if "val" not in experiment.splits:
        for key in ("monitor", "patience"):
            yield from _unused(experiment, key, "there is no validation split", "remove it, or set data.val=10%.")


def unused_by_parts(experiment: Experiment) -> Iterator[Finding]:
    """What shows once the data is open and the model is built."""
    if experiment.samples("train").stream:
        fix = "remove it, or read the source without `stream`."
        yield from _unused(experiment, "group_by_length", "a stream cannot be sorted", fix)
    if not experiment.model.blocks():
        for key in ("activation_checkpointing", "compile"):
            yield from _unused(experiment, key, "the model has no repeated layers", "remove it.")


def overruling_keys(settings: ExperimentSettings, tree: dict[str, object]) -> list[str]:
    """Those of `steps` and `batch_tokens` that were laid over a config with the weaker key, and so are meant to win."""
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


def _unused(experiment: Experiment, key: str, cause: str, fix: str) -> Iterator[Finding]:
    if getattr(experiment.stated.trainer, key) != TrainerSettings.model_fields[key].default:
        finding = Finding("setting-unused", "warning", f"trainer.{key} has no effect: {cause}.", fix)
        yield experiment.placed(finding, ("trainer", key))
