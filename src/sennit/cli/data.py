"""Commands for the time before training."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sennit.cli.app import AsJson, Config, Device, Overrides, app, print_json, say
from sennit.cli.process import memory_limit
from sennit.errors import log, printable, quote
from sennit.files import display

_AFTER_THE_DEMO = """
It has learned whether a caption names the right colour. What to try next:

  Read the report          open {report} in a browser
  Take the picture away    sennit train {config} data.fields.image=false output={other}
  Compare the two runs     sennit compare {run} {other} -o comparison.html
  Use your own files       sennit init DATA

The tutorials in docs/tutorials each take one job from files to a result."""


@app.command(epilog="Example: sennit demo")
def demo(
    folder: Annotated[Path | None, typer.Argument(help="Where to put it.", show_default="sennit-demo")] = None,
    data: Annotated[
        Literal["memes", "shop", "chats"] | None,
        typer.Option(help="Only write this data set of the tutorials. `shop` and `chats` get a folder of their name."),
    ] = None,
) -> None:
    """Generate a small data set, then check, train, evaluate and predict. Offline."""
    from sennit.cli import predicting, runs
    from sennit.demo import write_demo
    from sennit.practice import write_practice_data

    folder = folder or Path("sennit-demo" if data in (None, "memes") else str(data))
    if data:
        if data == "memes":
            write_demo(folder)
        else:
            write_practice_data(data, folder)
        log.info("Wrote the generated data to %s.", display(folder))
        return
    config, run = display(write_demo(folder)), folder / "run"
    log.info("Generated pictures and captions are in %s.\n\n$ sennit train %s", display(folder), config)
    runs.train(config)
    log.info("\n$ sennit eval %s --reliance", display(run))
    runs.evaluate(str(run), reliance=True)
    log.info(
        "\n$ sennit predict %s %s -o %s",
        display(run),
        display(folder / "test_seen.jsonl"),
        display(folder / "predictions.csv"),
    )
    predicting.predict(str(run), [str(folder / "test_seen.jsonl")], folder / "predictions.csv")
    paths = {"report": run / "report.html", "run": run, "other": folder / "text-only"}
    log.info("%s", _AFTER_THE_DEMO.format(config=config, **{key: display(path) for key, path in paths.items()}))


@app.command(epilog="Example: sennit init products/ --label category")
def init(
    data: Annotated[str, typer.Argument(help="A file or folder of data.")],
    settings: Annotated[
        list[str] | None, typer.Argument(help="How to read it, as source.encoding=gbk.", show_default=False)
    ] = None,
    output: Annotated[Path, typer.Option("-o", "--output", help="The config to write.")] = Path("config.yaml"),
    label: Annotated[str | None, typer.Option(help="The column to predict. Several quantities as a,b.")] = None,
    task: Annotated[
        Literal["classify", "regress", "vqa", "contrastive", "mlm", "sft", "dpo"] | None,
        typer.Option(help="What to learn."),
    ] = None,
    preset: Annotated[
        Literal["fast", "best"], typer.Option(help="`best` runs more and larger encoders, for a better score.")
    ] = "fast",
) -> None:
    """Look at data, and write a config for it with the guesses marked."""
    from sennit import scaffold

    scaffold.init(data, *settings or (), output=output, label=label, task=task, preset=preset)
    say(printable(output.read_text(encoding="utf-8")))
    log.info("Wrote %s. Next: sennit train %s", display(output), display(output))


@app.command(epilog="Example: sennit check config.yaml --full")
def check(
    config: Config,
    overrides: Overrides = None,
    full: Annotated[bool, typer.Option("--full", help="Load every row, not a sample.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run the data through the model, and report every problem in reach."""
    from sennit.api import inspection
    from sennit.reporting.terminal import coverage_lines, finding_text

    with memory_limit():
        report = inspection.check(config, *overrides or (), full=full)
    if as_json:
        print_json(report.as_json())
    else:
        for finding in report.findings:
            say(finding_text(finding), "\n")
        say("\n".join([*coverage_lines(report.coverage), report.verdict()]))
    is_config = not report.ok and all(finding.code.startswith("config-") for finding in report.of("error"))
    raise typer.Exit(2 if is_config else int(not report.ok or bool(strict and report.of("warning"))))


