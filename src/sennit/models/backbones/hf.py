"""Any transformers model, with the head that the task needs."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Self, cast

import numpy as np
import torch
from pydantic import model_validator
from torch import nn

from sennit.batch import Batch
from sennit.config.settings import NameOrFolder, Options, invalid_at
from sennit.errors import ConfigError, SennitError, listing, quote, warn
from sennit.models.base import Backbone, Blueprint, Checkpoint, ModelSettings, repeated_layers
from sennit.models.encoders.text import fit_to_tokenizer, text_arguments
from sennit.models.heads import Logits, TokenLogits
from sennit.models.heads.logits import joined_labels, split_logits
from sennit.models.ignored import Ignored, changed_keys, ignored_by_lora
from sennit.models.pretrained.loading import has_dropout_setting, read_json
from sennit.models.pretrained.lora import LoraSettings, add_lora, plain_name
from sennit.models.pretrained.preprocessing import expected_by
from sennit.models.states import States
from sennit.models.unpadded.body import PackedBody, is_causal
from sennit.models.unpadded.packing import Layout

_CLASSIFIERS = {
    ("text",): "AutoModelForSequenceClassification",
    ("image",): "AutoModelForImageClassification",
    ("video",): "AutoModelForVideoClassification",
    ("image", "text"): "AutoModelForVisualQuestionAnswering",
}

_ABOUT_WEIGHTS = ("name", "frozen", "pretrained", "lora", "pooling")
"""The keys of an encoder that ask for another model than the whole checkpoint."""


def _own_labels(config: dict[str, Any]) -> list[str]:
    """The labels of a checkpoint's trained head."""
    has_head = any(re.search("Classification|QuestionAnswering", name) for name in config.get("architectures") or ())
    names = [name for _, name in sorted((int(at), name) for at, name in (config.get("id2label") or {}).items())]
    return names if has_head and names[:1] != ["LABEL_0"] and len(set(names)) == len(names) else []


