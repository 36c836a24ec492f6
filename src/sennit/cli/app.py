"""The program, and the arguments that its commands share."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from sennit import __version__
from sennit.errors import redacted, redacted_tree


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # A usage error repeats the argument that it refuses. Its class moves between releases of typer.
            if hasattr(error, "format_message") and hasattr(error, "message"):
                error.message = redacted(error.message)
            raise


app = typer.Typer(
    cls=_Commands,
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
TaskName = Annotated[str | None, typer.Option("--task", help="For a model with several sets, the name of one.")]
Trust = Annotated[bool, typer.Option("--trust-code", help="Run the plugin code that the model needs.")]
Device = Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"], typer.Option(help="bf16 is faster, and has three digits.")
]
Output = Annotated[Path | None, typer.Option("-o", "--output", help="The file to write.")]
Rerank = Annotated[Path | None, typer.Option(help="A run of `pretrain`, to put the first pictures in order again.")]
Candidates = Annotated[int, typer.Option(min=1, help="How many pictures --rerank looks at.")]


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


def print_json(value: object, as_written: bool = False) -> None:
    """`as_written` leaves letters outside ASCII unescaped, for people to read."""
    if is_first_rank():
        print(
            json.dumps(redacted_tree(value), ensure_ascii=not as_written, default=lambda other: redacted(str(other))),
            flush=True,
        )


def say(*parts: object) -> None:
    from sennit.reporting.terminal import output

    if is_first_rank():
        output().print(*(redacted(part) if isinstance(part, str) else part for part in parts))
