"""What can be wrong with the sampler of a user's DataLoader."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from sennit.errors import Finding, first_line, quote

_NOTHING = object()


def fault(loader: DataLoader[Any], has_failed: bool) -> Finding | None:
    """A data set may take any key, so a sampler is blamed only where the loader fails or batches its batches."""
    if isinstance(loader.dataset, IterableDataset):
        return None
    is_batch_sampler = loader.batch_sampler is not None and loader.batch_size is None
    if type(loader.batch_sampler) is BatchSampler and is_batch_sampler:
        drawn, role = _first(loader.batch_sampler.sampler), "sampler inside the batch_sampler"
    elif is_batch_sampler:
        drawn, role = _first(loader.batch_sampler), "batch_sampler"
    else:
        drawn, role = _first(loader.sampler), "sampler"
    if drawn is _NOTHING:
        return None
    if role == "sampler" and _is_a_list_of_indices(drawn):
        is_batched_twice = loader.batch_size == 1 and loader.collate_fn is default_collate
        if is_batched_twice or (has_failed and _refuses(loader.dataset, drawn)):
            message = f"the sampler yields lists of indices, such as {quote(drawn, 40)}, as a batch sampler does."
            fix = "pass it as batch_sampler=, with no batch_size, shuffle or drop_last."
            return Finding("sampler-misplaced", "error", message, fix)
    if not has_failed:
        return None
    if role == "batch_sampler" and _is_an_index(drawn):
        message = f"the batch_sampler yields single indices, such as {int(drawn)}, and must yield lists of them."
        return Finding("sampler-misplaced", "error", message, "pass it as sampler=, with a batch_size.")
    is_a_batch = role == "batch_sampler" and isinstance(drawn, Iterable) and not isinstance(drawn, Mapping | str)
    key = _first(drawn) if is_a_batch else drawn
    return None if key is _NOTHING else _wrong_key(loader.dataset, key, role)


def _wrong_key(dataset: Any, key: Any, role: str) -> Finding | None:
    error = _refuses(dataset, key)
    if error is None or _refuses(dataset, 0):
        return None
    if _is_an_index(key):
        if int(key) < len(dataset):
            return None
        message = f"the {role} yields the index {int(key):,}, and the data set has {len(dataset):,} samples."
        return Finding("sampler-misplaced", "error", message, "build the sampler from the loader's own data set.")
    wanted = "lists of indices, such as [0, 1, 2]" if role == "batch_sampler" else "indices, such as 0"
    message = (
        f"the {role} yields samples, such as {quote(key, 40)}, where the DataLoader needs their indices: "
        f"{first_line(error)}."
    )
    fix = f"make it yield {wanted}. The data set then gives the samples, and collate_fn joins them."
    return Finding("sampler-yields-samples", "error", message, fix)


def _first(values: Any) -> Any:
    try:
        return next(iter(values))
    except Exception:  # The loader's own failure names it.
        return _NOTHING


def _refuses(dataset: Any, key: Any) -> Exception | None:
    try:
        dataset[key]
    except Exception as error:  # That is what is being looked for.
        return error
    return None


def _is_an_index(value: Any) -> bool:
    value = value.item() if isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0 else value
    return isinstance(value, Integral)


def _is_a_list_of_indices(value: Any) -> bool:
    is_a_list = isinstance(value, list | range) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 1)
    return is_a_list and len(value) > 0 and all(map(_is_an_index, value))
