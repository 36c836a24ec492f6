"""Where the weights of format 1 stand among a Network's.

There, a model held its own classifier, whose last layer had the rows of all label fields. Those rows go to the heads,
and all else to the backbone. An optimizer's state follows its weight, since it has a value for each of its elements.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from sennit.models.network import head_key

_BERT_FUSION = (r"classifier\.4\.(?P<leaf>\w+)", r"^classifier\.", "pooler.")
_CLASSIFIERS = {
    "concat": (r"classifier\.3\.(?P<leaf>\w+)", r"^classifier\.", "pooler."),
    "late": (
        r"classifiers\.(?P<field>[^.]+)\.1\.3\.(?P<leaf>\w+)",
        r"^classifiers\.([^.]+\.\d)(\.0)?\.",
        r"poolers.\1.",
    ),
    "mbt": (r"streams\.(?P<field>[^.]+)\.classifier\.1\.(?P<leaf>\w+)", r"\.classifier\.0\.", ".norm."),
    "mmbt": _BERT_FUSION,
    "visual_bert": _BERT_FUSION,
    "vilbert": _BERT_FUSION,
}
"""By model type: the classifier's last layer, and how the layers before it are renamed."""


class Destination(NamedTuple):
    name: str
    rows: slice | None = None


def stored_head_sizes(about: Mapping[str, Any]) -> dict[str, int]:
    """Names the heads of the task in a model.json, each with its number of rows."""
    task, sizes = about["task"]["type"], {}
    for name, field in about["fields"].items():
        reading_task = "classify" if "multi" in field else "vqa"  # A plugin's subclass of either has another type.
        if field.get("names") and name not in about["inputs"] and task == reading_task:
            sizes[name] = len(field["names"])
    return sizes or {"logits": 0}  # A plugin task has one head, which takes all rows.


def destinations(name: str, model_type: str, head_sizes: Mapping[str, int]) -> list[Destination]:
    """Says which of a Network's weights a stored one holds. `head_sizes` is in the order of the stored rows."""
    if model_type not in _CLASSIFIERS:
        return [Destination(f"backbone.{name}")]
    last_layer, old, new = _CLASSIFIERS[model_type]
    match = re.fullmatch(last_layer, name)
    if not match:
        return [Destination(f"backbone.{re.sub(old, new, name)}")]
    layer, found, start = f"layers.{match.groupdict().get('field', 'joint')}.{match['leaf']}", [], 0
    for head, size in head_sizes.items():
        rows = slice(start, start + size) if len(head_sizes) > 1 else None
        found.append(Destination(f"heads.{head_key(head)}.{layer}", rows))
        start += size
    return found


def migrated(
    tensors: Mapping[str, torch.Tensor], model_type: str, head_sizes: Mapping[str, int]
) -> dict[str, torch.Tensor]:
    return {
        new_name: tensor if rows is None else tensor[rows]
        for name, tensor in tensors.items()
        for new_name, rows in destinations(name, model_type, head_sizes)
    }


def migrated_checkpoint(
    tensors: Mapping[str, torch.Tensor], model_type: str, head_sizes: Mapping[str, int]
) -> dict[str, torch.Tensor]:
    """Renames keys of the forms model/WEIGHT and optimizer/WEIGHT/PART."""
    renamed = {}
    for key, tensor in tensors.items():
        section, name, *part = key.split("/")
        for new_name, rows in destinations(name, model_type, head_sizes):
            has_rows = rows is not None and tensor.ndim and len(tensor) == sum(head_sizes.values())
            renamed["/".join([section, new_name, *part])] = tensor[rows] if has_rows else tensor.clone()
    return renamed
