"""Examines a config. Several data sets are each examined as if alone, around the building of their one model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import permutations

from sennit.config.sets import of_set
from sennit.doctor import leakage
from sennit.doctor.examination import Examination
from sennit.doctor.failures import FAILURES
from sennit.doctor.report import Report, accepted, listening
from sennit.errors import Finding
from sennit.experiment.assembly import Experiment, build_experiment, join_tasks
from sennit.experiment.config import Config
from sennit.experiment.data import ExperimentData, Sources, joint_surveys, sources_of_set
from sennit.ranks import ALONE, Ranks


def examine(
    config: Config,
    report: Report,
    full: bool = False,
    ranks: Ranks = ALONE,
    opened: Mapping[str, Sources] | None = None,
) -> Experiment | None:
    """Builds the experiment a step at a time, and adds each problem to `report` in place of raising it.

    If the report has no error, the experiment that it returns is ready to train. Sources that are already `opened` are
    not read again.
    """
    whole = Examination(config, report, full, opened or {})
    return _examine_sets(whole, ranks) if config.sets else whole.run(ranks)


def _examine_sets(whole: Examination, ranks: Ranks) -> Experiment | None:
    config, report = whole.config, whole.report
    sources = {name: sources_of_set(whole.sources, name) for name in config.sets}
    surveys = None
    with suppress(*FAILURES):  # The set's own examination meets the same fault, and says more of it.
        surveys = joint_surveys(config, sources)
    parts = {name: Examination(part, Report(), whole.full, sources[name]) for name, part in config.sets.items()}
    prepared = {}
    for name, part in parts.items():
        part.fit_on = surveys or {}
        with _reporting(part, report):
            if ready := part.data_and_task(ranks):
                prepared[name] = ready
    report.add(accepted(finding, config.stated.accept) for finding in _leaks_between(parts))
    if len(prepared) < len(parts):
        return None

    def build() -> Experiment:
        data = ExperimentData.of_sets(config, {name: data for name, (data, _) in prepared.items()})
        return build_experiment(data, join_tasks(data, {name: task for name, (_, task) in prepared.items()}), ranks)

    if experiment := whole.attempt("building the model", build):
        whole.check_training(experiment)
        report.coverage["experiments"] = {}
        for name, part in parts.items():
            with _reporting(part, report):
                part.check_model(experiment.sets[name])
            trials = part.report.coverage["experiments"]
            report.coverage["experiments"] |= {f"{name}: {trial}": outcome for trial, outcome in trials.items()}
    return experiment


@contextmanager
def _reporting(part: Examination, report: Report) -> Iterator[None]:
    """Adds what a set's examination finds within this to the report of the whole."""
    name, known_rows = part.config.set_name, len(part.report.bad_rows)
    with listening(part.report, part.config.stated.accept, show=False):
        yield
    report.add(of_set(finding, name) for finding in part.report.findings)
    report.bad_rows += [replace(row, split=f"{name}/{row.split}") for row in part.report.bad_rows[known_rows:]]
    for key, covered in part.report.coverage.items():
        if key == "experiments":
            report.coverage.setdefault(key, covered)
        else:
            report.coverage[f"{name}/{key}"] = covered


def _leaks_between(parts: Mapping[str, Examination]) -> Iterator[Finding]:
    """Finds the rows that one set is scored on and another trains on."""
    for (name, scored), (other_name, other) in permutations(parts.items(), 2):
        for split, contents in scored.contents.items():
            if split == "train" or "train" not in other.contents:
                continue
            for finding in leakage.compare(other.contents["train"], contents, split, []):
                message = finding.message.replace(" in train,", f' in the train split of "{other_name}",')
                fix = "hold the same rows out of both sets, with one file or one share and `group_by`."
                yield of_set(replace(finding, message=message, fix=fix), name)
