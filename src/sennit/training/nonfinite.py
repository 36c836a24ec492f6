"""Finds where a NaN or an infinity came from, by running the step's samples one at a time."""

from collections.abc import Callable, Iterator

import torch

from sennit.batch import Batch
from sennit.data.loading.prefetcher import Prefetcher
from sennit.errors import Finding, SennitError
from sennit.ranks import ALONE
from sennit.tasks import Task
from sennit.training.engine import Engine, local

_MOST_NAMED = 5


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and value.dtype != torch.bool:  # Rounding alone can turn a hit into a miss.
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(inner)


def explain(
    engine: Engine, task: Task | None, prefetcher: Prefetcher | None, batches: list[Batch], step: int, loss: float
) -> SennitError:
    """Returns the error that names the samples and the layer. Without a task none is tried. All ranks must call it."""
    gradients = ((name, weight.grad) for name, weight in engine.model.named_parameters() if weight.grad is not None)
    in_backward = [name for name, gradient in gradients if not local(gradient).isfinite().all()][-1:]
    samples = [sample for batch in batches for sample in batch.samples]
    # Under FSDP one rank cannot run the model alone, so all of its samples stay suspects.
    found = (
        []
        if engine.is_sharded or task is None or prefetcher is None
        else [(s.place, m) for s in samples if (m := first_bad(engine, task, prefetcher.batch([s])))]
    )
    parts = engine.ranks.gather((found, [sample.place for sample in samples], in_backward), patient=True)
    culprits = [culprit for part in parts for culprit in part[0]]
    places = [place for place, _ in culprits] or [place for part in parts for place in part[1]]
    where = (
        culprits[0][1]
        if culprits
        else next((f"the gradient of {name}" for part in parts for name in part[2]), "the loss")
    )
    what = "gradient" if abs(loss) < float("inf") else "loss"
    named = ", ".join(map(str, places[:_MOST_NAMED])) + (
        f" and {len(places) - _MOST_NAMED} more" if len(places) > _MOST_NAMED else ""
    )
    message = (
        f"the {what} of step {step} is not finite, first in {where}. The update was not made, so the weights are good. "
        f"{'It happens for' if culprits else 'The step holds'} {named}."
    )
    is_general = len(places) == sum(len(part[1]) for part in parts)
    fix = "lower optimizer.lr, or lengthen schedule.warmup." if is_general else "mend or remove these rows."
    fix += " fp16 overflows easily: try trainer.precision=bf16 or fp32." if engine.compute.precision == "fp16" else ""
    return SennitError.of(
        [Finding("loss-nonfinite", "error", message, fix, *(places[0] if culprits else (None, None)))]
    )


def first_bad(engine: Engine, task: Task, batch: Batch | None) -> str | None:
    if batch is None:
        return None
    bad = [f'the input "{key}"' for key, value in batch.items() if not value.isfinite().all()]

    def watch(name: str) -> Callable[..., None]:
        def look(module: torch.nn.Module, args: object, output: object) -> None:
            if not bad and not all(tensor.isfinite().all() for tensor in tensors_in(output)):
                bad.append(f"the output of {name or 'the model'} ({type(module).__name__})")

        return look

    hooks = [module.register_forward_hook(watch(name)) for name, module in engine.model.named_modules()]
    alone = Engine(engine.model, engine.compute, ALONE)
    try:
        with torch.no_grad():
            losses = task.losses(alone(batch), batch)
    finally:
        for hook in hooks:
            hook.remove()
    if not all(term.isfinite().all() for term in losses.values()):
        bad.append("the loss")
    return bad[0] if bad else None
