"""Training, from a config to a finished run folder."""

import html
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sennit.api import examples, recording
from sennit.api.concluding import conclude
from sennit.api.outputs import require_inputs_outside
from sennit.api.preparing import fill_caches, help_to_index, on_every_rank
from sennit.compat.model import FlatNetwork
from sennit.config.loading import ConfigLike
from sennit.config.sets import in_set
from sennit.doctor import Report, examine
from sennit.doctor.report import listening
from sennit.errors import ConfigError, Interrupted, SennitError, announce, log, plural
from sennit.experiment import ensembling, reference, resuming
from sennit.experiment.assembly import Experiment, build_experiment, build_task
from sennit.experiment.config import Config, configure
from sennit.experiment.data import Sources, count_steps, load_data, open_all_sources
from sennit.experiment.schema import ExperimentSettings
from sennit.experiment.stored_config import read_config_or_run
from sennit.experiment.unused import overruling_keys, unused_by_parts, unused_settings
from sennit.files import display, write_text
from sennit.ranks import Ranks
from sennit.training import distributed, replacing
from sennit.training.callbacks import build_callback
from sennit.training.deadline import Deadline, command_began
from sennit.training.devices import Compute
from sennit.training.engine import Engine
from sennit.training.launching import launch
from sennit.training.optimizer import build_optimizer
from sennit.training.run_folder import FORMAT, RunFolder
from sennit.training.sets import SetsTrainer
from sennit.training.timeline import Timeline
from sennit.training.trainer import Trainer

_SHARE_OF_TIME_FOR_AN_ENSEMBLE = 0.3


@dataclass(frozen=True)
class Run:
    """Reads a run folder. `sennit.load(run)` gives its model, and a notebook shows its report."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def summary(self) -> dict[str, Any]:
        """Returns the run's status, best step, scores and findings."""
        return RunFolder(self.path).require().summary()

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """Returns the best model's metrics, by split."""
        return self.summary.get("metrics", {})

    @property
    def history(self) -> list[dict[str, Any]]:
        """Returns the rows of metrics.jsonl."""
        return RunFolder(self.path).history()

    def _repr_html_(self) -> str | None:
        """Shows the report in a notebook, in a frame that keeps its style and script from the notebook's own."""
        report = Path(self.path, "report.html")
        if not report.is_file():
            return None
        page = html.escape(report.read_text(encoding="utf-8"))
        style = "width: 100%; height: 720px; border: 0"
        return (
            f'<iframe title="report" sandbox="allow-scripts allow-downloads" style="{style}" srcdoc="{page}"></iframe>'
        )


@dataclass(frozen=True)
class _Claim:
    """Holds what the first rank found in the run folder, which every rank goes by."""

    was_there: bool
    resumes: bool
    run_format: int
    launchers: list[str]


@dataclass(frozen=True)
class _Job:
    experiment: Experiment
    total_steps: int


def train(config: ConfigLike, *overrides: str, overwrite: bool = False) -> Run:
    """Trains, or resumes if `output` holds this experiment. `config` is a file, a recipe's name or a dict."""
    settings, tree = read_config_or_run(config, overrides)
    distributed.require_agreement(settings.trainer)
    if settings.trainer.nproc > 1 and not distributed.is_launched():
        _launch(settings, tree, overwrite)
        return Run(Path(settings.output))
    folder, report, deadline = RunFolder(settings.output), Report(), Deadline(settings.trainer.time_limit)
    compute = Compute.choose(settings.trainer.device)
    timeline = Timeline(compute.device, command_began.get())
    with (
        distributed.joined(compute.device, settings.trainer.timeout) as ranks,
        compute.attention_kernels(training=False),  # For frozen encoders too, which run in the loader's threads.
        listening(report, settings.accept),
        ExitStack() as held,
    ):
        launchers = sorted(set(filter(None, ranks.gather(distributed.launcher(), patient=True))))
        claim = ranks.on_first(lambda: _claim(folder, settings, overwrite, launchers, held))
        configured = configure(settings, tree, run_format=claim.run_format, resumes=claim.resumes)
        # The first rank builds alone and the others after it, so that they find its caches and its record of the run.
        first_job = on_every_rank(
            ranks, lambda: _start(configured, folder, claim, ranks, held) if ranks.is_first else help_to_index(settings)
        )
        if ranks.on_first(lambda: first_job is not None):
            job = on_every_rank(ranks, lambda: first_job or _job(_build(configured, ranks)))
            _run(job, folder, report, deadline, timeline)
    return Run(folder.path)


