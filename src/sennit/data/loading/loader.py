"""Batches for your own training loop."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import pydantic
import torch

from sennit.batch import Batch
from sennit.config.settings import CountOrAuto, CountOrShare, Settings
from sennit.config.validation import validated
from sennit.data.fields.base import Field
from sennit.data.loading.causes import grouped_by_cause
from sennit.data.loading.dataloader import for_dataloader
from sennit.data.loading.ledger import Ledger
from sennit.data.loading.plans import Batching
from sennit.data.loading.prefetcher import Position, Prefetcher
from sennit.data.loading.samples import Samples
from sennit.data.sources.base import Source
from sennit.data.sources.opening import read, repeated_in_mix
from sennit.errors import ConfigError, Finding, SennitError, announce, grouped
from sennit.files import require_format

_STATE_FORMAT = 2
"""Under format 1, a row that a weight repeats within an epoch is augmented alike each time."""
Positive = Annotated[int, pydantic.Field(ge=1)]


class _Options(Settings):
    batch_size: Positive | None
    batch_tokens: Positive | None
    shuffle: bool
    augment: bool
    seed: int
    workers: CountOrAuto
    drop_last: bool
    group_by_length: bool
    device: Any
    prefetch: Annotated[int, pydantic.Field(ge=0)] | None
    max_bad_rows: CountOrShare
    rank: Annotated[int, pydantic.Field(ge=0)] | None
    world_size: Positive | None


def _distributed_rank_and_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


class Loader:
    """Gives padded batches from files or objects, the same for any number of workers.

    `data` is anything that `read` takes, or a list of Sources to mix. `batch_size` and `batch_tokens` are for each
    rank, and all ranks get equally many batches, with no sample repeated. `rank` and `world_size` come from
    torch.distributed unless given, so use no DistributedSampler. Bad rows are left out and listed in `skipped`.
    """

    def __init__(
        self,
        data: Any,
        fields: Mapping[str, Field],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        shuffle: bool = False,
        augment: bool = True,
        seed: int = 0,
        workers: int | str = "auto",
        drop_last: bool = False,
        group_by_length: bool = False,
        device: torch.device | str | None = None,
        prefetch: int | None = None,
        max_bad_rows: int | str = "1%",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        given = locals()
        self._options = options = validated(
            _Options.model_validate, {name: given[name] for name in _Options.model_fields}
        )
        if batch_size and batch_tokens:
            raise ConfigError("config-value", "batch_size and batch_tokens are both set.", "keep one of them.")
        if not fields or not all(isinstance(field, Field) for field in fields.values()):
            raise ConfigError("config-value", "fields must map names to Fields.", 'write {"text": TextField(...)}.')
        default_rank, default_world_size = _distributed_rank_and_size()
        self.rank = default_rank if rank is None else rank
        self.world_size = ranks = world_size or default_world_size
        if self.rank >= ranks:
            raise ConfigError("config-value", f"rank is {self.rank}, and world_size is {ranks}.", "count ranks from 0.")
        is_mix = isinstance(data, list) and data and all(isinstance(source, Source) for source in data)
        self.fields = dict(fields)
        sources = data if is_mix else [read(data)]
        self._samples = Samples(sources, self.fields, seed, training=augment)
        announced = {finding for source in self._samples.sources for finding in source.announced}
        findings = [*self._samples.findings, *repeated_in_mix(sources)]
        for finding in grouped(finding for finding in findings if finding not in announced):
            announce(finding)
        sample_count = self._samples.count
        if sample_count is not None and sample_count < ranks:
            message = f"{sample_count} samples cannot give each of {ranks} ranks a batch."
            raise SennitError("samples-too-few", message, "use more data or fewer ranks.")
        size, tokens = (None, batch_tokens * ranks) if batch_tokens else ((batch_size or 1) * ranks, None)
        batching = Batching(size, tokens, shuffle, drop_last, group_by_length, least=ranks)
        self._prefetcher = Prefetcher(self._samples, batching, options.workers, prefetch, device, self.rank, ranks)
        self._ledger = Ledger(options.max_bad_rows, sample_count)
        self._position = Position()
        self._resumes = False

    def like(self, data: Any, **options: Any) -> "Loader":
        """Returns a loader of other data with the same fields and label maps, and no shuffling or augmentation."""
        plain: dict[str, Any] = {"shuffle": False, "augment": False, "drop_last": False}
        return Loader(data, self.fields, **dict(self._options) | plain | options)

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._position.epoch

    @property
    def skipped(self) -> list[Finding]:
        """Lists the rows that this rank has left out so far, each once."""
        return list(self._ledger.rows.values())

    def __len__(self) -> int:
        """Counts this epoch's batches. A stream has no length."""
        step_count = self._prefetcher.plan.count(self.epoch)
        if step_count is None:
            raise TypeError("a stream has no length")
        return step_count

    def __iter__(self) -> Iterator[Batch]:
        """Yields the batches of one epoch, or the rest of a restored one."""
        if not self._resumes:
            self._position = Position(self.epoch)
        self._resumes = False
        return self._batches(self._position)

    def _batches(self, start: Position) -> Iterator[Batch]:
        for step in self._prefetcher.steps(start):
            self._ledger.add(step.skipped)
            self._ledger.enforce()
            self._position = step.following
            if not step.batches and self.world_size > 1:
                message = f"rank {self.rank} has no good row for a batch, and the other ranks would wait for it."
                stuck = Finding("batch-empty", "error", message, "mend the rows, or use larger batches.")
                raise SennitError.of([*grouped_by_cause(row.finding for row in step.skipped), stuck])
            yield from step.batches
        self._position = Position(start.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of another epoch."""
        if epoch != self.epoch:
            self._position, self._resumes = Position(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch that was drawn, in plain values."""
        version = _STATE_FORMAT if self._samples.repeats_differ else 1
        return {"format": version, "epoch": self.epoch, "step": self._position.step, **self._identity(version)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a position that `state_dict` gave."""
        require_format(state["format"], _STATE_FORMAT, "the loader's state")
        identity = self._identity(state["format"])
        changed = [f"{key} was {state[key]}, and is {value}" for key, value in identity.items() if state[key] != value]
        if changed:
            message = f"this state is of another loader: {'; '.join(changed)}."
            raise SennitError("resume-differs", message, "use the same data and settings, or call set_epoch.")
        self._samples.repeats_differ = state["format"] > 1
        self._position, self._resumes = Position(state["epoch"], state["step"]), True

    def _identity(self, version: int) -> dict[str, Any]:
        batching = self._prefetcher.batching
        return {
            "data": self._prefetcher.plan.fingerprints(version),
            "seed": self._samples.seed,
            "shuffle": batching.shuffle,
            "group_by_length": batching.group_by_length,
            "batch_size over all ranks": batching.batch_size,
            "batch_tokens over all ranks": batching.batch_tokens,
        }

    def for_dataloader(self) -> dict[str, Any]:
        """Returns the arguments for a stock DataLoader: `DataLoader(**loader.for_dataloader(), num_workers=4)`."""
        return for_dataloader(self._prefetcher)
