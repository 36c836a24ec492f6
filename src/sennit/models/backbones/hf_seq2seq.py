"""Runs an encoder-decoder on prompts and answers, padded and as transformers wrote it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F

from sennit.batch import IGNORE
from sennit.errors import ConfigError
from sennit.models.heads import TokenLogits
from sennit.models.unpadded.packing import Padding

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.utils import ModelOutput


def require_fitting_labels(config: "PreTrainedConfig", head: TokenLogits, name: str) -> bool:
    """Tells whether the model is an encoder-decoder, and refuses labels that are laid out for the other kind."""
    if config.is_encoder_decoder and not head.labels_apart:
        fix = "use a BERT or a decoder, or the task sft with a `seq2seq` field."
        raise ConfigError("model-unfit", f'"{name}" is an encoder-decoder.', fix)
    if head.labels_apart and not config.is_encoder_decoder:
        message = f'a `seq2seq` field is for an encoder-decoder, and "{name}" is none.'
        raise ConfigError("model-unfit", message, "set the field's type to chat.")
    return head.labels_apart


def decoder_arguments(model: "PreTrainedModel", labels: torch.Tensor) -> dict[str, torch.Tensor]:
    """Gives what the model would make of `labels` itself, were it to compute the loss."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        shifted = model.prepare_decoder_input_ids_from_labels(labels=labels)
    else:
        ids = labels.masked_fill(labels == IGNORE, model.config.pad_token_id)
        shifted = F.pad(ids[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    # Some models would mask the start token, which is their pad token, if they were given no mask.
    return {"decoder_input_ids": shifted, "decoder_attention_mask": (labels != IGNORE).long()}


def answer_logits(
    call: Callable[..., "ModelOutput"], arguments: Mapping[str, Any], positions: np.ndarray | None
) -> torch.Tensor:
    logits = call(**arguments, use_cache=False).logits
    if positions is None:
        return logits
    return Padding(torch.from_numpy(positions), logits.device).select(logits, positions)


def answers(model: "PreTrainedModel", prompts: Mapping[str, torch.Tensor], options: Mapping[str, Any]) -> torch.Tensor:
    """Generates, and leaves out the token that the decoder starts from."""
    return model.generate(**prompts, use_cache=True, **options)[:, 1:]
