"""The end of a run: the best weights get their ensemble and decisions, are scored, and are reported."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from sennit.api import examples
from sennit.config.sets import in_set, of_set
from sennit.doctor import Report
from sennit.doctor.learning import learning_findings
from sennit.doctor.reliance import Reliance, can_measure_reliance, reliance
from sennit.ensemble.model import Ensemble
from sennit.errors import SennitError, announce, log, note, plural, silenced, warn
from sennit.experiment import ensembling, starting
from sennit.experiment.assembly import Experiment
from sennit.experiment.fitted import write_fitted
from sennit.experiment.groups import mark_groups
from sennit.experiment.schema import is_share
from sennit.experiment.weight_files import read_weights
from sennit.files import display
from sennit.reporting.html import write_report
from sennit.reporting.verdict import baselines_of
from sennit.training.deadline import Deadline
from sennit.training.evaluation import Evaluation
from sennit.training.flops import peak_flops
from sennit.training.meter import metrics_line
from sennit.training.run_files import FITTED
from sennit.training.sets import select
from sennit.training.timeline import time_line
from sennit.training.trainer import Trainer

_STEPS_OF_A_TRIAL = 10
_SECONDS_FOR_A_SHARE_OF_PEAK = 5
_SHARE_OF_SAMPLES_FOR_RELIANCE = 0.4


def conclude(experiment: Experiment, trainer: Trainer, report: Report, deadline: Deadline) -> None:
    folder, state, meter = trainer.folder, trainer.state, trainer.meter
    if trainer.is_out_of_time:
        message = f"trainer.time_limit ended the training after {state.step:,} of {trainer.total_steps:,} steps."
        note("time-limit", message, "the same command goes on for as long again.")
    elif state.step < trainer.total_steps and trainer.has_reached_goal:
        log.info("Stopped early: val has reached trainer.stop_at.")
    elif state.step < trainer.total_steps:
        log.info("Stopped early: %s brought no better model.", plural(state.evaluations_since_best, "evaluation"))
    if state.best_step != state.step:
        trainer.engine.load_whole(read_weights(folder.model, only_trained=True))
    trainer.timeline.switch("evaluation")
    results, drops = _finish_model(experiment, trainer, deadline.earlier(trainer.seconds_to_conclude()))
    if trainer.has_split("test"):
        results["test"] = _scored(experiment, trainer, "test")
        drops = drops if "val" in results else _reliance(experiment, trainer, "test", results["test"])
    for split, result in results.items():
        for name, part in result.parts.items():
            for finding in learning_findings(experiment.parts[name].task, part, split, state.step < _STEPS_OF_A_TRIAL):
                announce(of_set(finding, name))

    trainer.timeline.switch("other")
    speed = _speed(experiment, trainer) if meter.elapsed else {}
    answers = next(iter(results.values())).answers if results else []

    def write() -> None:
        if answers:
            folder.update(examples=examples.examples_of(answers, "after", folder.summary().get("examples", ())))
            examples.log_examples(folder.summary()["examples"])
        if folder.summary().get("has_frozen_copy"):
            starting.drop_copy(folder)
            folder.update(has_frozen_copy=False)
        folder.save_ledgers(trainer.ledgers)
        folder.update(
            status="finished",
            step=state.step,
            best_step=state.best_step,
            stopped_early=state.step < trainer.total_steps and not trainer.is_out_of_time,
            reached=state.reached if trainer.has_reached_goal else {},
            monitor=_monitor(experiment, results),
            metrics={split: result.metrics for split, result in results.items()},
            intervals={split: result.intervals for split, result in results.items()},
            rows={split: len(result.rows) for split, result in results.items()},
            groups={split: result.group_count for split, result in results.items()},
            baselines={split: baselines_of(experiment, result) for split, result in results.items()},
            reliance=drops,
            skipped={split: len(ledger.rows) for split, ledger in trainer.ledgers.items()},
            findings=list(map(asdict, report.findings)),
            **({"speed": speed} if speed else {}),
        )
        write_report(folder, experiment, next(iter(results.items()), None))

    experiment.ranks.on_first(write)
    if deadline.left() < -1:
        message = f"the run took {-deadline.left():,.0f} s longer than trainer.time_limit."
        warn("time-limit", message, "allow more: loading, one step and the scoring of val and test are never left out.")
    if speed:
        peak = (
            f" The steps ran at {speed['share_of_peak']:.0%} of the device's peak." if "share_of_peak" in speed else ""
        )
        log.info("It took %s.%s", time_line(speed["seconds"]), peak)
    for split, result in results.items():
        log.info("Best model (step %d), %s: %s", state.best_step, split, metrics_line(result.metrics))
    if left_out := sum(len(ledger.rows) for ledger in trainer.ledgers.values()):
        log.warning("%s left out, as listed in %s.", plural(left_out, "row"), display(folder.path / "skipped.jsonl"))
    log.info("The model is in %s, and the report in %s.", display(folder.model), display(folder.path / "report.html"))


def _speed(experiment: Experiment, trainer: Trainer) -> dict[str, Any]:
    """Records where this start's time went on the first rank. A short run's share of the peak would be noise."""
    meter = trainer.meter
    speed = meter.shares() | {"packed": experiment.model.runs_packed, "seconds": trainer.timeline.seconds()}
    if meter.elapsed > _SECONDS_FOR_A_SHARE_OF_PEAK and (rate := meter.flops_per_second()):
        speed |= {"flops_per_s": rate, "share_of_peak": rate / (peak_flops(experiment.compute) or rate)}
    return speed


def _monitor(experiment: Experiment, results: dict[str, Evaluation]) -> dict[str, object]:
    """Records the task's main metric, which metrics are better when higher, and which go from 0 to 1, for `compare`."""
    measured = next(iter(results.values())).measurements if results else {}
    higher = [name for name, found in measured.items() if found.metric.higher_is_better]
    shares = [name for name, found in measured.items() if found.metric.bounds == (0, 1)]
    return {
        "main": experiment.task.main_metric or experiment.task.monitor,
        "added": list(experiment.task.added_metrics),
        "higher_is_better": higher,
        "shares": shares,
    }


