"""Hands each frozen encoder to the data layer, as a plain function with a fingerprint."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
import torch
import xxhash

from sennit.batch import Batch
from sennit.data.cache.features import Fingerprint
from sennit.data.fields.base import Field
from sennit.data.fields.encoded import EncodedField
from sennit.hashing import code_digest, digest
from sennit.models import Network
from sennit.models.encoders import Encoder
from sennit.models.precast import Precast
from sennit.training.devices import Compute

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def through_frozen(
    model: Network, compute: Compute, on_disk: bool = True, lock: AbstractContextManager[object] | None = None
) -> Callable[[Field], Field]:
    """Returns a function that wraps a field to give its frozen encoder's output. Encoders run under `lock`."""
    encoders = model.cacheable()
    fingerprints = {name: _fingerprint(encoder, compute) for name, encoder in encoders.items() if on_disk}
    running = lock or threading.Lock()  # Each encoder already uses every core, and keeps state while it runs.
    is_half_on_cpu = compute.device.type == "cpu" and compute.precision != "fp32"
    precast = Precast(compute.dtype) if is_half_on_cpu else nullcontext()

    def wrap(field: Field) -> Field:
        if field.name not in encoders or not field.threadsafe or not code_digest(type(field)):
            return field
        encoder = encoders[field.name]

        def encode(batch: Batch) -> list[np.ndarray]:
            with running, torch.no_grad(), compute.autocast(), precast:
                batch = batch.to(compute.device)
                field.finish(batch)
                return encoder.to(compute.device).eval().rows(batch)

        return EncodedField(field, encoder.input.encoded_key, encode, fingerprints.get(field.name))

    return wrap


def _fingerprint(encoder: Encoder, compute: Compute) -> Fingerprint:
    """Names all that determines the output. Hashing the weights takes 20 ms for each 100 MB.

    A release of transformers may rename or reorder weights and add keys to a config, so those count as code.
    """
    weights = {
        name: xxhash.xxh3_128_hexdigest(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        for name, tensor in encoder.state_dict().items()
    }
    config = getattr(getattr(encoder, "body", None), "config", None)
    pooling = encoder.settings.pooling, encoder.settings.grid_pooling, encoder.grid
    settings = _unusual_settings(config) if config else {}
    about = sorted(weights.values()), settings, pooling, compute.precision, code_digest(type(encoder))
    libraries = [version(name) for name in ("torch", "transformers", "timm")]
    code = libraries, [type(module).__name__ for module in encoder.modules()], weights
    return Fingerprint(digest(about), digest(code), 1e-3 if compute.precision == "fp32" else 3e-2)


def _unusual_settings(config: "PreTrainedConfig") -> dict[str, object]:
    usual = {}
    with suppress(TypeError, ValueError):  # A config that is made of others may have no defaults.
        usual = type(config)().to_dict()
    return {
        key: value
        for key, value in config.to_dict().items()
        if not key.startswith(("_", "transformers_version")) and "drop" not in key and value != usual.get(key)
    }
