"""Which files in a run folder sennit made. Nothing else there is ever moved, replaced or removed."""

import json
import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from sennit.files import PARTIAL, scratch_target

SUMMARY, CONFIG, MICRO_BATCH = "summary.json", "config.yaml", ".micro_batch_size"
MODEL_ABOUT, CHECKPOINT_STATE = "model.json", "state.json"
REFERENCE, FITTED = "reference.safetensors", "fitted.safetensors"
RECORDS = ("metrics.jsonl", "skipped.jsonl", "report.html", CONFIG)
RUN_FILES = ("checkpoints", "model", "tensorboard", REFERENCE, *RECORDS)
"""With the summary, the names that a run takes in its folder."""

_FROZEN = "frozen.safetensors"
_MODEL_FILES = ("model.safetensors", _FROZEN, FITTED, "parts.json", MODEL_ABOUT)
_FIELD_FILES = (
    "*tokenizer.json",
    "*tokenizer_config.json",
    "*processor_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "*.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
)
"""What transformers saves for a tokenizer or processor."""
_CHECKPOINT_PART = re.compile(r"__\d+_\d+\.distcp|\.metadata")


def owned_files(run: Path) -> list[Path]:
    """All but the summary."""
    files = [run / name for name in RECORDS if (run / name).is_file()]
    files += sorted((run / "tensorboard").glob("events.out.tfevents.*"))
    for checkpoint in checkpoints(run / "checkpoints", "damaged-step-") + checkpoints(run / "checkpoints"):
        files += [checkpoint] if checkpoint.is_symlink() else checkpoint_files(checkpoint)
    if _json(run / SUMMARY).get("has_frozen_copy") and (run / "checkpoints" / _FROZEN).is_file():
        files.append(run / "checkpoints" / _FROZEN)
    if _json(run / SUMMARY).get("reference") and (run / REFERENCE).is_file():
        files.append(run / REFERENCE)
    return files + model_files(run / "model")


def checkpoints(folder: Path, prefix: str = "step-") -> list[Path]:
    """Whole or damaged, the earliest first."""
    found = {}
    for path in folder.glob(f"{prefix}*"):
        step = path.name.removeprefix(prefix)
        if step.isdecimal() and step == f"{int(step):06d}" and checkpoint_files(path):
            found[int(step)] = path
    return [found[step] for step in sorted(found)]


def checkpoint_files(checkpoint: Path) -> list[Path]:
    """The state comes last, since it is what makes a checkpoint whole."""
    if not checkpoint.is_dir():
        return []
    files = sorted(path for path in checkpoint.iterdir() if _CHECKPOINT_PART.fullmatch(path.name))
    state = checkpoint / CHECKPOINT_STATE
    if state.is_file() and (files or {"format", "step", "files"} <= _json(state).keys()):
        files.append(state)
    return files


def model_files(model: Path) -> list[Path]:
    """As the run's summary lists them. Without that list, as in a model folder on its own, their names decide."""
    names = _json(model.parent / SUMMARY).get("model_files") if model.name == "model" else None
    if names is None:
        files = [model / name for name in (*_MODEL_FILES, *_named_inside(_json(model / MODEL_ABOUT)))]
        for path in model.glob("fields/[0-9]*/**/*"):
            if any(fnmatch(path.name, pattern) for pattern in _FIELD_FILES):
                files.append(path)
    else:
        files = [model / name for name in names]
    for code in [file for file in files if file.suffix == ".py"]:
        files += code.parent.glob(f"__pycache__/{code.stem}.*.pyc")
    present = {file for file in files if file.is_relative_to(model) and ".." not in file.relative_to(model).parts}
    return described_last([file for file in present if file.is_file()])


def described_last(files: list[Path]) -> list[Path]:
    """In the order to put a model's files in place: its description says that the rest is there."""
    return sorted(files, key=lambda file: (file.name == MODEL_ABOUT, file))


def leftovers(run: Path) -> list[Path]:
    """The scratch files and folders of writes that were killed."""
    found = [run / f".{name}{PARTIAL}" for name in (*RUN_FILES, MICRO_BATCH)]
    found.append(run / "checkpoints" / f".writing{PARTIAL}")
    written = {
        run: (*RUN_FILES, SUMMARY, MICRO_BATCH),
        run / "model": (*_MODEL_FILES, "model"),
        run / "checkpoints": (_FROZEN,),
    }
    for folder, names in written.items():
        found += [path for path in folder.glob(f".*{PARTIAL}") if scratch_target(path) in names]
    return found


def _named_inside(node: Any) -> list[str]:
    if isinstance(node, dict) and "$inside" in node:
        return [node["$inside"]]
    names = []
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        names += _named_inside(item)
    return names


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict):
            return stored
    return {}
