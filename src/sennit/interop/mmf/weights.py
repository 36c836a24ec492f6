"""Fills sennit's model with the weights of MMF's, and says what became of each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sennit.errors import Place, SennitError, listing, plural
from sennit.interop.mmf.defaults import Node

Weights = Mapping[str, torch.Tensor]
Rules = list[tuple[str, str]]
"""Each turns the start of a weight's name in sennit into that of its name in MMF, after `model.`."""


def _transform(ours: str, theirs: str, first: int = 0) -> Rules:
    return [(rf"{ours}\.{first}", f"{theirs}.dense"), (rf"{ours}\.{first + 2}", f"{theirs}.LayerNorm")]


def _layer(ours: str, theirs: str, parts: Mapping[str, str]) -> Rules:
    return [(rf"backbone\.{ours}\.(\d+)\.{part}", rf"bert.encoder.{theirs}.\1.{name}") for part, name in parts.items()]


def _co_attention(ours: str, own: int, other: int, stream: str) -> Rules:
    """Suffix 1 is the visual stream and 2 the text's. A stream has its own query, and the other's keys and values."""
    parts = {
        "attention.query": f"biattention.query{own}",
        "attention.key": f"biattention.key{other}",
        "attention.value": f"biattention.value{other}",
        "attention.out": f"biOutput.dense{own}",
        "attention_norm": f"biOutput.LayerNorm{own}",
        "feed_forward.0": f"{stream}_intermediate.dense",
        "feed_forward.2": f"{stream}_output.dense",
        "output_norm": f"{stream}_output.LayerNorm",
    }
    return _layer(ours, "c_layer", parts)


_VISUAL_LAYER = {f"attention.{part}": f"attention.self.{part}" for part in ("query", "key", "value")} | {
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward.0": "intermediate.dense",
    "feed_forward.2": "output.dense",
    "output_norm": "output.LayerNorm",
}
_MODAL = "bert.mmbt.modal_encoder"
BERT_PREFIX = {"visual_bert": "bert", "vilbert": "bert", "mmbt": "bert.mmbt.transformer"}
_OWN_RULES: dict[str, Rules] = {
    "visual_bert": [
        (r"backbone\.projection", "bert.embeddings.projection"),
        (r"backbone\.visual_position", "bert.embeddings.position_embeddings_visual.weight"),
        (r"backbone\.visual_segment", "bert.embeddings.token_type_embeddings_visual.weight"),
        (r"heads\.matching_head\.layers\.joint", "cls.seq_relationship"),
    ],
    "vilbert": [
        (r"backbone\.projection", "bert.v_embeddings.image_embeddings"),
        (r"backbone\.box_projection", "bert.v_embeddings.image_location_embeddings"),
        (r"backbone\.visual_norm\.0", "bert.v_embeddings.LayerNorm"),
        (r"backbone\.([tv])\w+_pooler", r"bert.\1_pooler.dense"),
        *_layer("visual_layers", "v_layer", _VISUAL_LAYER),
        *_co_attention("text_co_attention", 2, 1, "t"),
        *_co_attention("visual_co_attention", 1, 2, "v"),
        (r"heads\.matching_head\.layers\.joint", "cls.bi_seq_relationship"),
        *_transform(r"heads\.regions_head\.layers", "cls.imagePredictions.transform"),
        (r"heads\.regions_head\.layers\.3", "cls.imagePredictions.decoder"),
    ],
    "mmbt": [
        (r"backbone\.projection\.0", f"{_MODAL}.encoder.lc"),
        (r"backbone\.projection(\.2)?", f"{_MODAL}.proj_embeddings"),
        *[
            (rf"backbone\.encoders\.image\.body\.{part}", f"{_MODAL}.encoder.model.{number}")
            for number, part in enumerate(["conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4"])
        ],
    ],
}
_UNUSED = {
    r"\.position_ids$|\.token_type_ids$|\.num_batches_tracked$": "they are counters",
    r"\.q_dense[12]\.": "MMF never uses them",
    r"(v_layer|c_layer)\..*\.key[12]?\.bias$": "a key's bias cancels in the softmax",
    r"\.pooler\.dense\.": "the `vqa` pooler does without them",
}
"""Why weights of MMF's own models have no place."""


