"""Chooses the transformers class for a task's heads, and prepares the config that it is built from."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch

from sennit.batch import Input
from sennit.errors import ConfigError, listing, warn
from sennit.models.heads import HeadSpec, Logits, TokenLogits
from sennit.models.heads.logits import joined_labels, split_logits
from sennit.models.unpadded.routes import Outputs, Purpose

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_CLASSIFIERS = {
    ("text",): "AutoModelForSequenceClassification",
    ("image",): "AutoModelForImageClassification",
    ("video",): "AutoModelForVideoClassification",
    ("image", "text"): "AutoModelForVisualQuestionAnswering",
}
_WITH_NEXT_SENTENCE = ("bert", "ernie", "mobilebert", "megatron-bert", "fnet")


def trained_labels(config: Mapping[str, Any]) -> list[str]:
    """Lists the labels of a checkpoint's trained head, from its config.json."""
    has_head = any(re.search("Classification|QuestionAnswering", name) for name in config.get("architectures") or ())
    names = [name for _, name in sorted((int(at), name) for at, name in (config.get("id2label") or {}).items())]
    return names if has_head and names[:1] != ["LABEL_0"] and len(set(names)) == len(names) else []


def update_config(config: "PreTrainedConfig", changes: Mapping[str, Any], key: str) -> None:
    """A mapping for a part, such as `text_config`, changes that part's keys."""
    if unknown := [name for name in changes if not hasattr(config, name)]:
        message = f"{key} sets {listing(unknown)}, which a {config.model_type} config does not have."
        raise ConfigError("config-unknown-key", message, "see its config.json for the names.")
    for name, value in changes.items():
        if name in config.sub_configs and isinstance(value, dict):
            update_config(getattr(config, name), value, f"{key}.{name}")
        else:
            setattr(config, name, value)


def _opens_with_images(model_type: str | None) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def sees_images(config: Mapping[str, Any]) -> bool:
    """Most such models have a vision tower. Chameleon and Fuyu take images without one."""
    return "vision_config" in config or _opens_with_images(config.get("model_type"))


def require_token_table(model: "PreTrainedModel", name: str) -> None:
    """Refuses a model that reads characters or bytes without a table of tokens, as CANINE and Perceiver do."""
    with suppress(NotImplementedError):
        if hasattr(model.get_input_embeddings(), "weight"):
            return
    message = f"{name} has no table of token embeddings, so it cannot be matched with a tokenizer."
    raise ConfigError("model-unfit", message, "choose another model.")


@dataclass(frozen=True)
class TransformersHeads:
    """A task's heads, in a combination that some class of transformers has."""

    rows: Mapping[str, Logits]
    """By name, those that score a whole row. One layer serves them all."""
    tokens: str | None = None
    """The name of the head over the vocabulary."""
    predicts_next: bool = False

    @classmethod
    def of(cls, heads: Mapping[str, HeadSpec]) -> Self:
        """Beside a head for masked tokens, there can be one of two classes."""
        rows = {name: spec for name, spec in heads.items() if isinstance(spec, Logits)}
        others = {name: spec for name, spec in heads.items() if name not in rows}
        if not others:
            return cls(rows)
        (name, spec), row_sizes = next(iter(others.items())), [spec.size for spec in rows.values()]
        if len(others) > 1 or not isinstance(spec, TokenLogits) or row_sizes not in ([], [] if spec.causal else [2]):
            message = f"transformers has no model with the heads {listing(heads)}, which this task needs."
            raise ConfigError("model-unfit", message, "set model.type to dual_encoder for embeddings, or to a fusion.")
        return cls(rows, name, spec.causal)

    @property
    def purpose(self) -> Purpose:
        if not self.tokens:
            return "classes"
        return "next_tokens" if self.predicts_next else "masked_tokens"

    def name_labels(self, config: "PreTrainedConfig", is_pretrained: bool) -> None:
        """Writes a classifier's labels into its config."""
        if self.tokens:
            return
        specs, trained = self.rows.values(), trained_labels(config.to_dict())
        labels = list(joined_labels(self.rows)) or [f"LABEL_{at}" for at in range(sum(spec.size for spec in specs))]
        if is_pretrained and trained and trained != labels and len(trained) == len(labels):
            message = f"the checkpoint's head was trained for {listing(trained)}, and now stands for {listing(labels)}."
            warn("labels-renamed", message, "check that the two lists are in the same order.")
        config.id2label, config.label2id = dict(enumerate(labels)), {name: at for at, name in enumerate(labels)}
        config.problem_type = "multi_label_classification" if all(spec.independent for spec in specs) else None

    def auto_class(self, config: "PreTrainedConfig", inputs: Mapping[str, Input]) -> str:
        if self.tokens and config.is_encoder_decoder:
            return "AutoModelForSeq2SeqLM"
        if self.predicts_next:
            return "AutoModelForImageTextToText" if _opens_with_images(config.model_type) else "AutoModelForCausalLM"
        if self.tokens and self.rows:
            if config.model_type not in _WITH_NEXT_SENTENCE:
                message = f"a {config.model_type} has no head for next-sentence prediction."
                raise ConfigError("model-unfit", message, "set the field's `next_sentence: false`, or use a BERT.")
            return "AutoModelForPreTraining"
        if self.tokens:
            return "AutoModelForMaskedLM"
        modalities = tuple(sorted(field_input.modality for field_input in inputs.values()))
        if modalities not in _CLASSIFIERS:
            message = f"transformers has no classifier for the fields {listing(inputs)}."
            raise ConfigError("model-fields", message, "for a pair of texts, list both columns in one field.")
        return _CLASSIFIERS[modalities]

    def by_name(self, outputs: Outputs) -> dict[str, torch.Tensor]:
        named = {self.tokens: outputs.tokens} if self.tokens and outputs.tokens is not None else {}
        return named if outputs.rows is None else named | split_logits(outputs.rows, self.rows)
