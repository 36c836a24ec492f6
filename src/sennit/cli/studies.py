"""Commands that make or read many runs, or question the labels."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sennit.cli.app import AsJson, Config, Overrides, app, print_json, say
from sennit.cli.process import memory_limit
from sennit.errors import log, plural, quote
from sennit.files import display

_SUSPECTS_PRINTED = 20
_MOST_RUNS_SIDE_BY_SIDE = _MOST_SETTINGS_SHOWN = 6


@app.command(epilog="Example: sennit sweep config.yaml optimizer.lr=3e-4,1e-3 seed=0,1,2")
def sweep(
    config: Config,
    overrides: Annotated[
        list[str] | None, typer.Argument(help="key=a,b,c to try each, or key=value for all runs.", show_default=False)
    ] = None,
    folds: Annotated[int | None, typer.Option(help="Cross-validate each combination on this many folds.")] = None,
    trials: Annotated[
        int | None, typer.Option(help="Have Optuna choose this many combinations. key=low..high is a range.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Train finished runs again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a run for each combination of values, in one folder. The same command resumes it."""
    from sennit import sweeping

    with memory_limit():
        done = sweeping.sweep(config, *overrides or (), folds=folds, trials=trials, overwrite=overwrite)
    if as_json:
        return print_json({"folder": str(done.path)} | done.compare())
    _say_groups(done.compare())
    return log.info("The runs are in %s, which `sennit compare` takes.", display(done.path))


@app.command(epilog="Example: sennit compare runs/both runs/text-only")
def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or a sweep's folder.")],
    sort: Annotated[str | None, typer.Option(help="The metric to rank by. The task's main one unless stated.")] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", "--csv", help="An .html page with the curves, or a .csv table.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print the settings that differ between runs, beside their metrics. Seeds and folds are averaged."""
    from sennit.api import comparing
    from sennit.reporting.terminal import table

    found = comparing.compare(*runs, sort=sort, output=output)
    if as_json:
        return print_json(found)
    if len(found["runs"]) <= _MOST_RUNS_SIDE_BY_SIDE:
        rows = [(key, *map(_setting, values)) for key, values in found["settings"].items()]
        rows += [("",), *((key, *values) for key, values in found["metrics"].items())]
        say(table(["", *found["runs"]], rows), "")
    return _say_groups(found)


def _setting(value: object) -> str:
    return quote(value, 60).strip('"')


def _say_groups(found: dict[str, Any]) -> None:
    from sennit.reporting.terminal import table

    metric, rows = found["sorted_by"], []
    for group in found["groups"]:
        measured = group["metrics"].get(metric, {})
        interval = None if measured.get("low") is None else f"{measured['low']:.4f} to {measured['high']:.4f}"
        verdict = group["verdict"] + ("" if group["p_value"] is None else f" (p = {group['p_value']:.2g})")
        is_alike = len(group["settings"]) <= _MOST_SETTINGS_SHOWN
        settings = map(_setting, group["settings"].values()) if is_alike else [group["runs"][0]]
        rows.append((*settings, len(group["runs"]), measured.get("mean"), interval, verdict))
    if metric:
        say(
            table(
                [
                    *(found["groups"][0]["settings"] if is_alike else ["run"]),
                    "runs",
                    metric,
                    "95% interval",
                    "against the best",
                ],
                rows,
            )
        )
    for run, error in found["failed"].items():
        say(f"{run} failed: {error.splitlines()[0]}")


@app.command(epilog="Example: sennit audit config.yaml -o suspects.csv")
def audit(
    config: Config,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A table of all rows, which gets a page beside it, or a page.")
    ] = None,
    folds: Annotated[int, typer.Option(help="Each row is judged by a model of the other folds.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Rank the rows whose labels look wrong, and list duplicates whose labels disagree."""
    from sennit import auditing
    from sennit.reporting.terminal import table

    with memory_limit():
        rows = auditing.audit(config, *overrides or (), output=output, folds=folds)
    if as_json:
        return print_json({"rows": rows})

    def place(row: dict[str, Any]) -> str:
        return f"{row['file']}:{row['line']}" if row["line"] else row["file"]

    doubted, twins = [row for row in rows if row["score"] > 0], [row for row in rows if row["duplicate_of"]]
    say(f"The model disagrees with {len(doubted):,} of {plural(len(rows), 'label')}.")
    if doubted:
        shown = [(place(row), _setting(row["given"]), _setting(row["likelier"]), row["score"]) for row in doubted]
        say(table(["row", "given", "likelier", "score"], shown[:_SUSPECTS_PRINTED]))
    if twins:
        say(f"\n{plural(len(twins), 'row')} have a duplicate with another label.")
        pairs = [(place(row), _setting(row["given"]), row["duplicate_of"]) for row in twins[:_SUSPECTS_PRINTED]]
        say(table(["row", "given", "same input as"], pairs))
    if not output:
        log.info("For all rows, and a page with their pictures, add -o audit.csv.")
    return None
