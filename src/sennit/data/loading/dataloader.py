"""A dataset, batch sampler and collate function for torch's own DataLoader.

The sampler sends the epoch along with each id, so workers need no state, and persistent ones draw fresh masks too.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from sennit.batch import Batch
from sennit.data.loading.prefetcher import Prefetcher
from sennit.data.loading.samples import Loaded, Samples
from sennit.data.sampling.plan import Plan, deal
from sennit.errors import ConfigError, SennitError


def for_dataloader(feed: Prefetcher) -> dict[str, Any]:
    if feed.samples.stream:
        raise ConfigError("config-value", "a stream has no index for a sampler.", "iterate the Loader itself.")
    dataset = SampleDataset(feed.samples)
    sampler = StepSampler(feed.plan, feed.rank, feed.world_size)
    return {"dataset": dataset, "batch_sampler": sampler, "collate_fn": dataset.collate}


class SampleDataset:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, key: int | tuple[int, int]) -> Loaded:
        """By number, or by (epoch, number). A bad row is an error here: worker processes cannot share a ledger."""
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
    """A finished pass moves on to the next epoch, as does `set_epoch`."""

    def __init__(self, plan: Plan, rank: int, world_size: int) -> None:
        self._plan, self._rank, self._world_size, self.epoch = plan, rank, world_size, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._plan.count(self.epoch)

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        epoch = self.epoch
        for ids in self._plan.steps(epoch):
            yield [(epoch, number) for number in ids[deal(len(ids), self._world_size)[self._rank]].tolist()]
        self.epoch = epoch + 1