def _scored(experiment: Experiment, trainer: Trainer, split: str, known: Evaluation | None = None) -> Evaluation:
    result = known or trainer.evaluate(split)
    mark_groups(experiment, split, result)
    return result


def _reliance(experiment: Experiment, trainer: Trainer, split: str, result: Evaluation) -> Reliance:
    """Takes a pass over the split for each field, and so is left out where that would add much to the run."""
    drops: Reliance = {}
    trained_samples = trainer.state.step * trainer.settings.batch_size
    for name, whole in () if trainer.deadline.is_set else result.parts.items():
        part = experiment.parts[name]
        fields, samples = part.model.inputs, part.samples(split)
        is_cheap = len(fields) * len(whole.rows) <= _SHARE_OF_SAMPLES_FOR_RELIANCE * trained_samples
        is_safe = all(field.threadsafe for field in samples.fields.values())
        is_safe &= all(source.threadsafe for source in samples.sources)
        if len(fields) > 1 and is_cheap and is_safe and can_measure_reliance(part, split, whole):
            if name:
                select(trainer.engine, name)
            with suppress(SennitError), silenced():  # Some fields cannot take another row's value.
                by_field = reliance(part, trainer.engine, split, whole, trainer.micro_batch_size)
                drops |= {f"{name}/{field}" if name else field: drop for field, drop in by_field.items()}
    return drops


def _finish_model(
    experiment: Experiment, trainer: Trainer, deadline: Deadline
) -> tuple[dict[str, Evaluation], Reliance]:
    """Fits and saves what comes after the last step. Returns the scores and the reliance on val, if there is one."""
    task, model, ranks = experiment.task, experiment.model, experiment.ranks
    settings = ensembling.settings_in_effect(experiment)
    has_val, ensemble = trainer.has_split("val"), None
    refits = bool(settings and settings.refit and is_share(experiment.settings.data.val))
    if settings:
        trainer.timeline.switch("ensemble")
        val = ensembling.collect(experiment, trainer.engine, "val", settings.max_rows, Deadline()) if has_val else None
        rows = ensembling.collect_training_rows(experiment, trainer.engine, deadline)
        log.info("Fitting the ensemble on %s.", plural(len(rows.ids), "row"))
        first_deadline = deadline.earlier(deadline.left() / 2) if refits else deadline
        ensemble = ranks.on_first(lambda: ensembling.fit_ensemble(experiment, rows, first_deadline))
        model.ensemble = ensemble = ensemble.with_shares(ensembling.network_shares(ensemble, val)) if val else ensemble
        _introduce(ensemble, experiment)
        trainer.timeline.switch("evaluation")
    results = {"val": _scored(experiment, trainer, "val", None if ensemble else trainer.best)} if has_val else {}
    if has_val and task.decided_on_val:
        for name, result in results["val"].parts.items():
            if (of_part := experiment.parts[name].task).decided_on_val:
                with in_set(name):
                    of_part.decisions = of_part.decide(result.rows)
        results["val"] = _scored(experiment, trainer, "val")
    drops = _reliance(experiment, trainer, "val", results["val"]) if has_val else {}
    if ensemble and val and refits:
        log.info("Fitting it again, with the rows of val.")
        both = ensembling.Collected.joined([rows, val])
        with trainer.timeline.during("ensemble"):
            refitted = ranks.on_first(lambda: ensembling.fit_ensemble(experiment, both, deadline))
        shares = {(answer.head, answer.column): answer.network_share for answer in ensemble.answers}
        ensemble = refitted.with_shares([shares.get((answer.head, answer.column), 0) for answer in refitted.answers])
        model.ensemble = ensemble

    def save() -> None:
        folder = trainer.folder
        by_set = {name: part.task.decisions.get("thresholds") for name, part in experiment.parts.items()}
        about = {"ensemble": ensemble and ensemble.description(), "thresholds": by_set.get("", by_set)}
        folder.update(model_files=sorted({*folder.summary()["model_files"], FITTED}), refitted=refits, **about)
        write_fitted(folder.model, ensemble, task)

    if ensemble or task.decisions:
        ranks.on_first(save)
    return results, drops


def _introduce(ensemble: Ensemble, experiment: Experiment) -> None:
    for answer in ensemble.answers:
        members = ", ".join(member.name for member in answer.stack.members)
        name = answer.head if answer.column is None else experiment.fields[answer.head].columns()[answer.column]
        log.info("Ensemble for %s: %s, and %.0f%% of the network.", name, members, 100 * answer.network_share)
