"""The command that writes a trained model for other libraries."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sennit.cli.app import RunPath, Trust, app

Format = Annotated[Literal["transformers", "onnx"], typer.Option("--format", help="What will load the folder.")]


@app.command(epilog="Example: sennit export runs/fashion -o deployed --format onnx")
def export(
    run: RunPath,
    output: Annotated[Path, typer.Option("-o", "--output", help="A new folder.")],
    file_format: Format = "transformers",
    int8: Annotated[bool, typer.Option("--int8", help="For ONNX: smaller and faster, and less exact.")] = False,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a LoRA adapter apart, rather than merged.")] = False,
    trust_code: Trust = False,
) -> None:
    """Write a folder that plain transformers, peft or onnxruntime loads."""
    from sennit.api import exporting

    exporting.export(run, output, merge=not adapter, trust_code=trust_code, format=file_format, int8=int8)
