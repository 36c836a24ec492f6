"""Runs side by side: the settings that differ, and the metrics. Seeds and folds of one setting form a group."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from sennit.config.tree import dotted, leaves
from sennit.data.sources.shares import FOLD
from sennit.errors import ConfigError, closest, listing, quote, redacted_tree
from sennit.files import display, is_run_folder
from sennit.hashing import digest
from sennit.reporting import significance
from sennit.training.run_folder import RunFolder
from sennit.training.sweep_folder import SweepFolder

_NOT_COMPARED = (("output",), ("trainer", "check"))
"""A sweep checks only the first run of each setting."""
_DEFINE_THE_LOSS = re.compile(r"(sets\.[^.]+\.)?task\.(type|loss|label_smoothing)|sets\.[^.]+\.weight")


@dataclass(frozen=True)
class _Run:
    path: Path
    settings: dict[str, Any]
    summary: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "_Run":
        summary = RunFolder(path).require().summary()
        tree = yaml.safe_load((path / "config.yaml").read_text(encoding="utf-8"))
        return cls(path, {dotted(key): value for key, value in leaves(tree) if key not in _NOT_COMPARED}, summary)

    @property
    def metrics(self) -> dict[str, float]:
        by_split = self.summary.get("metrics", {}).items()
        return {f"{split} {name}": value for split, values in by_split for name, value in values.items()}

    @property
    def rows(self) -> dict[str, str]:
        by_split = self.summary["data"].items()
        return {f"rows of {split}": " ".join(str(one)[:8] for one in prints) for split, prints in by_split}

    @property
    def group_settings(self) -> dict[str, Any]:
        kept = {key: value for key, value in self.settings.items() if key != "seed"}
        fold = FOLD.fullmatch(str(kept.get("data.val")))
        return kept | ({"data.val": f"{fold[2]} folds"} if fold else self.rows)

    def is_share(self, metric: str) -> bool:
        return metric.partition(" ")[2] in self.summary.get("monitor", {}).get("shares", ())

    @property
    def loss_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if _DEFINE_THE_LOSS.match(key)}

    def score(self, metric: str) -> significance.Score:
        split, _, name = metric.partition(" ")
        fold = FOLD.fullmatch(str(self.settings.get("data.val")))
        return significance.Score(
            self.metrics[metric],
            self.rows.get(f"rows of {split}", ""),
            (self.settings.get("seed"), fold and int(fold[1])),
            int(fold[2]) if fold else 0,
            self.summary.get("intervals", {}).get(split, {}).get(name),
        )


def main_metric(summary: Mapping[str, Any]) -> tuple[str, bool]:
    """Returns the metric that a run is judged by, and whether higher is better."""
    measured: Mapping[str, float] = next(iter(summary.get("metrics", {}).values()), {})
    name = summary.get("monitor", {}).get("main")
    name = name if name in measured else "loss"
    return name, _is_higher_better(summary, name)


def _is_higher_better(summary: Mapping[str, Any], name: str) -> bool:
    if "monitor" in summary:
        return name in summary["monitor"]["higher_is_better"]
    return not name.endswith(("loss", "perplexity"))  # A run of format 1 has no other that is better when lower.


def compare_runs(runs: Sequence[Path], sort: str | None) -> dict[str, Any]:
    """Returns what `sennit.compare` describes."""
    paths, failed = _expanded(runs)
    found = list(map(_Run.read, paths))
    metrics = [
        {"status": run.summary["status"], "best step": run.summary.get("best_step")} | run.metrics for run in found
    ]
    metric = _sorting_metric(found, sort)
    groups = redacted_tree(_groups(found, metric))
    return {
        "runs": [display(run.path.absolute()) for run in found],
        "settings": redacted_tree(_differing([run.settings | run.rows for run in found])),
        "metrics": _columns(metrics),
        "sorted_by": metric,
        "groups": groups,
        "failed": failed,
    }


def _expanded(paths: Sequence[Path]) -> tuple[list[Path], dict[str, str]]:
    """Returns the run folders, and the error of each run of a sweep that failed."""
    runs, failed = list[Path](), dict[str, str]()
    for path in paths:
        recorded = SweepFolder(path).runs()
        failed |= {display(path / name): run["error"] for name, run in recorded.items() if run["error"]}
        if recorded:
            runs += [path / name for name, run in recorded.items() if not run["error"] and is_run_folder(path / name)]
        elif is_run_folder(path) or not path.is_dir():
            runs.append(path)
        else:
            runs += [inner for inner in sorted(path.iterdir()) if is_run_folder(inner)] or [path]
    return runs, failed


def _sorting_metric(runs: Sequence[_Run], stated: str | None) -> str | None:
    """Goes by val unless the name has a split, since to choose by test would spoil it."""
    known = list(dict.fromkeys(name for run in runs for name in run.metrics))
    scored = next((run for run in runs if run.metrics), None)
    name = stated or (main_metric(scored.summary)[0] if scored else "")
    chosen = next((full for full in (name, f"val {name}", f"test {name}") if full in known), None)
    if stated and not chosen:
        fix = f'did you mean "{near}"?' if (near := closest(stated, known)) else f"choose one of {listing(known, 20)}."
        raise ConfigError("config-value", f"--sort is {quote(stated)}, which none of the runs has.", fix)
    return chosen


def _groups(runs: Sequence[_Run], metric: str | None) -> list[dict[str, Any]]:
    by_settings: dict[str, list[_Run]] = {}
    for run in runs:
        by_settings.setdefault(digest(run.group_settings), []).append(run)
    members = list(by_settings.values())
    scores = [[run.score(metric) for run in group if metric and metric in run.metrics] for group in members]
    scored = next((run for run in runs if metric in run.metrics), None)
    sign = -1 if scored and metric and _is_higher_better(scored.summary, metric.partition(" ")[2]) else 1
    merits = [sign * fmean(score.value for score in found) if found else float("inf") for found in scores]
    order = sorted(range(len(members)), key=merits.__getitem__)
    differing = _differing([group[0].group_settings for group in members])
    groups = []
    for at in order:
        measured = {}
        for name in dict.fromkeys(name for run in members[at] for name in run.metrics):
            of_runs = [run.score(name) for run in members[at] if name in run.metrics]
            low, high = significance.interval(of_runs) or (None, None)
            if low is not None and high is not None and members[at][0].is_share(name):
                low, high = max(low, 0), min(high, 1)
            measured[name] = {"mean": fmean(score.value for score in of_runs), "low": low, "high": high}
        verdict, p_value = significance.against_best(scores[at], scores[order[0]])
        if metric and metric.endswith("loss") and members[at][0].loss_settings != members[order[0]][0].loss_settings:
            verdict, p_value = "has another loss", None
        group = {
            "settings": {key: values[at] for key, values in differing.items()},
            "runs": [display(run.path.absolute()) for run in members[at]],
            "metrics": measured,
        }
        groups.append(group | {"verdict": verdict, "p_value": p_value})
    return groups


def flat_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a group as one row of a table."""
    row = {**group["settings"], "runs": len(group["runs"]), "verdict": group["verdict"], "p_value": group["p_value"]}
    for name, measured in group["metrics"].items():
        row |= {name: measured["mean"], f"{name} low": measured["low"], f"{name} high": measured["high"]}
    return row | {"first run": group["runs"][0]}


def _differing(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: values for key, values in _columns(rows).items() if any(value != values[0] for value in values)}


def _columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}
