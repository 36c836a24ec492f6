"""Draws batches from a user's own loader, and looks for workers, ranks and epochs that repeat each other."""

import copy
import random
import sysconfig
import traceback
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, SequentialSampler

from sennit.data import Loader
from sennit.doctor.report import Report
from sennit.doctor.user_loop import samplers as own_samplers
from sennit.errors import Finding, first_line
from sennit.files import display
from sennit.hashing import digest
from sennit.training.nonfinite import tensors_in

_BATCHES = 4
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


@contextmanager
def keeping_state(loader: Any) -> Iterator[None]:
    """Puts back every random generator and count of epochs that drawing batches can advance."""
    holders = [loader, *(getattr(loader, name, None) for name in ("sampler", "batch_sampler"))]
    dataset = getattr(loader, "dataset", None)
    generators: list[Any] = [random, np.random, *(generator for _, generator in _generators(dataset))]
    for holder in holders:
        generators += [generator for _, generator in _generators(holder, depth=0)]
    epochs = [(part, vars(part)["epoch"]) for part in (*holders, dataset) if "epoch" in getattr(part, "__dict__", {})]
    states = list(map(_state, generators))
    try:
        yield
    finally:
        for part, epoch in epochs:
            vars(part)["epoch"] = epoch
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
        if isinstance(value, random.SystemRandom):  # It has no state.
            continue
        if isinstance(value, _GENERATORS):
            yield f"{path}.{name}", value
        elif depth and not isinstance(value, type | torch.Tensor) and not isinstance(value, type(random)):
            yield from _generators(value, f"{path}.{name}", depth - 1)


