"""Finds the weights and the config of an MMF model, in each of the forms that MMF stores them in."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sennit.errors import Place, SennitError, listing
from sennit.files import display
from sennit.interop.mmf import pickles

_WEIGHT_SUFFIXES, YAML_SUFFIXES = (".ckpt", ".pth", ".pt"), (".yaml", ".yml")
_OLD_NAMES = (
    (r"^(module\.)+", ""),
    (r"^(bert|base)\.(?=bert\.|cls\.|classifier\.)", "model."),
    (r"\.encoder\.module\.lc\.", ".encoder.lc."),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: dict[str, torch.Tensor]
    """Under the names of MMF's last release."""
    embedded_config: dict[str, Any]
    config_file: Path | None
    """It is laid over the embedded config."""


def read_checkpoint(path: Path, config_file: Path | None = None) -> Checkpoint:
    """Takes a .ckpt, a .pth with its config.yaml beside it, or a folder of the model zoo."""
    if not path.exists():
        raise SennitError("source-missing", "does not exist.", "give a .ckpt, a .pth or a folder.", _at(path))
    file = _only_file(path, _WEIGHT_SUFFIXES, "name the one that you mean.") if path.is_dir() else path
    if file is None:
        raise SennitError("weights-missing", "holds no .ckpt, .pth or .pt file.", "give MMF's checkpoint.", _at(path))
    stored = pickles.load(file)
    stored = stored if isinstance(stored, dict) else {}
    state = next((stored[key] for key in ("model", "state_dict") if isinstance(stored.get(key), dict)), stored)
    weights = {_name_now(str(name)): value for name, value in state.items() if isinstance(value, torch.Tensor)}
    if not weights:
        raise SennitError("weights-missing", "holds no weights.", "give MMF's checkpoint.", _at(file))
    embedded = pickles.plain(stored.get("config"), file)
    embedded = embedded if isinstance(embedded, dict) else {}
    if not config_file and (path.is_dir() or not embedded):
        beside = file.with_name("config.yaml")
        config_file = beside if beside.is_file() else _only_file(file.parent, YAML_SUFFIXES, "name one with --config.")
    if not (config_file or embedded):
        message = "holds weights alone, and no config.yaml lies beside it to say what model they are for."
        raise SennitError("config-missing", message, "name MMF's config with --config.", _at(file))
    return Checkpoint(file, weights, embedded, config_file)


def _only_file(folder: Path, suffixes: tuple[str, ...], fix: str) -> Path | None:
    files = sorted(file for file in folder.iterdir() if file.suffix in suffixes and not file.name.startswith("."))
    if len(files) > 1:
        raise SennitError("config-value", f"holds {listing(file.name for file in files)}.", fix, _at(folder))
    return files[0] if files else None


def _name_now(name: str) -> str:
    for old, new in _OLD_NAMES:
        name = re.sub(old, new, name)
    return name


def _at(path: Path) -> Place:
    return Place(display(path))
