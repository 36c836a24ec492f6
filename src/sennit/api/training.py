"""Training, from a config to a finished run folder."""

import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sennit import registry
from sennit.api import recording
from sennit.api.outputs import require_inputs_outside
from sennit.config.loading import ConfigLike
from sennit.data.loading.prefetcher import worker_count
from sennit.data.loading.prefill import fill_features
from sennit.doctor import Report, examine
from sennit.doctor.learning import learning_findings
from sennit.doctor.report import listening
from sennit.errors import ConfigError, Interrupted, SennitError, announce, log, plural
from sennit.experiment import resuming, starting
from sennit.experiment.assembly import Experiment
from sennit.experiment.schema import ExperimentSettings
from sennit.experiment.stored_config import read_config_or_run
from sennit.experiment.unused import overruling_keys, unused_by_parts, unused_settings
from sennit.experiment.weight_files import read_weights
from sennit.files import display, write_text
from sennit.reporting.html import write_report
from sennit.reporting.intervals import intervals
from sennit.training import distributed, replacing
from sennit.training.devices import Compute
from sennit.training.engine import Engine
from sennit.training.meter import metrics_line
from sennit.training.optimizer import build_optimizer
from sennit.training.run_folder import FORMAT, RunFolder
from sennit.training.trainer import Trainer

_STEPS_OF_A_TRIAL = 10


@dataclass(frozen=True)
class Run:
    """A run folder. `sennit.load(run)` gives its model."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def summary(self) -> dict[str, Any]:
        return RunFolder(self.path).require().summary()

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """The best model's, by split."""
        return self.summary.get("metrics", {})

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return RunFolder(self.path).history()


def train(config: ConfigLike, *overrides: str, overwrite: bool = False) -> Run:
    """Train, or resume if `output` holds this experiment. `config` is a file, a recipe's name or a dict."""
    settings, tree = read_config_or_run(config, overrides)
    distributed.require_agreement(settings.trainer)
    if settings.trainer.nproc > 1 and not distributed.is_launched():
        _launch(settings, tree, overwrite)
        return Run(Path(settings.output))
    folder, report = RunFolder(settings.output), Report()
    device = Compute.choose(settings.trainer.device).device
    with (
        distributed.joined(device, settings.trainer.timeout) as ranks,
        listening(report, settings.accept),
        ExitStack() as held,
    ):
        experiment = Experiment(settings, tree, ranks=ranks)
        launchers = sorted(set(filter(None, ranks.gather(distributed.launcher(), patient=True))))
        if ranks.on_first(lambda: _prepare(experiment, folder, report, overwrite, launchers, held)):
            decided = ranks.on_first(lambda: (experiment.resumes, experiment.run_format))
            experiment.resumes, experiment.run_format = decided
            ranks.together(lambda: _assemble(experiment))
            _run(experiment, folder, report)
    return Run(folder.path)


def _launch(settings: ExperimentSettings, tree: dict[str, Any], overwrite: bool) -> None:
    folder = RunFolder(settings.output)
    # One file cannot show which of two settings was laid over the other.
    overrides = [f"trainer.{key}={getattr(settings.trainer, key)}" for key in overruling_keys(settings, tree)]
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch) / "config.yaml"
        write_text(config, settings.as_yaml(only_stated=True))
        try:
            distributed.launch(settings.trainer.nproc, ["train", str(config), *overrides, *["--overwrite"] * overwrite])
        except SennitError:
            if folder.exists():  # The first rank may have been ended before it could do this.
                with suppress(SennitError), folder.locked():
                    replacing.recover(folder)
            raise
    recording.record_configs(folder, tree)


def _prepare(
    experiment: Experiment, folder: RunFolder, report: Report, overwrite: bool, launchers: list[str], held: ExitStack
) -> bool:
    """On the first rank: refuse, check, and only then write. False if there is nothing left to do."""
    if not experiment.stated.data.train:
        raise ConfigError("config-required", "data.train is missing.", "add it, or give data.train=FILE.")
    resuming.require_own(folder)
    if was_there := folder.exists():
        held.enter_context(folder.locked())
        replacing.recover(folder)
        # torchrun restarts with the same flags, and must not wipe out the run that it is recovering.
        is_restart = bool(set(launchers) & set(folder.summary().get("launchers", ())))
        experiment.resumes = folder.has_results() and (is_restart or not overwrite)
    experiment.run_format = folder.summary()["format"] if experiment.resumes else FORMAT
    for finding in unused_settings(experiment, experiment.ranks.size):
        announce(finding)
    if experiment.resumes:
        resuming.require_same(folder, experiment)
        if resuming.is_trained(folder, experiment):
            log.info("%s is already trained. To go on, raise trainer.epochs or trainer.steps.", display(folder.path))
            return False
        resuming.require_checkpoint(folder)
    elif was_there:
        require_inputs_outside(folder, experiment.stated)
    if experiment.stated.trainer.check:
        _check(experiment, report)
    _assemble(experiment)
    for finding in unused_by_parts(experiment):
        announce(finding)
    if not was_there:
        held.enter_context(folder.locked())
        if folder.exists():
            raise SennitError(
                "run-locked", f"another process has just trained in {display(folder.path)}.", "run it again."
            )
    held.enter_context(replacing.keeping_earlier(folder))
    recording.record_start(experiment, folder, launchers)
    return True


