"""Any transformers model, with the head that the task needs."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Literal, Self, cast

import torch
from pydantic import model_validator
from torch import nn

from sennit.batch import Batch
from sennit.config.settings import NameOrFolder, Options, invalid_at
from sennit.errors import ConfigError, listing, quote
from sennit.models.backbones.hf_config import (
    TransformersHeads,
    require_token_table,
    sees_images,
    trained_labels,
    update_config,
)
from sennit.models.backbones.hf_language import LanguageModel
from sennit.models.backbones.hf_seq2seq import answers, decoder_arguments, require_fitting_labels
from sennit.models.base import Backbone, Blueprint, Checkpoint, ModelSettings, repeated_layers
from sennit.models.encoders.tabular import TABULAR
from sennit.models.encoders.text import fit_to_tokenizer, text_arguments
from sennit.models.heads import TokenLogits
from sennit.models.ignored import Ignored, changed_keys, ignored_by_lora
from sennit.models.pretrained.loading import has_dropout_setting, read_json
from sennit.models.pretrained.lora import LoraSettings, add_lora, plain_name
from sennit.models.pretrained.preprocessing import expected_by
from sennit.models.states import ROUTING, States
from sennit.models.unpadded.body import PackedBody
from sennit.models.unpadded.generation import Generation
from sennit.models.unpadded.routes import Outputs
from sennit.models.unpadded.rows import Rows

_ABOUT_WEIGHTS = ("name", "frozen", "pretrained", "lora", "pooling")
"""The keys of an encoder that ask for another model than the whole checkpoint."""
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


class Hf(Backbone):
    """transformers has a class for each kind of head, so every head that the task describes comes attached."""

    class Settings(ModelSettings):
        name: NameOrFolder
        """A hub name or folder."""
        pretrained: bool = True
        """False takes the architecture and tokenizer alone, and trains from scratch."""
        lora: LoraSettings | None = None
        """Train adapters in place of the weights."""
        quantize: Literal["4bit"] | None = None
        """Hold the frozen linear layers in 4 bits under `lora`. It needs the `quantize` extra."""
        use_kernels: bool = False
        """Let transformers fetch compiled kernels from the hub, and train with them."""
        config: Options = {}
        """Changes to its transformers config, such as {num_hidden_layers: 4}."""

        @model_validator(mode="after")
        def _quantizes_a_frozen_checkpoint(self) -> Self:
            if self.quantize and not self.lora:
                raise invalid_at(("quantize",), "freezes the weights, so nothing would train.", "add `lora: {r: 16}`.")
            if self.quantize and not self.pretrained:
                raise invalid_at(("quantize",), "needs pretrained weights.", "remove it, or `pretrained: false`.")
            return self

    settings: Settings
    lowers_pretrained_lr = False
    builds_without_weights = True

    @classmethod
    def fields_used(cls, settings: ModelSettings, fields: list[str]) -> list[str]:
        return fields

    @classmethod
    def field_type(cls, settings: Any, stated: str) -> str:
        is_seq2seq = stated == "chat" and (read_json(settings.name, "config.json") or {}).get("is_encoder_decoder")
        return "seq2seq" if is_seq2seq else stated

    @classmethod
    def field_defaults(cls, settings: Any, name: str, modality: str) -> dict[str, Any]:
        config = read_json(settings.name, "config.json") or {}
        if modality == "label":
            return {"names": names} if settings.pretrained and (names := trained_labels(config)) else {}
        # A checkpoint that was tuned on text is often saved without its processor.
        has_processor = modality == "text" and any(read_json(settings.name, file) for file in _PROCESSOR_FILES)
        processor = {"processor": settings.name} if has_processor and sees_images(config) else {}
        return expected_by(settings.name, modality) | processor

    def __init__(self, settings: Settings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        pretrained, name = blueprint.pretrained, settings.name
        self.transformers_heads = heads = TransformersHeads.of(blueprint.heads)
        self.attached_heads = tuple(blueprint.heads)
        if tabular := [name for name, field_input in self.inputs.items() if field_input.modality in TABULAR]:
            message = f"a transformers model has no place for the numbers or categories of {listing(tabular)}."
            raise ConfigError("model-fields", message, "set model.type to concat, or remove the field.")
        if heads.tokens and len(self.inputs) > 1:
            message = f"a language model reads one field, and has {listing(self.inputs)}."
            raise ConfigError("model-fields", message, "remove the others. A `chat` field reads its own `images`.")
        config = pretrained.config(name, "model")
        update_config(config, settings.config, "model.config")
        heads.name_labels(config, settings.pretrained)
        token_head = cast(TokenLogits | None, blueprint.heads.get(heads.tokens or ""))
        self._is_seq2seq = bool(token_head and require_fitting_labels(config, token_head, name))
        self.is_multimodal = heads.predicts_next and sees_images(config.to_dict()) and not self._is_seq2seq
        self.auto_class = heads.auto_class(config, self.inputs)
        self.text = next((field_input for field_input in self.inputs.values() if field_input.modality == "text"), None)
        dtype = pretrained.frozen_dtype(config, blueprint.frozen_dtype) if settings.lora else None
        options = {"quantize": bool(settings.quantize), "use_kernels": settings.use_kernels}
        with torch.device("meta") if blueprint.on_meta_device else nullcontext():
            weights = settings.pretrained and not blueprint.on_meta_device
            self.model = pretrained.transformers(name, "model", self.auto_class, config, weights, dtype, **options)
            if self.text:
                require_token_table(self.model, name)
            new_ids = fit_to_tokenizer(self.model, self.text, name, pretrained) if self.text else []
        self.packed_body = None
        if self.text and len(self.inputs) == 1 and not self._is_seq2seq:
            body = self.model.get_decoder() if self.is_multimodal else self.model.base_model
            body.config.use_cache = False
            self.packed_body = PackedBody(self.model, body, heads.purpose, name, self.text)
            self._generation = Generation(self.packed_body)
        if token_head:
            self._language = LanguageModel(self.model, self.packed_body, token_head, name, pretrained.is_saved)
        for key, parameter in self.model.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and "mask_token" not in key)
        self.adapted = (self._add_lora(new_ids),) if settings.lora else ()
        if settings.lora:
            self.new_weights = tuple(self._frozen_among(pretrained.lacking.get(name, [])))

    def _frozen_among(self, keys: list[str]) -> Iterator[str]:
        for name, parameter in self.model.named_parameters():
            is_read = ".original_module." not in name and "mask_token" not in name
            if plain_name(name) in keys and is_read and not parameter.requires_grad:
                yield f"model.{name}"

    def ignored_settings(self) -> Iterator[Ignored]:
        yield from super().ignored_settings()
        yield from self._ignored_encoders()
        settings, config = self.settings, self.model.config
        for adapted in self.adapted:
            yield from ignored_by_lora(("lora",), settings.lora, adapted)
        has_dropout = has_dropout_setting(config) or any(isinstance(part, nn.Dropout) for part in self.modules())
        if settings.dropout and not has_dropout:
            yield Ignored(("dropout",), f"has no effect: a {config.model_type} has no dropout", "remove it.")
        for key, value in settings.config.items():
            actual = getattr(config, key)
            if key == "id2label":
                value = {int(at): label for at, label in value.items()}
            if settings.dropout not in (None, value) and re.search("dropout|pdrop", key):
                yield Ignored(("config", key), "is overridden by model.dropout", "remove one of the two.")
            elif key not in config.sub_configs and str(actual).removeprefix("torch.") != str(value):
                cause = f"has no effect: the task, the tokenizer and the trainer make it {quote(actual)}"
                yield Ignored(("config", key), cause, "remove it.")

    def _ignored_encoders(self) -> Iterator[Ignored]:
        encoders = self.settings.encoders
        fix = "remove model.encoders (model.encoders=null), and use model.name, model.pretrained and model.lora."
        if encoders and (unlisted := [name for name in self.inputs if name not in encoders]):
            cause = f"leaves out {listing(unlisted)}, and an `hf` model reads every field"
            yield Ignored(("encoders",), cause, "remove model.encoders, and any field that is not wanted.", True)
        for name, encoder in encoders.items():
            for key in changed_keys(encoder) if encoder else ():
                is_met = getattr(encoder, key) == getattr(self.settings, key, None)
                cause = "has no effect: an `hf` model is one checkpoint, without separate encoders"
                yield Ignored(("encoders", name, key), cause, fix, key in _ABOUT_WEIGHTS and not is_met)

    def padded_parts(self) -> list[str]:
        if self.text and not self.packed_body:
            return [f"{self.settings.name} runs padded, since only a text encoder or a decoder can be packed"]
        return super().padded_parts()

    def _add_lora(self, new_ids: list[int]) -> Any:
        assert self.settings.lora
        model, options = self.model, {}
        if not self.transformers_heads.predicts_next:
            heads = [
                name
                for name, part in model.named_children()
                if part is not model.base_model and list(part.parameters())
            ]
            has_pooler = getattr(model.base_model, "pooler", None) is not None
            options["modules_to_save"] = ([] if self.transformers_heads.tokens else heads) + ["pooler"] * has_pooler
        if new_ids:
            tables = [model.get_input_embeddings(), model.get_output_embeddings()]
            is_tied = tables[1] is None or tables[1].weight is tables[0].weight
            named = {name: new_ids for name, part in model.named_modules() if part in tables}
            options["trainable_token_indices"] = new_ids if is_tied else named  # type: ignore[assignment]
        with torch.device("meta") if self.blueprint.on_meta_device else nullcontext():
            body = self.packed_body.body if self.packed_body else model.base_model
            if self._is_seq2seq:  # A T5 is its own base model, with the vocabulary head in it.
                body = nn.ModuleList([model.get_encoder(), model.get_decoder()])
            adapted = add_lora(model, self.settings.lora, body, self.blueprint.pretrained, **options)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        return adapted

    def blocks(self) -> list[nn.Module]:
        # A vision tower runs only for batches with images, so ranks could not gather its layers together.
        return list(repeated_layers(self.packed_body.body if self.is_multimodal and self.packed_body else self.model))

    def arguments(self, batch: Batch) -> dict[str, Any]:
        """Gives what its transformers model is called with."""
        if self.is_multimodal and self.text:
            unprefixed = {key.removeprefix(self.text.prefix): value for key, value in batch.items()}
            return {key: value for key, value in unprefixed.items() if key != "labels"}
        arguments = text_arguments(batch, self.text, self.model.config) if self.text else {}
        for field_input in self.inputs.values():
            if field_input is not self.text:
                names = [key.removeprefix(field_input.prefix).removesuffix("_videos") for key in field_input.keys]
                arguments |= {name: batch[key] for name, key in zip(names, field_input.keys, strict=True)}
        return arguments

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model, self.auto_class, lambda batch: {"": self.arguments(batch)}, takes_clips=True)

    def forward(self, batch: Batch) -> States:
        heads, arguments = self.transformers_heads, self.arguments(batch)
        positions = batch.positions.get(heads.tokens or "")
        if self._is_seq2seq and self.text:
            arguments |= decoder_arguments(self.model, batch[f"{self.text.prefix}labels"])
            return States(outputs=heads.by_name(self._language.run_encoder_decoder(arguments, positions)))
        if not (self.packed_body and self.text):
            return States(outputs=heads.by_name(Outputs(rows=self.model(**arguments).logits)))
        rows = Rows.of(batch, self.text, arguments, positions)
        outputs, routing = self._language.run(rows) if heads.tokens else (self.packed_body(rows), None)
        return States(outputs={**heads.by_name(outputs), **({ROUTING: routing} if routing else {})})

    def generate(self, batch: Batch, **options: Any) -> torch.Tensor:
        assert self.text
        if self._is_seq2seq:
            return answers(self.model, self.arguments(batch), options)
        return self._generation(Rows.of(batch, self.text, self.arguments(batch)), **options)
