"""Checkpoints that are whole or absent, and that any number of ranks can read under either strategy.

They are torch's distributed format, whose index is a pickle: resume only runs that you trust.
"""

import json
import warnings
from pathlib import Path
from typing import Any

import torch

from sennit.compat.weights import migrated_checkpoint
from sennit.errors import Place, SennitError, first_line, warn
from sennit.files import PARTIAL, display, move, move_files, read_versioned, remove, remove_files, write_json, writing
from sennit.hashing import file_digest
from sennit.models.heads.logits import logit_sizes
from sennit.training.engine import Engine, fill
from sennit.training.run_files import CHECKPOINT_STATE, checkpoint_files, checkpoints

FORMAT = 2
"""Format 1 has the names of a model that held its own classifier."""


class Checkpoints:
    def __init__(self, folder: Path, engine: Engine, optimizer: torch.optim.Optimizer, keep: int) -> None:
        self.folder, self.engine, self.optimizer, self.keep = folder, engine, optimizer, keep
        self.ranks = engine.ranks

    def _options(self, path: Path) -> dict[str, Any]:
        return {"checkpoint_id": path, "no_dist": self.ranks.size == 1, "process_group": self.ranks.patient_group}

    def _listed(self) -> list[Path]:
        return checkpoints(self.folder)

    def save(self, state: dict[str, Any]) -> Path:
        import torch.distributed.checkpoint as dcp

        target = self.folder / f"step-{state['step']:06d}"
        scratch = self.folder / f".writing{PARTIAL}"
        weights = self.engine.weights(trained=True)
        tensors = {f"model/{name}": tensor.detach() for name, tensor in weights.items()}
        for name, tensor in weights.items():
            tensors |= {f"optimizer/{name}/{key}": value for key, value in self.optimizer.state.get(tensor, {}).items()}
        self.ranks.on_first(lambda: remove(scratch))
        try:
            with warnings.catch_warnings(action="ignore"):
                dcp.save({k: v for k, v in tensors.items() if isinstance(v, torch.Tensor)}, **self._options(scratch))
        except dcp.CheckpointException as error:  # A BaseException, raised on every rank.
            remove(scratch)
            cause = next(iter(error.failures.values()))[0]
            with writing(target):
                raise OSError(first_line(cause.__context__ or cause)) from error
        hashes = {
            name: digest for part in self.ranks.together(lambda: self._hashes(scratch)) for name, digest in part.items()
        }

        def complete() -> None:
            write_json(scratch / CHECKPOINT_STATE, {"format": FORMAT, **state, "files": hashes})
            with writing(target):
                _remove_checkpoint(target)
                if target.exists():  # It holds files of the user's.
                    move_files(scratch, checkpoint_files(scratch), target)
                    remove(scratch)
                else:
                    move(scratch, target)
                for old in self._listed()[: -self.keep]:
                    _remove_checkpoint(old)

        self.ranks.on_first(complete)
        return target

    def _hashes(self, path: Path) -> dict[str, str]:
        """Of this rank's share of the files."""
        names = [file.name for file in checkpoint_files(path) if file.name != CHECKPOINT_STATE]
        return {name: file_digest(path / name) for name in names[self.ranks.rank :: self.ranks.size]}

    def restore(self) -> dict[str, Any] | None:
        """Load the newest whole checkpoint, and return its state. Damaged ones are set aside, not removed."""
        listed = self.ranks.on_first(self._listed)
        for at, path in reversed(list(enumerate(listed))):
            if state := self._state_if_whole(path):
                for damaged in listed[at + 1 :]:
                    warn(
                        "checkpoint-damaged",
                        f"is damaged, so the run goes on from {path.name}.",
                        place=Place(display(damaged)),
                    )
                    self.ranks.on_first(lambda: _set_aside(damaged))  # noqa: B023 - called at once
                self._load(path, state["format"])
                return state
        if listed:
            fix = "restore one from a copy, or start again with --overwrite. model/ is still usable until then."
            raise SennitError("checkpoint-damaged", "holds no whole checkpoint.", fix, Place(display(self.folder)))
        return None

    def _state_if_whole(self, path: Path) -> dict[str, Any] | None:
        try:
            json.loads((path / CHECKPOINT_STATE).read_text())["format"]
        except (OSError, ValueError, KeyError, TypeError):
            state = None
        else:
            state = read_versioned(path / CHECKPOINT_STATE, FORMAT)
        hashes = {
            name: digest for part in self.ranks.together(lambda: self._hashes(path)) for name, digest in part.items()
        }
        return state if state and state.pop("files", None) == hashes else None

    def _load(self, path: Path, version: int) -> None:
        import torch.distributed.checkpoint as dcp

        stored: Any = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        if version > 1:
            self._read(path, self._targets(path, {key: (e.size, e.properties.dtype) for key, e in stored.items()}))
            return
        whole = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in stored.items()}
        self._read(path, whole)
        model = self.engine.model
        whole = migrated_checkpoint(whole, model.settings.type, logit_sizes(model.blueprint.heads))
        for key, target in self._targets(path, {key: (t.shape, t.dtype) for key, t in whole.items()}).items():
            fill(target, whole.pop(key))

    def _read(self, path: Path, tensors: dict[str, torch.Tensor]) -> None:
        import torch.distributed.checkpoint as dcp

        with warnings.catch_warnings(action="ignore"):
            dcp.load(tensors, **self._options(path))

    def _targets(self, path: Path, stored: dict[str, tuple[torch.Size, torch.dtype]]) -> dict[str, torch.Tensor]:
        """Gives the tensor that each stored one goes into. The optimizer's are made here."""
        weights = self.engine.weights(trained=True)
        shapes = {key.removeprefix("model/"): shape for key, (shape, _) in stored.items() if key.startswith("model/")}
        for name in shapes | weights:
            if name not in weights or shapes.get(name) != weights[name].shape:
                message = f'does not fit the model as it is built now: "{name}" differs.'
                fix = "undo the change, or choose another `output`."
                raise SennitError("resume-differs", message, fix, Place(display(path)))
        targets = {f"model/{name}": tensor.detach() for name, tensor in weights.items()}
        for key, (shape, dtype) in stored.items():
            if key.startswith("optimizer/"):
                name, _, part = key.removeprefix("optimizer/").rpartition("/")
                weight = weights[name]
                if shape == weight.shape and part != "step":
                    targets[key] = torch.empty_like(weight, dtype=dtype).detach()
                else:
                    on_device = part != "step" or self.optimizer.defaults.get("fused")
                    targets[key] = torch.empty(shape, dtype=dtype, device=weight.device if on_device else "cpu")
                self.optimizer.state[weight][part] = targets[key]
        return targets


def _remove_checkpoint(path: Path) -> None:
    remove_files(path.parent, [path] if path.is_symlink() else checkpoint_files(path))


def _set_aside(path: Path) -> None:
    aside = path.with_name(f"damaged-{path.name}")
    with writing(aside):
        _remove_checkpoint(aside)
        if aside.exists():
            move_files(path, checkpoint_files(path), aside)
        else:
            move(path, aside)
