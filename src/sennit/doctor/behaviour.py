"""Trials of the real model with real samples. They hold for any architecture, a user's own included."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from sennit.batch import Batch
from sennit.config.user_code import raised_at
from sennit.data.fields import queries
from sennit.data.fields.base import Field, Item
from sennit.data.sample import Sample
from sennit.doctor import setup
from sennit.doctor.bench import Bench
from sennit.doctor.failures import summary
from sennit.errors import NOWHERE, BadSample, Finding, SennitError, listing, plural
from sennit.experiment.saved import SavedModel, save_model
from sennit.memory import is_out_of_memory
from sennit.models.encoders import Encoder
from sennit.training.engine import Engine
from sennit.training.evaluation import metric_names
from sennit.training.nonfinite import first_bad

_MOST_TOKENS_TRIED_ON_A_CPU = 1024  # More would take minutes, to learn what the trainer finds out at no cost.


def difference(first: list[torch.Tensor], second: list[torch.Tensor]) -> float:
    """Returns the largest difference between tensors of matching shape, as a share of their size."""
    pairs = [(a.float(), b.float().to(a.device)) for a, b in zip(first, second, strict=True) if a.shape == b.shape]
    return max((float((a - b).norm() / (a.norm() + 1e-3)) for a, b in pairs), default=0.0)


@contextmanager
def leaving_no_trace(model: torch.nn.Module) -> Iterator[None]:
    """Puts back the model's modes, buffers and gradients, and the state of torch's random numbers."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    gradients = [(weight, weight.grad) for weight in model.parameters()]
    devices = sorted({weight.device.index for weight in model.parameters() if weight.is_cuda})
    try:
        with torch.random.fork_rng(devices):
            model.zero_grad()
            yield
    finally:
        for module, training in modes:
            module.training = training
        for name, buffer in model.named_buffers():  # By name, since moving a model makes new buffers.
            if name in buffers:
                buffer.data.copy_(buffers[name])
        for weight, gradient in gradients:
            weight.grad = gradient


def alone_equals_batched(bench: Bench) -> Iterator[Finding]:
    """Alone, a sample has neither padding nor neighbours."""
    *larger, smallest = bench.encoded_rows
    rows = [*larger[: max(1, bench.rows_at_once - 1)], smallest]  # Two rows without gradients cost less than one with.
    together = bench.outputs(bench.batch(rows))
    alone = []
    for parts in zip(*(bench.outputs(bench.batch([row])) for row in rows), strict=True):
        alone.append(torch.cat(parts) if len({part.shape[1:] for part in parts}) == 1 else parts[0])
    if (gap := difference(together, alone)) > bench.tolerance:
        message = (
            f"a sample's output changes by {gap:.1%} with the others in its batch, so padding or neighbours reach it."
        )
        fix = "apply the masks in attention and pooling. For a built-in model, set data.layout=padded."
        yield Finding("batch-dependent", "error", message, fix)
    modules = bench.model.train().named_modules()
    if norms := [name for name, module in modules if isinstance(module, _BatchNorm) and module.training]:
        message = (
            f"{listing(norms, 2)} normalise over the micro-batch, so its size and the number of ranks "
            "change the result."
        )
        yield Finding("batch-norm", "warning", message, "use GroupNorm or LayerNorm, or keep those two fixed.")


def each_field_matters(bench: Bench) -> Iterator[Finding]:
    if len(bench.model.inputs) < 2:
        return
    rows = bench.encoded_rows
    before = [output for batch in bench.micro_batches(rows) for output in bench.outputs(batch)]
    for name in bench.model.inputs if before else ():
        values = [items[name] for _, items in rows]
        if all(_is_same(value, values[0]) for value in values):
            continue
        swapped = [(sample, items | {name: values[at - 1]}) for at, (sample, items) in enumerate(rows)]
        after = [output for batch in bench.micro_batches(swapped) for output in bench.outputs(batch)]
        if all(map(torch.equal, before, after)):
            message = f'the output stays the same when the samples swap their "{name}".'
            yield Finding("field-ignored", "warning", message, "use the field in the model's forward, or remove it.")


