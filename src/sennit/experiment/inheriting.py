"""`model.init_from`: an earlier run's weights go into a new model, and those that find no place are named.

An adapter goes on as an adapter where the new model has one of at least its rank, which is exact in any precision and
leaves the base as its checkpoint has it. Any other is merged into its layer, unless that is in 4 bits, where
rounding would undo it.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sennit.data.fields.base import Field
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.text.tokens import TokenField
from sennit.errors import Finding, Place, SennitError, announce, listing, plural, quote, warn
from sennit.experiment.saved import all_weights
from sennit.experiment.stored_weights import ADDED_ROWS, Adapter, StoredWeights, text_field_of, without_backbone_prefix
from sennit.files import display
from sennit.models import Network
from sennit.models.heads.logits import Logits, joined_labels
from sennit.models.network import head_key
from sennit.models.pretrained.experts import ExpertAdapter, adapted_experts
from sennit.models.pretrained.loading import report_loading
from sennit.models.pretrained.lora import plain_name
from sennit.models.pretrained.quantizing import quantized_layers
from sennit.models.shared import SharedNetwork

_BY_TOKEN = re.compile(
    r"\.(word_embeddings|embed_tokens|tok_embeddings|token_embedding|embed_in|embed_out|wte|shared"
    r"|lm_head|predictions|decoder|vocab_projector)\.(weight|bias)$"
)
"""The weights that have a row for each token."""
_BODY = re.compile(r"^(model\.(bert|roberta|distilbert|electra|mpnet|model|transformer)|encoders\.text\.body|model)\.")


@torch.no_grad()
def start_from(model: Network, run: str, fields: Mapping[str, Field], with_adapters: bool = True) -> None:
    """Weights match by name and shape, and rows by their token or label. A head for other labels is left new."""
    transfer = _Transfer(model, StoredWeights(run), fields)
    transfer.copy_weights()
    if not transfer.filled:
        message = "has no weights that fit this model, so it would start from random ones."
        raise SennitError("weights-missing", message, "use the same model and encoders.", Place(display(run)))
    if with_adapters:
        transfer.copy_adapters()
        transfer.report(display(run))
        _compare_chats(transfer.stored, fields, display(run))
        _compare_settings(transfer.stored, model, display(run))


def _compare_settings(stored: StoredWeights, model: Network, run: str) -> None:
    """The weights fit under other values of these settings, and compute something else."""
    before, now = stored.about["model"], model.settings.model_dump(mode="json")
    fields = type(model.settings).model_fields
    for key in model.backbone.settings_of_meaning if before["type"] == now["type"] else ():
        if (earlier := before.get(key, fields[key].default)) != now[key]:
            message = f"was trained with model.{key}={quote(earlier)}, and this run has {quote(now[key])}."
            warn("settings-differ", message, "use the same value, unless you mean to change it.", Place(run))


def _compare_chats(stored: StoredWeights, fields: Mapping[str, Field], run: str) -> None:
    """A model that has learned one form of conversation is tuned, saved and exported in the form of the new field."""
    earlier = next((field for field in stored.about["fields"].values() if "template" in field), None)
    for name, field in fields.items():
        if earlier and isinstance(field, ChatField):
            keys = ("template", "template_arguments", "system", "prompt_template")
            if lost := [key for key in keys if earlier.get(key) and not getattr(field.settings, key)]:
                message = f"was trained with the field's {listing(lost)}, which this run does not have."
                fix = f"to go on in the same form, copy that from its config to data.fields.{name}."
                warn("chat-differs", message, fix, Place(run))


class _Transfer:
    def __init__(self, model: Network, stored: StoredWeights, fields: Mapping[str, Field]) -> None:
        self.model, self.stored = model, stored
        self.text_fields = {name: field for name, field in fields.items() if isinstance(field, TokenField)}
        self.weights = without_backbone_prefix(all_weights(model))
        self.quantized = {f"{name}.weight": layer for name, layer in quantized_layers(model.backbone).items()}
        for name, layer in self.quantized.items():
            del self.weights[name.removesuffix("weight") + "scales"]
            self.weights[name] = torch.empty(layer.quantized.shape, device="meta")
        self.expert_wrappers = {id(wrapper.get_param()): wrapper for wrapper in adapted_experts(model).values()}
        self.row_heads = {name: spec for name, spec in model.blueprint.heads.items() if isinstance(spec, Logits)}
        self.filled: dict[str, str] = {}
        """The stored name of each weight of the model that was given a value."""
        self.placed_adapters: set[str] = set()
        self.lost_tokens: set[str] = set()
        self.has_same_labels = _bare(stored.labels) == _bare(list(joined_labels(self.row_heads)))

    def copy_weights(self) -> None:
        tensors = self.stored.tensors
        # The same BERT stands under other prefixes in other architectures.
        by_tail = {_tail(name): name for name in tensors}
        for name, weight in self.weights.items():
            plain = plain_name(name)
            source = plain if plain in tensors else by_tail.get(_tail(plain))
            if name.startswith("heads.") and (self.stored.sets or isinstance(self.model, SharedNetwork)):
                source = self._head_source(name)
            if source is None:
                continue
            labels = self._differing_labels(name, source)
            if labels is None:
                rows = self._token_rows(plain, source, weight)
            elif tensors[source].shape == weight.shape and (by_label := _label_rows(*labels)):
                rows = by_label
            else:
                continue
            if rows is None and tensors[source].shape != weight.shape:
                continue
            self.filled[name] = source
            if name in self.quantized:
                self.quantized[name].quantize(self.stored.read(source))
            if weight.is_meta:
                continue
            if rows is None:
                weight.copy_(self.stored.read(source))
            else:
                weight[list(rows)] = tensors[source][list(rows.values())].to(weight.dtype)
        self._refresh_added_rows()

    def _head_source(self, name: str) -> str | None:
        """Chooses among the heads of several sets: one with the same labels, by the set's name and then the field's."""
        head, candidates = name.split(".")[1], []
        for source in self.stored.tensors:
            if source.startswith("heads.") and _tail(source) == _tail(name):
                labels, stored_head = self._differing_labels(name, source), source.split(".")[1]
                is_same_field = stored_head.rpartition("/")[2] == head.rpartition("/")[2]
                has_labels = bool(self.stored.labels_of(stored_head))
                if (labels is None or _label_rows(*labels)) and (has_labels or is_same_field):
                    candidates.append((stored_head != head, not is_same_field, source))
        return min(candidates)[2] if candidates else None

    def _differing_labels(self, name: str, source: str) -> tuple[list[str], list[str]] | None:
        """Gives the stored labels and this model's, if the weight has a row for each label and they differ."""
        specs = {f"heads.{head_key(head)}.": spec for head, spec in self.row_heads.items()}
        if spec := next((spec for prefix, spec in specs.items() if name.startswith(prefix)), None):
            before, now = self.stored.labels_of(source.split(".")[1]), list(spec.labels)
            return None if _bare(before) == _bare(now) else (before, now)
        outputs = sum(spec.size for spec in self.row_heads.values())
        is_attached_head = (
            self.model.backbone.attached_heads and getattr(self._layer(name), "out_features", 0) == outputs
        )
        if self.has_same_labels or f"backbone.{name}" in self.model.pretrained_names or not is_attached_head:
            return None
        return self.stored.labels, list(joined_labels(self.row_heads))

    def _module(self, name: str) -> nn.Module:
        return self.model.get_submodule(name if name.startswith("heads.") else f"backbone.{name}".rstrip("."))

    def _layer(self, name: str) -> nn.Module:
        return self._module(name.rpartition(".")[0])

    def _token_rows(self, name: str, source: str, weight: torch.Tensor) -> dict[int, int] | None:
        """Gives the stored row for each row of a table, or None if it is no table or can be copied whole."""
        tensor = self.stored.tensors[source]
        field, stored_field = text_field_of(name, list(self.text_fields)), self.stored.text_field(source)
        if not (_BY_TOKEN.search(name) and field and stored_field and tensor.shape[1:] == weight.shape[1:]):
            return None
        before, now = self.stored.vocabulary(stored_field), self.text_fields[field].tokenizer.whole.get_vocab()
        if not before or max(before.values()) >= len(tensor) or max(now.values()) >= len(weight):
            return None
        if before == now and len(tensor) == len(weight):
            return None
        self.lost_tokens |= before.keys() - now.keys()
        return {row: before[token] for token, row in now.items() if token in before}

    def _refresh_added_rows(self) -> None:
        """peft trains a copy of the added tokens' rows, which it took before the table was filled."""
        for name, rows in self.weights.items():
            if name.endswith(ADDED_ROWS):
                layer: Any = self._module(name.removesuffix(ADDED_ROWS))
                rows.copy_(layer.base_layer.weight[layer.token_indices["default"]])

    def copy_adapters(self) -> None:
        uses = [id(weight) for _, weight in self.model.named_parameters(remove_duplicate=False)]
        for name, source in self.filled.items():
            adapter, weight = self.stored.adapters.get(source), self.weights[name]
            if adapter is None:
                continue
            if isinstance(adapter, ExpertAdapter):
                self._place_expert_adapter(weight, adapter)
                self.placed_adapters.add(source)
            elif self._continue_adapter(name, adapter):
                self.placed_adapters.add(source)
            # Merging into a tied weight would change the layer that shares it.
            elif uses.count(id(weight)) == 1 and self.stored.tensors[source].shape == weight.shape:
                layer = self._layer(name)
                change = adapter.change(isinstance(layer, nn.Embedding) or hasattr(layer, "nf"), weight.shape)
                weight.copy_(weight.float() + change.to(weight.device))
                self.placed_adapters.add(source)

    def _place_expert_adapter(self, weight: torch.Tensor, adapter: ExpertAdapter) -> None:
        wrapper, rank = self.expert_wrappers.get(id(weight)), adapter.down.shape[1]
        if wrapper is None or wrapper.r["default"] < rank:
            weight.copy_(weight.float() + adapter.change().to(weight.device))
            return
        matrices = wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight
        down, up, _ = ExpertAdapter.of_peft(*matrices, len(weight), adapter.is_transposed)
        down[:, :rank].copy_(adapter.down)
        up[..., :rank].copy_(adapter.up / wrapper.scaling["default"])

    def _continue_adapter(self, name: str, adapter: Adapter) -> bool:
        """Copies a stored adapter into the layer's own.

        Any further ranks keep their start, at which they add nothing.
        """
        if not name.endswith(".base_layer.weight"):
            return False
        layer: Any = self._module(name.removesuffix(".base_layer.weight"))
        rank = len(adapter.down)
        if getattr(layer, "r", {}).get("default", 0) < rank:
            return False
        if layer.lora_embedding_A:
            down, up = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
        else:
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        if down[:rank].shape != adapter.down.shape:
            return False
        down[:rank].copy_(adapter.down)
        up[:, :rank].copy_(adapter.up / layer.scaling["default"])
        return True

    def report(self, run: str) -> None:
        new = [name for name in self.weights if name not in self.filled and not re.search(r"\.default\b", name)]
        report_loading(run, len(self.filled), new, [])
        unplaced = sorted(self.stored.tensors.keys() - self.filled.values())
        adapters = sorted(self.stored.adapters.keys() - self.placed_adapters)
        if names := [f"the adapter of {name}" for name in adapters if name not in unplaced] + unplaced:
            # A model of another type, or for other labels, is expected to leave the old head behind.
            is_alike = self.has_same_labels and self.stored.about["model"]["type"] == self.model.settings.type
            is_expected = not adapters and not (is_alike and self.row_heads) and self._keeps_every_layer(unplaced)
            layers = dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in names)
            message = f"this model has no place for {plural(len(names), 'stored weight')}: {listing(layers, 8)}."
            fix = "" if is_expected else "to keep them, use the model settings of that run."
            announce(Finding("weights-unused", "info" if is_expected else "warning", message, fix, run))
        if self.lost_tokens:
            tokens = listing(sorted(self.lost_tokens), 5)
            message = f"has rows for {plural(len(self.lost_tokens), 'token')} that this tokenizer lacks: {tokens}."
            warn(
                "weights-unused",
                message,
                "give the text field the `add_tokens` or `tokenizer` of that run.",
                Place(run),
            )

    def _keeps_every_layer(self, unplaced: list[str]) -> bool:
        """Says whether no transformer layer is left over, as one is when the new model is shallower or wider."""
        return not any(re.search(r"^(?!heads\.).*\b(layers?|h|blocks)\.\d", name) for name in unplaced)


def _label_rows(before: list[str], now: list[str]) -> dict[int, int] | None:
    """Gives the stored row for each label, if only their order differs."""
    rows = {label: row for row, label in enumerate(before)}
    if len(rows) != len(before) or rows.keys() != set(now):
        return None
    return {row: rows[label] for row, label in enumerate(now)}


def _bare(labels: list[str]) -> list[str]:
    return [label.rpartition(": ")[2] for label in labels]


def _tail(name: str) -> str:
    name = re.sub(r"^heads\.[^.]+", "heads", name)  # A head may be named for a field that has been renamed.
    return _BODY.sub("", name).replace("encoder.layer.", "layers.").replace("transformer.layer.", "layers.")
