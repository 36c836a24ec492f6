"""The real model on its device, with a few real rows, run in no more memory than training would take."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sennit.batch import Batch
from sennit.data.fields.base import Item
from sennit.data.fields.protocols import Truncates
from sennit.data.loading.causes import grouped_by_cause
from sennit.data.sample import Sample
from sennit.errors import SennitError
from sennit.experiment import frozen
from sennit.experiment.assembly import Experiment
from sennit.training.devices import Compute
from sennit.training.engine import Engine
from sennit.training.nonfinite import tensors_in

Rows = list[tuple[Sample, dict[str, Item]]]


class Bench:
    def __init__(self, experiment: Experiment, split: str, rows: Rows) -> None:
        """`rows` differ in size, and the largest is first. The model must be on its device."""
        self.experiment, self.task, self.model, self.rows = experiment, experiment.task, experiment.model.eval(), rows
        if split == "train" and experiment.settings.trainer.activation_checkpointing:
            Engine(self.model, experiment.compute).checkpoint_activations()
        self.raw = experiment.samples(split)
        self.encoded = self.raw.wrapped(frozen.through_frozen(self.model, experiment.compute, on_disk=False))
        loaded = self.encoded.load([sample for sample, _ in rows])
        if not loaded.samples:
            raise SennitError.of(grouped_by_cause(skipped.finding for skipped in loaded.skipped))
        self.encoded_rows = list(zip(loaded.samples, loaded.items, strict=True))
        self._fit_within(self.micro_batch_size)

    @property
    def largest_row_tokens(self) -> int:
        sample, items = self.encoded_rows[0]
        sequences = [item for name, item in items.items() if isinstance(sample.fields[name], Truncates)]
        return max((len(next(iter(item.values()))) for item in sequences), default=1)

    @property
    def micro_batch_size(self) -> int:
        """How many samples like the largest a forward pass of training would hold."""
        trainer = self.experiment.settings.trainer
        in_a_step = trainer.batch_tokens / self.largest_row_tokens if trainer.batch_tokens else trainer.batch_size
        share = math.ceil(in_a_step / max(self.experiment.ranks.size, trainer.nproc))
        return min(share, trainer.micro_batch_size) if isinstance(trainer.micro_batch_size, int) else share

    def _fit_within(self, samples: int) -> None:
        """Chooses a precision and a number of rows that take no more memory than this many samples in training.

        Rounding would hide a small fault, so comparisons run in fp32 where they can. That halves the rows.
        """
        compute = self.experiment.compute
        is_exact = all(weight.dtype == torch.float32 for weight in self.model.parameters())
        row_cost = 2 if is_exact and compute.precision != "fp32" and samples >= 4 else 1
        is_exact &= compute.precision == "fp32" or row_cost == 2
        self.engine = Engine(self.model, Compute(compute.device, "fp32") if is_exact else compute)
        self.tolerance = 0.15 if not is_exact else 1e-3 if compute.device.type == "cpu" else 2e-2
        self.rows_at_once = min(samples // row_cost, len(self.encoded_rows))
        self._samples_worth = self.rows_at_once * row_cost

    def shrink(self) -> bool:
        """Halves what a pass holds, after memory has run out. Returns False if it held one sample already."""
        self.model.zero_grad()
        self.engine.compute.release_memory()
        if self._samples_worth == 1:
            return False
        self._fit_within(self._samples_worth // 2)
        return True

    def batch(self, rows: Rows, raw: bool = False) -> Batch:
        """`raw` rows have not been through the frozen encoders."""
        samples = self.raw if raw else self.encoded
        batch = samples.collate([sample for sample, _ in rows], [items for _, items in rows])
        return samples.finish(batch.to(self.engine.compute.device))

    def micro_batches(self, rows: Rows) -> list[Batch]:
        return [self.batch(rows[at : at + self.rows_at_once]) for at in range(0, len(rows), self.rows_at_once)]

    def shapes(self) -> str:
        batch = self.batch(self.encoded_rows[: self.rows_at_once])
        return ", ".join(f"{key} {list(value.shape)}" for key, value in batch.items())

    def outputs(self, batch: Batch, engine: Engine | None = None) -> list[torch.Tensor]:
        """Returns the model's outputs on the host, so that comparing them takes none of the device's memory."""
        with torch.no_grad():
            return [output.cpu() for output in tensors_in((engine or self.engine)(batch)) if output.ndim]

    @contextmanager
    def without_shared_prefixes(self) -> Iterator[None]:
        """Within this, copies of one row take the memory of as many different rows."""
        bodies = self.model.backbone.packed_bodies()
        for body in bodies:
            body.shares_prefixes = False
        try:
            yield
        finally:
            for body in bodies:
                body.shares_prefixes = True

    @contextmanager
    def vacated(self) -> Iterator[None]:
        """Within this, the model is on the host, and the device has room for another."""
        self.model.zero_grad()
        self.model.cpu()
        try:
            yield
        finally:
            self.model.to(self.engine.compute.device)
