"""Experiments on the real model with real samples. They hold for any architecture, a user's own included."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sennit.batch import Batch
from sennit.config.user_code import raised_at
from sennit.data.fields import queries
from sennit.data.fields.base import Item
from sennit.data.fields.protocols import Truncates
from sennit.data.loading.causes import grouped_by_cause
from sennit.data.sample import Sample
from sennit.doctor.failures import summary
from sennit.errors import NOWHERE, Finding, SennitError, listing, plural
from sennit.experiment import frozen
from sennit.experiment.assembly import Experiment
from sennit.experiment.saved import SavedModel, save_model
from sennit.memory import is_out_of_memory
from sennit.models.encoders import Encoder
from sennit.training.devices import Compute
from sennit.training.engine import Engine
from sennit.training.nonfinite import first_bad, tensors_in

Rows = list[tuple[Sample, dict[str, Item]]]

_MOST_TOKENS_TRIED_ON_A_CPU = 1024  # More would take minutes, to learn what the trainer finds out at no cost.


def difference(first: list[torch.Tensor], second: list[torch.Tensor]) -> float:
    """The largest between matching tensors, as a share of their size."""
    pairs = [(a.float(), b.float().to(a.device)) for a, b in zip(first, second, strict=True) if a.shape == b.shape]
    return max((float((a - b).norm() / (a.norm() + 1e-3)) for a, b in pairs), default=0.0)


@contextmanager
def leaving_no_trace(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(each, each.clone()) for each in model.buffers()]
    gradients = [(each, each.grad) for each in model.parameters()]
    devices = sorted({each.device.index for each in model.parameters() if each.is_cuda})
    try:
        with torch.random.fork_rng(devices):
            model.zero_grad()
            yield
    finally:
        for module, training in modes:
            module.training = training
        for buffer, before in buffers:
            buffer.data.copy_(before)
        for parameter, gradient in gradients:
            parameter.grad = gradient


class Bench:
    def __init__(self, experiment: Experiment, split: str, rows: Rows) -> None:
        self.experiment, self.task, self.rows = experiment, experiment.task, rows
        compute = experiment.compute
        self.model = experiment.model.to(compute.device).eval()
        # Rounding would hide a small fault, so the comparisons run in fp32 wherever the weights allow it.
        is_exact = all(each.dtype == torch.float32 for each in self.model.parameters())
        self.engine = Engine(self.model, Compute(compute.device, "fp32") if is_exact else compute)
        self.tolerance = 0.15 if not is_exact else 1e-3 if compute.device.type == "cpu" else 2e-2
        self.raw = experiment.samples(split)
        self.encoded = self.raw.wrapped(frozen.through_frozen(self.model, compute, on_disk=False))
        loaded = self.encoded.load([sample for sample, _ in rows])
        if not loaded.samples:
            raise SennitError.of(grouped_by_cause(skipped.finding for skipped in loaded.skipped))
        self.encoded_rows = list(zip(loaded.samples, loaded.items, strict=True))

    def batch(self, rows: Rows, raw: bool = False) -> Batch:
        samples = self.raw if raw else self.encoded
        return samples.finish(
            samples.collate([row[0] for row in rows], [row[1] for row in rows]).to(self.engine.compute.device)
        )

    def shapes(self) -> str:
        return ", ".join(f"{key} {list(value.shape)}" for key, value in self.batch(self.encoded_rows).items())

    def outputs(self, rows: Rows, engine: Engine | None = None, raw: bool = False) -> list[torch.Tensor]:
        with torch.no_grad():
            return [each for each in tensors_in((engine or self.engine)(self.batch(rows, raw))) if each.ndim]

    def experiments(self) -> dict[str, Callable[[], Iterator[Finding]]]:
        return {
            "alone == batched": self.alone_equals_batched,
            "output depends on each field": self.each_field_matters,
            "loss, gradients, accumulated == whole": self.gradients,
            "largest batch fits": self.largest_batch,
            "reloaded == saved": self.reloaded_equals_saved,
        }

    def alone_equals_batched(self) -> Iterator[Finding]:
        """Alone, a sample has neither padding nor neighbours, so this also shows packed == padded."""
        together = self.outputs(self.encoded_rows)
        parts = zip(*(self.outputs([row]) for row in self.encoded_rows), strict=True)
        alone = [torch.cat(each) if len({t.shape[1:] for t in each}) == 1 else each[0] for each in parts]
        if (gap := difference(together, alone)) > self.tolerance:
            message = (
                f"a sample's output changes by {gap:.1%} with the others in its batch, so padding or "
                "neighbours reach it."
            )
            fix = "apply the masks in attention and pooling. For a built-in model, set data.layout=padded."
            yield Finding("batch-dependent", "error", message, fix)
        self.model.train()
        norms = [
            name
            for name, each in self.model.named_modules()
            if isinstance(each, torch.nn.modules.batchnorm._BatchNorm) and each.training
        ]
        self.model.eval()
        if norms:
            message = (
                f"{listing(norms, 2)} normalise over the micro-batch, so its size and the number of ranks "
                "change the result."
            )
            yield Finding("batch-norm", "warning", message, "use GroupNorm or LayerNorm, or keep those two fixed.")

    def each_field_matters(self) -> Iterator[Finding]:
        rows = self.encoded_rows
        before = self.outputs(rows) if len(self.model.inputs) > 1 else []
        for name in self.model.inputs if before else ():
            swapped = [(sample, items | {name: rows[at - 1][1][name]}) for at, (sample, items) in enumerate(rows)]
            changes = any(not _same(old[1][name], new[1][name]) for old, new in zip(rows, swapped, strict=True))
            if changes and all(map(torch.equal, before, self.outputs(swapped))):
                message = f'the output stays the same when the samples swap their "{name}".'
                yield Finding(
                    "field-ignored", "warning", message, "use the field in the model's forward, or remove it."
                )

    def _step(self, batches: list[Batch], engine: Engine | None = None) -> tuple[float, dict[str, torch.Tensor]]:
        """The loss, and a few numbers for each gradient, since a copy might not fit."""
        self.model.zero_grad()
        loss = float(self.task.total(self.task.step((engine or self.engine).step(batches))))
        gradients = ((name, each.grad) for name, each in self.model.named_parameters() if each.grad is not None)
        return loss, {name: torch.stack([each.norm(), each.flatten()[::7].norm()]) for name, each in gradients}

    def gradients(self) -> Iterator[Finding]:
        rows = self.encoded_rows
        loss, whole = self._step([self.batch(rows)])
        if not (math.isfinite(loss) and all(each.isfinite().all() for each in whole.values())):
            found = [
                (row[0].place, where) for row in rows if (where := first_bad(self.engine, self.task, self.batch([row])))
            ]
            place, where = found[0] if found else (rows[0][0].place, "the backward pass")
            message = f"the loss or its gradient is not finite before any training, first in {where}."
            yield Finding("loss-nonfinite", "error", message, "mend that input or module.", *place)
            return
        usual = self.task.untrained_loss()
        if usual and loss > 4 * usual + 1:
            message = f"the first loss is {loss:.1f}, where guessing would give {usual:.1f}."
            fix = "normalise large inputs, and check that labels and tokenizer are those of the model."
            yield Finding("loss-high", "warning", message, fix)
        yield from self._unreached(whole)
        if len(rows) > 1:
            _, parted = self._step([self.batch(rows[:1]), self.batch(rows[1:])])
            both = [torch.stack([each[name] for name in whole if name in parted]) for each in (whole, parted)]
            if (gap := difference(both[:1], both[1:])) > 5 * self.tolerance:
                message = f"the gradient changes by {gap:.1%} when a step is cut into micro-batches."
                yield Finding(
                    "accumulation-differs", "error", message, "return sums from the task's `losses`, not means."
                )

    def _unreached(self, gradients: dict[str, torch.Tensor]) -> Iterator[Finding]:
        trained = [name for name, each in self.model.named_parameters() if each.requires_grad]
        idle = [name for name in trained if name not in gradients]
        pictures = (
            queries.pictures(sample.fields[name], sample, item)
            for sample, items in self.encoded_rows
            for name, item in items.items()
        )
        if getattr(self.model, "is_multimodal", False) and not any(pictures):
            return
        for prefix, module in self.model.named_modules():
            inside = (
                [name for name in gradients if name.startswith(f"{prefix}.")] if isinstance(module, Encoder) else []
            )
            idle += (
                []
                if any(gradients[name].any() for name in inside) or not any(each.any() for each in gradients.values())
                else inside
            )
        if idle:
            message = (
                f"{plural(len(idle), 'trainable weight')} get no gradient, and will stay as they are: "
                f"{listing(idle, 3)}."
            )
            yield Finding(
                "no-gradient", "warning", message, "use them in forward without `detach` or `no_grad`, or freeze them."
            )

    def largest_batch(self) -> Iterator[Finding]:
        trainer, ranks, largest = self.experiment.settings.trainer, self.experiment.ranks, self.encoded_rows[0]
        sample, items = largest
        sequences = [item for name, item in items.items() if isinstance(sample.fields[name], Truncates)]
        tokens = max((len(next(iter(item.values()))) for item in sequences), default=1)
        in_a_step = trainer.batch_tokens / tokens if trainer.batch_tokens else trainer.batch_size
        size = math.ceil(in_a_step / max(ranks.size, trainer.nproc))
        if self.engine.compute.device.type == "cpu":
            size = min(size, max(1, _MOST_TOKENS_TRIED_ON_A_CPU // tokens))
        size = wanted = min(size, trainer.micro_batch_size) if isinstance(trainer.micro_batch_size, int) else size
        engine = Engine(self.model.train(), self.experiment.compute)
        while size:
            try:
                self._step([self.batch([largest] * size)], engine)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.model.zero_grad()
            engine.compute.release_memory()
            size //= 2
        self.model.eval()
        if not size:
            fix = "set trainer.activation_checkpointing=true, or use LoRA, a lower max_length or trainer.strategy=fsdp."
            severity: Any = "warning" if trainer.activation_checkpointing else "error"
            yield Finding(
                "out-of-memory", severity, "this sample alone does not fit in memory.", fix, *largest[0].place
            )
        elif size < wanted:
            message = f"{wanted} samples as large as this one do not fit in memory at once, and {size} do."
            fix = f"none: such a step is split when it comes. trainer.micro_batch_size={size} does so from the start."
            yield Finding("micro-batch-shrunk", "info", message, fix, *largest[0].place)

    def reloaded_equals_saved(self) -> Iterator[Finding]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            save_model(Path(scratch) / "model", self.engine, self.task, [], 0)
            try:
                stored = SavedModel(scratch, trust_code=True)
                again = stored.model(self.task, packed=False, compute=self.experiment.compute)
                stored.fields()
            except SennitError as error:
                message = f"the model could not be used after training: {error.findings[0].message}"
                yield Finding(
                    "reload-differs", "error", message, "make its settings JSON, and name functions as file.py:name."
                )
                return
            rows = self.rows[-1:]
            other = Engine(again.to(self.engine.compute.device), self.engine.compute)
            gap = difference(self.outputs(rows, raw=True), self.outputs(rows, other, raw=True))
        if gap > self.tolerance:
            message = f"the output changes by {gap:.1%} when the model is saved and loaded."
            yield Finding(
                "reload-differs", "error", message, "keep every tensor as a parameter or a persistent buffer."
            )


def _same(first: Item, second: Item) -> bool:
    return all(np.array_equal(first[key], second[key]) for key in first)


def crashed(name: str, error: BaseException, shapes: str) -> Finding:
    message = f'in the trial "{name}", the model or task raised {summary(error)}. The batch has {shapes}.'
    fix = "mend the code. `--debug` with trainer.check=false shows the traceback."
    return Finding("model-failed", "error", message, fix, *(raised_at(error) or NOWHERE))
