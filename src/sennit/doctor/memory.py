"""What a run will hold in memory, worked out on a model without weights, before any are fetched or loaded.

Weights, gradients and the optimizer's state are counted. Activations are an estimate: a block keeps about the inputs
and outputs of its linear layers for the backward pass.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import nn

from sennit.data.fields.base import Item
from sennit.doctor.report import Report, listening
from sennit.errors import Finding, plural
from sennit.experiment.assembly import model_inputs
from sennit.experiment.data import ExperimentData
from sennit.experiment.new_model import model_without_weights
from sennit.models import Network
from sennit.models.heads import TokenLogits, token_scores
from sennit.models.pretrained.experts import adapted_experts, fused_experts
from sennit.models.pretrained.lora import plain_name
from sennit.ranks import Ranks
from sennit.tasks import Task
from sennit.training.devices import Compute
from sennit.training.optimizer import OptimizerSettings

_LOGIT_COPIES = 3
_ATTENTION_DROPOUT = re.compile(r"att\w*_p?drop")


@dataclass(frozen=True)
class MemoryNeed:
    """In bytes, for one rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    rows: int
    """Of the micro-batch that `activations` is for."""
    tokens: int
    """Of each of those rows."""
    device: str
    available: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations

    def __str__(self) -> str:
        return (
            f"about {_size(self.total)} of the {_size(self.available)} on {self.device}: "
            f"weights {_size(self.weights)}, gradients {_size(self.gradients)}, optimizer {_size(self.optimizer)}, and "
            f"activations {_size(self.activations)} for {plural(self.rows, 'row')} of {plural(self.tokens, 'token')}"
        )


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def estimate(data: ExperimentData, task: Task, largest: dict[str, Item], ranks: Ranks) -> MemoryNeed | None:
    """Gives the need of the micro-batch that the run will settle on, if all its rows were as long as `largest`.

    It is None for a model that cannot be built without its weights, or that reads no text.
    """
    settings, compute = data.settings, data.config.compute
    texts = [item for item in largest.values() if "input_ids" in item]
    if not (data.config.model_class.builds_without_weights and texts):
        return None
    with listening(Report(), show=False):  # What building has to say, the real model says next.
        model = model_without_weights(settings, model_inputs(data), task, compute, data.config.resumes)
    trainer, tokens = settings.trainer, len(texts[0]["input_ids"])
    rank_count = max(ranks.size, trainer.nproc)
    shards = rank_count if trainer.strategy == "fsdp" else 1
    weights = sum(weight.nbytes for weight in model.parameters()) // shards
    gradients = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) // shards
    optimizer = int(gradients * _state_for_a_weight(settings.optimizer))
    available = _device_memory(compute.device, trainer.nproc)
    need = MemoryNeed(weights, gradients, optimizer, 0, 0, tokens, str(compute.device), available)
    rows = math.ceil((trainer.batch_tokens / tokens if trainer.batch_tokens else trainer.batch_size) / rank_count)
    if isinstance(trainer.micro_batch_size, int):
        rows = min(rows, trainer.micro_batch_size)
    labelled = int((texts[0]["labels"] >= 0).sum()) if "labels" in texts[0] else 0
    while True:
        in_blocks = _block_bytes(model, compute, rows, tokens, trainer.activation_checkpointing)
        need = replace(need, rows=rows, activations=in_blocks + _head_bytes(model, rows * labelled))
        if need.total <= available or rows == 1 or trainer.micro_batch_size != "auto":
            return need
        rows //= 2


def findings(need: MemoryNeed, data: ExperimentData) -> Iterator[Finding]:
    if need.total <= need.available:
        return
    model, trainer = data.settings.model, data.settings.trainer
    remedies = {
        "model.lora={r: 16}": not getattr(model, "lora", None),
        "model.quantize=4bit": not getattr(model, "quantize", None) and trainer.strategy != "fsdp",
        "trainer.activation_checkpointing=true": not trainer.activation_checkpointing,
        "trainer.micro_batch_size=1": need.rows > 1,
        "a lower max_length": True,
    }
    fix = f"try {', '.join(remedy for remedy, applies in remedies.items() if applies)}, or a smaller model."
    if need.weights > need.available:
        message = f"the weights alone do not fit, so they are not loaded. The run needs {need}."
        yield Finding("memory-low", "error", message, fix)
    else:
        yield Finding("memory-low", "warning", f"the run is unlikely to fit. It needs {need}.", fix)


def _device_memory(device: torch.device, processes: int) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return psutil.virtual_memory().total // processes


def _state_for_a_weight(settings: OptimizerSettings) -> float:
    """Takes one step on a small matrix, and gives the size of the state as a multiple of the matrix."""
    weight = nn.Parameter(torch.ones(64, 64))
    weight.grad = torch.ones_like(weight)
    options = {key: value for key, value in (settings.model_extra or {}).items() if key not in ("fused", "capturable")}
    optimizer = settings.kind([weight], lr=1e-3, **options)
    optimizer.step()
    state = [value for value in optimizer.state[weight].values() if isinstance(value, torch.Tensor) and value.ndim]
    return sum(value.nbytes for value in state) / weight.nbytes


def _linear_widths(block: nn.Module) -> list[tuple[int, int]]:
    widths = {}
    for name, layer in block.named_modules():
        if ".lora_" in name:
            continue
        if isinstance(layer, nn.Linear):
            widths[plain_name(name)] = (layer.in_features, layer.out_features)
        elif type(layer).__name__ == "Conv1D":
            widths[plain_name(name)] = tuple(layer.get_parameter("weight").shape)
    return list(widths.values())


def _block_bytes(model: Network, compute: Compute, rows: int, tokens: int, recomputes: bool) -> int:
    config = _transformers_model(model).config.get_text_config()
    size, width = compute.dtype.itemsize, config.hidden_size
    has_dropout = any(value for key, value in vars(config).items() if _ATTENTION_DROPOUT.search(key))
    # A CPU has no fused attention with dropout, and keeps each head's scores, their mask and their product.
    scores = 3 * config.num_attention_heads * tokens if has_dropout and compute.device.type == "cpu" else 0
    by_block = []
    for block in model.blocks():
        values = scores + sum(map(sum, _linear_widths(block)))
        for stack in fused_experts(block).values():
            values += (getattr(config, "num_experts_per_tok", None) or 1) * 3 * sum(stack.shape[-2:]) // 2
        in_norms = 4 * width * (4 - size)  # They compute in fp32.
        # Autocast keeps a narrow copy of what trains, and LoRA one of the experts that it adapts.
        copies = sum(weight.numel() * size for weight in block.parameters() if weight.requires_grad) if size < 4 else 0
        copies += sum(wrapper.get_param().nbytes for wrapper in adapted_experts(block).values())
        by_block.append(rows * tokens * (values * size + in_norms) + copies)
    largest = max(by_block, default=0)
    kept = len(by_block) * rows * tokens * width * 4 + largest if recomputes else sum(by_block)
    return kept + largest // 2  # The gradients of the block that is being passed.


def _head_bytes(model: Network, labelled: int) -> int:
    if not any(isinstance(spec, TokenLogits) for spec in model.blueprint.heads.values()):
        return 0
    table = _transformers_model(model).get_input_embeddings().weight
    logits = token_scores.CHUNK if token_scores.is_large(labelled, len(table)) else labelled * len(table)
    return 4 * _LOGIT_COPIES * logits + (table.nbytes if table.requires_grad else 0)


def _transformers_model(model: Network) -> Any:
    checkpoint = model.backbone.checkpoint()
    assert checkpoint
    return checkpoint.model
