"""report.html: one file that needs no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sennit.errors import redacted, redacted_tree
from sennit.experiment.assembly import Experiment
from sennit.reporting import mistakes
from sennit.reporting.cards import sample_cards, step_cards
from sennit.reporting.charts import Chart, Series, chart, history_points
from sennit.reporting.diagnostics import diagnostics
from sennit.reporting.pages import write_page
from sennit.reporting.slices import slices
from sennit.reporting.steps import see_sets, see_step
from sennit.reporting.verdict import baselines_of, verdict
from sennit.training.evaluation import Evaluation
from sennit.training.run_folder import RunFolder

_SAMPLES, _SKIPPED = 6, 200
_TITLES = {"lr": "learning rate", "grad_norm": "gradient norm"}


def write_report(
    folder: RunFolder,
    experiment: Experiment,
    scored: tuple[str, Evaluation] | None,
    path: Path | None = None,
    anew: Mapping[str, Any] = {},
) -> Path:
    """Writes the report, and returns its path.

    `scored` is the split whose rows it looks into, with the best model's answers. `anew` overrules the summary.
    """
    summary, history = folder.summary() | dict(anew), folder.history()
    split, result = scored or ("", None)
    if result:
        summary = _with_scores(summary, experiment, split, result)
    summary, path = redacted_tree(summary), path or folder.path / "report.html"
    write_page(
        path,
        "report.html",
        name=folder.path.absolute().name,
        summary=summary,
        verdict=verdict(summary, history),
        task=" + ".join(part.settings.task.type for part in experiment.parts.values()),
        model=experiment.settings.model.type,
        curves=_curves(history, _monitored(experiment)),
        split=split,
        parts=[_looked_into(experiment, name, split, part) for name, part in (result.parts if result else {}).items()],
        first_step=_first_step(experiment),
        examples=_with_pictures(experiment, summary.get("examples", ())),
        skipped=redacted_tree(folder.skipped()),
        most_skipped=_SKIPPED,
        config=redacted((folder.path / "config.yaml").read_text(encoding="utf-8")),
    )
    return path


def _with_scores(summary: dict[str, Any], experiment: Experiment, split: str, result: Evaluation) -> dict[str, Any]:
    """Adds the scores that a summary lacks, as it does until its run ends, and in a run of an earlier release."""
    if split in summary.get("groups", {}) and summary["status"] == "finished":
        return summary
    scores = {"metrics": result.metrics, "intervals": result.intervals, "rows": len(result.rows)}
    scores |= {"groups": result.group_count, "baselines": baselines_of(experiment, result)}
    stored = summary if summary["status"] == "finished" else {}
    main = {"main": experiment.task.main_metric or experiment.task.monitor, "higher_is_better": []}
    return {"monitor": main} | summary | {key: stored.get(key, {}) | {split: value} for key, value in scores.items()}


def _monitored(experiment: Experiment) -> list[str]:
    names = [experiment.settings.trainer.monitor or experiment.task.monitor, experiment.task.main_metric]
    for name, part in experiment.sets.items():
        names += [f"{name}/loss", f"{name}/{part.task.monitor}"]
    return names


def _curves(history: list[dict[str, Any]], monitored: list[str]) -> list[Chart]:
    charts = []
    for metric in dict.fromkeys(["loss", *monitored, "lr", "grad_norm"]):
        lines = [Series(split, history_points(history, split, metric), at) for at, split in enumerate(("train", "val"))]
        if lines := [line for line in lines if line.points]:
            charts.append(chart(_TITLES.get(metric, metric), ("step", ""), lines))
    return charts


def _looked_into(experiment: Experiment, name: str, split: str, result: Evaluation) -> dict[str, Any]:
    """Returns what is shown of one set's scored rows. A stream's rows cannot be read again."""
    part, rows = experiment.parts[name], result.rows
    samples, wrong = part.samples(split), mistakes.worst_first(rows)
    shown: dict[str, Any] = {"of": f" of {name}" if name else "", "targets": list(diagnostics(part.task, rows))}
    if result.answers:
        shown["answers"] = mistakes.answer_table(result.answers)
    if not samples.stream:
        shown |= {"slices": slices(samples, rows), "retrievals": mistakes.retrievals(part.task, samples, rows)}
        shown |= {"worst": mistakes.mistake_cards(samples, wrong), "mistakes": mistakes.mistake_table(samples, wrong)}
    return shown


def _first_step(experiment: Experiment) -> dict[str, list[dict[str, Any]]]:
    if experiment.sets:
        return {name: step_cards(seen) for name, seen in see_sets(experiment, "train", 1, _SAMPLES).sets.items()}
    return {"": step_cards(see_step(experiment, "train", 1, _SAMPLES))}


def _with_pictures(experiment: Experiment, examples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    pictures = {}
    samples = experiment.samples_by_split.get("val", experiment.samples_by_split.get("test"))
    if samples is not None:
        ids = [example["sample"] for example in examples if example["sample"] < len(samples)]
        cards = sample_cards(samples, ids) if ids else []
        pictures = {card["id"]: card["pictures"] for card in cards}
    shown = []
    for example in redacted_tree(list(examples)):
        file = Path(example["file"]).name
        shown.append(example | {"file": file, "pictures": pictures.get(example["sample"], [])})
    return shown
