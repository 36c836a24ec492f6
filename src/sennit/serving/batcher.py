"""Runs the model in one thread, on whatever has arrived while it was busy.

Nothing waits for a batch to fill. A lone request is answered at once, and batches grow with the load.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from sennit.data.io.confinement import Confinement, confined
from sennit.errors import Finding, SennitError, first_line, listener, log
from sennit.memory import is_out_of_memory

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(slots=True)
class _Entry:
    kind: Hashable
    work: Callable[[list[Any]], Sequence[Any]]
    item: object
    future: asyncio.Future[Any]


class Batcher:
    def __init__(self, batch_size: int, confinement: Confinement) -> None:
        self._batch_size, self._confinement = batch_size, confinement
        self._waiting: deque[_Entry] = deque()
        self._thread = ThreadPoolExecutor(1, "sennit-model")
        self._draining: asyncio.Task[None] | None = None
        self._heard: set[str] = set()

    def submit(
        self, kind: Hashable, work: Callable[[list[Item]], Sequence[Result]], item: Item
    ) -> asyncio.Future[Result | SennitError]:
        """Items of the same `kind` may share a call of `work`. One that fails gets its error as its result."""
        future = asyncio.get_running_loop().create_future()
        self._waiting.append(_Entry(kind, work, item, future))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return future

    async def alone(self, work: Callable[[], Result]) -> Result:
        """Runs work that shares no batch, in its turn, and raises its error."""
        result = await self.submit(object(), lambda items: [work()], None)
        if isinstance(result, SennitError):
            raise result
        return result

    def close(self) -> None:
        self._thread.shutdown()

    async def _drain(self) -> None:
        while batch := self._next_batch():
            items = [entry.item for entry in batch]
            results = await asyncio.get_running_loop().run_in_executor(self._thread, self._run, batch[0].work, items)
            for entry, result in zip(batch, results, strict=True):
                if not entry.future.done():
                    entry.future.set_result(result)

    def _next_batch(self) -> list[_Entry]:
        """Takes the oldest entry, and those of its kind that follow. The others keep their places."""
        batch: list[_Entry] = []
        others: list[_Entry] = []
        while self._waiting and len(batch) < self._batch_size:
            entry = self._waiting.popleft()
            if not entry.future.done():
                (others if batch and entry.kind != batch[0].kind else batch).append(entry)
        self._waiting.extendleft(reversed(others))
        return batch

    def _run(self, work: Callable[[list[Any]], Sequence[Any]], items: list[Any]) -> list[Any]:
        listener.set(self._is_news)
        with confined(self._confinement):
            return _isolating(work, items)

    def _is_news(self, finding: Finding) -> bool:
        """Each kind of finding is logged once, and not with every request."""
        is_new = finding.code not in self._heard
        self._heard.add(finding.code)
        return is_new


def _isolating(work: Callable[[list[Any]], Sequence[Any]], items: list[Any]) -> list[Any]:
    """Halves a batch that fails, until the failure is down to the items that cause it."""
    try:
        return [result for _, result in zip(items, work(items), strict=True)]
    except Exception as error:  # A model or a plugin can fail in any way, and the server must go on.
        if len(items) == 1:
            return [_explained(error)]
    half = len(items) // 2
    return _isolating(work, items[:half]) + _isolating(work, items[half:])


def _explained(error: Exception) -> SennitError:
    """Returns a new error, since the traceback of the first holds the batch's tensors."""
    if isinstance(error, SennitError):
        return SennitError.of(error.findings)
    if is_out_of_memory(error):
        return SennitError("out-of-memory", "the row does not fit in the server's memory.", "send a shorter one.")
    cause = f"{type(error).__name__}: {first_line(error)}"
    log.warning("The model failed on a row, with %s", cause)
    return SennitError("model-failed", f"the model failed on this row, with {cause}.", "check the row's values.")
