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
from sennit.data.loading.prefetcher import Batching, Position, Prefetcher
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


class Loader:
    """Padded batches from files or objects, the same for any number of workers.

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
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank = rank if rank is not None else torch.distributed.get_rank() if is_distributed else 0
        self.world_size = ranks = world_size or (torch.distributed.get_world_size() if is_distributed else 1)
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
        if not self._samples.stream and len(self._samples) < ranks:
            message = f"{len(self._samples)} samples cannot give each of {ranks} ranks a batch."
            raise SennitError("samples-too-few", message, "use more data or fewer ranks.")
        size, tokens = (None, batch_tokens * ranks) if batch_tokens else ((batch_size or 1) * ranks, None)
        batching = Batching(size, tokens, shuffle, drop_last, group_by_length, least=ranks)
        self._feed = Prefetcher(self._samples, batching, options.workers, prefetch, device, self.rank, ranks)
        self._ledger = Ledger(options.max_bad_rows, None if self._samples.stream else len(self._samples))
        self._position = Position()
        self._resumes = False

    def like(self, data: Any, **options: Any) -> "Loader":
        """A loader of other data with the same fields and label maps, and no shuffling or augmentation."""
        plain: dict[str, Any] = {"shuffle": False, "augment": False, "drop_last": False}
        return Loader(data, self.fields, **dict(self._options) | plain | options)

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def skipped(self) -> list[Finding]:
        """The rows that this rank has left out so far, each once."""
        return list(self._ledger.rows.values())

    def __len__(self) -> int:
        if self._samples.stream:
            raise TypeError("a stream has no length")
        return self._feed.plan.count(self.epoch)

    def __iter__(self) -> Iterator[Batch]:
        if not self._resumes:
            self._position = Position(self.epoch)
        self._resumes = False
        return self._batches(self._position)

    def _batches(self, start: Position) -> Iterator[Batch]:
        for step in self._feed.steps(start):
            self._ledger.add(step.skipped)
            self._ledger.enforce()
            self._position = step.following
            if not step.batches and self.world_size > 1:
                message = f"rank {self.rank} has no good row for a batch, and the other ranks would wait for it."
                stuck = Finding("batch-empty", "error", message, "mend the rows, or use larger batches.")
                raise SennitError.of([*grouped_by_cause(each.finding for each in step.skipped), stuck])
            yield from step.batches
        self._position = Position(start.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._position, self._resumes = Position(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was drawn, in plain values."""
        version = _STATE_FORMAT if self._samples.repeats_differ else 1
        return {"format": version, "epoch": self.epoch, "step": self._position.step, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require_format(state["format"], _STATE_FORMAT, "the loader's state")
        if changed := [f"{k} was {state[k]}, and is {v}" for k, v in self._identity().items() if state[k] != v]:
            message = f"this state is of another loader: {'; '.join(changed)}."
            raise SennitError("resume-differs", message, "use the same data and settings, or call set_epoch.")
        self._samples.repeats_differ = state["format"] > 1
        self._position, self._resumes = Position(state["epoch"], state["step"]), True

    def _identity(self) -> dict[str, Any]:
        how, samples = self._feed.batching, self._samples
        return {
            "data": None if samples.stream else [source.fingerprint or len(source) for source in samples.sources],
            "seed": samples.seed,
            "shuffle": how.shuffle,
            "group_by_length": how.group_by_length,
            "batch_size over all ranks": how.batch_size,
            "batch_tokens over all ranks": how.batch_tokens,
        }

    def for_dataloader(self) -> dict[str, Any]:
        """The same batches from a stock DataLoader: `DataLoader(**loader.for_dataloader(), num_workers=4)`."""
        return for_dataloader(self._feed)
