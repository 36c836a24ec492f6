"""Runs the trials of behaviour.py on a model, and says how each came out."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from sennit.doctor import behaviour
from sennit.doctor.bench import Bench, Rows
from sennit.doctor.failures import FAILURES
from sennit.errors import Finding, SennitError
from sennit.experiment.assembly import Experiment
from sennit.memory import is_out_of_memory

Trial = Callable[[Bench], Iterable[Finding]]

_MOST_BYTES_RELOADED = 2_000_000_000
_TRAINING_TRIALS = (behaviour.gradients, behaviour.largest_batch)
_TRIALS: dict[str, Trial] = {
    "alone == batched": behaviour.alone_equals_batched,
    "output depends on each field": behaviour.each_field_matters,
    "loss, gradients, accumulated == whole": behaviour.gradients,
    "largest batch fits": behaviour.largest_batch,
    "reloaded == saved": behaviour.reloaded_equals_saved,
    "an evaluation": behaviour.evaluation,
}


class Result(NamedTuple):
    name: str
    outcome: str
    """It begins with passed, failed or skipped."""
    findings: tuple[Finding, ...] = ()
    error: BaseException | None = None
    """What the model or task raised."""
    shapes: str = ""
    """Of a batch, to go with the error."""


def run_trials(experiment: Experiment, split: str, rows: Rows, full: bool) -> Iterator[Result]:
    """Yields each trial's result. The model keeps its weights, buffers and modes."""
    model, compute = experiment.model, experiment.compute
    will_be_sharded = experiment.settings.trainer.strategy == "fsdp" and compute.device.type != "cpu"
    try:
        if not _move_to_device(experiment):
            if not will_be_sharded:
                fix = "choose a smaller model, or set trainer.strategy=fsdp with more processes."
                raise SennitError("out-of-memory", f"the model's weights do not fit on {compute.device}.", fix)
            yield Result("all", "skipped: the whole model does not fit on one device")
            return
        with behaviour.leaving_no_trace(model):
            bench = Bench(experiment, split, rows)
            is_large = sum(weight.nbytes for weight in model.parameters()) > _MOST_BYTES_RELOADED
            for name, trial in _TRIALS.items():
                is_too_slow = trial is behaviour.reloaded_equals_saved and is_large and not full
                if is_too_slow or (trial in _TRAINING_TRIALS and split != "train"):
                    yield Result(name, "skipped")
                elif trial is behaviour.largest_batch and will_be_sharded:
                    yield Result(name, "skipped: a sharded model leaves more room")
                else:
                    yield _result(name, trial, bench)
    finally:
        if will_be_sharded:  # Sharding starts from the host, and needs the device's memory.
            model.cpu()
            compute.release_memory()


def _move_to_device(experiment: Experiment) -> bool:
    try:
        experiment.model.to(experiment.compute.device)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def _result(name: str, trial: Trial, bench: Bench) -> Result:
    """Tries again with fewer rows while memory runs out. Whether training fits is for the largest batch to say."""
    result = partial(Result, name)
    while True:
        findings = []
        bench.model.eval()  # A trial that raised may have left it training.
        bench.model.zero_grad()
        try:
            for finding in trial(bench):
                findings.append(finding)
            break
        except FAILURES as error:
            if not is_out_of_memory(error):
                return result("failed", tuple(findings), error, bench.shapes())
        if not bench.shrink():
            return result("skipped: it does not fit in memory")
    if any(finding.severity != "info" for finding in findings):
        return result("failed", tuple(findings))
    is_partial = trial is behaviour.gradients and bench.rows_at_once == 1
    return result("passed, without accumulation: a pass holds one sample" if is_partial else "passed", tuple(findings))