@app.command(epilog="Example: sennit show config.yaml --step 100")
def show(
    config: Config,
    overrides: Overrides = None,
    split: Annotated[Literal["train", "val", "test"], typer.Option(help="Which split.")] = "train",
    step: Annotated[int, typer.Option(min=1, help="The first is 1.")] = 1,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The PNG file for its pictures.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a step as the model sees it, and draw its pictures on a contact sheet."""
    from sennit.api import inspection
    from sennit.data import cache
    from sennit.reporting.terminal import step_text

    sheet = output or (None if as_json else cache.last_sheet())
    shown = inspection.show(config, *overrides or (), split=split, step=step, sheet=sheet)
    if as_json:
        print_json(shown)
    else:
        say(step_text(shown), f"\nThe pictures are in {sheet}." if "sheet" in shown else "")


@app.command(epilog="Example: sennit prepare config.yaml")
def prepare(
    config: Config,
    overrides: Overrides = None,
    pairs: Annotated[Path | None, typer.Option(help="Also write fixed sentence pairs to this file.")] = None,
) -> None:
    """Fill the caches ahead of time. Never required."""
    from sennit.api import inspection

    inspection.prepare(config, *overrides or (), pairs=pairs)


@app.command(epilog="Example: sennit extract images/ -o regions.h5")
def extract(
    images: Annotated[str, typer.Argument(help="A folder or glob of images.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The HDF5 file.")],
    detector: Annotated[str, typer.Option(help="A DETR-like model.")] = "facebook/detr-resnet-50",
    regions: Annotated[int, typer.Option(min=1, help="How many for each image.")] = 36,
    device: Device = "auto",
) -> None:
    """Write a detector's region features. If stopped, the same command goes on."""
    from sennit.api import extraction

    raise typer.Exit(int(extraction.extract(images, output, detector=detector, regions=regions, device=device) > 0))


@app.command(epilog="Example: sennit config vqa-rad optimizer.lr=3e-4")
def config(
    config: Annotated[str | None, typer.Argument(help="A YAML file, or the name of a recipe.")] = None,
    overrides: Overrides = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print a JSON Schema for editors instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print every setting with its value, and where that comes from."""
    from sennit.api import describing
    from sennit.reporting.terminal import table

    if schema:
        return print_json(describing.json_schema())
    if config is None:
        raise typer.BadParameter("give a CONFIG, or --schema.")
    tree, rows = describing.resolved(config, overrides or ())
    if as_json:
        return print_json(tree)
    return say(table(["key", "value", "from"], [(key, quote(value, 300), origin) for key, value, origin in rows]))


@app.command("list", epilog="Example: sennit list")
def list_components() -> None:
    """List the recipes, tasks, models, fields, sources, metrics and losses."""
    from sennit import registry
    from sennit.config.loading import RECIPES, recipes
    from sennit.reporting.terminal import table

    summaries = [
        (name, (RECIPES / f"{name}.yaml").read_text(encoding="utf-8").partition("\n")[0][2:]) for name in recipes()
    ]
    say(table(["recipe", ""], summaries))
    for kind in ("task", "model", "field", "source", "metric", "loss", "callback"):
        heading = "losses" if kind == "loss" else f"{kind}s"
        say(f"\n{heading}: {', '.join(registry.names(kind))}")


@app.command(epilog="Example: sennit cache clear")
def cache(action: Annotated[Literal["list", "clear"], typer.Argument()] = "list") -> None:
    """List or clear the caches. Clearing removes only what sennit made, which is then computed again."""
    from sennit.data import cache as store
    from sennit.reporting.terminal import table

    if action == "clear":
        store.clear()
    entries = store.entries()
    rows = []
    for kind in store.KINDS:
        sizes = [entry.size for entry in entries if entry.kind == kind]
        rows.append((kind, len(sizes), f"{sum(sizes) / 1e6:,.1f}"))
    say(f"{store.root()}, limited to {store.limit() / 1e9:g} GB")
    say(table(["kind", "entries", "MB"], rows))
