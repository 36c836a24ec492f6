"""Commands that make or use a run."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sennit.cli.app import (
    AsJson,
    Config,
    Device,
    Overrides,
    RunPath,
    TaskName,
    Trust,
    app,
    is_first_rank,
    print_json,
    say,
)
from sennit.cli.process import memory_limit
from sennit.errors import ConfigError, Place, SennitError, log, plural, quote
from sennit.files import display

_SETTING = re.compile(r"\+?(task|sets|data|source|model|trainer|optimizer|schedule)\.[^=/\\]+=")
Output = Annotated[Path | None, typer.Option("-o", "--output", help="The file to write.")]
Rerank = Annotated[Path | None, typer.Option(help="A run of `pretrain`, to put the first pictures in order again.")]
Candidates = Annotated[int, typer.Option(min=1, help="How many pictures --rerank looks at.")]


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
    say(f"{result['split']}: {plural(result['rows'], 'row')}, and {result['skipped']:,} left out{generated}")
    for name, part in result.get("sets", {}).items():
        say(f"  {name}: {plural(part['rows'], 'row')}, and {part['skipped']:,} left out")
    return say(table(["metric", "value", "95% interval"], rows))


@app.command(epilog='Example: sennit predict runs/fashion image=shoe.jpg text="Red running shoe"')
def predict(
    run: Annotated[Path, typer.Argument(help="A run folder or a model folder.")],
    inputs: Annotated[list[str], typer.Argument(help="A file of rows, or one row as COLUMN=VALUE...")],
    output: Output = None,
    task: TaskName = None,
    labels: Annotated[
        str | None, typer.Option(help="For a contrastive model: labels to choose from, as a,b,c.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1)] = 32,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Give a result for every row, in order.

    Settings may follow the rows: task.temperature=0.7, or source.encoding=gbk for the file that is read.
    """
    from sennit.api import outputs, prediction
    from sennit.api.results import write_results
    from sennit.training.distributed import joined

    overrides = [text for text in inputs if _SETTING.match(text)]
    for_source = [text for text in overrides if text.removeprefix("+").startswith("source.")]
    rows = _with_settings(_rows([text for text in inputs if text not in overrides]), for_source)
    guard = outputs.Output(output) if output else None
    for_model = [text for text in overrides if text not in for_source]
    predictor = prediction.load(run, *for_model, task=task, device=device, trust_code=trust_code).for_task(task)
    if guard:
        guard.apart_from_rows(rows, predictor.fields)
        guard.apart_from_run(run)
    tally = _Tally()
    with joined(next(predictor.model.parameters()).device, 600) as predictor.ranks:
        if labels:
            results = predictor.stream_zero_shot(rows, labels.split(","), batch_size=batch_size)
        else:
            results = predictor.stream(rows, batch_size=batch_size)
        results = tally.counted(results, output if output and output.exists() and is_first_rank() else None)
        if output and is_first_rank():
            write_results(output, results)
            log.info("Wrote %s to %s.", plural(tally.good + tally.failed, "result"), display(output))
        for result in results:
            if is_first_rank():
                print(json.dumps(result, ensure_ascii=False, default=str))
    if tally.failed:
        log.warning("%s failed, and each carries its error.", plural(tally.failed, "row"))
    if not tally.good:
        raise typer.Exit(1)


def _with_settings(rows: list[Any], overrides: list[str]) -> Any:
    """Returns files as the settings of a source, and one row as it is."""
    from sennit.config.loading import load_tree
    from sennit.config.validation import validated
    from sennit.data.sources.base import source_settings

    if not isinstance(rows[0], str):
        if overrides:
            message = f"{quote(overrides[0])} says how to read a file, and none is given."
            raise ConfigError("config-override", message, "leave it out.")
        return rows
    stated = load_tree({}, overrides).get("source", {})
    if "path" in stated:
        raise ConfigError("config-override", "source.path is the file that is given already.", "leave it out.")
    return validated(source_settings, {"path": rows, **stated}, ("source",))


def _rows(inputs: list[str]) -> list[Any]:
    pairs = [text.partition("=") for text in inputs if re.match(r"[^/\\?]+=", text) and not Path(text[:200]).exists()]
    if not inputs or 0 < len(pairs) < len(inputs):
        raise ConfigError(
            "config-override",
            f"{quote(inputs)} is neither files nor one row.",
            "give FILE, or COLUMN=VALUE for each column.",
        )
    return [{column: value for column, _, value in pairs}] if pairs else inputs


@dataclass
class _Tally:
    good: int = 0
    failed: int = 0

    def counted(self, results: Iterable[dict[str, Any]], earlier: Path | None) -> Iterator[dict[str, Any]]:
        """Yields the results. If none is good it ends in an error, so that the file `earlier` is not replaced."""
        first_error = ""
        for result in results:
            self.failed += "error" in result
            self.good += "error" not in result
            first_error = first_error or result.get("error", "")
            yield result
        if earlier and not self.good:
            message = f"is left as it was, since every row failed. The first: {first_error}"
            fix = "mend that, or leave out -o to see the error of each row."
            raise SennitError("rows-failed", message, fix, Place(display(earlier)))


@app.command(epilog='Example: sennit search runs/retrieval photos/ "a red shoe"')
def search(
    run: RunPath,
    folder: Annotated[str, typer.Argument(help="A folder of images.")],
    text: Annotated[str, typer.Argument(help="What to look for.")],
    top: Annotated[int, typer.Option(min=1, help="How many.")] = 10,
    rerank: Rerank = None,
    candidates: Candidates = 20,
    task: TaskName = None,
    trust_code: Trust = False,
) -> None:
    """Find images by text, with a contrastive model."""
    from sennit.api import prediction

    matcher = prediction.load(rerank, trust_code=trust_code) if rerank else None
    for result in prediction.load(run, task=task, trust_code=trust_code).search(folder, text, top, matcher, candidates):
        print_json(result)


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
