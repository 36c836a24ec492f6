"""The order of the checks. A fault in one part hides only the checks that need that part."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from sennit.data.feed import worker_count
from sennit.doctor import behaviour, content, leakage, rows, setup
from sennit.doctor.report import Report, accepted
from sennit.errors import Finding, SennitError
from sennit.experiment.assembly import Experiment
from sennit.training.devices import failing_softly

_MOST_BYTES_RELOADED = 2_000_000_000
_MEDIA = ("image", "video", "audio", "regions")


def examine(experiment: Experiment, report: Report, full: bool = False) -> None:
    """Add to `report`. The experiment is left as it was, ready to train."""
    with report.catching():
        experiment.fields  # noqa: B018 - without them, nothing else can be reached
        readings = _data(experiment, report, full)
        split = (experiment.splits or ["train"])[0]
        if split not in readings:
            experiment.samples(split)
        with report.catching():
            _add(report, experiment, setup.tokenizers(experiment))
        if readings[split].examples:
            _model(experiment, report, split, readings[split], full)


def _add(report: Report, experiment: Experiment, findings: Iterable[Finding]) -> None:
    for finding in findings:
        report.add([accepted(finding, experiment.stated.accept)])


def _data(experiment: Experiment, report: Report, full: bool) -> dict[str, rows.Reading]:
    readings, seen = {}, {}
    workers = worker_count(experiment.settings.data.workers)
    for split in experiment.splits:
        with report.catching():
            if split == "test" and not experiment.is_labelled(split):
                report.coverage[split] = {"rows": 0, "note": "It has no labels, so it is only for `predict`."}
                continue
            samples = experiment.samples(split)
            reading = readings[split] = rows.read(samples, full, workers)
            _add(report, experiment, rows.judge(reading, experiment.ledger(split)))
            _add(report, experiment, reading.tallies.findings(experiment.fields, split))
            if split == "train":
                _add(
                    report, experiment, content.label_findings(experiment.fields, len(samples), samples.sources[0].name)
                )
            if "train" in readings and len(experiment.splits) > 1:
                seen[split] = leakage.contents(samples, full, workers)
            if split in seen and split != "train":
                media = [name for name, field in experiment.fields.items() if field.modality in _MEDIA]
                _add(report, experiment, leakage.compare(seen["train"], seen[split], split, media))
            report.coverage[split] = {
                "rows": None if samples.stream else reading.total,
                "parsed": reading.total,
                "files_looked_for": reading.looked_at,
                "loaded": reading.loaded,
                "passed_before": reading.remembered,
                "compared_across_splits": len(seen[split].keys) if split in seen else 0,
                "pictures_compared": len(seen[split].thumbnails) if split in seen else 0,
            }
    return readings


def _model(experiment: Experiment, report: Report, split: str, reading: rows.Reading, full: bool) -> None:
    model, trains = experiment.model, split == "train"
    if trains:
        with report.catching():
            _add(report, experiment, setup.training(experiment))
    outcomes = report.coverage["experiments"] = {}
    if experiment.settings.trainer.strategy == "fsdp" and experiment.compute.device.type != "cpu":
        outcomes["all"] = "skipped: a sharded model need not fit on one device"
        return
    with behaviour.leaving_no_trace(model.to(experiment.compute.device)), failing_softly(experiment.compute.device):
        bench = behaviour.Bench(experiment, split, reading.examples)
        trials = bench.experiments() | {"an evaluation": lambda: setup.monitor(experiment, _measured(bench))}
        is_large = sum(each.nbytes for each in model.parameters()) > _MOST_BYTES_RELOADED
        for name, trial in trials.items():
            if (name.startswith("reloaded") and is_large and not full) or (
                name.startswith(("loss", "largest")) and not trains
            ):
                outcomes[name] = "skipped"
                continue
            try:
                found = [experiment.placed(finding, ("model",)) for finding in trial()]
            except SennitError:
                raise
            except Exception as error:  # A user's model can fail in any way.
                outcomes[name] = "failed"
                report.add(
                    [experiment.placed(behaviour.crashed(name, error, bench.batch(bench.encoded_rows)), ("model",))]
                )
                return
            outcomes[name] = "failed" if any(finding.severity != "info" for finding in found) else "passed"
            _add(report, experiment, found)
    outcomes["packed == padded"] = outcomes["alone == batched"] if model.runs_packed else "skipped"


def _measured(bench: behaviour.Bench) -> list[str]:
    batch, task = bench.batch(bench.encoded_rows), bench.task
    with torch.no_grad():
        output = bench.engine(batch)
    judged = [row | {"id": at} for at, row in enumerate(task.judge(output, batch))]
    return ["loss", *(f"{term}_loss" for term in task.counts(batch)), *task.metrics(judged, defaultdict(float))]
