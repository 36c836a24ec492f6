"""The order of the checks. A fault in one part, of whatever kind, hides only the checks that need that part."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import TypeVar

from sennit.config.user_code import raised_at
from sennit.data.fields.base import Field
from sennit.data.fields.protocols import NamesFiles, Survey
from sennit.data.loading.causes import grouped_by_cause
from sennit.data.loading.ledger import Ledger
from sennit.data.loading.prefetcher import worker_count
from sennit.data.loading.samples import Samples
from sennit.doctor import behaviour, content, leakage, memory, rows, setup
from sennit.doctor.failures import FAILURES, explained, summary
from sennit.doctor.report import Report, accepted
from sennit.doctor.trials import run_trials
from sennit.errors import Finding, Place, SennitError, log
from sennit.experiment import ensembling
from sennit.experiment.assembly import Experiment, build_experiment, build_task
from sennit.experiment.config import Config, fill_in
from sennit.experiment.data import (
    ExperimentData,
    Sources,
    build_fields,
    is_labelled,
    needs_training_split,
    open_samples,
    open_sources,
)
from sennit.ranks import Ranks
from sennit.tasks import Task

T = TypeVar("T")


class Examination:
    """Examines a config with one task, or one of several sets."""

    def __init__(self, config: Config, report: Report, full: bool, opened: Mapping[str, Sources]) -> None:
        self.fit_on: Mapping[str, list[Survey]] = {}
        self.config, self.report, self.full = config, report, full
        self.workers = worker_count(config.stated.data.workers)
        self.sources = dict(opened)
        self.samples: dict[str, Samples] = {}
        self.readings: dict[str, rows.Reading] = {}
        self.contents: dict[str, leakage.Contents] = {}
        self._exceptions: set[tuple[str, Place | None]] = set()

    def run(self, ranks: Ranks) -> Experiment | None:
        prepared = self.data_and_task(ranks)
        experiment = prepared and self.attempt("building the model", lambda: build_experiment(*prepared, ranks))
        if experiment:
            self.check_training(experiment)
            self.check_model(experiment)
        return experiment

    def data_and_task(self, ranks: Ranks) -> tuple[ExperimentData, Task] | None:
        """Checks all that comes before the model. Returns None if no model can be built or tried."""
        data = self._check_data()
        self.report.coverage["experiments"] = {"all": "skipped: there is no model, or no row to try it on"}
        if data is None or not self.samples:
            return None
        task = self.attempt("building the task", lambda: build_task(data))
        if task is None:
            return None
        with self._stage("checking the task's settings"):
            self._add(setup.task_columns(data, task))
        first = next(iter(self.samples))
        if first not in self.readings or not self.readings[first].examples:
            return None
        if first == "train" and not self.config.trained and not self._weights_fit(data, task, ranks):
            return None
        return data, task

    def check_training(self, experiment: Experiment) -> None:
        if all("train" in part.samples_by_split for part in experiment.parts.values()):
            with self._stage("checking the training settings"):
                self._add(setup.training(experiment))
                self._add(ensembling.unused_ensemble(experiment))

    def check_model(self, experiment: Experiment) -> None:
        scored = next((split for split in ("val", "test") if split in self.samples), None)
        if "train" in self.samples and scored and experiment.task.answer_scoring:
            with self._stage("choosing the prompts to answer"):
                experiment.task.answer_scoring.questions(experiment.samples(scored), is_required=True)
        with self._stage("preparing rows for the model"):
            self._try_model(experiment, next(iter(self.samples)))

    def _weights_fit(self, data: ExperimentData, task: Task, ranks: Ranks) -> bool:
        """Says what the run will need. If the model cannot be built, the next stage says why."""
        need = None
        with suppress(*FAILURES):
            need = memory.estimate(data, task, self.readings["train"].examples[0][1], ranks)
        if need is None:
            return True
        log.info("Training will need %s.", need)
        self.report.coverage["memory"] = asdict(need) | {"total": need.total}
        self._add(self.config.placed(finding, ("model",)) for finding in memory.findings(need, data))
        return all(finding.code != "memory-low" for finding in self.report.of("error"))

    def _check_data(self) -> ExperimentData | None:
        """Checks every split that opens. Without fields, only the rows that cannot be parsed are listed."""
        settings = self.attempt("building the fields", lambda: fill_in(self.config))
        fields = self.attempt("building the fields", lambda: build_fields(self.config, settings)) if settings else None
        for split in self.config.splits or ["train"]:
            with self._stage(f"opening data.{split}"):
                if split not in self.sources:
                    self.sources |= open_sources(self.config, split)
                if fields is not None:
                    with self._stage(f"opening data.{split}"):
                        self._check_split(split, fields)
                if split not in self.readings:
                    self._list_unparsed(split)
        if settings is None or fields is None:
            return None
        data = ExperimentData(self.config, settings, fields, self.sources, self.samples)
        with self._stage("comparing the tokenizers"):
            self._add(setup.tokenizers(data))
        return data

    @contextmanager
    def _stage(self, activity: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            if isinstance(error, SennitError) or self._is_new(error):
                self._add_errors(explained(error, activity))

    def attempt(self, activity: str, build: Callable[[], T]) -> T | None:
        with self._stage(activity):
            return build()
        return None

    def _is_new(self, error: BaseException) -> bool:
        """Several stages may need the part that fails, and one of them is enough to say so."""
        place = raised_at(error)
        key = (type(error).__name__ if place else summary(error), place)
        is_new = key not in self._exceptions
        self._exceptions.add(key)
        return is_new

    def _add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.report.add([accepted(finding, self.config.stated.accept)])

    def _add_errors(self, findings: Iterable[Finding]) -> None:
        """These ended a check, so `accept` cannot pass them."""
        known = [replace(finding, count=1) for finding in self.report.findings]
        self.report.add(finding for finding in findings if replace(finding, count=1) not in known)

    def _check_split(self, split: str, fields: Mapping[str, Field]) -> None:
        config = self.config
        if split == "test" and not is_labelled(self.sources[split], fields):
            self.report.coverage[split] = {"rows": 0, "note": "It has no labels, so it is only for `predict`."}
            if config.splits != ["test"]:
                return
        if split != "train" and "train" not in self.samples and needs_training_split(config, fields):
            return
        samples = self.samples[split] = open_samples(config, fields, split, self.sources[split], self.fit_on)
        with self._stage(f"loading rows of data.{split}"):
            reading = self.readings[split] = rows.read(samples, self.full, self.workers)
            self.report.add_bad_rows(split, reading.unusable())
            self._add_errors(rows.failures(reading))
            self._add(rows.judge(reading, Ledger(config.stated.data.max_bad_rows, samples.count)))
            self._add(reading.tallies.findings(fields, split))
        if split == "train":
            with self._stage("counting the labels"):
                self._add(content.label_findings(fields, len(samples), samples.sources[0].name))
        if config.set_name or (len(config.splits) > 1 and (split == "train" or "train" in self.contents)):
            with self._stage("comparing the splits"):
                self._compare_with_earlier_splits(split)
        if split in self.readings:
            self._record_coverage(split)

    def _list_unparsed(self, split: str) -> None:
        """These need no fields, and may be why the split could not be opened."""
        found = list(rows.unparsed(self.sources[split]))
        self.report.add_bad_rows(split, found)
        self._add(replace(finding, severity="warning") for finding in grouped_by_cause(found))

    def _compare_with_earlier_splits(self, split: str) -> None:
        self.contents[split] = leakage.contents(self.samples[split], self.full, self.workers)
        if split != "train" and "train" in self.contents:
            media = [name for name, field in self.samples[split].fields.items() if isinstance(field, NamesFiles)]
            self._add(leakage.compare(self.contents["train"], self.contents[split], split, media))
        if split == "test" and "val" in self.contents:
            self._add(leakage.compare(self.contents["val"], self.contents[split], split, [], "val"))

    def _record_coverage(self, split: str) -> None:
        reading, compared = self.readings[split], self.contents.get(split)
        self.report.coverage[split] = {
            "rows": None if self.samples[split].count is None else reading.total,
            "parsed": reading.total,
            "files_looked_for": reading.looked_at,
            "loaded": reading.loaded,
            "passed_before": reading.remembered,
            "compared_across_splits": len(compared.keys) if compared else 0,
            "pictures_compared": len(compared.thumbnails) if compared else 0,
        }

    def _try_model(self, experiment: Experiment, split: str) -> None:
        outcomes = {}
        for result in run_trials(experiment, split, self.readings[split].examples, self.full):
            outcomes[result.name] = result.outcome
            self.report.coverage["experiments"] = outcomes
            self._add(self.config.placed(finding, ("model",)) for finding in result.findings)
            if isinstance(result.error, SennitError):
                self._add_errors(explained(result.error, result.name))
            elif result.error and self._is_new(result.error):
                finding = behaviour.crashed(result.name, result.error, result.shapes)
                self._add_errors([self.config.placed(finding, ("model",))])
        if "alone == batched" in outcomes:
            outcomes["packed == padded"] = outcomes["alone == batched"] if experiment.model.runs_packed else "skipped"
