"""The safetensors files of a model folder.

Each states its own format, since a run of format 1 that is resumed gets new trained weights beside its old frozen ones.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sennit.compat.weights import migrated, stored_head_sizes
from sennit.errors import Place, SennitError, first_line
from sennit.files import display, read_versioned, require_format

FORMAT = 2
"""Of model.json and of the weights. Format 1 has the names of a model that held its own classifier."""
SETS_FORMAT = 3
"""Of the model.json of a model with several sets, which has a task and fields for each. Other models keep format 2."""
WEIGHTS, FROZEN, ABOUT = "model.safetensors", "frozen.safetensors", "model.json"


def write_weights(tensors: Mapping[str, torch.Tensor], path: Path, step: int | None = None) -> None:
    """Without a step, equal weights give equal files. safetensors writes two keys of metadata in any order."""
    try:
        save_file(dict(tensors), path, {"sennit_format": str(FORMAT)} | ({} if step is None else {"step": str(step)}))
    except SafetensorError as error:
        raise OSError(first_line(error)) from error


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Reads one file, and gives its weights under the names of a Network."""
    try:
        with safe_open(path, "pt") as file:
            version = int((file.metadata() or {}).get("sennit_format", 1))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no mapping
    except (OSError, SafetensorError) as error:
        fix = "restore it from a copy."
        raise SennitError("file-damaged", f"cannot be read: {first_line(error)}.", fix, Place(display(path))) from error
    require_format(version, FORMAT, path)
    if version > 1:
        return tensors
    about = read_versioned(path.with_name(ABOUT), FORMAT)
    return migrated(tensors, about["model"]["type"], stored_head_sizes(about))


def read_frozen(folder: Path) -> dict[str, torch.Tensor]:
    return read_tensors(folder / FROZEN) if (folder / FROZEN).exists() else {}


def read_weights(folder: Path, only_trained: bool = False) -> dict[str, torch.Tensor]:
    return read_tensors(folder / WEIGHTS) | ({} if only_trained else read_frozen(folder))
