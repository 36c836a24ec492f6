"""The rows of many WebDataset shards, each of which is indexed alone.

So an index that was cut off goes on where it stopped, a new shard costs only its own reading, and cores and ranks
share the work. They take no locks: at worst two of them index one shard, with the same result.
"""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np

from sennit.config.settings import is_url
from sennit.data.cache import folders
from sennit.data.cache.store import Store
from sennit.data.columns import Record
from sennit.data.io import storage
from sennit.data.sources.formats.shard_index import About, ShardIndex, index_shard
from sennit.data.sources.table import MOST_BAD_ROWS_LISTED, Guess
from sennit.errors import Finding, grouped
from sennit.hashing import digest
from sennit.processes import cores_of_rank, process_pool
from sennit.progress import Progress

_SECONDS_WORTH_PROCESSES = 10.0
"""Each takes a few seconds to start."""
_REMOTE_AT_ONCE = 8
_OWNER_ONLY = 0o700


class ShardTable:
    """Has the attributes and methods of a `Table`."""

    def __init__(self, files: Sequence[str], keep_text: bool, title: str) -> None:
        self._files, self._keep_text = files, keep_text
        self._store = Store("index", digest("shards", storage.parent(files[0]), keep_text))
        self._keys = [digest(file, _stamp(file)) for file in files]
        self._abouts: dict[int, About] = {}
        self._indexes: dict[int, ShardIndex] = {}
        self._look_up(range(len(files)))
        self._index_missing(title)
        abouts = [self._abouts.pop(shard) for shard in range(len(files))]
        counts = np.array([about.count for about in abouts], np.int64)
        self._ends = np.cumsum(counts)
        self._starts = self._ends - counts
        self.file_starts = self._starts[counts > 0]
        self.columns = list(dict.fromkeys(column for about in abouts for column in about.columns))
        contents = [about.content for about in abouts]
        self.content = contents[0] if len(contents) == 1 else digest(contents)
        self.findings = grouped(Finding(**found) for about in abouts for found in about.findings)
        self.guesses: list[Guess] = []
        self.bad_rows: list[int] = []
        for start, about in zip(self._starts.tolist(), abouts, strict=True):
            self.bad_rows += [start + row for row in about.bad_rows[: MOST_BAD_ROWS_LISTED - len(self.bad_rows)]]

    def __len__(self) -> int:
        return int(self._ends[-1])

    def record(self, row: int, files: list[str]) -> Record:
        shard, line = self.origin(row)
        return (self._indexes.get(shard) or self._open(shard)).record(line - 1)

    def origin(self, row: int) -> tuple[int, int]:
        """Returns the number of a row's shard, and which sample of it the row is, from 1."""
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} of {len(self)}")
        row %= len(self)
        shard = int(self._ends.searchsorted(row, side="right"))
        return shard, row - int(self._starts[shard]) + 1

    def _open(self, shard: int) -> ShardIndex:
        key = self._keys[shard]
        data = self._store.get([key]).get(key)
        if data is None:  # The cache was cleared or damaged meanwhile.
            about, data = index_shard(self._files[shard], self._keep_text)
            self._keep(shard, about, data)
        index = self._indexes[shard] = ShardIndex(self._files[shard], data)
        return index

    def _look_up(self, shards: Sequence[int]) -> None:
        found = self._store.get([f"{self._keys[shard]}:about" for shard in shards])
        for shard in shards:
            if (array := found.get(f"{self._keys[shard]}:about")) is not None:
                self._abouts[shard] = About.of(array)

    def _keep(self, shard: int, about: About, data: np.ndarray) -> None:
        key = self._keys[shard]
        if about.has_secret:
            with suppress(OSError):  # Then `put` fails too, and says so.
                folders.claim(self._store.path)
                self._store.path.chmod(_OWNER_ONLY)
        self._store.put({key: data, f"{key}:about": about.as_array()})
        self._abouts[shard] = about
        if not self._store.present([key]):
            self._indexes[shard] = ShardIndex(self._files[shard], data)

    def _missing(self, progress: Progress) -> Iterator[int]:
        """Yields this rank's share of the shards, then from the back those that no other rank has finished by then."""
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        shards = [shard for shard in range(len(self._files)) if shard not in self._abouts]
        others = [shard for shard in reversed(shards) if shard % ranks != rank]
        for shard in [*(shard for shard in shards if shard % ranks == rank), *others]:
            self._look_up([shard])
            if shard not in self._abouts:
                yield shard
            progress.advance()

    def _index_missing(self, title: str) -> None:
        with Progress(f"Indexing the shards of {title}", len(self._files), len(self._abouts)) as progress:
            missing, began = self._missing(progress), time.monotonic()
            for done, shard in enumerate(missing, 1):
                self._keep(shard, *index_shard(self._files[shard], self._keep_text))
                left = len(self._files) - len(self._abouts)
                seconds_left = (time.monotonic() - began) / done * left
                if left > 1 and is_url(self._files[shard]):
                    self._index_in(ThreadPoolExecutor(_REMOTE_AT_ONCE), _REMOTE_AT_ONCE, missing)
                elif (count := min(left, cores_of_rank())) > 1 and seconds_left > _SECONDS_WORTH_PROCESSES:
                    self._index_in(process_pool(count), count, missing)

    def _index_in(self, pool: Executor, at_once: int, shards: Iterator[int]) -> None:
        running: dict[Future[tuple[About, np.ndarray]], int] = {}

        def keep_finished() -> None:
            for job in wait(running, return_when=FIRST_COMPLETED).done:
                self._keep(running.pop(job), *job.result())

        with pool:
            for shard in shards:
                running[pool.submit(index_shard, self._files[shard], self._keep_text)] = shard
                if len(running) > at_once:
                    keep_finished()
            while running:
                keep_finished()


def _stamp(file: str) -> str:
    try:
        return storage.stamp(file)
    except FileNotFoundError as error:
        raise storage.missing(str(error)) from error
