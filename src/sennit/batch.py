"""What passes between data and models, which do not import each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

IGNORE = -100
"""The label that torch's and transformers' losses pass over."""


class Batch(dict[str, Any]):
    """Padded tensors by name, ready for `model(**batch)`. `ids` holds each row's sample number."""

    def __init__(self, tensors: Mapping[str, Any] | Any = (), ids: Sequence[int] = ()) -> None:
        super().__init__(tensors)
        self.ids = list(ids)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self.map(torch.Tensor.pin_memory)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        return Batch({k: change(v) if isinstance(v, torch.Tensor) else v for k, v in self.items()}, self.ids)


@dataclass(frozen=True)
class Input:
    """What a model needs to know about one field."""

    modality: str
    prefix: str = ""
    width: int | None = None
    """The size of the last dimension, for features and arrays."""
    vocab_size: int | None = None
    pad_id: int | None = None
    max_length: int | None = None
    image_size: tuple[int, int] | None = None

    @property
    def encoded_key(self) -> str:
        """The batch key of a frozen encoder's cached output, which stands in for the field's own keys."""
        return f"{self.prefix}{self.modality}_encoded"
