"""Commands that ask a model about new rows."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sennit.cli.app import (
    Candidates,
    Device,
    Output,
    Precision,
    Rerank,
    TaskName,
    Trust,
    app,
    is_first_rank,
    print_json,
)
from sennit.errors import ConfigError, log, plural, quote
from sennit.files import display

if TYPE_CHECKING:
    from sennit.api.explaining import Explain

_SETTING = re.compile(r"\+?(task|sets|data|source|model|trainer|optimizer|schedule)\.[^=/\\]+=")
ModelName = Annotated[
    str, typer.Argument(help="A run folder, a model folder, or a pretrained model's hub name or folder.")
]
BatchSize = Annotated[int, typer.Option(min=1, help="How many rows run at once.")]


@app.command(epilog='Example: sennit predict runs/fashion image=shoe.jpg text="Red running shoe"')
def predict(
    run: ModelName,
    inputs: Annotated[list[str], typer.Argument(help="A file of rows, or one row as COLUMN=VALUE...")],
    output: Output = None,
    task: TaskName = None,
    labels: Annotated[
        str | None, typer.Option(help="For a contrastive model: labels to choose from, as a,b,c.")
    ] = None,
    template: Annotated[str | None, typer.Option(help='The text of a label, "a photo of {}" unless stated.')] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="Columns to repeat in the results, as a,b,c, or '*' for all.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Rank this many of the likeliest classes.")] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say how much each field, word and image area mattered, and draw it.")
    ] = False,
    target: Annotated[str | None, typer.Option(help="What --explain explains, if not the model's answer.")] = None,
    grid: Annotated[int | None, typer.Option(help="Areas along each side of an image, 7 unless stated.")] = None,
    pictures: Annotated[Path | None, typer.Option(help="The folder for the pictures of --explain.")] = None,
    all_columns: Annotated[
        bool, typer.Option("--all-columns", help="Write the usual columns, also for a challenge's results.")
    ] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Discard what an unfinished job left for -o.")] = False,
    batch_size: BatchSize = 32,
    device: Device = "auto",
    precision: Precision = "auto",
    trust_code: Trust = False,
) -> None:
    """Give a result for every row, in order. With -o, the same command resumes a job that was stopped.

    Settings may follow the rows: task.temperature=0.7, or source.encoding=gbk for the file that is read.
    """
    from sennit.api import jobs, outputs, prediction, results
    from sennit.training.distributed import joined

    for_source, for_model, rest = _sorted_out(inputs)
    rows = _with_settings(_rows(rest), for_source)
    if template is not None and not labels:
        raise ConfigError("config-value", "--template is for the text of a label, and none is given.", "add --labels.")
    if output:
        results.require_writable_format(output)
        outputs.Output(output)
    explaining = _explaining(explain, target, grid, pictures, output)
    predictor = prediction.load(
        run, *for_model, task=task, device=device, precision=precision, trust_code=trust_code
    ).for_task(task)
    columns = [column for names in keep or () for column in names.split(",")]
    options: dict[str, Any] = {"batch_size": batch_size, "keep": columns or None, "top_k": top_k, "explain": explaining}
    if labels:
        options |= {"labels": labels.split(",")} | ({} if template is None else {"template": template})
    with joined(predictor._compute.device, 600) as predictor.ranks:
        if output:
            tally = predictor.write(rows, output, all_columns=all_columns, restart=restart, **options)
            log.info("Wrote %s to %s.", plural(tally.good + tally.failed, "result"), display(output))
        else:
            tally, stream = jobs.Tally(), predictor.stream_zero_shot if labels else predictor.stream
            for result in tally.counted(stream(rows, **options)):
                if is_first_rank():
                    print(json.dumps(result, ensure_ascii=False, default=str))
    if explaining and tally.good:
        log.info("Drew %s in %s.", plural(tally.good, "explanation"), display(str(explaining.pictures)))
    if tally.failed:
        log.warning("%s failed, and each carries its error.", plural(tally.failed, "row"))
    if not tally.good:
        raise typer.Exit(1)


@app.command(epilog='Example: sennit search runs/retrieval products.csv "a red shoe"')
def search(
    run: ModelName,
    folder: Annotated[str, typer.Argument(help="What to search: a folder of images, or any file of rows.")],
    text: Annotated[str | None, typer.Argument(help="What to look for.", show_default=False)] = None,
    settings: Annotated[
        list[str] | None, typer.Argument(help="Such as data.fields.image.column=photo.", show_default=False)
    ] = None,
    image: Annotated[str | None, typer.Option(help="A picture to look for, in place of a text.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many.")] = 10,
    rerank: Rerank = None,
    candidates: Candidates = 20,
    task: TaskName = None,
    batch_size: BatchSize = 32,
    device: Device = "auto",
    precision: Precision = "auto",
    trust_code: Trust = False,
) -> None:
    """Find the rows that fit a text or a picture, with a contrastive model. Only new rows are embedded."""
    from sennit.api import prediction
    from sennit.api.catalogue import Catalogue

    for_source, for_model, texts = _sorted_out([*([] if text is None else [text]), *(settings or ())])
    if len(texts) + (image is not None) != 1:
        message = f"a search takes one text or one picture, and has {plural(len(texts), 'text')}"
        fix = "put the words in quotes, or give --image FILE in their place."
        raise ConfigError("config-value", f"{message} and {'a' if image else 'no'} picture.", fix)
    matcher = prediction.load(rerank, device=device, precision=precision, trust_code=trust_code) if rerank else None
    predictor = prediction.load(run, *for_model, task=task, device=device, precision=precision, trust_code=trust_code)
    catalogue = Catalogue(predictor, _with_settings([folder], for_source), batch_size)
    log.info("Searching %s, with %s.", plural(len(catalogue), "row"), plural(catalogue.embedded, "new embedding"))
    for result in catalogue.search(texts[0] if texts else None, image, top, matcher, candidates):
        print_json(result, as_written=True)


def _explaining(
    explain: bool, target: str | None, grid: int | None, pictures: Path | None, output: Path | None
) -> "Explain | Literal[False]":
    """Unless a folder is named, pictures go beside the output, or without one into the cache."""
    from sennit.api.explaining import Explain
    from sennit.data.cache import last_sheet

    if explain:
        folder = pictures or (output.with_name(f"{output.stem}-explained") if output else last_sheet().parent)
        return Explain(target, Explain.grid if grid is None else grid, folder)
    for flag, value in (("--target", target), ("--grid", grid), ("--pictures", pictures)):
        if value is not None:
            raise ConfigError("config-value", f"{flag} is for an explanation, and none is asked for.", "add --explain.")
    return False


def _sorted_out(arguments: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Returns the settings of the source, those of the model, and all else."""
    overrides = [text for text in arguments if _SETTING.match(text)]
    for_source = [text for text in overrides if text.removeprefix("+").startswith("source.")]
    for_model = [text for text in overrides if text not in for_source]
    return for_source, for_model, [text for text in arguments if text not in overrides]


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
