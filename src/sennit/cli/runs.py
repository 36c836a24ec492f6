"""Commands that make or use a run."""

import time
from typing import Annotated, Literal

import typer

from sennit.cli.app import (
    AsJson,
    Candidates,
    Config,
    Output,
    Overrides,
    Rerank,
    RunPath,
    Trust,
    app,
    print_json,
    say,
)
from sennit.cli.process import memory_limit
from sennit.errors import log, plural
from sennit.files import display


@app.command(epilog="Example: sennit train config.yaml optimizer.lr=5e-5 output=runs/slower")
def train(
    config: Config,
    overrides: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in `output`.")] = False,
) -> None:
    """Check, then train. If `output` holds this experiment, resume it."""
    began = time.monotonic()
    from sennit.api import training
    from sennit.training.deadline import command_began

    token = command_began.set(began)
    try:
        with memory_limit():
            training.train(config, *overrides or (), overwrite=overwrite)
    finally:
        command_began.reset(token)


@app.command("eval", epilog="Example: sennit eval runs/fashion --split test")
def evaluate(
    target: Annotated[str, typer.Argument(help="A run folder, or a config to take the model as it loads.")],
    overrides: Overrides = None,
    split: Annotated[
        Literal["train", "val", "test"] | None, typer.Option(help="Unless stated, val, or test where there is no val.")
    ] = None,
    reliance: Annotated[bool, typer.Option("--reliance", help="Also shuffle each field, and report the drop.")] = False,
    rerank: Rerank = None,
    candidates: Candidates = 20,
    trust_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Print a model's metrics on a split."""
    from sennit.api import inspection
    from sennit.api.examples import log_examples
    from sennit.reporting.terminal import table

    result = inspection.evaluate(
        target,
        *overrides or (),
        split=split,
        reliance=reliance,
        trust_code=trust_code,
        rerank=rerank,
        candidates=candidates,
    )
    if as_json:
        return print_json(result)
    ranges = {name: f"{low:.3f} to {high:.3f}" for name, (low, high) in result["intervals"].items()}
    rows = [(name, float(value), ranges.get(name)) for name, value in result["metrics"].items()]
    for name, effect in result.get("reliance", {}).items():
        rows.append((f"drop with {name} shuffled", effect["drop"], f"{effect['low']:.3f} to {effect['high']:.3f}"))
    log_examples(result.get("examples", ()))
    generated = f"; {plural(result['generated'], 'answer')} generated" if "generated" in result else ""
    groups = f" in {plural(result['groups'], 'group')}" if result["groups"] < result["rows"] else ""
    say(f"{result['split']}: {plural(result['rows'], 'row')}{groups}, and {result['skipped']:,} left out{generated}")
    for name, part in result.get("sets", {}).items():
        say(f"  {name}: {plural(part['rows'], 'row')}, and {part['skipped']:,} left out")
    return say(table(["metric", "value", "95% interval"], rows))


@app.command(epilog="Example: sennit report runs/fashion")
def report(
    run: RunPath,
    overrides: Overrides = None,
    output: Output = None,
    trust_code: Trust = False,
    reliance: Annotated[bool, typer.Option("--reliance", help="Measure how much it relies on each field.")] = False,
) -> None:
    """Write a run's report.html, also while it is still training."""
    from sennit.api import inspection

    written = inspection.report(run, *overrides or (), output=output, trust_code=trust_code, reliance=reliance)
    log.info("Wrote %s.", display(written))
