"""What passes between data and models, which do not import each other."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

IGNORE = -100
"""The label that torch's and transformers' losses pass over."""
PADDING_PROCESSOR = "DeepseekVLImageProcessor"
"""The image processor that stands for `fit: pad`. It resizes, and then adds bars of the mean colour, rounded down.

LLaVA's adds the bars first, which blurs and shifts the picture's edge.
"""


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Moves a tensor from the host, and on CUDA does not wait for the work that is queued there.

    Only CUDA has read the source when such a copy returns. MPS reads it later, when a temporary may be gone.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


class Batch(dict[str, Any]):
    """Holds padded tensors by name, ready for `model(**batch)`. `samples` holds the Sample behind each row."""

    def __init__(self, tensors: Mapping[str, Any] | Any = (), samples: Sequence[Any] = ()) -> None:
        super().__init__(tensors)
        self.samples = list(samples)
        self.positions: dict[str, np.ndarray] = {}
        """By head, the tokens at which it wants an output. The Network sets them."""
        self.heads: Collection[object] | None = None
        """The specs of the heads that are about to run: with several sets, those of one. The Network sets them."""
        self.shapes: dict[str, list[tuple[int, ...] | None]] = {}
        """By key, the shape that each row's array had before batching, or None for a row without one."""
        self._on_host: dict[str, Any] = {}

    @property
    def ids(self) -> list[int]:
        """Returns each row's sample number, from 0."""
        return [sample.id for sample in self.samples]

    def host(self, key: str) -> torch.Tensor:
        """Returns a tensor as it was before it went to a device.

        Reading lengths from it makes nobody wait for a GPU.
        """
        tensor, moved = self._on_host.get(key, (None, None))
        return tensor if moved is self[key] else self[key].cpu()

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """Returns the batch on a device."""
        moved = self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        for key, value in self.items():
            if isinstance(value, torch.Tensor) and value.is_cpu:
                moved._on_host[key] = (value, moved[key])
            elif key in self._on_host and self._on_host[key][1] is value:
                moved._on_host[key] = (self._on_host[key][0], moved[key])
        return moved

    def pin_memory(self) -> "Batch":
        """Returns the batch in pinned memory."""
        return self.map(torch.Tensor.pin_memory)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        """Returns a batch with `change` applied to each tensor."""
        changed = Batch({k: change(v) if isinstance(v, torch.Tensor) else v for k, v in self.items()}, self.samples)
        changed.shapes = self.shapes
        return changed


@dataclass(frozen=True)
class Input:
    """Holds what a model needs to know about one field."""

    modality: str
    """image, text, video, audio, regions, number, category or array."""
    keys: tuple[str, ...]
    """The field's batch keys, the main one first."""
    prefix: str = ""
    width: int | None = None
    """The size of the last dimension, for features and arrays."""
    count: int = 1
    """Images or frames in one sample."""
    image_size: tuple[int, int] | None = None
    vocab_size: int | None = None
    pad_id: int | None = None
    max_length: int | None = None
    added_ids: tuple[int, ...] = ()
    """Of the tokens that the config adds."""
    categories: tuple[int, ...] = ()
    """The size of each column's vocabulary. Its values are numbered from 1, and 0 is any other."""
    mean: tuple[float, ...] = ()
    """With `std`, what standardises the last dimension of an array whose values are too large or small to learn."""
    std: tuple[float, ...] = ()

    @property
    def encoded_key(self) -> str:
        """Names the batch key of a frozen encoder's cached output, which stands in for the field's own keys."""
        return f"{self.keys[0]}_encoded"


@dataclass(frozen=True)
class Head:
    """Describes the one output that a task with a `head` needs from a model."""

    kind: str = "logits"
    """`logits` for each sample, `embeddings` of each field, `masked_tokens`, `sentence_pairs` or `next_tokens`."""
    size: int = 0
    """How many logits a row has."""
    labels: tuple[str, ...] = ()
    multi_label: bool = False