def _launch(settings: ExperimentSettings, tree: dict[str, Any], overwrite: bool) -> None:
    folder = RunFolder(settings.output)
    # One file cannot show which of two settings was laid over the other.
    overrides = [f"trainer.{key}={getattr(settings.trainer, key)}" for key in overruling_keys(settings, tree)]
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch) / "config.yaml"
        write_text(config, settings.as_yaml(only_stated=True))
        try:
            arguments = ["train", str(config), *overrides, *["--overwrite"] * overwrite]
            launch(settings.trainer.nproc, arguments, settings.trainer.timeout)
        except SennitError:
            if folder.exists():  # The first rank may have been ended before it could do this.
                with suppress(SennitError), folder.locked():
                    replacing.recover(folder)
            raise
    recording.record_configs(folder, tree)


def _claim(
    folder: RunFolder, settings: ExperimentSettings, overwrite: bool, launchers: list[str], held: ExitStack
) -> _Claim:
    """Locks the run folder if there is one, and decides whether its run goes on."""
    for name, part in settings.parts.items():
        with in_set(name):
            if not part.data.train:
                raise ConfigError("config-required", "data.train is missing.", "add it, or give data.train=FILE.")
    resuming.require_own(folder)
    if not folder.exists():
        return _Claim(was_there=False, resumes=False, run_format=FORMAT, launchers=launchers)
    held.enter_context(folder.locked())
    replacing.recover(folder)
    # torchrun restarts with the same flags, and must not wipe out the run that it is recovering.
    is_restart = bool(set(launchers) & set(folder.summary().get("launchers", ())))
    if folder.has_results() and (is_restart or not overwrite):
        return _Claim(was_there=True, resumes=True, run_format=folder.summary()["format"], launchers=launchers)
    require_inputs_outside(folder, settings)
    return _Claim(was_there=True, resumes=False, run_format=FORMAT, launchers=launchers)


def _start(config: Config, folder: RunFolder, claim: _Claim, ranks: Ranks, held: ExitStack) -> _Job | None:
    """On the first rank, checks and builds, and only then writes. Returns None if there is nothing left to train."""
    for finding in unused_settings(config, ranks.size):
        announce(finding)
    sources: dict[str, Sources] = {}
    if config.resumes:
        sources = open_all_sources(config)
        resuming.require_same(folder, config, sources)
        total_steps = config.stated.trainer.steps or count_steps(load_data(config, ["train"], sources))
        resuming.require_no_fewer_steps(folder, total_steps)
        if resuming.is_trained(folder, sources, total_steps, config.stated.trainer):
            how = (
                "change trainer.stop_at" if folder.summary().get("reached") else "raise trainer.epochs or trainer.steps"
            )
            log.info("%s is already trained. To go on, %s.", display(folder.path), how)
            return None
        resuming.require_checkpoint(folder)
    checked = _check(config, ranks, sources) if config.stated.trainer.check else None
    job = _job(checked or _build(config, ranks, sources))
    for finding in (*unused_by_parts(job.experiment), *ensembling.unused_ensemble(job.experiment)):
        announce(finding)
    _record_start(job, folder, claim, held)
    return job


def _check(config: Config, ranks: Ranks, sources: Mapping[str, Sources]) -> Experiment | None:
    """Runs the doctor, and returns the experiment that it built on the way."""
    report = Report()
    with listening(report, config.stated.accept, show=False):
        experiment = examine(config, report, ranks=ranks, opened=sources)
    for finding in report.findings:
        if finding.severity != "error":
            announce(finding)
    if errors := report.of("error"):
        is_config_error = all(error.code.startswith("config-") for error in errors)
        raise (ConfigError if is_config_error else SennitError).of(errors)
    log.info("Checked the data and the model. %s", report.verdict())
    return experiment


def _build(config: Config, ranks: Ranks, sources: Mapping[str, Sources] | None = None) -> Experiment:
    data = load_data(config, opened=sources)
    return build_experiment(data, build_task(data), ranks)


