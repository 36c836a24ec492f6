"""Looking at an experiment without training it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sennit.api.outputs import Output
from sennit.api.training import fill_caches
from sennit.config.loading import ConfigLike
from sennit.data import cache
from sennit.data.fields.text.sentence_pairs import SentencePairsField
from sennit.data.loading.prefetcher import worker_count
from sennit.data.loading.prefill import fill_pixels
from sennit.doctor import Report, examine
from sennit.doctor.reliance import reliance as measure_reliance
from sennit.doctor.report import accepted, listening
from sennit.errors import ConfigError, log, plural
from sennit.experiment.assembly import Experiment
from sennit.experiment.stored_config import read_config_or_run
from sennit.experiment.trained import open_run
from sennit.experiment.unused import unused_settings
from sennit.files import write_lines
from sennit.reporting.html import write_report
from sennit.reporting.intervals import intervals
from sennit.reporting.steps import see_step
from sennit.training import distributed, evaluation
from sennit.training.engine import Engine
from sennit.training.run_folder import RunFolder


def open_experiment(target: ConfigLike, overrides: Sequence[str] = (), trust_code: bool = False) -> Experiment:
    """A config's, or a run folder's with its best model."""
    if isinstance(target, dict) or not Path(target).is_dir():  # type: ignore[arg-type]
        return Experiment(*read_config_or_run(target, overrides))
    return open_run(Path(target), overrides, trust_code)  # type: ignore[arg-type]


def check(config: ConfigLike, *overrides: str, full: bool = False) -> Report:
    """The doctor. With `full`, every row is loaded, and those that passed before are remembered."""
    report, experiment = Report(), Experiment(*read_config_or_run(config, overrides))
    with listening(report, experiment.stated.accept, show=False):
        examine(experiment, report, full)
    report.add(accepted(finding, experiment.stated.accept) for finding in unused_settings(experiment, None))
    return report


def show(
    config: ConfigLike, *overrides: str, split: str = "train", step: int = 1, sheet: str | Path | None = None
) -> dict[str, Any]:
    """What the model sees at a step, counted from 1. `sheet` names a PNG file for its pictures."""
    settings, tree = read_config_or_run(config, overrides)
    if sheet and not Path(sheet).is_relative_to(cache.sheets()):
        Output(sheet).apart_from_config(settings, tree)
    seen = see_step(Experiment(settings, tree), split, step)
    return seen.as_json() | ({"sheet": str(sheet)} if sheet and seen.write_sheet(Path(sheet)) else {})


def evaluate(
    target: ConfigLike, *overrides: str, split: str | None = None, reliance: bool = False, trust_code: bool = False
) -> dict[str, Any]:
    """Metrics of a run's best model, or of a config's model as it loads: on val, or on test where there is no val."""
    experiment = open_experiment(target, overrides, trust_code)
    unsharded = experiment.stated.trainer.model_copy(update={"strategy": "ddp"})
    experiment.stated = experiment.stated.model_copy(update={"trainer": unsharded})
    split = split or next((each for each in ("val", "test") if each in experiment.splits), "val")
    with distributed.joined(experiment.compute.device, experiment.stated.trainer.timeout) as experiment.ranks:
        with listening(Report(), experiment.stated.accept):
            engine, result = _evaluated(experiment, split)
        outcome = {"split": split, "rows": len(result.rows), "skipped": len(result.skipped), "metrics": result.metrics}
        outcome["intervals"] = intervals(result.metrics, result.rows)
        return outcome | ({"reliance": measure_reliance(experiment, engine, split, result)} if reliance else {})


def _evaluated(experiment: Experiment, split: str) -> tuple[Engine, evaluation.Evaluation]:
    experiment.ranks.together(lambda: bool(experiment.samples(split) and experiment.model))
    engine = Engine(experiment.model.to(experiment.compute.device), experiment.compute, experiment.ranks)
    fill_caches(experiment, [split])
    size = experiment.settings.trainer.micro_batch_size
    micro_batch_size = size if isinstance(size, int) else None
    return engine, evaluation.evaluate(
        engine, experiment.task, experiment.feed(split), experiment.ledger(split), micro_batch_size
    )


def report(run: str | Path, *overrides: str, output: Path | None = None, trust_code: bool = False) -> Path:
    """Write a run's report.html again, as for a run that is not finished."""
    folder = RunFolder(run).require()
    experiment = open_experiment(run, overrides, trust_code)
    if output:
        guard = Output(output, is_report_of=folder.path)
        guard.apart_from_config(experiment.stated, experiment.tree)
        guard.apart_from_run(folder.path)
    rows = _evaluated(experiment, "val")[1].rows if "val" in experiment.splits else []
    return write_report(folder, experiment, rows, output)


def prepare(config: ConfigLike, *overrides: str, pairs: Path | None = None) -> None:
    """Fill every cache that training would. `pairs` names a file for the first epoch's sentence pairs."""
    experiment = Experiment(*read_config_or_run(config, overrides))
    if pairs:
        Output(pairs).apart_from_config(experiment.stated, experiment.tree)
    for split in experiment.scored_splits:
        samples = experiment.samples(split)
        fill_pixels(samples, worker_count(experiment.settings.data.workers))
        log.info("%s: %s.", split, "a stream" if samples.stream else plural(len(samples), "sample"))
    if "train" in experiment.splits:
        log.info("Training will take %s.", plural(experiment.total_steps, "step"))
    if any(each and each.frozen for each in experiment.settings.model.encoders.values()):
        fill_caches(experiment, experiment.scored_splits)
    if pairs:
        _write_pairs(experiment, pairs)


def _write_pairs(experiment: Experiment, path: Path) -> None:
    samples = experiment.samples("train")
    name = next((name for name, field in samples.fields.items() if isinstance(field, SentencePairsField)), None)
    if name is None or samples.stream or not samples.fields[name].settings.next_sentence:
        raise ConfigError("config-value", "--pairs needs a `sentence_pairs` field on indexed data.", "leave it out.")
    ledger = experiment.ledger("train")

    def rows() -> Any:
        for start in range(0, len(samples), 256):
            loaded = samples.load(samples.pick(range(start, min(start + 256, len(samples)))))
            ledger.add(loaded.skipped)
            ledger.enforce()
            yield from (sample.fields[name].pair(sample)._asdict() for sample in loaded.samples)

    write_lines(path, rows())