def _is_same(first: Item, second: Item) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)


def _step(bench: Bench, batches: list[Batch], engine: Engine | None = None) -> tuple[float, dict[str, torch.Tensor]]:
    """Returns the loss, and two numbers for each gradient, since a copy might not fit."""
    bench.model.zero_grad()
    loss = float(bench.task.total(bench.task.step((engine or bench.engine).step(batches))))
    found = ((name, weight.grad) for name, weight in bench.model.named_parameters() if weight.grad is not None)
    return loss, {name: torch.stack([gradient.norm(), gradient.flatten()[::7].norm()]) for name, gradient in found}


def gradients(bench: Bench) -> Iterator[Finding]:
    rows = bench.encoded_rows
    loss, whole = _step(bench, bench.micro_batches(rows))
    if not (math.isfinite(loss) and all(norms.isfinite().all() for norms in whole.values())):
        yield _nonfinite(bench)
        return
    usual = bench.task.untrained_loss()
    if usual and loss > 4 * usual + 1:
        message = f"the first loss is {loss:.1f}, where guessing would give {usual:.1f}."
        fix = "normalise large inputs, and check that labels and tokenizer are those of the model."
        yield Finding("loss-high", "warning", message, fix)
    yield from _unreached(bench, whole)
    if bench.rows_at_once > 1:
        _, parted = _step(bench, [bench.batch([row]) for row in rows[:2]] + bench.micro_batches(rows[2:]))
        names = [name for name in whole if name in parted]
        first, second = ([torch.stack([norms[name] for name in names])] for norms in (whole, parted))
        if (gap := difference(first, second)) > 5 * bench.tolerance:
            message = f"the gradient changes by {gap:.1%} when a step is cut into micro-batches."
            fix = "return sums from the task's `losses`, not means, and let no [rows, 1] broadcast against [rows]."
            yield Finding("accumulation-differs", "error", message, fix)


def _nonfinite(bench: Bench) -> Finding:
    place, where = bench.encoded_rows[0][0].place, "the backward pass"
    for row in bench.encoded_rows:
        if culprit := first_bad(bench.engine, bench.task, bench.batch([row])):
            place, where = row[0].place, culprit
            break
    message = f"the loss or its gradient is not finite before any training, first in {where}."
    return Finding("loss-nonfinite", "error", message, "mend that input or module.", *place)


def _unreached(bench: Bench, norms: dict[str, torch.Tensor]) -> Iterator[Finding]:
    rows = bench.encoded_rows
    pictures = (queries.pictures(sample.fields[name], sample, items[name]) for sample, items in rows for name in items)
    if bench.model.is_multimodal and not any(pictures):
        return
    idle = [name for name, weight in bench.model.named_parameters() if weight.requires_grad and name not in norms]
    moved = {name for name, values in norms.items() if values.any()}
    for prefix, module in bench.model.named_modules():
        if isinstance(module, Encoder) and moved:
            inside = [name for name in norms if name.startswith(f"{prefix}.")]
            if moved.isdisjoint(inside):
                idle += inside
    if bench.experiment.shared:  # Other sets may use the rest.
        own = ("heads.", *(f"backbone.encoders.{name}." for name in bench.model.inputs))
        idle = [name for name in idle if name.startswith(own)]
    if idle:
        count = plural(len(idle), "trainable weight")
        message = f"{count} get no gradient, and will stay as they are: {listing(idle, 3)}."
        fix = "use them in forward without `detach` or `no_grad`, or freeze them."
        yield Finding("no-gradient", "warning", message, fix)


