"""Records what the trained model makes of some rows, so that it can leave memory before its export is loaded."""

import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import xxhash

from sennit.batch import Batch
from sennit.data.fields.exporting import Exports, ProcessorCall
from sennit.errors import Place
from sennit.interop.adapter_base import AdapterBase
from sennit.interop.export_rows import Rows
from sennit.models import Network
from sennit.models.backbones.hf_seq2seq import decoder_arguments
from sennit.models.base import Checkpoint
from sennit.models.heads import Logits, TokenLogits

Tensors = dict[str, Any]

WHOLE = ""
"""Stands for a model that has no towers."""
_POSITIONS = 8


class Probe(NamedTuple):
    """One row, and what the trained model makes of it."""

    place: Place
    calls: dict[str, ProcessorCall | None]
    """By field, what prepares the raw row. None for a field that transformers has no processor for."""
    arguments: dict[str, Tensors]
    """What the fields made of it: for each tower of a dual encoder, or for the whole model."""
    outputs: list[torch.Tensor]


@dataclass
class Reference:
    """All that the comparison needs of the trained model, which can then leave memory."""

    probes: list[Probe]
    origin: str
    auto_class: str
    multi_label: bool
    limits: list[str] = dataclasses.field(default_factory=list)
    """What the exported preprocessing is known to leave out."""
    weights: dict[str, str] = dataclasses.field(default_factory=dict)
    base: AdapterBase | None = None
    """The checkpoint that an exported adapter goes on."""


def weight_digests(model: torch.nn.Module) -> dict[str, str]:
    digests = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        digests[name] = xxhash.xxh3_128_hexdigest(weight.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digests


@torch.no_grad()
def record_probes(model: Network, checkpoint: Checkpoint, rows: Rows, uses_sigmoid: bool) -> Reference:
    """Runs the trained model on the rows. It must be called before any adapter is merged."""
    probes = []
    for batch in rows.batches:
        (sample,) = batch.samples
        calls = {
            name: field.processor_call(sample) if isinstance(field, Exports) else None
            for name, field in sample.fields.items()
        }
        probes.append(Probe(sample.place, calls, *_run_trained(model, checkpoint, batch)))
    specs = model.blueprint.heads.values()
    multi_label = uses_sigmoid or all(isinstance(spec, Logits) and spec.independent for spec in specs)
    return Reference(probes, rows.origin, checkpoint.auto_class, multi_label)


def _run_trained(model: Network, checkpoint: Checkpoint, batch: Batch) -> tuple[dict[str, Tensors], list[torch.Tensor]]:
    arguments, specs = checkpoint.arguments(batch), model.blueprint.heads
    if any(isinstance(spec, TokenLogits) for spec in specs.values()):  # Only the last few positions are compared.
        return arguments, run_model(checkpoint.model, arguments)
    states = model.backbone.states(batch)
    if WHOLE in arguments:
        return arguments, [torch.cat(list(states.outputs.values()), 1)]
    return arguments, [F.normalize(vector, dim=-1) for vector in states.vectors.values()]


def run_model(model: Any, arguments: dict[str, Tensors]) -> list[torch.Tensor]:
    """Returns a transformers model's embeddings, or its logits, of the last few positions if each token has some."""
    if WHOLE not in arguments:
        return [_embedding(model, tower) for tower in arguments.values()]
    options: Tensors = {}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        options["logits_to_keep"] = _POSITIONS
    if model.config.is_encoder_decoder and model.can_generate():  # The prompt's beginning stands for an answer.
        options |= decoder_arguments(model, arguments[WHOLE]["input_ids"][:, :_POSITIONS].contiguous())
    output = model(**arguments[WHOLE], **options)
    logits = [value for key, value in output.items() if key.endswith("logits") and "router" not in key]
    return [value[:, -_POSITIONS:].clone() if value.ndim == 3 else value for value in logits]


def _embedding(model: Any, arguments: Tensors) -> torch.Tensor:
    if "input_ids" in arguments:
        features = model.get_text_features(**arguments)
    else:
        features = model.get_image_features(**arguments | {"pixel_values": arguments["pixel_values"].flatten(0, -4)})
    return F.normalize(features.pooler_output.mean(0, keepdim=True), dim=-1)
