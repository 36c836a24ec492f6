"""The program, and the arguments that its commands share."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from sennit import __version__

app = typer.Typer(
    help="Train image-text, video and language models from one YAML file. New here? Run `sennit demo`.",
    epilog="Add --debug to any command to see a traceback.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Config = Annotated[str, typer.Argument(help="A YAML file, or the name of a recipe.")]
RunPath = Annotated[Path, typer.Argument(help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings, as key=value.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Trust = Annotated[bool, typer.Option("--trust-code", help="Run the plugin code that the model needs.")]
Device = Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")]


def _version(asked: bool) -> None:
    if asked:
        print(f"sennit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    pass


def is_first_rank() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def print_json(value: Any) -> None:
    if is_first_rank():
        print(json.dumps(value, default=str), flush=True)


def say(*things: Any) -> None:
    from sennit.reporting.terminal import output

    if is_first_rank():
        output().print(*things)
