"""A comparison as one page: the ranking, the runs' curves over each other, and the settings that differ."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sennit.errors import quote
from sennit.reporting.charts import Chart, Series, chart, history_points
from sennit.reporting.pages import write_page
from sennit.training.run_folder import RunFolder

_GROUPS_DRAWN, _RUNS_OF_A_GROUP, _RUNS_SIDE_BY_SIDE = 8, 10, 12


def write_comparison(found: Mapping[str, Any], path: Path) -> None:
    """`found` is what `compare_runs` gives."""
    groups, metric = found["groups"], found["sorted_by"]
    ranked = [run for group in groups for run in group["runs"]][:_RUNS_SIDE_BY_SIDE]
    columns = [found["runs"].index(run) for run in ranked]
    write_page(
        path,
        "comparison.html",
        groups=groups,
        metric=metric,
        drawn=_GROUPS_DRAWN,
        curves=_curves(groups[:_GROUPS_DRAWN], metric.partition(" ")[2] if metric else "loss"),
        runs=ranked,
        run_count=len(found["runs"]),
        settings={key: [values[at] for at in columns] for key, values in found["settings"].items()},
        metrics={key: [values[at] for at in columns] for key, values in found["metrics"].items()},
        failed=found["failed"],
        setting=lambda value: value if isinstance(value, str) else quote(value, 200),
    )


def _curves(groups: list[Mapping[str, Any]], metric: str) -> list[Chart]:
    """The seeds and folds of one setting share a colour."""
    histories = [[RunFolder(run).history() for run in group["runs"][:_RUNS_OF_A_GROUP]] for group in groups]
    charts = []
    for split, name in dict.fromkeys([("val", metric), ("val", "loss"), ("train", "loss"), ("train", "lr")]):
        lines = [
            Series("" if at else str(colour + 1), points, colour)
            for colour, of_group in enumerate(histories)
            for at, history in enumerate(of_group)
            if (points := history_points(history, split, name))
        ]
        if lines:
            charts.append(chart("learning rate" if name == "lr" else f"{split} {name}", ("step", ""), lines))
    return charts
