"""What a run keeps of its start, so that it resumes with the model that it began with.

Checkpoints hold the trained weights alone. The frozen ones are in model/ from the first evaluation on. Until then, a
run that took them from `model.init_from` has a copy beside its checkpoints, since that run may change or go.
"""

from collections.abc import Mapping
from pathlib import Path

import torch

from sennit.data.fields.base import Field
from sennit.errors import Place, SennitError, listing
from sennit.experiment import weight_files
from sennit.experiment.inheriting import start_from
from sennit.files import atomically, display, remove
from sennit.models import Network
from sennit.training.run_folder import RunFolder


def _copy_of_frozen(run: RunFolder) -> Path:
    return run.checkpoints / weight_files.FROZEN


def _frozen(model: Network) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}


def record(model: Network, run: RunFolder) -> None:
    """Records what the model starts from. The first rank calls it once, before the first step."""
    run.update(new_weights=list(model.new_weights))
    if model.settings.init_from and (frozen := _frozen(model)):
        on_host = {name: weight.detach().cpu().contiguous() for name, weight in frozen.items()}
        with atomically(_copy_of_frozen(run)) as scratch:
            weight_files.write_weights(on_host, scratch)


def drop_copy(run: RunFolder) -> None:
    """Deletes the copy of the frozen weights, once model/ holds them."""
    if (run.model / weight_files.FROZEN).exists():
        remove(_copy_of_frozen(run))


def recorded_new_weights(run: RunFolder) -> list[str] | None:
    """Names the new weights in frozen parts, or returns None for a run that has no record and trains none."""
    return run.summary().get("new_weights") if run.exists() else None


@torch.no_grad()
def restore_frozen(model: Network, run: RunFolder, fields: Mapping[str, Field]) -> None:
    """Gives a model that is about to resume the frozen weights that it was trained with."""
    frozen, earlier_run = _frozen(model), model.settings.init_from
    paths = [run.model / weight_files.FROZEN, *([_copy_of_frozen(run)] if earlier_run else [])]
    path = next((path for path in paths if path.exists()), None)
    has_checkpoint = run.has_checkpoints()
    if earlier_run and (not has_checkpoint or (frozen and not path)):
        # The checkpoint's adapters hold what came from the earlier run's, which must not count twice.
        start_from(model, earlier_run, fields, with_adapters=not has_checkpoint)
    if not path:
        return
    stored = weight_files.read_tensors(path)
    if unfit := [name for name in frozen if name not in stored or stored[name].shape != frozen[name].shape]:
        message = f"does not fit the model as it is built now: {listing(unfit, 3)}."
        fix = "undo the change to the model, or choose another `output`."
        raise SennitError("resume-differs", message, fix, Place(display(path)))
    for name, weight in frozen.items():
        if not weight.is_meta:
            weight.copy_(stored[name])
