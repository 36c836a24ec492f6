"""Looking at an experiment without training it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from sennit.api.examples import examples_of
from sennit.api.outputs import Output
from sennit.api.prediction import load
from sennit.api.preparing import fill_caches, on_every_rank
from sennit.api.reranking import reranked_recalls
from sennit.config.loading import ConfigLike
from sennit.config.sets import in_set
from sennit.data import cache
from sennit.data.fields.protocols import MakesPairs
from sennit.data.loading.prefetcher import worker_count
from sennit.data.loading.prefill import fill_pixels
from sennit.doctor import Report, examine
from sennit.doctor.reliance import reliance as measure_reliance
from sennit.doctor.report import accepted, listening
from sennit.errors import ConfigError, log, plural, warn
from sennit.experiment import reference
from sennit.experiment.assembly import Experiment, build_experiment, build_task
from sennit.experiment.config import Config, configure
from sennit.experiment.data import ExperimentData, count_steps, load_data, require_split
from sennit.experiment.groups import mark_groups
from sennit.experiment.schema import is_share
from sennit.experiment.stored_config import read_config_or_run
from sennit.experiment.trained import open_run
from sennit.experiment.unused import unused_settings
from sennit.files import write_lines
from sennit.ranks import ALONE, Ranks
from sennit.reporting.html import write_report
from sennit.reporting.steps import see_sets, see_step
from sennit.tasks.sets import Tasks
from sennit.training import distributed, evaluation
from sennit.training.engine import Engine
from sennit.training.run_folder import RunFolder


def _read(config: ConfigLike, overrides: Sequence[str]) -> Config:
    return configure(*read_config_or_run(config, overrides))


def _read_with_model(target: ConfigLike, overrides: Sequence[str], trust_code: bool) -> Config:
    """Reads a config, or a run folder with its best model."""
    if isinstance(target, str | PathLike) and Path(target).is_dir():
        return open_run(Path(target), overrides, trust_code)
    return _read(target, overrides)


def _build(config: Config, splits: Sequence[str], ranks: Ranks = ALONE) -> Experiment:
    data = load_data(config, splits)
    return build_experiment(data, build_task(data), ranks)


def check(config: ConfigLike, *overrides: str, full: bool = False) -> Report:
    """Runs the doctor. With `full`, every row is loaded, and those that passed before are remembered."""
    report, on_reading = Report(), Report()
    with listening(on_reading, show=False):
        configured = _read(config, overrides)
    accept = configured.stated.accept
    report.add(accepted(finding, accept) for finding in on_reading.findings)
    with listening(report, accept, show=False):
        examine(configured, report, full)
    report.add(accepted(finding, accept) for finding in unused_settings(configured, None))
    return report


def show(
    config: ConfigLike, *overrides: str, split: str = "train", step: int = 1, sheet: str | Path | None = None
) -> dict[str, Any]:
    """Returns what the model sees at a step, counted from 1. `sheet` names a PNG file for its pictures."""
    configured = _read(config, overrides)
    if sheet and not Path(sheet).is_relative_to(cache.sheets()):
        Output(sheet).apart_from_config(configured.stated, configured.tree)
    seen = (see_sets if configured.sets else see_step)(load_data(configured, [split]), split, step)
    return seen.as_json() | ({"sheet": str(sheet)} if sheet and seen.write_sheet(Path(sheet)) else {})


def evaluate(
    target: ConfigLike,
    *overrides: str,
    split: str | None = None,
    reliance: bool = False,
    trust_code: bool = False,
    rerank: str | PathLike[str] | None = None,
    candidates: int = 20,
) -> dict[str, Any]:
    """Metrics of a run's best model, or of a config's model as it loads: on val, or on test where there is no val.

    `rerank` names a run that was trained on matching, to put a contrastive model's first `candidates` in order again.
    """
    matcher = load(rerank, trust_code=trust_code) if rerank else None
    config = _unsharded(_read_with_model(target, overrides, trust_code))
    if matcher and config.sets:
        raise ConfigError("model-unfit", "--rerank scores a model with one task, and this has `sets`.", "leave it out.")
    if not split:
        split = "test" if "test" in config.splits and ("val" not in config.splits or _was_refitted(config)) else "val"
    if split == "val" and config.trained and _was_refitted(config):
        message = "its ensemble was fitted again with the rows of val, so these scores are too good."
        warn("val-learned", message, "read the scores of val in its report, which are from before that.")
    with distributed.joined(config.compute.device, config.stated.trainer.timeout) as ranks:
        with listening(Report(), config.stated.accept):
            experiment = on_every_rank(ranks, lambda: _build(config, [split], ranks))
            result = _evaluated(experiment, split)
        if matcher:
            recalls = reranked_recalls(experiment, split, result.rows, matcher, candidates)
            result = replace(result, measurements=result.measurements | recalls)
        outcome = {"split": split, "rows": len(result.rows), "skipped": len(result.skipped), "metrics": result.metrics}
        outcome |= {"intervals": result.intervals, "groups": result.group_count}
        if result.answers:
            outcome |= {"generated": len(result.answers), "examples": examples_of(result.answers, "answer")}
        if result.sets:
            outcome["sets"] = {
                name: {"rows": len(part.rows), "skipped": len(part.skipped)} for name, part in result.sets.items()
            }
        return outcome | ({"reliance": _reliance(experiment, split, result)} if reliance else {})


def _reliance(experiment: Experiment, split: str, result: evaluation.Evaluation) -> dict[str, dict[str, float]]:
    drops: dict[str, dict[str, float]] = {}
    for name, whole in result.parts.items():
        part = experiment.parts[name]
        with in_set(name):
            by_field = measure_reliance(part, Engine(part.model, part.compute, part.ranks), split, whole)
        drops |= {f"{name}/{field}" if name else field: drop for field, drop in by_field.items()}
    return drops


def _was_refitted(config: Config) -> bool:
    """Tells whether the trained model has learned from the rows that the config holds out."""
    if not config.trained or not is_share(config.stated.data.val):
        return False
    return bool(RunFolder(config.trained.folder.parent).summary().get("refitted"))


def _unsharded(config: Config) -> Config:
    """Every rank that scores holds the whole model."""
    trainer = config.stated.trainer.model_copy(update={"strategy": "ddp"})
    return replace(config, stated=config.stated.model_copy(update={"trainer": trainer}))


def _evaluated(experiment: Experiment, split: str) -> evaluation.Evaluation:
    if isinstance(experiment.task, Tasks):
        results = {}
        for name, part in experiment.sets.items():
            if split in part.splits:
                with in_set(name):
                    results[name] = _evaluated(part, split)
        return evaluation.Evaluation.of_sets(experiment.task, results)
    engine = Engine(experiment.model.to(experiment.compute.device), experiment.compute, experiment.ranks)
    fill_caches(experiment, [split])
    size = experiment.settings.trainer.micro_batch_size
    micro_batch_size = size if isinstance(size, int) else None
    if trained := experiment.config.trained:
        reference.attach(experiment, engine, RunFolder(trained.folder.parent))
        reference.score_ahead(experiment, split, micro_batch_size)
    result = evaluation.evaluate(
        engine, experiment.task, experiment.prefetcher(split), experiment.ledger(split), micro_batch_size
    )
    mark_groups(experiment, split, result)
    return result


def report(
    run: str | Path, *overrides: str, output: Path | None = None, trust_code: bool = False, reliance: bool = False
) -> Path:
    """Writes a run's report.html again, as for a run that is not finished. `reliance` measures that anew."""
    folder = RunFolder(run).require()
    config = _read_with_model(run, overrides, trust_code)
    if output:
        guard = Output(output, is_report_of=folder.path)
        guard.apart_from_config(config.stated, config.tree)
        guard.apart_from_run(folder.path)
    has_test_scores = "test" in config.splits and "test" in folder.summary().get("metrics", {})
    split = "val" if "val" in config.splits else "test" if has_test_scores else None
    experiment = _build(config, [split, "train"] if split else ["train"])
    if split is None:
        return write_report(folder, experiment, None, output)
    result = _evaluated(experiment, split)
    anew: dict[str, Any] = {"has_learned_val": split == "val" and _was_refitted(config)}
    if examples := examples_of(result.answers, "after", folder.summary().get("examples", ())):
        anew["examples"] = examples
    if reliance:
        anew["reliance"] = _reliance(experiment, split, result)
    return write_report(folder, experiment, (split, result), output, anew)


