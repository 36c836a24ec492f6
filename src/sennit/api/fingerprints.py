"""A name for a loaded model that changes whenever its answers could, and stays when its folder moves."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import xxhash

from sennit.api.pretrained import PretrainedModel, checkpoint_files
from sennit.data.fields.base import Field
from sennit.experiment.saved import SavedModel
from sennit.experiment.weight_files import FROZEN, WEIGHTS
from sennit.hashing import code_digest, digest, file_digest
from sennit.training.run_files import model_files

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor


def model_fingerprint(predictor: "Predictor") -> str:
    """The weights count as they are in memory, since a run that still trains replaces those on disk."""
    weights = xxhash.xxh3_128()
    for tensor in predictor.network.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            weights.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    files = sorted(map(file_digest, _other_files(predictor._saved)))
    return digest(weights.hexdigest(), files, predictor._set_name, predictor._compute.precision)


def _other_files(saved: SavedModel) -> Iterable[Path]:
    """Lists what decides the answers beside the network's weights: configs, tokenizers, code and exported graphs."""
    if isinstance(saved, PretrainedModel):
        return checkpoint_files(saved.folder, with_weights=False)
    files = {*model_files(saved.folder), *saved.folder.glob("*.onnx*")}
    return [file for file in files if file.name not in (WEIGHTS, FROZEN) and file.suffix != ".pyc"]


def field_fingerprint(predictor: "Predictor", field: Field, without: Collection[str] = ()) -> str | None:
    """Names how a field loads a row. It is None where the field's code has no file, as in a notebook."""
    folder = json.dumps(str(predictor._saved.folder))[1:-1]
    settings = json.dumps(field.settings.model_dump(mode="json", exclude=set(without))).replace(folder, "")
    code = code_digest(type(field))
    return code and digest(code, field.name, settings)