def _check(experiment: Experiment, report: Report) -> None:
    found = Report()
    examine(experiment, found)
    for finding in found.findings:
        if finding.severity != "error":
            announce(finding)
    if errors := found.of("error"):
        raise (ConfigError if all(each.code.startswith("config-") for each in errors) else SennitError).of(errors)
    log.info("Checked the data and the model. %s", report.verdict())


def _assemble(experiment: Experiment) -> None:
    for split in experiment.scored_splits:
        experiment.samples(split)
    experiment.model, experiment.total_steps  # noqa: B018


def fill_caches(experiment: Experiment, splits: list[str]) -> None:
    """Ranks that see one cache folder share the work. What is missing from another machine's is made as it is met."""
    ranks, workers = experiment.ranks, worker_count(experiment.settings.data.workers)
    for split in splits if experiment.model.cacheable() else ():
        samples = experiment.samples(split).wrapped(experiment.through_frozen)
        ranks.together(lambda: fill_features(samples, workers, ranks.rank, ranks.size))  # noqa: B023 - called at once


def _run(experiment: Experiment, folder: RunFolder, report: Report) -> None:
    settings, ranks, model = experiment.settings, experiment.ranks, experiment.model
    splits, own = experiment.scored_splits, settings.trainer
    sees_all = experiment.total_steps * own.batch_size >= len(experiment.samples("train"))
    fill_caches(experiment, [split for split in splits if split != "train" or sees_all])
    feeds = {split: experiment.feed(split) for split in splits}
    engine = Engine(model, experiment.compute, ranks)
    engine.prepare(own.strategy, own.activation_checkpointing, own.compile)
    callbacks = [
        registry.lookup("callback", each.type)(each) for each in own.callbacks + own.trackers if ranks.is_first
    ]
    started, status = [], "failed"
    try:
        trainer = Trainer(
            own,
            settings.schedule,
            settings.seed,
            experiment.total_steps,
            engine,
            build_optimizer(settings.optimizer, model),
            experiment.task,
            feeds,
            {split: experiment.ledger(split) for split in splits},
            folder,
            lambda step: recording.record_model(experiment, folder, engine, step),
            callbacks,
        )
        for callback in callbacks:
            callback.on_start(folder.path, settings.as_tree(), model, trainer.state.step)
            started.append(callback)
        _introduce(experiment, trainer)
        trainer.fit()
        _conclude(experiment, trainer, report)
        status = "finished"
    except (Interrupted, KeyboardInterrupt):
        status = "interrupted"
        raise
    finally:
        if ranks.is_first and status != "finished":
            with suppress(SennitError):  # The disk may be what failed.
                folder.update(status=status)
        for callback in started:
            callback.on_end(status)


def _introduce(experiment: Experiment, trainer: Trainer) -> None:
    parameters, compute, samples = list(experiment.model.parameters()), experiment.compute, experiment.samples("train")
    rates = list(dict.fromkeys(group["peak_lr"] for group in trainer.optimizer.param_groups))
    log.info(
        "%s %s of %s weights on %s for %s, at lr %s, in %s on %s.",
        f"Resuming after step {trainer.state.step}:" if trainer.state.step else "Training",
        f"{sum(each.numel() for each in parameters if each.requires_grad):,}",
        f"{sum(each.numel() for each in parameters):,}",
        "a stream" if samples.stream else plural(len(samples), "sample"),
        plural(trainer.total_steps, "step"),
        " and, where pretrained, ".join(f"{rate:g}" for rate in rates),
        compute.precision,
        compute.device.type + (f" with {experiment.ranks.size} ranks" if experiment.ranks.size > 1 else ""),
    )


def _conclude(experiment: Experiment, trainer: Trainer, report: Report) -> None:
    folder, state, meter = trainer.folder, trainer.state, trainer.meter
    if state.step < trainer.total_steps:
        log.info("Stopped early: %s brought no better model.", plural(state.evaluations_since_best, "evaluation"))
    if state.best_step != state.step:
        trainer.engine.load_whole(read_weights(folder.model, only_trained=True))
    results = {"val": trainer.best or trainer.evaluate("val")} if "val" in trainer.feeds else {}
    results |= {"test": trainer.evaluate("test")} if "test" in trainer.feeds else {}
    for split, result in results.items():
        for finding in learning_findings(experiment.task, result, split, state.step < _STEPS_OF_A_TRIAL):
            announce(finding)

    def write() -> None:
        if folder.summary().get("has_frozen_copy"):
            starting.drop_copy(folder)
            folder.update(has_frozen_copy=False)
        folder.save_ledgers(trainer.ledgers)
        folder.update(
            status="finished",
            step=state.step,
            best_step=state.best_step,
            metrics={split: result.metrics for split, result in results.items()},
            intervals={split: intervals(result.metrics, result.rows) for split, result in results.items()},
            skipped={split: len(ledger.rows) for split, ledger in trainer.ledgers.items()},
            findings=list(map(asdict, report.findings)),
            **({"speed": meter.shares() | {"packed": experiment.model.runs_packed}} if meter.elapsed else {}),
        )
        write_report(folder, experiment, results["val"].rows if "val" in results else [])

    experiment.ranks.on_first(write)
    for split, result in results.items():
        log.info("Best model (step %d), %s: %s", state.best_step, split, metrics_line(result.metrics))
    if left_out := sum(len(ledger.rows) for ledger in trainer.ledgers.values()):
        log.warning("%s left out, as listed in %s.", plural(left_out, "row"), display(folder.path / "skipped.jsonl"))
    log.info("The model is in %s, and the report in %s.", display(folder.model), display(folder.path / "report.html"))