def prepare(config: ConfigLike, *overrides: str, pairs: Path | None = None) -> None:
    """Fills every cache that training would. `pairs` names a file for the first epoch's sentence pairs."""
    configured = _read(config, overrides)
    if pairs and configured.sets:
        raise ConfigError("config-value", "--pairs takes a config with one task, and this has `sets`.", "leave it out.")
    if pairs:
        Output(pairs).apart_from_config(configured.stated, configured.tree)
    data = load_data(configured)
    for split, samples in data.samples_by_split.items():
        fill_pixels(samples, worker_count(data.settings.data.workers))
        log.info("%s: %s.", split, "a stream" if samples.count is None else plural(samples.count, "sample"))
    if "train" in data.splits:
        log.info("Training will take %s.", plural(count_steps(data), "step"))
    has_frozen_encoder = any(encoder and encoder.frozen for encoder in data.settings.model.encoders.values())
    if has_frozen_encoder and data.samples_by_split:
        fill_caches(build_experiment(data, build_task(data)), list(data.samples_by_split))
    if pairs:
        _write_pairs(data, pairs)


def _write_pairs(data: ExperimentData, path: Path) -> None:
    require_split(data.config, "train")
    samples = data.samples("train")
    name = next(
        (name for name, field in samples.fields.items() if isinstance(field, MakesPairs) and field.makes_pairs), None
    )
    if name is None or samples.count is None:
        raise ConfigError("config-value", "--pairs needs a `sentence_pairs` field on indexed data.", "leave it out.")
    ledger = data.ledger("train")

    def rows() -> Iterator[dict[str, Any]]:
        for start in range(0, len(samples), 256):
            loaded = samples.load(samples.pick(range(start, min(start + 256, len(samples)))))
            ledger.add(loaded.skipped)
            ledger.enforce()
            yield from (sample.fields[name].pair_row(sample) for sample in loaded.samples)

    write_lines(path, rows())
