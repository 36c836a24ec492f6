"""The command that serves a model."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from sennit.cli.app import Device, Overrides, Precision, Trust, app
from sennit.serving.limits import Limits


@app.command(epilog="Example: sennit serve runs/fashion --port 8080")
def serve(
    run: Annotated[str, typer.Argument(help="A run, a model folder, an ONNX export, or a pretrained model's name.")],
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    task: Annotated[str | None, typer.Option(help="Serve only this one of the model's sets.")] = None,
    catalogue: Annotated[
        str | None, typer.Option(help="Rows or pictures for /search, with a contrastive model.")
    ] = None,
    allow_folder: Annotated[Path | None, typer.Option(help="Let rows name the files in this folder.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Require this key. SENNIT_API_KEY keeps it out of sight.")] = None,
    max_body_mb: Annotated[float, typer.Option(help="The largest request.")] = Limits.max_body_mb,
    max_rows: Annotated[int, typer.Option(help="The most rows in a request.")] = Limits.max_rows,
    max_pixels: Annotated[int, typer.Option(help="The largest picture.")] = Limits.max_pixels,
    max_queue: Annotated[int, typer.Option(help="The most requests under way.")] = Limits.max_queue,
    max_tokens: Annotated[int, typer.Option(help="The longest chat prompt, and answer.")] = Limits.max_tokens,
    batch_size: Annotated[int, typer.Option(help="The most rows that run at once.")] = Limits.batch_size,
    device: Device = "auto",
    precision: Precision = "auto",
    trust_code: Trust = False,
) -> None:
    """Answer requests over HTTP, and on one page for people."""
    from sennit import serving

    # uvicorn finishes the requests under way, and then raises the signal again. Being told to stop is no failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    serving.serve(
        run,
        *overrides or (),
        host=host,
        port=port,
        task=task,
        catalogue=catalogue,
        allow_folder=allow_folder,
        api_key=api_key,
        device=device,
        precision=precision,
        trust_code=trust_code,
        max_body_mb=max_body_mb,
        max_rows=max_rows,
        max_pixels=max_pixels,
        max_queue=max_queue,
        max_tokens=max_tokens,
        batch_size=batch_size,
    )


def _stop(number: int, frame: object) -> None:
    raise SystemExit(0)
