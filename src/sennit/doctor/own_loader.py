"""Draws batches from a user's own loader, and looks for workers, ranks and epochs that repeat each other."""

import copy
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from sennit.data import Loader
from sennit.doctor.report import Report
from sennit.errors import Finding
from sennit.hashing import digest
from sennit.training.nonfinite import tensors_in

_BATCHES = 4
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


@contextmanager
def keeping_state(loader: Any) -> Iterator[None]:
    """Put back every random generator that drawing batches can advance."""
    holders = [loader, *(getattr(loader, name, None) for name in ("sampler", "batch_sampler"))]
    own = [
        each for holder in holders for each in getattr(holder, "__dict__", {}).values() if isinstance(each, _GENERATORS)
    ]
    generators: list[Any] = [
        random,
        np.random,
        *own,
        *(each for _, each in _generators(getattr(loader, "dataset", None))),
    ]
    states = list(map(_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "getstate", None) or generator.get_state)()


def _generators(holder: Any, path: str = "dataset", depth: int = 3) -> Iterator[tuple[str, Any]]:
    inside = enumerate(holder[:20]) if isinstance(holder, list) else getattr(holder, "__dict__", {}).items()
    for name, value in inside:
        if isinstance(value, _GENERATORS):
            yield f"{path}.{name}", value
        elif depth and not isinstance(value, type | torch.Tensor) and not isinstance(value, type(random)):
            yield from _generators(value, f"{path}.{name}", depth - 1)


def _print(batch: Any) -> str:
    return digest(
        [
            each.flatten()[:: max(1, each.numel() // 4096)].tolist()
            for each in tensors_in(dict(batch) if isinstance(batch, Mapping) else batch)
        ]
    )


def draw(loader: Any, report: Report) -> list[Any]:
    if isinstance(loader, Iterator):
        report.coverage["loader"] = "not read, since that would use it up"
        return []
    # A copy, so that neither a position nor persistent workers are left behind.
    own = copy.copy(loader) if isinstance(loader, Loader | DataLoader) else loader
    if isinstance(own, DataLoader):
        vars(own).update(persistent_workers=False, _iterator=None)
    workers = getattr(own, "num_workers", 0)
    try:
        batches = list(islice(own, max(_BATCHES, workers)))
    except Exception as error:  # That is what is being looked for.
        report.add([_failed(loader, error)])
        return []
    if isinstance(own, DataLoader):
        report.add(_repeats(own, batches))
    return batches


def _failed(loader: Any, error: Exception) -> Finding:
    dataset: Any = getattr(loader, "dataset", None)
    if "equal size" in str(error) or "resize storage" in str(error):
        samples = list(
            islice(
                dataset if isinstance(dataset, IterableDataset) else map(dataset.__getitem__, range(len(dataset))), 64
            )
        )
        named = [dict(each) if isinstance(each, Mapping) else dict(enumerate(each)) for each in samples]
        for key in named[0]:
            if len(shapes := list(dict.fromkeys(np.shape(each[key]) for each in named))) > 1:
                message = (
                    f'"{key}" is {list(shapes[0])} in one sample and {list(shapes[1])} in another, so '
                    "they cannot be stacked."
                )
                return Finding(
                    "batch-ragged",
                    "error",
                    message,
                    "pad or resize it in a collate function, or use sennit.data.Loader.",
                )
    cause = str(error).strip().rpartition("\n")[2]  # A worker's error comes wrapped in its traceback.
    message = f"the loader raises {type(error).__name__}: {cause.rstrip('.')}."
    return Finding("load-failed", "error", message, "run it with num_workers=0 to see the traceback.")


def _repeats(loader: DataLoader[Any], batches: list[Any]) -> Iterator[Finding]:
    is_iterable, sampler = isinstance(loader.dataset, IterableDataset), loader.sampler
    if loader.num_workers > 1 and is_iterable and len(batches) > 1 and _print(batches[0]) == _print(batches[1]):
        message = f"each of the {loader.num_workers} workers reads the same rows."
        yield Finding("workers-repeat", "error", message, "share the rows out by torch.utils.data.get_worker_info().")
    if loader.num_workers and loader.worker_init_fn is None and not is_iterable:
        for path, generator in _generators(loader.dataset):
            before = str(_state(generator))
            loader.dataset[0]
            if str(_state(generator)) != before:
                message = f"{path} is copied into each worker, so all draw the same numbers, and again in every epoch."
                yield Finding(
                    "workers-same-random",
                    "error",
                    message,
                    "use torch's or Python's global generator, or reseed in worker_init_fn.",
                )
    ranks = (
        torch.distributed.get_world_size()
        if torch.distributed.is_available() and torch.distributed.is_initialized()
        else 1
    )
    is_stock = type(sampler).__module__.startswith("torch.") and type(loader.batch_sampler).__module__.startswith(
        "torch."
    )
    if (
        ranks > 1
        and is_stock
        and not is_iterable
        and type(loader) is DataLoader
        and not isinstance(sampler, DistributedSampler)
    ):
        yield Finding(
            "ranks-repeat", "error", f"each of the {ranks} ranks reads every row.", "use a DistributedSampler."
        )
    if isinstance(sampler, DistributedSampler) and sampler.shuffle:
        message = "this sampler gives the same order in every epoch, unless it is told the epoch."
        yield Finding(
            "epochs-repeat",
            "warning" if sampler.epoch == 0 else "info",
            message,
            "call sampler.set_epoch(epoch) before each.",
        )
    elif len(batches) > 2 and list(map(_print, batches)) == list(map(_print, islice(loader, len(batches)))):
        severity: Any = "info" if isinstance(sampler, SequentialSampler) and is_stock else "warning"
        yield Finding(
            "epochs-repeat", severity, "every epoch has the same order.", "for training, shuffle anew in each epoch."
        )