def _update(config: Any, changes: dict[str, Any], key: str) -> None:
    """A mapping for a part, such as `text_config`, changes that part's keys."""
    if unknown := [name for name in changes if not hasattr(config, name)]:
        message = f"{key} sets {listing(unknown)}, which a {config.model_type} config does not have."
        raise ConfigError("config-unknown-key", message, "see its config.json for the names.")
    for name, value in changes.items():
        if name in config.sub_configs and isinstance(value, dict):
            _update(getattr(config, name), value, f"{key}.{name}")
        else:
            setattr(config, name, value)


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

    @classmethod
    def fields_used(cls, settings: ModelSettings, fields: list[str]) -> list[str]:
        return fields

    @classmethod
    def field_defaults(cls, settings: Any, name: str, modality: str) -> dict[str, Any]:
        config = read_json(settings.name, "config.json") or {}
        if modality == "label":
            return {"names": names} if settings.pretrained and (names := _own_labels(config)) else {}
        sees_images = modality == "text" and "vision_config" in config
        return expected_by(settings.name, modality) | ({"processor": settings.name} if sees_images else {})

    def __init__(self, settings: Settings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        pretrained, name = blueprint.pretrained, settings.name
        self._row_heads = {head: spec for head, spec in blueprint.heads.items() if isinstance(spec, Logits)}
        self._token_head, self.attached_heads = self._choose_token_head(), tuple(blueprint.heads)
        self._predicts_next = bool(self._token_head and cast(TokenLogits, blueprint.heads[self._token_head]).causal)
        if self._token_head and len(self.inputs) > 1:
            message = f"a language model reads one field, and has {listing(self.inputs)}."
            raise ConfigError("model-fields", message, "remove the others. A `chat` field reads its own `images`.")
        config = self._config()
        self.is_multimodal = self._predicts_next and hasattr(config, "vision_config")
        self.auto_class = self._auto_class(config)
        self.text = next((field_input for field_input in self.inputs.values() if field_input.modality == "text"), None)
        dtype = pretrained.frozen_dtype(config, blueprint.frozen_dtype) if settings.lora else None
        options = {"quantize": bool(settings.quantize), "use_kernels": settings.use_kernels}
        with torch.device("meta") if blueprint.on_meta_device else nullcontext():
            weights = settings.pretrained and not blueprint.on_meta_device
            self.model = pretrained.transformers(name, "model", self.auto_class, config, weights, dtype, **options)
            new_ids = fit_to_tokenizer(self.model, self.text, name, pretrained) if self.text else []
        self.packed_body = None
        if self.text and len(self.inputs) == 1:
            body = self.model.get_decoder() if self.is_multimodal else self.model.base_model
            if config.is_encoder_decoder and self._token_head:
                raise SennitError("model-unfit", f'"{name}" is an encoder-decoder.', "use a BERT or a decoder.")
            body.config.use_cache = False
            self._is_causal = is_causal(body)
            if not config.is_encoder_decoder:
                self.packed_body = PackedBody(body, name, self.text.max_length, self.model.base_model)
        for key, parameter in self.model.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and "mask_token" not in key)
        self.adapted = (self._add_lora(new_ids),) if settings.lora else ()
        if settings.lora:
            self.new_weights = tuple(self._frozen_among(pretrained.lacking.get(name, [])))

    def _choose_token_head(self) -> str | None:
        """Names the head over the vocabulary. Beside a masked one, there can be one head of two classes."""
        heads = self.blueprint.heads
        others = {name: spec for name, spec in heads.items() if name not in self._row_heads}
        if not others:
            return None
        (name, spec), row_sizes = next(iter(others.items())), [spec.size for spec in self._row_heads.values()]
        if len(others) > 1 or not isinstance(spec, TokenLogits) or row_sizes not in ([], [] if spec.causal else [2]):
            message = f"transformers has no model with the heads {listing(heads)}, which this task needs."
            raise ConfigError("model-unfit", message, "set model.type to dual_encoder for embeddings, or to a fusion.")
        return name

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

    def _config(self) -> Any:
        settings, pretrained = self.settings, self.blueprint.pretrained
        config = pretrained.config(settings.name, "model")
        _update(config, settings.config, "model.config")
        if not self._token_head:
            specs = self._row_heads.values()
            trained, labels = _own_labels(config.to_dict()), list(joined_labels(self._row_heads))
            labels = labels or [f"LABEL_{at}" for at in range(sum(spec.size for spec in specs))]
            if settings.pretrained and trained and trained != labels and len(trained) == len(labels):
                message = (
                    f"the checkpoint's head was trained for {listing(trained)}, and now stands for {listing(labels)}."
                )
                warn("labels-renamed", message, "check that the two lists are in the same order.")
            config.id2label, config.label2id = dict(enumerate(labels)), {name: at for at, name in enumerate(labels)}
            config.problem_type = "multi_label_classification" if all(spec.independent for spec in specs) else None
        return config

    def _auto_class(self, config: Any) -> str:
        if self._predicts_next:
            return "AutoModelForImageTextToText" if self.is_multimodal else "AutoModelForCausalLM"
        if self._token_head and self._row_heads:
            if config.model_type not in ("bert", "ernie", "mobilebert", "megatron-bert", "fnet"):
                message = f"a {config.model_type} has no head for next-sentence prediction."
                raise ConfigError("model-unfit", message, "set the field's `next_sentence: false`, or use a BERT.")
            return "AutoModelForPreTraining"
        if self._token_head:
            return "AutoModelForMaskedLM"
        modalities = tuple(sorted(field_input.modality for field_input in self.inputs.values()))
        if modalities not in _CLASSIFIERS:
            message = f"transformers has no classifier for the fields {listing(self.inputs)}."
            raise ConfigError("model-fields", message, "for a pair of texts, list both columns in one field.")
        return _CLASSIFIERS[modalities]

    def _add_lora(self, new_ids: list[int]) -> Any:
        assert self.settings.lora
        model, options = self.model, {}
        if not self._predicts_next:
            heads = [
                name
                for name, part in model.named_children()
                if part is not model.base_model and list(part.parameters())
            ]
            has_pooler = getattr(model.base_model, "pooler", None) is not None
            options["modules_to_save"] = ([] if self._token_head else heads) + ["pooler"] * has_pooler
        if new_ids:
            tables = [model.get_input_embeddings(), model.get_output_embeddings()]
            is_tied = tables[1] is None or tables[1].weight is tables[0].weight
            named = {name: new_ids for name, part in model.named_modules() if part in tables}
            options["trainable_token_indices"] = new_ids if is_tied else named  # type: ignore[assignment]
        with torch.device("meta") if self.blueprint.on_meta_device else nullcontext():
            body = self.packed_body.body if self.packed_body else model.base_model
            adapted = add_lora(model, self.settings.lora, body, self.blueprint.pretrained, **options)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        return adapted

    def blocks(self) -> list[nn.Module]:
        # A vision tower runs only for batches with images, so ranks could not gather its layers together.
        return list(repeated_layers(self.packed_body.body if self.is_multimodal and self.packed_body else self.model))

    def arguments(self, batch: Batch) -> dict[str, Any]:
        """What its transformers model is called with."""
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
        arguments = self.arguments(batch)
        positions = batch.positions.get(self._token_head or "")
        with self._unpadded(batch, arguments, positions):
            output = self.model(**arguments)
        if not self._token_head:
            return States(outputs=split_logits(output.logits, self._row_heads))
        outputs, logits = {}, output.get("logits")
        if self._row_heads:
            outputs, logits = dict.fromkeys(self._row_heads, output.seq_relationship_logits), output.prediction_logits
        return States(outputs={self._token_head: logits if positions is None else logits[0], **outputs})

    def _unpadded(
        self, batch: Batch, arguments: dict[str, Any], positions: np.ndarray | None
    ) -> AbstractContextManager[None]:
        """Within this, the body skips padding, and hands its head only the states that are needed."""
        if not self.packed_body or not self.text:
            return nullcontext()
        mask, device = batch.host(self.text.keys[1]), arguments["input_ids"].device
        ids = batch.host(self.text.keys[0]) if arguments.keys() == {"input_ids", "attention_mask"} else None
        if positions is not None:

            def selected(hidden: torch.Tensor, layout: Layout) -> torch.Tensor:
                return layout.select(hidden, positions)[None]

            return self.packed_body.running(mask, device, selected, ids, positions)
        if self._token_head:
            return self.packed_body.running(mask, device, None, ids)

        # A decoder's head looks for the last token by the pad id, which may also be in the text. So that it cannot go
        # wrong, every position gets the last real token, found by the mask.
        def last(hidden: torch.Tensor, layout: Layout) -> torch.Tensor:
            return layout.last(hidden)[:, None].expand(-1, mask.shape[1], -1)

        nowhere = None if torch.compiler.is_exporting() else np.zeros(mask.shape, bool)
        return self.packed_body.running(mask, device, last if self._is_causal else None, ids, nowhere)

    def generate(self, batch: Batch, **options: Any) -> torch.Tensor:
        """The new tokens for a batch that is padded on the left."""
        assert self.packed_body and self.text
        arguments = self.arguments(batch)
        with self.packed_body.as_written():
            output = self.model.generate(**arguments, use_cache=True, pad_token_id=self.text.pad_id, **options)
        return output[:, arguments["input_ids"].shape[1] :]
