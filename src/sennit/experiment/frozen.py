"""Hands each frozen encoder to the data layer, as a plain function with a fingerprint."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.metadata import version

import numpy as np
import torch
import xxhash

from sennit.batch import Batch
from sennit.data.fields.base import Field
from sennit.data.fields.encoded import EncodedField
from sennit.hashing import code_digest, digest
from sennit.models import Network
from sennit.models.encoders import Encoder
from sennit.training.devices import Compute


def through_frozen(
    model: Network, compute: Compute, on_disk: bool = True, lock: AbstractContextManager[object] | None = None
) -> Callable[[Field], Field]:
    """Returns a function that wraps a field to give its frozen encoder's output. Encoders run under `lock`."""
    encoders = model.cacheable()
    fingerprints = {name: _fingerprint(encoder, compute) for name, encoder in encoders.items() if on_disk}
    running = lock or threading.Lock()  # Each encoder already uses every core, and keeps state while it runs.

    def wrap(field: Field) -> Field:
        if field.name not in encoders or not field.threadsafe or not code_digest(type(field)):
            return field
        encoder = encoders[field.name]

        def encode(batch: Batch) -> list[np.ndarray]:
            with running, torch.no_grad(), compute.autocast():
                batch = batch.to(compute.device)
                field.finish(batch)
                return encoder.to(compute.device).eval().rows(batch)

        return EncodedField(field, encoder.input.encoded_key, encode, fingerprints.get(field.name))

    return wrap


def _fingerprint(encoder: Encoder, compute: Compute) -> str:
    """Returns a digest of all that determines the output. Hashing the weights takes 20 ms for each 100 MB."""
    weights = xxhash.xxh3_128()
    for tensor in encoder.state_dict().values():
        weights.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    config = getattr(getattr(encoder, "body", None), "config", None)
    settings = config.to_dict() if config else {}
    kept = {key: value for key, value in settings.items() if not key.startswith("_") and "drop" not in key}
    libraries = [version(name) for name in ("torch", "transformers", "timm")]
    pooling = encoder.settings.pooling, encoder.settings.grid_pooling
    about = [type(module).__name__ for module in encoder.modules()], kept, pooling, encoder.grid
    return digest(weights.hexdigest(), about, compute.precision, libraries, code_digest(type(encoder)))
