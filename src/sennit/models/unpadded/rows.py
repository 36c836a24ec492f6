"""The rows of a batch as a transformers model takes them. They can be taken apart, resized and joined again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F

from sennit.batch import Batch, Input, to_device

Shapes = Mapping[str, Sequence[tuple[int, ...] | None]]


@dataclass(frozen=True)
class Rows:
    """An argument has a value for each token, or is a medium: it lists arrays, such as the images of some rows."""

    arguments: Mapping[str, torch.Tensor]
    mask: torch.Tensor
    """[batch, length] on the host, nonzero for real tokens."""
    ids: torch.Tensor
    """[batch, length] on the host."""
    positions: np.ndarray | None = None
    """[batch, length], true where an output is wanted. None asks for all."""
    shapes: Shapes = field(default_factory=dict)
    """By argument, each row's shape before batching, or None where the row has no such array."""

    @classmethod
    def of(
        cls, batch: Batch, text: Input, arguments: Mapping[str, torch.Tensor], positions: np.ndarray | None = None
    ) -> Self:
        shapes = {name: batch.shapes[text.prefix + name] for name in arguments if text.prefix + name in batch.shapes}
        return cls(arguments, batch.host(text.keys[1]), batch.host(text.keys[0]), positions, shapes)

    def __len__(self) -> int:
        return len(self.mask)

    @property
    def device(self) -> torch.device:
        return self.arguments["input_ids"].device

    @property
    def is_real(self) -> np.ndarray:
        return self.mask.numpy().astype(bool)

    @property
    def lengths(self) -> np.ndarray:
        return self.is_real.sum(1)

    @property
    def pads_right(self) -> bool:
        is_real = self.is_real
        return bool((is_real[:, :-1] >= is_real[:, 1:]).all())

    @property
    def media(self) -> list[str]:
        return [name for name in self.arguments if not self._is_per_token(name)]

    def _is_per_token(self, name: str) -> bool:
        return self.arguments[name].shape == self.mask.shape and all(
            shape is None or len(shape) == 1 for shape in self.shapes.get(name, ())
        )

    @property
    def is_separable(self) -> bool:
        """Whether it is known which row each image belongs to."""
        return len(self) == 1 or all(name in self.shapes for name in self.media)

    def forms(self) -> list[dict[str, tuple[int, ...]]]:
        """For each row, the shape of one entry in each of its media."""
        forms: list[dict[str, tuple[int, ...]]] = [{} for _ in range(len(self))]
        for name in self.media:
            for form, shape in zip(forms, self._shapes(name), strict=True):
                if shape is not None:
                    form[name] = tuple(shape[1:])
        return forms

    def _shapes(self, name: str) -> Sequence[tuple[int, ...] | None]:
        return self.shapes.get(name) or [tuple(self.arguments[name].shape)] * len(self)

    def alone(self, row: int) -> "Rows":
        """Gives one row as it was loaded: without padding, and without the arrays that only other rows have."""
        arguments, media = {}, self.media
        for name, tensor in self.arguments.items():
            shapes = self._shapes(name)
            if (shape := shapes[row]) is None:
                continue
            if name in media:
                start = sum(earlier[0] for earlier in shapes[:row] if earlier)
                arguments[name] = tensor[start:][tuple(map(slice, shape))]
            else:
                arguments[name] = tensor[row, None]
        positions = None if self.positions is None else self.positions[row, None]
        padded = Rows(arguments, self.mask[row, None], self.ids[row, None], positions)
        return padded.taken(np.flatnonzero(self.is_real[row]))

    def taken(self, tokens: np.ndarray) -> "Rows":
        """Makes a single row of these of its tokens, which may repeat."""
        on_host, media = torch.from_numpy(tokens), self.media
        on_device = to_device(on_host, self.device)
        arguments = {name: value if name in media else value[:, on_device] for name, value in self.arguments.items()}
        positions = None if self.positions is None else self.positions[:, tokens]
        return Rows(arguments, self.mask[:, on_host], self.ids[:, on_host], positions)

    def to(self, device: torch.device) -> Self:
        return replace(self, arguments={name: tensor.to(device) for name, tensor in self.arguments.items()})


def joined(rows: Sequence[Rows], pad_id: int, left: bool = False) -> Rows:
    """Batches single rows, as a text field does."""
    width = max(row.mask.shape[1] for row in rows)

    def padded(tensors: list[torch.Tensor], fill: int = 0) -> torch.Tensor:
        gaps = [width - tensor.shape[1] for tensor in tensors]
        sides = [(gap, 0) if left else (0, gap) for gap in gaps]
        return torch.cat([F.pad(tensor, side, value=fill) for tensor, side in zip(tensors, sides, strict=True)])

    media = {name for row in rows for name in row.media}
    arguments, shapes = {}, {}
    for name in dict.fromkeys(name for row in rows for name in row.arguments):
        found = [row.arguments.get(name) for row in rows]
        if name in media:
            arguments[name] = _listed([tensor for tensor in found if tensor is not None])
            shapes[name] = [None if tensor is None else tuple(tensor.shape) for tensor in found]
        else:
            tensors = [row.arguments.get(name, 0 * row.arguments["input_ids"]) for row in rows]
            arguments[name] = padded(tensors, pad_id if name == "input_ids" else 0)
            shapes[name] = [None if tensor is None else tuple(tensor.shape[1:]) for tensor in found]
    wanted = [torch.from_numpy(row.positions) for row in rows if row.positions is not None]
    mask, ids = padded([row.mask for row in rows]), padded([row.ids for row in rows], pad_id)
    return Rows(arguments, mask, ids, padded(wanted).numpy() if wanted else None, shapes)


def _listed(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Joins along the first dimension, and fills the others up with zeros."""
    largest = np.max([tensor.shape[1:] for tensor in tensors], axis=0).tolist()
    parts = [tensor.new_zeros(len(tensor), *largest) for tensor in tensors]
    for part, tensor in zip(parts, tensors, strict=True):
        part[tuple(map(slice, tensor.shape))] = tensor
    return torch.cat(parts)
