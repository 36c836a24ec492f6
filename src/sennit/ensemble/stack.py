"""Fits the members for one target, and weighs them by their predictions for rows that they did not see."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch

from sennit.ensemble.kernel import kernel_learner, kernel_weights
from sennit.ensemble.linear import linear_learner
from sennit.ensemble.problem import Learner, Predictor, Problem, TargetKind, as_scores, minimise
from sennit.ensemble.settings import MemberName
from sennit.ensemble.trees import boosting_learner, forest_learner

_GIVE_MEANS = ("kernel", "forest")
_ROWS_AT_ONCE = 2048
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Member:
    name: MemberName
    model: Predictor
    weights: list[float]
    """Of each of its views."""
    loss: float
    """Its own, on the rows that it did not see."""


@dataclass(frozen=True)
class Stack:
    kind: TargetKind
    members: list[Member]

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        parts = []
        for member in self.members:
            views = _views(member.name, self.kind, member.model(inputs))
            parts += [weight * view for weight, view in zip(member.weights, views, strict=True)]
        return torch.stack(parts).sum(0)


def _views(name: str, kind: TargetKind, output: torch.Tensor) -> list[torch.Tensor]:
    """Returns the logits or values that a member's output stands for.

    An estimated share becomes a logit in two ways: a logarithm suits the unlikely classes, and a multiple the others.
    """
    if kind == "value" or name not in _GIVE_MEANS:
        return [output]
    return [as_scores(kind, output), 4 * output - 2]


def fit_stack(
    problem: Problem, names: Sequence[MemberName], has_time: Callable[[float], bool] = lambda seconds: True
) -> tuple[Stack, torch.Tensor]:
    """Returns the stack, and its scores for each row from the members that did not see it.

    `has_time` is asked whether so many more seconds may be spent. The first member is fitted whatever it says.
    """
    weights = cache(lambda: kernel_weights(problem))
    builders: dict[MemberName, Callable[[], Learner]] = {
        "kernel": lambda: kernel_learner(weights()),
        "linear": lambda: linear_learner(problem, weights()),
        "forest": lambda: forest_learner(problem),
        "boosting": lambda: boosting_learner(problem),
    }
    learners: dict[MemberName, Learner] = {}
    views: dict[MemberName, list[torch.Tensor]] = {}
    spent = 0.0
    for name in names:
        if learners and not has_time(2 * spent):
            break
        started = time.monotonic()
        learners[name] = builders[name]()
        views[name] = _views(name, problem.kind, _out_of_fold(problem, learners[name]))
        spent = max(spent, time.monotonic() - started)
    blend, _ = _blend(problem, views)
    total = sum(map(sum, blend.values()))
    blend, scores = _blend(problem, {name: views[name] for name in views if sum(blend[name]) >= _LEAST_SHARE * total})
    members = []
    for name, member_weights in blend.items():
        loss = float(problem.loss(_blend(problem, {name: views[name]})[1]))
        members.append(Member(name, learners[name](problem), member_weights, loss))
    return Stack(problem.kind, members), scores


def _out_of_fold(problem: Problem, learn: Learner) -> torch.Tensor:
    outputs = torch.empty_like(problem.targets)
    for fold in problem.fold_numbers():
        rest, held = problem.parted(fold)
        outputs[problem.folds == fold] = torch.cat(list(map(learn(rest), held.inputs.split(_ROWS_AT_ONCE))))
    return outputs


def _blend(
    problem: Problem, views: dict[MemberName, list[torch.Tensor]]
) -> tuple[dict[MemberName, list[float]], torch.Tensor]:
    """Returns positive weights for each member's views, and their weighted sum. Few rows leave them near equal."""
    stacked = torch.stack([view for member in views.values() for view in member])
    start = torch.full([len(stacked)], len(stacked) ** -0.5)
    roots = start.clone()

    def loss() -> torch.Tensor:
        pull = (roots.square() - start.square()).square().sum() / len(problem)
        return problem.loss(torch.tensordot(roots.square(), stacked, 1)) + pull

    minimise(loss, [roots], 30)
    parts = roots.square().split([len(member) for member in views.values()])
    blend = {name: part.tolist() for name, part in zip(views, parts, strict=True)}
    return blend, torch.tensordot(roots.square(), stacked, 1)