def _print(batch: Any) -> str:
    """Returns a fingerprint that is the same for batches with the same content."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        values = batch.to_dense().flatten() if isinstance(batch, torch.Tensor) else batch.flatten()
        return digest(values[:: max(1, len(values) // 4096)].tolist())
    if isinstance(batch, Mapping | list | tuple):
        return digest(list(map(_print, batch.values() if isinstance(batch, Mapping) else batch)))
    return _print(vars(batch)) if is_dataclass(batch) and hasattr(batch, "__dict__") else repr(batch)


def _is_used_up_by_reading(loader: Any) -> bool:
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = [loader, batch_sampler, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)]
    # A class that is its own iterator starts again in `__iter__`, or could not serve a second epoch.
    return isinstance(loader, Iterator) or any(isinstance(part, Generator) for part in parts)


def _copied(loader: Any) -> Any:
    """Copies the loader, so that neither a position nor persistent workers are left behind."""
    if not isinstance(loader, Loader | DataLoader):
        return loader
    copied = copy.copy(loader)
    if isinstance(copied, DataLoader):
        vars(copied).update(persistent_workers=False, _iterator=None)
    return copied


def _rows(batch: Any) -> int:
    first = next(tensors_in(dict(batch) if isinstance(batch, Mapping) else batch), None)
    return len(first) if first is not None and first.ndim and len(first) else 1


def draw(loader: Any, report: Report, rows: int = 0) -> list[Any]:
    """Returns a few batches, and more until they hold `rows` rows."""
    if _is_used_up_by_reading(loader):
        report.coverage["loader"] = "not read, since that would use it up"
        return []
    if isinstance(loader, Mapping | str) or (isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)):
        message = f"the loader is a {type(loader).__name__}, which gives no batches."
        report.add([Finding("load-failed", "error", message, "pass a DataLoader, or a list of batches.")])
        return []
    batches: list[Any] = []
    try:
        for batch in _copied(loader):
            batches.append(batch)
            rows -= _rows(batch)
            if rows <= 0 and len(batches) >= max(_BATCHES, getattr(loader, "num_workers", 0)):
                break
    except Exception as error:  # That is what is being looked for.
        report.add([_sampler_fault(loader, has_failed=True) or _ragged(loader, error) or _failed(loader, error)])
        return []
    if fault := _sampler_fault(loader, has_failed=False):
        report.add([fault])
        return []
    if not batches:
        is_dropped = getattr(loader, "drop_last", False)
        fix = "set drop_last=False, or lower batch_size." if is_dropped else "check that its data set has rows."
        report.add([Finding("source-empty", "error", "the loader gives no batch.", fix)])
    return batches


def _sampler_fault(loader: Any, has_failed: bool) -> Finding | None:
    return own_samplers.fault(loader, has_failed) if isinstance(loader, DataLoader) else None


def _ragged(loader: Any, error: Exception) -> Finding | None:
    if not isinstance(loader, DataLoader) or not ("equal size" in str(error) or "resize storage" in str(error)):
        return None
    dataset: Any = loader.dataset
    shapes: dict[Any, tuple[int, ...]] = {}
    with suppress(Exception):  # The loader's own failure is reported then.
        samples = dataset if isinstance(dataset, IterableDataset) else map(dataset.__getitem__, range(len(dataset)))
        for sample in islice(samples, 64):
            parts = enumerate(sample) if isinstance(sample, tuple) else [("the sample", sample)]
            for key, value in sample.items() if isinstance(sample, Mapping) else parts:
                shape = (len(value),) if isinstance(value, list) else np.shape(value)
                if shapes.setdefault(key, shape) != shape:
                    message = (
                        f'"{key}" is {list(shapes[key])} in one sample and {list(shape)} in another, so '
                        "they cannot be stacked."
                    )
                    fix = "pad or resize it in a collate function, or use sennit.data.Loader."
                    return Finding("batch-ragged", "error", message, fix)
    return None


def _failed(loader: Any, error: Exception) -> Finding:
    has_workers = bool(getattr(loader, "num_workers", 0))
    # A worker's error comes wrapped in its traceback.
    cause = str(error).strip().rpartition("\n")[2].rstrip(".") if has_workers else first_line(error)
    message = f"the loader raises {type(error).__name__}: {cause.removeprefix(f'{type(error).__name__}: ')}."
    if has_workers:
        return Finding("load-failed", "error", message, "run it with num_workers=0 to see where.")
    libraries = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    if not frames:
        return Finding("load-failed", "error", message, "call next(iter(loader)) to see the traceback.")
    fix = f"mend {frames[-1].name} there. next(iter(loader)) shows the whole traceback."
    return Finding("load-failed", "error", message, fix, display(frames[-1].filename), frames[-1].lineno)


def repeats(loader: Any, batches: list[Any]) -> Iterator[Finding]:
    if not batches or batches[0] is None or not isinstance(loader, DataLoader):
        return
    is_iterable, sampler = isinstance(loader.dataset, IterableDataset), loader.sampler
    if loader.num_workers > 1 and is_iterable and len(batches) > 1 and _print(batches[0]) == _print(batches[1]):
        message = f"each of the {loader.num_workers} workers reads the same rows."
        yield Finding("workers-repeat", "error", message, "share the rows out by torch.utils.data.get_worker_info().")
    if loader.num_workers and loader.worker_init_fn is None and not is_iterable:
        for path, generator in _generators(loader.dataset):
            before = str(_state(generator))
            loader.dataset[
                next(iter(next(iter(loader.batch_sampler)) if loader.batch_sampler is not None else sampler))
            ]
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
        and not isinstance(getattr(loader.batch_sampler, "sampler", sampler), DistributedSampler)
    ):
        yield Finding(
            "ranks-repeat", "error", f"each of the {ranks} ranks reads every row.", "use a DistributedSampler."
        )
    yield from _same_order(loader, batches[:_BATCHES], isinstance(sampler, SequentialSampler) and is_stock)


def _same_order(loader: DataLoader[Any], batches: list[Any], is_unshuffled: bool) -> Iterator[Finding]:
    message = "gives the same order in every epoch, unless it is told the epoch."
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            fix = "call sampler.set_epoch(epoch) before each. checkup sees that you do once the epoch is above 0."
            if sampler.shuffle and sampler.epoch == 0:
                yield Finding("epochs-repeat", "warning", f"this sampler {message}", fix)
            is_unshuffled = True
            if sampler.shuffle:
                return
    if len(batches) < 3 or list(map(_print, batches)) != list(map(_print, islice(_copied(loader), len(batches)))):
        return
    told = [name for name in ("sampler", "batch_sampler", "dataset") if hasattr(getattr(loader, name), "set_epoch")]
    if told and not is_unshuffled:
        fix = f"call {told[0]}.set_epoch(epoch) before each, unless it counts them itself."
        yield Finding("epochs-repeat", "info", f"this {told[0]} {message}", fix)
    else:
        fix = "for training, shuffle anew in each epoch" + (", as shuffle=True does." if is_unshuffled else ".")
        yield Finding("epochs-repeat", "info" if is_unshuffled else "warning", "every epoch has the same order.", fix)
