"""The matrix that an ensemble reads: a batch's numbers and categories, and its encoders' outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise

import torch
import torch.nn.functional as F

from sennit.batch import Batch
from sennit.ensemble.problem import Block, BlockKind
from sennit.models.encoders import Encoder
from sennit.models.encoders.features import ArrayEncoder

Part = tuple[BlockKind, torch.Tensor]

_MOST_NUMBERS_APART = 256


def input_parts(encoders: Mapping[str, Encoder], pooled: Mapping[str, torch.Tensor], batch: Batch) -> list[Part]:
    """Returns [batch, width] for each block, on the host."""
    parts = [part for name, encoder in encoders.items() for part in _field_parts(encoder, pooled[name], batch)]
    for first, second in combinations(encoders, 2):
        if _are_aligned(encoders[first], encoders[second]):
            product = _mean_direction(encoders[first], pooled[first]) * _mean_direction(
                encoders[second], pooled[second]
            )
            parts += [("embedding", product), ("number", product.sum(1, keepdim=True))]
    return [(kind, values.float().cpu()) for kind, values in parts]


def _field_parts(encoder: Encoder, pooled: torch.Tensor, batch: Batch) -> Iterator[Part]:
    field_input = encoder.input
    if field_input.modality == "number":
        values, blanks = (batch[key] for key in field_input.keys)
        yield from _numbers(values)
        yield "category", blanks
    elif field_input.modality == "category":
        for numbers, size in zip(batch[field_input.keys[0]].unbind(1), field_input.categories, strict=True):
            yield "category", F.one_hot(numbers, size + 1)[:, 1:]
    elif isinstance(encoder, ArrayEncoder) and len(field_input.keys) == 1:
        yield from _numbers(encoder.standardised(batch).flatten(1))
    else:
        yield "embedding", pooled
        if field_input.modality == "image" and field_input.count > 1:  # What one picture teaches then holds for all.
            yield "embedding", pooled.unflatten(1, (field_input.count, -1)).mean(1)


def _numbers(values: torch.Tensor) -> list[Part]:
    if values.shape[1] > _MOST_NUMBERS_APART:
        return [("embedding", values)]
    return [("number", column) for column in values.split(1, 1)]


def _are_aligned(first: Encoder, second: Encoder) -> bool:
    """The two towers of a CLIP or SigLIP share a space, where a product shows in what a picture and a text agree."""
    is_one_model = first.settings.name is not None and first.settings.name == second.settings.name
    has_one_width = first.width // first.input.count == second.width // second.input.count
    return is_one_model and has_one_width and {first.input.modality, second.input.modality} == {"image", "text"}


def _mean_direction(encoder: Encoder, pooled: torch.Tensor) -> torch.Tensor:
    return F.normalize(pooled.float().unflatten(1, (encoder.input.count, -1)), dim=2).mean(1)


def blocks_of(parts: Sequence[Part]) -> list[Block]:
    edges = pairwise(accumulate((values.shape[1] for _, values in parts), initial=0))
    return [Block(kind, slice(*edge)) for (kind, _), edge in zip(parts, edges, strict=True)]


def joined(parts: Sequence[Part]) -> torch.Tensor:
    return torch.cat([values for _, values in parts], 1)


@dataclass(frozen=True)
class Standardiser:
    """Centres each column, and gives each block a mean squared length of 1. A block that never varied gives 0."""

    mean: torch.Tensor
    factor: torch.Tensor

    @classmethod
    def of(cls, inputs: torch.Tensor, blocks: Sequence[Block]) -> "Standardiser":
        variances, mean = torch.var_mean(inputs, 0, correction=0)
        factor = torch.zeros_like(mean)
        for block in blocks:
            variance = float(variances[block.columns].sum())
            if variance > 1e-8 * float(mean[block.columns].square().sum()):
                # A value that one row in a thousand has would otherwise set that row far from all others.
                factor[block.columns] = max(variance, 0.1 * (block.kind == "category")) ** -0.5
        return cls(mean, factor)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return (inputs - self.mean) * self.factor
