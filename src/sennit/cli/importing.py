"""The command that brings work over from MMF."""

from pathlib import Path
from typing import Annotated

import typer

from sennit.cli.app import app


@app.command("import", epilog="Example: sennit import save/best.ckpt -o imported --features detectron.lmdb")
def import_mmf(
    source: Annotated[Path, typer.Argument(help="A .ckpt, a .pth, a folder of the model zoo, or a .yaml config.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="A new folder, or for a config a new file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Keys of MMF's config, as key=value.", show_default=False)
    ] = None,
    text_model: Annotated[str | None, typer.Option(help="The BERT that it names, as a hub name or a folder.")] = None,
    features: Annotated[Path | None, typer.Option(help="Its region features: an LMDB, or a folder of .npy.")] = None,
    answers: Annotated[Path | None, typer.Option(help="The file of answers, one on each line.")] = None,
    config: Annotated[Path | None, typer.Option(help="A checkpoint's config, if it is not beside it.")] = None,
    includes: Annotated[Path | None, typer.Option(help="MMF's folder, for the files that a config includes.")] = None,
    text_keeps_cls: Annotated[
        bool, typer.Option("--text-keeps-cls", help="For an MMBT that was trained before October 2020.")
    ] = False,
) -> None:
    """Turn an MMF checkpoint into a model, or an MMF config into a sennit config."""
    from sennit.api import importing

    files = {"features": features, "answers": answers, "config": config, "includes": includes}
    importing.import_mmf(
        source, output, *overrides or (), text_model=text_model, text_keeps_cls=text_keeps_cls, **files
    )