def _rules(model: str) -> Rules:
    bert = BERT_PREFIX[model]
    return [
        *_OWN_RULES[model],
        (r"backbone\.embeddings", f"{bert}.embeddings"),
        (r"backbone\.layers", f"{bert}.encoder.layer"),
        (r"backbone\.tanh_pooler\.0", f"{bert}.pooler.dense"),
        *_transform(r"backbone\.pooler", "classifier.0", first=1),
        *_transform(r"heads\.words_head\.layers", "cls.predictions.transform"),
        (r"heads\.words_head\.layers\.3\.weight", "cls.predictions.decoder.weight"),
        (r"heads\.words_head\.layers\.3", "cls.predictions"),
        (r"heads\.\w+\.layers\.joint", "classifier.1"),
    ]


@dataclass(frozen=True)
class Outcome:
    used: int
    without_effect: dict[str, list[str]]
    """By the reason."""
    unknown: list[str]


@torch.no_grad()
def fill(targets: Weights, stored: Weights, model: str, place: Place) -> Outcome:
    """Copies into each target its stored weight. One that is absent or of another shape is an error."""
    rules, used, missing, unfit = _rules(model), {}, [], []
    for name, target in targets.items():
        source = _source_of(name, rules)
        value = stored.get(source)
        if value is None:
            missing += [] if name.endswith("num_batches_tracked") else [source]
            continue
        used[source] = value
        value = value[0] if name in ("backbone.visual_position", "backbone.visual_segment") else value
        if value.shape != target.shape:
            unfit.append(f"{source} is {list(value.shape)}, and not {list(target.shape)}")
        elif not value.isfinite().all():
            unfit.append(f"{source} is not finite")
        else:
            target.copy_(value)
    fix = "give the config that it was trained with, with --config."
    if missing:
        message = (
            f"lacks {plural(len(missing), 'weight')} of the model that its config describes: {listing(missing, 4)}."
        )
        raise SennitError("weights-missing", message, fix, place)
    if unfit:
        raise SennitError("weights-missing", f"does not fit its config: {'; '.join(unfit[:4])}.", fix, place)
    without_effect: dict[str, list[str]] = {}
    unknown: list[str] = []
    for name in (name for name in stored if name not in used):
        reason = _why_unused(name, stored, used)
        (without_effect.setdefault(reason, []) if reason else unknown).append(name)
    return Outcome(len(used), without_effect, unknown)


def _source_of(name: str, rules: Rules) -> str:
    for ours, theirs in rules:
        if found := re.match(rf"{ours}(?=\.|$)", name):
            return f"model.{found.expand(theirs)}{name[found.end() :]}"
    return name


def _why_unused(name: str, stored: Weights, used: Weights) -> str | None:
    if any(
        torch.equal(stored[name], value) for value in used.values() if value.shape == stored[name].shape
    ) and re.search(r"modal_encoder\.\w+\.\w+$|predictions\.decoder", name):
        return "they repeat others"
    if ".c_layer." in name and not any(".c_layer." in other for other in used):
        return "`with_coattention` is off"
    return next((reason for pattern, reason in _UNUSED.items() if re.search(pattern, name)), None)


def bert_sizes(stored: Weights, model: str, place: Place) -> Node:
    """Reads the BERT's sizes from its weights, which know them better than a config does."""
    bert = f"model.{BERT_PREFIX[model]}"

    def shape(name: str) -> Any:
        if f"{bert}.{name}.weight" not in stored:
            message = f"has no {bert}.{name}.weight, so it is not the {model} that its config names."
            raise SennitError("weights-missing", message, "give the config that it was trained with.", place)
        return stored[f"{bert}.{name}.weight"].shape

    layers = {found[1] for name in stored if (found := re.match(rf"{bert}\.encoder\.layer\.(\d+)\.", name))}
    return {
        "vocab_size": shape("embeddings.word_embeddings")[0],
        "hidden_size": shape("embeddings.word_embeddings")[-1],
        "max_position_embeddings": shape("embeddings.position_embeddings")[0],
        "type_vocab_size": shape("embeddings.token_type_embeddings")[0],
        "intermediate_size": shape("encoder.layer.0.intermediate.dense")[0],
        "num_hidden_layers": len(layers),
    }


def are_words_tied(stored: Weights) -> bool:
    table = stored["model.bert.embeddings.word_embeddings.weight"]
    return torch.equal(stored.get("model.cls.predictions.decoder.weight", table), table)
