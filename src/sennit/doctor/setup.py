"""Settings that are each valid, but wrong together."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from sennit import registry
from sennit.config.settings import share_of
from sennit.data.fields.protocols import HasVocabulary
from sennit.data.fields.text.tokenizer import Tokenizer
from sennit.errors import Finding, Place, listing
from sennit.experiment.assembly import Experiment
from sennit.experiment.data import ExperimentData, count_steps
from sennit.files import display
from sennit.tasks import Task
from sennit.training.optimizer import build_optimizer

_WRECKING_RATE = 5e-4


def tokenizers(data: ExperimentData) -> Iterator[Finding]:
    """Finds the fields whose tokenizer is not the one that their pretrained model learned with."""
    config, model_settings = data.config, data.settings.model
    for name, field in data.fields.items():
        expected = config.model_class.field_defaults(model_settings, name, field.modality).get("tokenizer")
        if not isinstance(field, HasVocabulary) or not expected or expected == field.tokenizer_name:
            continue
        expected_ids, ids = Tokenizer.load(expected).whole.get_vocab(), field.vocabulary()
        share = sum(ids.get(token) == number for token, number in expected_ids.items()) / len(expected_ids)
        if share < 0.99 and getattr(model_settings, "pretrained", True):
            message = (
                f'the tokenizer of "{name}" gives only {share:.0%} of tokens the ids that {expected} was trained with.'
            )
            finding = Finding("tokenizer-mismatch", "error", message, f"remove data.fields.{name}.tokenizer.")
            yield config.placed(finding, ("data", "fields", name, "tokenizer"))


def task_columns(data: ExperimentData, task: Task) -> Iterator[Finding]:
    for split, samples in data.samples_by_split.items():
        if split != "train":
            yield from task.review_columns(samples.sources)


def training(experiment: Experiment) -> Iterator[Finding]:
    config = experiment.config
    settings, model, steps = experiment.settings, experiment.model, count_steps(experiment)
    with config.at("optimizer"):
        build_optimizer(settings.optimizer, model)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    rate = settings.optimizer.rate_for_pretrained(model)
    if rate > _WRECKING_RATE and "adam" in settings.optimizer.type.lower() and model.pretrained_names & trained.keys():
        message = (
            f"pretrained weights would train at a rate of {rate:g}, which usually wipes out what they have learned."
        )
        finding = Finding(
            "lr-high", "warning", message, "set optimizer.pretrained_lr=5e-5, or freeze them, or use LoRA."
        )
        yield config.placed(finding, ("optimizer", "lr"))
    if (warmup := share_of(settings.schedule.warmup, steps)) >= steps > 1:
        message = f"the warm-up takes {warmup:,} steps, and the run has {steps:,}, so the rate never reaches its peak."
        yield config.placed(
            Finding("warmup-long", "warning", message, "set schedule.warmup=10%."), ("schedule", "warmup")
        )
    if experiment.task.needs_negatives and settings.trainer.batch_size < 2 and not settings.trainer.batch_tokens:
        message = "a step of one sample has no negatives, so nothing would be learned."
        yield config.placed(
            Finding("negatives-none", "error", message, "raise trainer.batch_size."), ("trainer", "batch_size")
        )
    yield from _sets(experiment, steps) if experiment.sets else ()
    if "val" not in experiment.splits:
        severity = "warning" if settings.trainer.patience or settings.trainer.monitor else "info"
        message = "there is no validation split, so the last model is kept, and overfitting will not show."
        fix = f"set {'sets.NAME.' * bool(experiment.sets)}data.val=10%."
        yield config.placed(Finding("val-missing", severity, message, fix), ("data", "train"))  # type: ignore[arg-type]
    total, changing = (sum(weight.nbytes for weight in group) for group in (model.parameters(), trained.values()))
    yield from _disk(Path(settings.output), total + changing * (1 + 3 * (settings.trainer.keep + 1)))


def _sets(experiment: Experiment, steps: int) -> Iterator[Finding]:
    config, batch_size = experiment.config, experiment.settings.trainer.batch_size
    for name, share in experiment.mix().shares.items():
        part = experiment.sets[name]
        fix = "raise trainer.batch_size, or give the set a larger share with `mix`."
        if part.task.needs_negatives and share * batch_size < 2:
            message = f'the set "{name}" has {share * batch_size:.1f} samples in a step, too few to have negatives.'
            yield config.placed(Finding("negatives-none", "error", message, fix), ("sets", name))
        elif share * batch_size * steps < 1:
            message = f'the set "{name}" has {share:.2g} of the samples, which is less than one in the whole run.'
            yield config.placed(Finding("sets-unfit", "warning", message, fix), ("sets", name))
        if "val" in experiment.splits and "val" not in part.splits:
            message = f'the set "{name}" has no validation split, so it has no say in which model is kept.'
            yield config.placed(
                Finding("val-missing", "info", message, f"set sets.{name}.data.val=10%."), ("sets", name)
            )


def _disk(output: Path, needed: int) -> Iterator[Finding]:
    free = shutil.disk_usage(next(folder for folder in (output, *output.parents) if folder.exists())).free
    if free < needed:
        message = f"the model and checkpoints will take about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free."
        yield Finding(
            "disk-low", "warning", message, "free some space, or lower trainer.keep.", *Place(display(output))
        )


def monitor(experiment: Experiment, measured: list[str]) -> Iterator[Finding]:
    """Refuses a monitor that is neither among the metrics of a few rows, nor one that more rows could give."""
    name = experiment.settings.trainer.monitor
    known = [*measured, experiment.task.monitor]
    if name and name not in known and not experiment.task.may_measure(name):
        prefix = f"{experiment.config.set_name}/".lstrip("/")
        message = f'trainer.monitor is "{prefix}{name}", which this task does not measure.'
        fix = f"choose one of {listing((prefix + metric for metric in dict.fromkeys(known)), 20)}."
        fix = f"add {name} to task.metrics, or {fix}" if name in registry.names("metric") else fix
        yield experiment.config.placed(Finding("config-value", "error", message, fix), ("trainer", "monitor"))
