"""A dataset, batch sampler and collate function for torch's own DataLoader.

The sampler sends the epoch along with each id, so workers need no state, and persistent ones draw fresh masks too.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from sennit.batch import Batch
from sennit.data.loading.plans import IndexedPlan
from sennit.data.loading.prefetcher import Prefetcher
from sennit.data.loading.samples import Loaded, Samples
from sennit.data.sampling.plan import deal
from sennit.errors import ConfigError, SennitError


def for_dataloader(prefetcher: Prefetcher) -> dict[str, Any]:
    """Returns the arguments of a DataLoader. Its sampler hands out ids, which only an indexed plan has."""
    if not isinstance(prefetcher.plan, IndexedPlan):
        raise ConfigError("config-value", "a stream has no index for a sampler.", "iterate the Loader itself.")
    dataset = SampleDataset(prefetcher.samples)
    sampler = StepSampler(prefetcher.plan, prefetcher.rank, prefetcher.world_size)
    return {"dataset": dataset, "batch_sampler": sampler, "collate_fn": dataset.collate}


class SampleDataset:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, key: int | tuple[int, int]) -> Loaded:
        """Loads a sample by number, or by (epoch, number). A bad row is an error, since workers share no ledger."""
        epoch, number = key if isinstance(key, tuple) else (0, key)
        if number < 0 or (number >= len(self) and not isinstance(key, tuple)):  # A sampler's also counts passes.
            raise IndexError(number)
        loaded = self._samples.load(self._samples.pick([number], epoch))
        if loaded.skipped:
            raise SennitError.of([loaded.skipped[0].finding])
        return loaded

    def collate(self, rows: Sequence[Loaded]) -> Batch:
        samples = [row.samples[0].detached() for row in rows]
        return self._samples.finish(self._samples.collate(samples, [row.items[0] for row in rows]))


class StepSampler:
    """Yields a rank's keys for each step. A finished pass moves on to the next epoch, as does `set_epoch`."""

    def __init__(self, plan: IndexedPlan, rank: int, world_size: int) -> None:
        self._plan, self._rank, self._world_size, self.epoch = plan, rank, world_size, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._plan.count(self.epoch)

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        epoch = self.epoch
        for ids in self._plan.steps(epoch):
            positions = deal(len(ids), self._world_size)[self._rank]
            yield [(epoch, number) for number in ids[positions].tolist()]
        self.epoch = epoch + 1
