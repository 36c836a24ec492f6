"""Tokens that a packed transformer can leave out, with no change to its loss or gradients.

Under causal attention, samples that begin alike have the same states there, and a chat template begins them all alike:
a quarter of the tokens of a Dolly step. And a BERT's last layer matters only where its head looks: a tenth of a
six-layer model's work.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from sennit.models.unpadded.packing import Packing

_LEAST_SAVING = 0.05
_BERTS = ("bert", "roberta", "xlm-roberta", "camembert", "electra")
"""Their layers are laid out alike, and their classifiers read the first token alone."""


class SharedPrefixes(NamedTuple):
    """Moves between all packed tokens and those that are not a repeat of another sample's beginning."""

    distinct: torch.Tensor
    sources: torch.Tensor
    """For each packed token, its place among the distinct ones."""

    @classmethod
    def find(cls, ids: np.ndarray, packing: Packing, only_if_it_pays: bool = True) -> "SharedPrefixes | None":
        """`ids` is [batch, length]. Returns None where too little is shared to pay."""
        rows = [row[real] for row, real in zip(ids, packing.mask, strict=True)]
        origins = np.arange(packing.lengths.sum())
        order = sorted(range(len(rows)), key=lambda at: rows[at].tobytes())  # Each follows the row most like it.
        for before, at in pairwise(order):
            length = min(len(rows[before]), len(rows[at]))
            common = int((rows[before][:length] == rows[at][:length]).cumprod().sum())
            origins[packing.starts[at] :][:common] = origins[packing.starts[before] :][:common]
        distinct, sources = np.unique(origins, return_inverse=True)
        if only_if_it_pays and len(distinct) > (1 - _LEAST_SAVING) * len(origins):
            return None
        return cls(packing.tensor(distinct), packing.tensor(sources))

    def drop(self, values: torch.Tensor) -> torch.Tensor:
        """[1, tokens, ...] -> [1, distinct tokens, ...]"""
        return values[0].index_select(0, self.distinct)[None]

    def restore(self, values: torch.Tensor) -> torch.Tensor:
        return values[0].index_select(0, self.sources)[None]


class Narrowing:
    """Lets a BERT take `wanted`, the packed tokens to give states for, and drops the others after its last attention.

    `wanted` comes with the call, so a layer that is computed again in the backward pass gets it too.
    """

    def __init__(self, attention: nn.Module) -> None:
        self._attention = attention
        self._wanted: torch.Tensor | None = None
        self._handles: list[RemovableHandle] = []

    @classmethod
    def of(cls, body: Any) -> "Narrowing | None":
        if body.config.model_type not in _BERTS or body.config.is_decoder or body.config.chunk_size_feed_forward:
            return None
        return cls(body.encoder.layer[-1].attention)

    def switch(self, on: bool) -> None:
        while self._handles:
            self._handles.pop().remove()
        if on:
            self._handles.append(self._attention.register_forward_pre_hook(self._take_wanted, with_kwargs=True))
            self._handles.append(self._attention.get_submodule("output").register_forward_pre_hook(self._narrow))

    def _take_wanted(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._wanted = kwargs.get("wanted")

    def _narrow(self, output: nn.Module, states: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...] | None:
        if self._wanted is None:
            return None
        return tuple(values[0].index_select(0, self._wanted)[None] for values in states)


def widened(hidden: torch.Tensor, wanted: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Goes back to all packed tokens, with zeros for those that were not wanted."""
    return hidden.new_zeros(int(packing.lengths.sum()), hidden.shape[-1]).index_copy_(0, wanted, hidden[0])[None]
