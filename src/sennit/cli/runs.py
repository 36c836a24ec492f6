"""Commands that make or use a run."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sennit.cli.app import AsJson, Config, Device, Overrides, RunPath, Trust, app, is_first_rank, print_json, say
from sennit.errors import ConfigError, log, plural, quote
from sennit.files import display

Output = Annotated[Path | None, typer.Option("-o", "--output", help="The file to write.")]


@app.command(epilog="Example: sennit train config.yaml optimizer.lr=5e-5 output=runs/slower")
def train(
    config: Config,
    overrides: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in `output`.")] = False,
) -> None:
    """Check, then train. If `output` holds this experiment, resume it."""
    from sennit.api import training

    training.train(config, *overrides or (), overwrite=overwrite)


@app.command("eval", epilog="Example: sennit eval runs/fashion --split test")
def evaluate(
    target: Annotated[str, typer.Argument(help="A run folder, or a config to take the model as it loads.")],
    overrides: Overrides = None,
    split: Annotated[
        Literal["train", "val", "test"] | None, typer.Option(help="Unless stated, val, or test where there is no val.")
    ] = None,
    reliance: Annotated[bool, typer.Option("--reliance", help="Also shuffle each field, and report the drop.")] = False,
    trust_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Print a model's metrics on a split."""
    from sennit.api import inspection
    from sennit.reporting.terminal import table

    result = inspection.evaluate(target, *overrides or (), split=split, reliance=reliance, trust_code=trust_code)
    if as_json:
        return print_json(result)
    ranges = {name: f"{low:.3f} to {high:.3f}" for name, (low, high) in result["intervals"].items()}
    rows = [(name, float(value), ranges.get(name)) for name, value in result["metrics"].items()]
    for name, own in result.get("reliance", {}).items():
        rows.append((f"drop with {name} shuffled", own["drop"], f"{own['low']:.3f} to {own['high']:.3f}"))
    say(f"{result['split']}: {plural(result['rows'], 'row')}, and {result['skipped']:,} left out")
    return say(table(["metric", "value", "95% interval"], rows))


@app.command(epilog='Example: sennit predict runs/fashion image=shoe.jpg text="Red running shoe"')
def predict(
    run: Annotated[Path, typer.Argument(help="A run folder or a model folder.")],
    inputs: Annotated[list[str], typer.Argument(help="A file of rows, or one row as COLUMN=VALUE...")],
    output: Output = None,
    labels: Annotated[
        str | None, typer.Option(help="For a contrastive model: labels to choose from, as a,b,c.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1)] = 32,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Give a result for every row, in order. Settings such as task.temperature=0.7 may follow the rows."""
    from sennit.api import prediction
    from sennit.api.results import write_results
    from sennit.training.distributed import joined

    overrides = [each for each in inputs if re.match(r"\+?(task|data)\.[\w.]+=", each)]
    rows = _rows([each for each in inputs if each not in overrides])
    if (
        output
        and isinstance(rows, list)
        and output.exists()
        and any(isinstance(r, str) and Path(r).exists() and output.samefile(r) for r in rows)
    ):
        raise ConfigError("output-occupied", f"{display(output)} is the input.", "choose another output.")
    predictor = prediction.load(run, *overrides, device=device, trust_code=trust_code)
    with joined(next(predictor.model.parameters()).device, 600) as predictor.ranks:
        results = (
            predictor.zero_shot(rows, labels.split(",")) if labels else predictor.stream(rows, batch_size=batch_size)
        )
        counts = [0, 0]
        results = _counted(results, counts)
        if output and is_first_rank():
            write_results(output, results)
            log.info("Wrote %s to %s.", plural(sum(counts), "result"), display(output))
        for result in results:
            if is_first_rank():
                print(json.dumps(result, ensure_ascii=False, default=str))
    if counts[1]:
        log.warning("%s failed, and each carries its error.", plural(counts[1], "row"))
    if not counts[0]:
        raise typer.Exit(1)


def _rows(inputs: list[str]) -> list[Any]:
    pairs = [each.partition("=") for each in inputs if re.match(r"[^/\\?]+=", each) and not Path(each[:200]).exists()]
    if not inputs or 0 < len(pairs) < len(inputs):
        raise ConfigError(
            "config-override",
            f"{quote(inputs)} is neither files nor one row.",
            "give FILE, or COLUMN=VALUE for each column.",
        )
    return [{column: value for column, _, value in pairs}] if pairs else inputs


def _counted(results: Iterable[dict[str, Any]], counts: list[int]) -> Iterator[dict[str, Any]]:
    for result in results:
        counts["error" in result] += 1
        yield result


@app.command(epilog='Example: sennit search runs/retrieval photos/ "a red shoe"')
def search(
    run: RunPath,
    folder: Annotated[str, typer.Argument(help="A folder of images.")],
    text: Annotated[str, typer.Argument(help="What to look for.")],
    top: Annotated[int, typer.Option(min=1, help="How many.")] = 10,
    trust_code: Trust = False,
) -> None:
    """Find images by text, with a contrastive model."""
    from sennit.api import prediction

    for result in prediction.load(run, trust_code=trust_code).search(folder, text, top):
        print_json(result)


@app.command(epilog="Example: sennit compare runs/both runs/text-only")
def compare(runs: Annotated[list[Path], typer.Argument(help="Run folders.")], as_json: AsJson = False) -> None:
    """Print the settings that differ between runs, beside their metrics."""
    from sennit.reporting import comparison
    from sennit.reporting.terminal import table

    found = comparison.compare(runs)
    rows = [(key, *(quote(value, 60).strip('"') for value in values)) for key, values in found["settings"].items()]
    rows += [("",), *((key, *values) for key, values in found["metrics"].items())]
    print_json(found) if as_json else say(table(["", *found["runs"]], rows))


@app.command(epilog="Example: sennit report runs/fashion")
def report(run: RunPath, overrides: Overrides = None, output: Output = None, trust_code: Trust = False) -> None:
    """Write a run's report.html, also while it is still training."""
    from sennit.api import inspection

    log.info("Wrote %s.", display(inspection.report(run, *overrides or (), output=output, trust_code=trust_code)))


@app.command(epilog="Example: sennit export runs/dolly-lora -o tuned/")
def export(
    run: RunPath,
    output: Annotated[Path, typer.Option("-o", "--output", help="A new folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a LoRA adapter apart, rather than merged.")] = False,
    trust_code: Trust = False,
) -> None:
    """Write a folder that plain transformers or peft loads."""
    from sennit.api import exporting

    exporting.export(run, output, merge=not adapter, trust_code=trust_code)
