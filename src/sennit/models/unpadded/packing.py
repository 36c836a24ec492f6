"""The two layouts of a batch's tokens: padded, and packed into one flat row that holds only the real ones."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from sennit.batch import to_device

_SHORTEST_SHARE = 0.75
"""Of a group's longest sample. Finer groups save padding, and cost calls."""
_FREE_PADDING = 8


class Padding:
    """The plain layout, [batch, length, ...]. It uses tensors alone, so `torch.export` can trace it."""

    def __init__(self, mask: torch.Tensor, device: torch.device) -> None:
        """`mask` is [batch, length], and may have gaps."""
        self.is_real, self.device = to_device(mask, device).bool(), device

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        return padded

    def unpack(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def select(self, values: torch.Tensor, chosen: np.ndarray) -> torch.Tensor:
        """Takes the tokens where `chosen`, of the mask's shape, is true: [tokens, ...]."""
        rows = to_device(torch.from_numpy(np.flatnonzero(chosen)), self.device)
        return take_rows(values.flatten(0, 1), rows)

    def first(self, values: torch.Tensor) -> torch.Tensor:
        return self._at(values, self.is_real.long().argmax(1))

    def last(self, values: torch.Tensor) -> torch.Tensor:
        return self._at(values, self.is_real.cumsum(1).argmax(1))  # The count stops growing at the last real token.

    @staticmethod
    def _at(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return values.gather(1, places[:, None, None].expand(-1, 1, values.shape[2]))[:, 0]

    def positions(self) -> torch.Tensor:
        """Gives each token's place in its own sample, [batch, length]."""
        return (self.is_real.cumsum(1) - 1).clamp(min=0)


class Packing:
    """Moves between [batch, length, ...] and the layout without padding, [1, tokens, ...]."""

    def __init__(self, mask: torch.Tensor, device: torch.device) -> None:
        """`mask` is [batch, length] on the host, and may have gaps."""
        self.mask, self.device = mask.numpy().astype(bool), device
        self.lengths = self.mask.sum(1)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._groups: dict[int, tuple[Packing | None, _Groups]] = {}

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return to_device(torch.from_numpy(array), self.device)

    @cached_property
    def _real(self) -> torch.Tensor:
        return self.tensor(np.flatnonzero(self.mask))

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        flat = padded.flatten(0, 1)
        return (flat if self.mask.all() else take_rows(flat, self._real))[None]

    def unpack(self, values: torch.Tensor) -> torch.Tensor:
        flat = values[0]
        if not self.mask.all():
            flat = flat.new_zeros(self.mask.size, *flat.shape[1:]).index_copy_(0, self._real, flat)
        return flat.unflatten(0, self.mask.shape)

    def select(self, values: torch.Tensor, chosen: np.ndarray) -> torch.Tensor:
        """Takes the tokens where `chosen`, of the mask's shape, is true: [tokens, ...]."""
        return take_rows(values.flatten(0, 1), self.tensor(np.flatnonzero(chosen[self.mask])))

    def first(self, values: torch.Tensor) -> torch.Tensor:
        return self.select(values, self.mask & (self.mask.cumsum(1) == 1))

    def last(self, values: torch.Tensor) -> torch.Tensor:
        return self.select(values, self.mask & (self.mask.cumsum(1) == self.lengths[:, None]))

    def positions(self) -> torch.Tensor:
        """Gives each token's place in its own sample, [batch, length]."""
        return self.tensor((self.mask.cumsum(1) - 1).clip(0))

    @cached_property
    def edges(self) -> torch.Tensor:
        return self.tensor(np.append(self.starts, self.lengths.sum()).astype(np.int32))

    def groups(self, keys: "Packing") -> "_Groups":
        if id(keys) not in self._groups:
            self._groups[id(keys)] = (None if keys is self else keys, _Groups(self, keys))
        return self._groups[id(keys)][1]


Layout = Packing | Padding


def layout(mask: torch.Tensor, device: torch.device, packed: bool) -> Layout:
    """Packing depends on the mask's values, so a model that is being traced runs padded."""
    return Packing(mask, device) if packed and not torch.compiler.is_exporting() else Padding(mask, device)


def take_rows(values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Takes distinct rows of a matrix. Their gradient is a copy, where index_select's is a slow sum."""
    return _Rows.apply(values, rows)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.rows, ctx.count = rows, len(values)
        return values.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.new_zeros(ctx.count, *gradient.shape[1:]).index_copy_(0, ctx.rows, gradient), None


class _Spread(torch.autograd.Function):
    """Puts tokens into their groups. A padding slot repeats a token, but is masked, so it brings no gradient."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, side: "_Side") -> torch.Tensor:
        ctx.side = side
        return values.index_select(0, side.sources)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.index_select(0, ctx.side.slots), None


class _Side(NamedTuple):
    sources: torch.Tensor
    """For each slot of the groups, its token."""
    slots: torch.Tensor
    """For each token, its slot."""
    masks: list[np.ndarray]

    @classmethod
    def of(cls, packing: Packing, groups: list[np.ndarray]) -> "_Side":
        masks = [np.arange(packing.lengths[rows].max()) < packing.lengths[rows, None] for rows in groups]
        pieces = [packing.starts[rows, None] + np.arange(m.shape[1]) * m for rows, m in zip(groups, masks, strict=True)]
        sources, real = (np.concatenate([array.ravel() for array in arrays]) for arrays in (pieces, masks))
        slots = np.empty(packing.lengths.sum(), np.int64)
        slots[sources[real]] = np.flatnonzero(real)
        return cls(packing.tensor(sources), packing.tensor(slots), masks)

    def spread(self, heads: torch.Tensor) -> list[torch.Tensor]:
        """[1, heads, tokens, width] -> a [samples, heads, length, width] for each group."""
        pieces = _Spread.apply(heads[0].transpose(0, 1), self).split([mask.size for mask in self.masks])
        return [piece.unflatten(0, mask.shape).transpose(1, 2) for piece, mask in zip(pieces, self.masks, strict=True)]


class _Groups:
    """Samples of like length, padded together for attention."""

    def __init__(self, queries: Packing, keys: Packing) -> None:
        sizes = np.maximum(queries.lengths, keys.lengths)
        order, longest = np.argsort(-sizes, kind="stable"), sizes.max()
        cuts: list[int] = []
        for at, size in enumerate(sizes[order]):
            if size < min(_SHORTEST_SHARE * longest, longest - _FREE_PADDING):
                cuts, longest = [*cuts, at], size
        groups = np.split(order, cuts)
        self.queries = _Side.of(queries, groups)
        self.keys = self.queries if keys is queries else _Side.of(keys, groups)
        self.masks = [None if mask.all() else keys.tensor(mask)[:, None, None] for mask in self.keys.masks]