def _job(experiment: Experiment) -> _Job:
    return _Job(experiment, count_steps(experiment))


def _record_start(job: _Job, folder: RunFolder, claim: _Claim, held: ExitStack) -> None:
    if not claim.was_there:
        held.enter_context(folder.locked())
        if folder.exists():
            message = f"another process has just trained in {display(folder.path)}."
            raise SennitError("run-locked", message, "run it again.")
    held.enter_context(replacing.keeping_earlier(folder))
    recording.record_start(job.experiment, folder, job.total_steps, claim.launchers)


def _run(job: _Job, folder: RunFolder, report: Report, deadline: Deadline, timeline: Timeline) -> None:
    experiment = job.experiment
    settings, ranks, model = experiment.settings, experiment.ranks, experiment.model
    splits, trainer_settings = list(experiment.samples_by_split), settings.trainer
    sample_count = sum(len(part.samples("train")) for part in experiment.parts.values())
    sees_all = job.total_steps * trainer_settings.batch_size >= sample_count
    # Under a time limit, training rows are encoded as they are met, so that it can end among them.
    fills_train = sees_all and not deadline.is_set
    with timeline.during("encoding"):
        fill_caches(experiment, [split for split in splits if fills_train or not split.endswith("train")])
    prefetchers = {split: experiment.prefetcher(split) for split in splits}
    engine = Engine(model, experiment.compute, ranks, timeline)
    engine.prepare(trainer_settings.strategy, trainer_settings.activation_checkpointing, trainer_settings.compile)
    named = trainer_settings.callbacks + trainer_settings.trackers if ranks.is_first else []
    callbacks = list(map(build_callback, named))
    started, status, has_ensemble = [], "failed", ensembling.settings_in_effect(experiment) is not None
    try:
        trainer = (SetsTrainer if experiment.sets else Trainer)(
            trainer_settings,
            settings.schedule,
            settings.seed,
            job.total_steps,
            engine,
            build_optimizer(settings.optimizer, model),
            experiment.task,
            prefetchers,
            {split: experiment.ledger(split) for split in splits},
            folder,
            lambda step: recording.record_model(experiment, folder, engine, step),
            callbacks,
            deadline.earlier(_SHARE_OF_TIME_FOR_AN_ENSEMBLE * deadline.left()) if has_ensemble else deadline,
        )
        for callback in callbacks:
            shown = model if experiment.sets else FlatNetwork.of(model)
            callback.on_start(folder.path, settings.as_tree(), shown, trainer.state.step)
            started.append(callback)
        _introduce(experiment, trainer)
        examples.record_untuned_answers(trainer)
        reference.attach(experiment, engine, folder)
        for split in splits:
            is_part = split == "train" and (not sees_all or experiment.samples(split).count is None)
            reference.score_ahead(experiment, split, trainer.micro_batch_size, job.total_steps if is_part else None)
        trainer.fit()
        conclude(experiment, trainer, report, deadline)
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
    parameters, compute = list(experiment.model.parameters()), experiment.compute
    counts = [part.samples("train").count for part in experiment.parts.values()]
    rates = list(dict.fromkeys(group["peak_lr"] for group in trainer.optimizer.param_groups))
    log.info(
        "%s %s of %s weights on %s for %s, at lr %s, in %s on %s.",
        f"Resuming after step {trainer.state.step}:" if trainer.state.step else "Training",
        f"{sum(weight.numel() for weight in parameters if weight.requires_grad):,}",
        f"{sum(weight.numel() for weight in parameters):,}",
        "a stream" if None in counts else plural(sum(filter(None, counts)), "sample"),
        plural(trainer.total_steps, "step"),
        " and, where pretrained, ".join(f"{rate:g}" for rate in rates),
        compute.precision,
        compute.device.type + (f" with {experiment.ranks.size} ranks" if experiment.ranks.size > 1 else ""),
    )
    if experiment.sets:
        mix = experiment.mix()
        drawn = trainer.total_steps / mix.steps_per_epoch * mix.total
        for name, share in mix.shares.items():
            size, passes = plural(mix.sizes[name], "sample"), drawn * share / mix.sizes[name]
            log.info("  %s: %.3g%% of each step, for %.3g passes over its %s.", name, 100 * share, passes, size)
