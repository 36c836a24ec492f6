"""Text through any transformers model, or through a small BERT that starts from scratch."""

from typing import Any

import torch

from sennit.batch import Batch, Input
from sennit.errors import ConfigError, note
from sennit.models.encoders.base import Encoder, EncoderSettings
from sennit.models.pretrained.loading import Pretrained
from sennit.models.pretrained.lora import add_lora, train_rows
from sennit.models.states import Tokens
from sennit.models.unpadded.body import PackedBody
from sennit.models.unpadded.hooks import is_causal, position_offset
from sennit.models.unpadded.packing import Padding
from sennit.models.unpadded.rows import Rows
from sennit.padding import align_model

_HEAD_WIDTH = 32


def text_model(field: str, settings: EncoderSettings, field_input: Input, pretrained: Pretrained) -> Any:
    if settings.name:
        return pretrained.transformers(settings.name, field, weights=settings.pretrained)
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=field_input.vocab_size,
        hidden_size=settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=heads_for(settings.width),
        intermediate_size=4 * settings.width,
        max_position_embeddings=max(field_input.max_length or 0, 512),
        pad_token_id=field_input.pad_id,
    )
    return BertModel(config)


def heads_for(width: int, head_width: int = _HEAD_WIDTH) -> int:
    return next(heads for heads in range(max(1, width // head_width), 0, -1) if width % heads == 0)


def fit_to_tokenizer(model: Any, field_input: Input, name: str, pretrained: Pretrained) -> list[int]:
    """Aligns the pad id, grows the embedding table, and returns the ids that are new."""
    table = model.get_input_embeddings().weight
    rows, was_loaded = len(table), pretrained.holds(table)
    for change in align_model(model, field_input.pad_id or 0, field_input.vocab_size or 0):
        if not pretrained.is_saved:
            note("padding-aligned", f"in {name}, {change}.")
    pretrained.adopt([model.get_input_embeddings().weight] if was_loaded else [])
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    has_table = any(
        part.endswith(("position_embeddings", "position_embedding", "wpe"))
        for part, _ in model.named_modules()
        if "vision" not in part
    )
    limit = positions - position_offset(model.base_model) if positions and has_table else None
    if limit and (field_input.max_length or 0) > limit:
        message = f"max_length is {field_input.max_length}, and {name} has {limit} positions."
        raise ConfigError("max-length", message, f"set the text field's max_length to {limit} or less.")
    # A table may have spare rows, so an added token need not make it grow.
    new_ids = sorted({*range(rows, field_input.vocab_size or 0), *field_input.added_ids})
    return pretrained.as_first_built(f"new ids of {field_input.keys[0]}", new_ids)


def rows_to_train(new_ids: list[int], field_input: Input, pretrained: Pretrained) -> list[int]:
    """Lists the rows of a frozen embedding table that must train all the same.

    Padding is masked, so its row need not.
    """
    return [token for token in new_ids if token != field_input.pad_id] if pretrained.trains_new else []


def text_settings_read(settings: EncoderSettings) -> set[str]:
    return {"frozen", "lora"} if settings.name else {"frozen", "width", "layers"}


def text_arguments(batch: Batch, field_input: Input, config: Any) -> dict[str, torch.Tensor]:
    arguments = {key.removeprefix(field_input.prefix): batch[key] for key in field_input.keys}
    if (getattr(config, "type_vocab_size", 0) or 0) < 2:
        arguments.pop("token_type_ids", None)
    return arguments


class TextEncoder(Encoder):
    def build(self, field: str, pretrained: Pretrained) -> None:
        name = self.settings.name or "the text encoder"
        model = text_model(field, self.settings, self.input, pretrained)
        self.checkpoint = (model,)  # In a tuple, so that the other tower of a CLIP is no part of this module.
        self._is_tower = hasattr(model, "text_model")
        is_doubled = self.settings.pooling == "both" and not self.grid
        self.projection = None if self.grid or is_doubled else getattr(model, "text_projection", None)
        self.body = (
            model.text_model if self._is_tower else model.get_encoder() if model.config.is_encoder_decoder else model
        )
        self.width = (
            self.projection.out_features if self.projection else self.body.config.hidden_size * (1 + is_doubled)
        )
        self._reads_padding = model.config.model_type.startswith("siglip")
        self.packed_body = None
        if self._is_tower:
            self.why_padded = f"{name} runs padded, since it is a tower of a CLIP or SigLIP"
        if self._is_tower and self.grid and hasattr(self.body, "head"):
            self.body.head.requires_grad_(False)
        new_ids = []
        rows = self.body.config.vocab_size if self._is_tower else None
        if rows and any(token >= rows for token in self.input.added_ids):
            message = f'field "{field}" adds tokens, and the text tower of {name} has no rows for them.'
            raise ConfigError("config-value", message, "remove the field's `add_tokens`, or use another text encoder.")
        if not self._is_tower:
            new_ids = fit_to_tokenizer(model, self.input, name, pretrained)
            if getattr(model, "pooler", None) is not None:
                model.pooler = None
            self.body.config.use_cache = False
            self.packed_body = PackedBody(self.body, self.body, "states", name, self.input)
        if self.settings.lora:
            self.adapted = (add_lora(self.body, self.settings.lora, trainable_token_indices=new_ids or None),)
        self._rows_to_train = rows_to_train(new_ids, self.input, pretrained)
        self._pooling = self.settings.pooling
        if self._pooling == "auto" and not self._is_tower:
            self._pooling = "last" if is_causal(self.body) else "mean"

    def freeze(self) -> None:
        super().freeze()
        if self._rows_to_train:
            train_rows(self.body, self._rows_to_train)

    def settings_read(self) -> set[str]:
        return text_settings_read(self.settings)

    def poolings(self) -> list[str]:
        return ["auto", "cls", "mean", "last", "both"]

    def arguments(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns what its transformers model is called with."""
        arguments = text_arguments(batch, self.input, self.body.config)
        return {"input_ids": arguments["input_ids"]} if self._reads_padding else arguments

    def encode(self, batch: Batch) -> torch.Tensor | Tokens:
        arguments, mask = self.arguments(batch), batch.host(self.input.keys[1]).bool()
        device = arguments["input_ids"].device
        if self.packed_body:
            states = self.packed_body(Rows.of(batch, self.input, arguments)).tokens
        else:
            output = self.body(**arguments)
            states = output.last_hidden_state
        assert states is not None
        tokens = Tokens(states, mask)
        if self.grid:
            return tokens
        if self._pooling in ("cls", "last", "both"):
            packing = Padding(mask, device)
            pooled = packing.last(tokens.values) if self._pooling == "last" else packing.first(tokens.values)
            pooled = torch.cat([pooled, tokens.mean()], 1) if self._pooling == "both" else pooled
        else:
            pooled = tokens.mean() if self._pooling == "mean" else output.pooler_output
        return self.projection(pooled) if self.projection else pooled
