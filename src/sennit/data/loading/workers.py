"""Runs fields and sources. Built-in ones run where they are called; users' code gets processes and seeds of its own.

Users' code may hold the GIL and draw from the global random generators. Its results come back through a pipe, so
nothing depends on fork or on shared memory.
"""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from sennit.config.plugins import modules_from_files
from sennit.config.user_code import raised_at
from sennit.data.fields.base import Field
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.data.sources.objects import HeldRows
from sennit.errors import BadSample, SennitError, first_line
from sennit.processes import process_pool

Work = Callable[[Field | None, Sequence[Sample]], list[Any]]
"""A field's items for some samples, or with None their records. A BadSample stands in for each that fails."""

_parts: list[Any] = []  # In a worker process: the sources and fields that it serves.


def in_this_process(field: Field | None, samples: Sequence[Sample]) -> list[Any]:
    if not (field or samples[0].source).threadsafe:
        with _keeping_generators():
            return [_seeded(field, sample) for sample in samples]
    try:
        return _load(field, samples)
    except SennitError:
        raise
    except Exception:
        return [_blamed(field, sample) for sample in samples]


def _load(field: Field | None, samples: Sequence[Sample]) -> list[Any]:
    if field:
        return field.load_many(samples)
    records: list[Any] = []
    for sample in samples:
        try:
            records.append(sample.record)
        except BadSample as bad:
            records.append(bad)
    return records


def _blamed(field: Field | None, sample: Sample) -> Any:
    try:
        return _load(field, [sample])[0]
    except SennitError:
        raise
    except Exception as error:
        culprit = f'field "{field.name}"' if field else sample.source.name
        where = f" It was raised at {place}." if (place := raised_at(error)) else ""
        fix = "mend the code, or raise sennit.BadSample there to leave the row out."
        fix = fix if place else "correct this row or remove it."
        raise SennitError(
            "load-failed",
            f"{culprit} raised {type(error).__name__}: {first_line(error)}.{where}",
            f"{fix} --debug shows the traceback.",
            sample.place,
        ) from error


def _seeded(field: Field | None, sample: Sample) -> Any:
    seed = sample.seed_for(field.name if field else "source")
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    return _blamed(field, sample)


@contextmanager
def _keeping_generators() -> Iterator[None]:
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)


class Processes:
    """A Work that sends users' code to processes, which start on first use and live until `close`."""

    def __init__(self, parts: Sequence[Source | Field], count: int) -> None:
        self._parts = [part for part in parts if not part.threadsafe]
        self._numbers = {id(part): number for number, part in enumerate(self._parts)}
        self._count, self._lock = count, threading.Lock()
        self._pool: Any = None

    def __call__(self, field: Field | None, samples: Sequence[Sample]) -> list[Any]:
        number = self._numbers.get(id(field or samples[0].source))
        if number is None:
            return in_this_process(field, samples)
        from loky import BrokenProcessPool

        light = [sample.detached() if field else replace(sample, source=HeldRows([]), fields={}) for sample in samples]
        try:
            return self._started().submit(_in_worker, number, light).result()
        except BrokenProcessPool as error:
            self.close()
            raise SennitError(
                "worker-died",
                f"a worker process ended while loading this row or one near it: {' '.join(str(error).split())[:300]}",
                "it crashed, or ran out of memory. Set workers to 0 to see which, or use fewer.",
                samples[0].place,
            ) from error

    def _started(self) -> Any:
        import cloudpickle

        with self._lock:
            if self._pool is None:
                for module in modules_from_files():
                    cloudpickle.register_pickle_by_value(module)
                try:
                    packed = cloudpickle.dumps(self._parts)
                except Exception as error:
                    message = f"your data set or field cannot be sent to a worker process: {first_line(error)}."
                    fix = "open files and connections on first use rather than in __init__, or set workers to 0."
                    raise SennitError("worker-pickle", message, fix) from error
                self._pool = process_pool(self._count, partial(_start, packed))
            return self._pool

    def close(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool.shutdown(wait=False, kill_workers=True)
            self._pool = None


def _start(packed: bytes) -> None:
    import cloudpickle

    torch.set_num_threads(1)
    _parts.extend(cloudpickle.loads(packed))


def _in_worker(number: int, samples: list[Sample]) -> list[Any]:
    part = _parts[number]
    if isinstance(part, Field):
        return [_seeded(part, sample) for sample in samples]
    return [_seeded(None, replace(sample, source=part)) for sample in samples]
