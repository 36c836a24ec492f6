"""Chooses the few rows on which a way of running a batch is tried, for all later batches of its kind."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from sennit.models.unpadded.rows import Rows

_SHORTEST_REACH = 64
_COMPARED = 12
"""Of a row's tokens. Scores over a vocabulary at all of them could take more memory than training does."""
_MADE_UP_LENGTHS = (7, 5, 4)


class Kind(NamedTuple):
    """What a verdict holds for. It depends on the batch alone, so ranks and resumed runs arrive at the same ones."""

    media: frozenset[frozenset[str]]
    """The sets of media that rows have. A row of text has the empty set."""
    is_ragged: bool
    """Whether images were padded to one size."""
    reach: int
    """The most tokens in a row. It doubles from one kind to the next, so a run meets few kinds."""

    @classmethod
    def of(cls, rows: Rows, max_length: int | None) -> "Kind":
        forms, longest = rows.forms(), int(rows.lengths.max())
        reach = max(_SHORTEST_REACH, 1 << (longest - 1).bit_length())
        if max_length and longest <= max_length:
            reach = min(reach, max_length)
        sizes = {item for form in forms for item in form.items()}
        return cls(frozenset(map(frozenset, forms)), len(sizes) > len(dict(sizes)), reach)

    def covers(self, other: "Kind") -> bool:
        return self.media >= other.media and self.is_ragged >= other.is_ragged and self.reach >= other.reach

    def __str__(self) -> str:
        return f"rows of up to {self.reach:,} tokens{' with images' if any(self.media) else ''}"


def trial_rows(rows: Rows, reach: int) -> list[Rows]:
    """Gives real rows, of which the first is stretched to `reach`, and the second is a beginning of the first.

    The others are the shortest row, and rows whose images differ from the first one's in number or size.
    """
    forms, lengths = rows.forms(), rows.lengths
    first = max(range(len(rows)), key=lambda row: (len(forms[row]), lengths[row]))
    others = [row for row in np.argsort(lengths, kind="stable").tolist() if row != first]
    unlike = {tuple(forms[row]): row for row in reversed(others) if forms[row] != forms[first]}
    longest = rows.alone(first)
    # Padding to an even length can be harmless where that to an odd one is not, as before pooling.
    shortened = _resized(longest, (min(int(lengths[first]), 2 * reach // 3) - 1) | 1)
    return [_resized(longest, reach), shortened, *map(rows.alone, list(unlike.values()) or others[:1])]


def made_up_rows(vocab_size: int, pad_id: int) -> list[Rows]:
    """Gives short rows for a first trial, before there is any data. The second is a beginning of the first."""
    ids = (5 + 7 * torch.arange(2 * max(_MADE_UP_LENGTHS))) % min(vocab_size, 1000)
    ids[ids == pad_id] = vocab_size // 2
    rows = []
    for source, length in zip((ids, ids, ids.flip(0)), _MADE_UP_LENGTHS, strict=True):
        row_ids, mask = source[None, :length], torch.ones(1, length, dtype=torch.long)
        rows.append(Rows({"input_ids": row_ids, "attention_mask": mask}, mask, row_ids))
    return rows


def with_compared_positions(row: Rows) -> Rows:
    """Asks for outputs all along the row, and at its last tokens, which lie nearest to the padding."""
    length = row.mask.shape[1]
    positions = np.zeros((1, length), bool)
    positions[0, np.linspace(0, length - 1, _COMPARED).astype(int)] = positions[0, -3:] = True
    return replace(row, positions=positions)


def with_ids(row: Rows, ids: torch.Tensor) -> Rows:
    return replace(row, ids=ids, arguments={**row.arguments, "input_ids": ids.to(row.device)})


def ordinary_tokens(row: Rows) -> np.ndarray:
    """Finds the tokens of a single row that may be repeated or left out: no start, no end and no part of an image."""
    ids = row.ids[0].numpy()
    start = 1
    if row.media:  # The commonest token stands for the image, and the one after it may close the image.
        start = int(np.flatnonzero(ids == np.bincount(ids).argmax())[-1]) + 2
    return start + np.flatnonzero(ids[start:] != ids[-1])


def _resized(row: Rows, length: int) -> Rows:
    tokens, ordinary = np.arange(row.mask.shape[1]), ordinary_tokens(row)
    if length < len(tokens):
        return row.taken(np.delete(tokens, ordinary[length - len(tokens) :]))
    added = np.resize(ordinary if len(ordinary) else tokens[-1:], length - len(tokens))
    return row.taken(np.insert(tokens, -1, added))