def largest_batch(bench: Bench) -> Iterator[Finding]:
    """Trains on a micro-batch of copies of the largest row, which is halved until it fits."""
    largest, wanted = bench.encoded_rows[0], bench.micro_batch_size
    engine = Engine(bench.model.train(), bench.experiment.compute)
    if engine.compute.device.type == "cpu":
        wanted = min(wanted, max(1, _MOST_TOKENS_TRIED_ON_A_CPU // bench.largest_row_tokens))
    size = wanted
    while size:
        try:
            with bench.without_shared_prefixes():
                _step(bench, [bench.batch([largest] * size)], engine)
            break
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        bench.model.zero_grad()
        engine.compute.release_memory()
        size //= 2
    if not size:
        fix = "use LoRA, a lower max_length or trainer.strategy=fsdp."
        if not bench.experiment.settings.trainer.activation_checkpointing:
            fix = f"set trainer.activation_checkpointing=true, or {fix}"
        yield Finding("out-of-memory", "error", "this sample alone does not fit in memory.", fix, *largest[0].place)
    elif size < wanted:
        message = f"{wanted} samples as large as this one do not fit in memory at once, and {size} do."
        fix = f"none: such a step is split when it comes. trainer.micro_batch_size={size} does so from the start."
        yield Finding("micro-batch-shrunk", "info", message, fix, *largest[0].place)


def reloaded_equals_saved(bench: Bench) -> Iterator[Finding]:
    batch, compute = bench.batch(bench.rows[-1:], raw=True), bench.engine.compute
    before, sample = bench.outputs(batch), bench.rows[-1][0]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, bench.vacated():
        model, task = bench.experiment.shared or (bench.model, bench.task)
        save_model(Path(scratch) / "model", Engine(model, compute), task, [], 0)
        try:
            stored = SavedModel(scratch, trust_code=True)
            stored = stored.of_set(bench.experiment.config.set_name) if stored.sets else stored
            stored.restores_fitted = False
            reloaded = stored.model(bench.task, packed=False, compute=bench.experiment.compute)
            reloaded_fields = stored.fields()  # They read their files when they are first used.
            reloaded_items = {name: _loaded(field, sample) for name, field in reloaded_fields.items()}
        except SennitError as error:
            message = f"the model could not be used after training: {error.findings[0].message}"
            fix = "make its settings JSON, and name functions as file.py:name."
            yield Finding("reload-differs", "error", message, fix)
            return
        try:
            after = bench.outputs(batch, Engine(reloaded.to(compute.device), compute))
        finally:
            reloaded.cpu()  # Its hooks refer to it, so letting go of it would not free its memory yet.
        # A field may open its files only when it first loads a row, so the folder must still be there.
        reloaded_items = {name: _loaded(field, sample) for name, field in reloaded_fields.items()}
    if (gap := difference(before, after)) > bench.tolerance:
        message = f"the output changes by {gap:.1%} when the model is saved and loaded."
        yield Finding("reload-differs", "error", message, "keep every tensor as a parameter or a persistent buffer.")
    for name, field in bench.task.fields.items():
        first, again, reloaded_item = _loaded(field, sample), _loaded(field, sample), reloaded_items[name]
        if first and again and _is_same(first, again) and not (reloaded_item and _is_same(first, reloaded_item)):
            message = f'the field "{name}" reads this row otherwise once it is saved and loaded.'
            fix = "have `fit` keep what it learns in self.settings, which is saved with the model."
            yield Finding("reload-differs", "warning", message, fix, *sample.place)


def _loaded(field: Field, sample: Sample) -> Item | None:
    try:
        (item,) = field.load_many([sample])
    except (AttributeError, TypeError):  # What `fit` would have set is missing.
        return None
    return None if isinstance(item, BadSample) else item


def evaluation(bench: Bench) -> Iterator[Finding]:
    """Evaluates the rows, and checks that trainer.monitor is among what is measured."""
    names = metric_names(bench.engine, bench.task, bench.micro_batches(bench.encoded_rows))
    yield from setup.monitor(bench.experiment, names)


def crashed(name: str, error: BaseException, shapes: str) -> Finding:
    message = f'in the trial "{name}", the model or task raised {summary(error)}. The batch has {shapes}.'
    place, traceback = raised_at(error), "`--debug` with trainer.check=false shows the traceback."
    fix = f"mend the code. {traceback}" if place else f"check that the model takes these fields. {traceback}"
    return Finding("model-failed", "error", message, fix, *(place or NOWHERE))
