"""A model folder's weights under the names that they have without peft, read without running any of its code."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sennit.data.fields.text.tokenizer import Tokenizer
from sennit.experiment import saved, weight_files
from sennit.experiment.onnx_model import refuse_onnx_folder
from sennit.files import read_versioned
from sennit.models.network import head_key
from sennit.models.pretrained import experts, quantizing
from sennit.models.pretrained.experts import ExpertAdapter
from sennit.models.pretrained.lora import plain_name
from sennit.models.pretrained.quantized import QuantizedWeight

ADDED_ROWS = ".trainable_tokens_delta.default"
_DOWN = re.compile(r"(.+)\.lora_(A\.default\.weight|embedding_A\.default)")


class Adapter(NamedTuple):
    """Holds one layer's LoRA."""

    down: torch.Tensor
    up: torch.Tensor
    """With the adapter's scale multiplied in."""

    def change(self, is_transposed: bool, shape: torch.Size) -> torch.Tensor:
        """Returns what it adds to its layer's weight.

        Embeddings and GPT-2's layers hold theirs as [inputs, outputs].
        """
        product = self.up.flatten(1) @ self.down.flatten(1)
        return product.T if is_transposed else product.reshape(shape)


class StoredWeights:
    """`tensors` has trained heads and token rows in their places. `adapters` are by the weight that they change."""

    def __init__(self, run: str | Path) -> None:
        self.folder = saved.model_folder(run)
        refuse_onnx_folder(self.folder)
        self.about = read_versioned(self.folder / weight_files.ABOUT, weight_files.SETS_FORMAT)
        self.sets: dict[str, dict[str, Any]] = {
            name: part["fields"] for name, part in self.about.get("sets", {}).items()
        }
        """The fields of each set, if it has several. `about` then has each input once, and targets as `set/field`."""
        for set_name, fields in self.sets.items():
            for name, field in fields.items():
                key = name if name in self.about["inputs"] else f"{set_name}/{name}"
                self.about.setdefault("fields", {}).setdefault(key, field)
        stored = without_backbone_prefix(weight_files.read_weights(self.folder))
        self._parts = json.loads((self.folder / "parts.json").read_text())
        self.adapters: dict[str, Adapter | ExpertAdapter] = {}
        self.adapters |= self._take_expert_adapters(stored)
        self.adapters |= self._take_adapters(stored)
        self.tensors = {plain_name(name): tensor for name, tensor in stored.items() if ".original_module." not in name}
        for name in [name for name in self.tensors if name.endswith(ADDED_ROWS)]:
            table, rows = name.replace(ADDED_ROWS, ".weight"), self.tensors.pop(name)
            ids = torch.tensor(self._added_ids(name, len(rows)))
            self.tensors[table] = self.tensors[table].float().index_copy(0, ids, rows.float())
        self._quantized = {}
        for layer, is_transposed in self._recorded(quantizing.RECORD).items():
            name = f"model.{layer}.weight"
            weight = QuantizedWeight(self.tensors[name], self.tensors.pop(f"model.{layer}.scales"), is_transposed)
            self._quantized[name], self.tensors[name] = weight, torch.empty(weight.shape, device="meta")

    def read(self, name: str) -> torch.Tensor:
        """Gives a weight's values. Of one in 4 bits, `tensors` has only the shape, since all may not fit in memory."""
        return self._quantized[name].dense() if name in self._quantized else self.tensors[name]

    def _recorded(self, key: str) -> dict[str, Any]:
        return self._parts.get(key, {}).get("value", {})

    @property
    def labels(self) -> list[str]:
        return [label for field in self.about["fields"].values() for label in field.get("names") or ()]

    def labels_of(self, head: str) -> list[str]:
        """Gives the labels of a head, by its name among the weights."""
        by_head = {head_key(name): field.get("names") for name, field in self.about["fields"].items()}
        by_head |= {head_key(name): labels for name, labels in self.about.get("head_labels", {}).items() if labels}
        return by_head.get(head) or ([] if self.sets else self.labels)

    def text_field(self, weight: str) -> str | None:
        return text_field_of(
            weight, [name for name, field_input in self.about["inputs"].items() if field_input["vocab_size"]]
        )

    def vocabulary(self, field: str) -> dict[str, int] | None:
        """Returns the id of each token, or None for a plugin's field that keeps no tokenizer."""
        stored = self.about["fields"][field].get("tokenizer")
        if not isinstance(stored, dict):
            return None
        (folder,) = stored.values()
        return Tokenizer(self.folder / folder).whole.get_vocab()

    def _added_ids(self, weight: str, count: int) -> list[int]:
        field_input = self.about["inputs"][self.text_field(weight)]
        ids: list[int] = self._parts[f"new ids of {field_input['keys'][0]}"]["value"]
        return ids if len(ids) == count else [token for token in ids if token != field_input["pad_id"]]

    def _take_expert_adapters(self, stored: dict[str, torch.Tensor]) -> dict[str, ExpertAdapter]:
        adapters, lora = {}, self.about["model"].get("lora")
        shapes = {plain_name(name): tensor.shape for name, tensor in stored.items()}
        for wrapper, (parameter, is_transposed) in self._recorded(experts.RECORD).items():
            name = plain_name(f"model.{wrapper}.{parameter}")
            down, up = (stored.pop(f"model.{wrapper}.lora_{side}.default.weight").float() for side in "AB")
            scale = (lora["alpha"] or 2 * lora["r"]) / lora["r"]
            adapters[name] = ExpertAdapter.of_peft(down, up * scale, shapes[name][0], is_transposed)
        return adapters

    def _take_adapters(self, stored: dict[str, torch.Tensor]) -> dict[str, Adapter]:
        adapters = {}
        for name in list(stored):
            match = _DOWN.fullmatch(name)
            if match and (lora := self._lora_of(name)):
                down, up = stored.pop(name), stored.pop(f"{match[1]}.lora_{match[2].replace('A', 'B')}")
                scale = (lora["alpha"] or 2 * lora["r"]) / lora["r"]
                adapters[plain_name(f"{match[1]}.weight")] = Adapter(down.float(), up.float() * scale)
        return adapters

    def _lora_of(self, weight: str) -> Any:
        """Returns its encoder's settings, else the model's, else those of the BERT that a fusion model took apart."""
        settings = self.about["model"]
        by_field = {name: encoder["lora"] for name, encoder in settings["encoders"].items() if encoder}
        holder = next((part for part in weight.split(".")[:2] if part in by_field), None)
        return by_field.get(holder) or settings.get("lora") or by_field.get(self.text_field(weight))


def without_backbone_prefix(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix("backbone."): tensor for name, tensor in tensors.items()}


def text_field_of(weight: str, fields: list[str]) -> str | None:
    """Names the text field that a weight serves: the only one, or the one whose encoder holds it."""
    if len(fields) == 1:
        return fields[0]
    return next((part for part in weight.split(".") if part in fields), None)
