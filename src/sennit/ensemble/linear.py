"""Logistic or Huber regression, with a ridge penalty that held-out rows choose."""

import math
from dataclasses import dataclass

import torch

from sennit.ensemble.kernel import KernelWeights
from sennit.ensemble.problem import Learner, Problem, minimise

_PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_STEPS, _MOST_COMPONENTS, _ROWS_TO_CHOOSE_BY = 40, 512, 500


@dataclass(frozen=True)
class LinearModel:
    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs @ self.weight + self.bias


def linear_learner(problem: Problem, weights: KernelWeights) -> Learner:
    """Blocks are penalised as the kernel weighs them.

    It works on principal components, each scaled by its curvature, where L-BFGS needs a tenth of the steps.
    """
    relevance = (weights.linear.square() + weights.height * weights.gaussian.square()).sqrt()
    scaled = problem.at_most(10_000).inputs * relevance
    length = scaled.square().sum(1).mean().sqrt().clamp(min=1e-6)
    variances, components = _principal_components(scaled / length)
    projection = components * (relevance / length)[:, None]
    curvature = 1.0 if problem.kind == "value" else 0.1 / problem.targets.shape[1]

    def fit(rows: Problem, penalty: float, start: LinearModel | None = None) -> LinearModel:
        steps = (curvature * variances + penalty / len(rows)).rsqrt()
        inputs, bias_step = rows.inputs @ (projection * steps), curvature**-0.5
        weight = start.weight / steps[:, None] if start else torch.zeros(len(steps), rows.targets.shape[1])
        bias = (start.bias if start else rows.as_scores(rows.targets.mean(0, keepdim=True))) / bias_step

        def loss() -> torch.Tensor:
            size = (weight * steps[:, None]).square().sum() + 0.01 * (bias * bias_step).square().sum()
            return rows.loss(inputs @ weight + bias * bias_step) + size * penalty / (2 * len(rows))

        minimise(loss, [weight, bias], _STEPS // 3 if start else _STEPS)
        return LinearModel(weight * steps[:, None], bias * bias_step)

    folds = problem.fold_numbers()
    parts = [problem.parted(fold) for fold in folds[: math.ceil(_ROWS_TO_CHOOSE_BY * len(folds) / len(problem))]]
    losses: dict[float, float] = {}
    models: list[LinearModel | None] = [None] * len(parts)
    for penalty in _PENALTIES:
        losses[penalty] = 0.0
        for at, (rest, held) in enumerate(parts):
            model = models[at] = fit(rest, penalty, models[at])
            losses[penalty] += float(held.loss(model(held.inputs @ projection)))
        if losses[penalty] > 1.02 * min(losses.values()):
            break
    best = min(losses, key=losses.__getitem__)

    def learn(rows: Problem) -> LinearModel:
        model = fit(rows, best)
        return LinearModel(projection @ model.weight, model.bias)

    return learn


def _principal_components(inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the variances, and the directions as columns."""
    if inputs.shape[1] <= 2 * _MOST_COMPONENTS:
        variances, components = torch.linalg.eigh((inputs.T @ inputs).double() / len(inputs))
        return variances.float().clamp(min=0), components.float()
    _, lengths, components = torch.svd_lowrank(inputs, min(2 * _MOST_COMPONENTS, len(inputs)), niter=1)
    return lengths.square() / len(inputs), components
