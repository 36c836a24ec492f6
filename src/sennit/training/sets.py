"""The training loop over several data sets.

A step's loss is the sum over its sets of weight * (the set's share of the step's samples) * the set's own loss. Each
set runs its task's ordinary step on its own micro-batches. The ranks go through the same sets in the same order, with
fillers where one has no row of a set, so they always use the same heads and none waits for another.
"""

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace

import torch

from sennit.config.sets import in_set
from sennit.data.loading.prefetcher import Prefetcher, Step
from sennit.data.loading.sets import MixedStep, mixed_steps
from sennit.errors import ConfigError, SennitError
from sennit.models.shared import SharedNetwork
from sennit.tasks import Task, TrainStep
from sennit.tasks.sets import SCORE, Tasks, is_score
from sennit.training import nonfinite
from sennit.training.engine import Engine
from sennit.training.evaluation import Evaluation, evaluate, require_fitting_metrics, with_fillers
from sennit.training.trainer import Trainer


def select(engine: Engine, set_name: str) -> None:
    assert isinstance(engine.model, SharedNetwork)
    engine.model.select(set_name)


def backward(
    engine: Engine, tasks: Tasks, prefetchers: Mapping[str, Prefetcher], step: MixedStep
) -> dict[str, torch.Tensor]:
    """Runs each set's part of a step, and returns this rank's share of each loss term as `set/term`."""
    shares: dict[str, torch.Tensor] = {}
    for name, part in step.parts.items():
        select(engine, name)
        whole = engine.step(*with_fillers(part, prefetchers[name]))
        scaled = _as_part(whole, tasks.weights[name] * part.size / step.size, name == list(step.parts)[-1])
        shares |= {f"{name}/{term}": value for term, value in tasks.tasks[name].step(scaled).items()}
    return shares


def _as_part(step: TrainStep, factor: float, is_last: bool) -> TrainStep:
    """Scales a set's gradients, and holds back their exchange while other sets follow."""
    return replace(
        step,
        backward=lambda loss: step.backward(loss * factor),
        accumulating=lambda more_follow: step.accumulating(more_follow or not is_last),
    )


def _parts(step: Step) -> dict[str, Step]:
    assert isinstance(step, MixedStep)
    return step.parts


class SetsTrainer(Trainer):
    """Its prefetchers and ledgers have the keys `set/split`."""

    task: Tasks

    @property
    def _training_prefetchers(self) -> dict[str, Prefetcher]:
        return {name: self.prefetchers[f"{name}/train"] for name in self.task.tasks}

    def _scored(self) -> Iterator[tuple[Task, Prefetcher]]:
        for name, task in self.task.tasks.items():
            if prefetcher := self.prefetchers.get(f"{name}/val", self.prefetchers.get(f"{name}/test")):
                select(self.engine, name)
                yield task, prefetcher

    def _try_added_metrics(self) -> None:
        super()._try_added_metrics()
        for key in self._keys("val") if self.settings.monitor == SCORE else ():
            name = key.partition("/")[0]
            select(self.engine, name)
            task = self.task.tasks[name]
            measured = require_fitting_metrics(self.engine, task, self.prefetchers[key], self.micro_batch_size)
            if task.monitor in measured and not is_score(measured[task.monitor].metric):
                message = f'trainer.monitor is "score", and {name}/{task.monitor} does not rise from 0 to 1.'
                raise ConfigError("config-value", message, "monitor `loss`, or one set's metric as SET/METRIC.")

    def _loaded_steps(self) -> Generator[Step]:
        return mixed_steps(self._training_prefetchers, self.state.position, self.micro_batch_size)

    def _largest_micro_batch(self, step: Step) -> int:
        return max(map(super()._largest_micro_batch, _parts(step).values()))

    def _backward(self, step: Step) -> dict[str, torch.Tensor]:
        assert isinstance(step, MixedStep)
        return backward(self.engine, self.task, self._training_prefetchers, step)

    def _losses(self, step: Step, terms: Mapping[str, float]) -> dict[str, float]:
        losses = {"loss": 0.0}
        for name, part in _parts(step).items():
            of_set = {key.partition("/")[2]: value for key, value in terms.items() if key.startswith(f"{name}/")}
            losses[f"{name}/loss"] = self.task.tasks[name].total(of_set)
            losses["loss"] += self.task.weights[name] * part.size / step.size * losses[f"{name}/loss"]
            if len(of_set) > 1:
                losses |= {f"{name}/{term}_loss": value for term, value in of_set.items()}
        return losses

    def _not_finite(self, step: Step, losses: Mapping[str, float]) -> SennitError:
        parts = _parts(step)
        name = next((name for name in parts if not math.isfinite(losses[f"{name}/loss"])), None)
        if name is None:  # Only the gradient is not finite, and any of the step's rows may be why.
            return nonfinite.explain(self.engine, None, None, step.batches, self.state.step + 1, losses["loss"])
        select(self.engine, name)
        task, prefetcher = self.task.tasks[name], self.prefetchers[f"{name}/train"]
        return nonfinite.explain(self.engine, task, prefetcher, parts[name].batches, self.state.step + 1, math.nan)

    def _account_for(self, step: Step, key: str = "train") -> None:
        for name, part in _parts(step).items():
            with in_set(name):
                super()._account_for(part, f"{name}/{key}")

    def evaluate(self, split: str) -> Evaluation:
        results = {}
        try:
            for key in self._keys(split):
                name, prefetcher = key.partition("/")[0], self.prefetchers[key]
                select(self.engine, name)
                with in_set(name):
                    task = self.task.tasks[name]
                    results[name] = evaluate(self.engine, task, prefetcher, self.ledgers[key], self.micro_batch_size)
        finally:
            if self.ranks.is_first:
                self.folder.save_ledgers(self.ledgers)
        return Evaluation.of_sets(self.task, results)
