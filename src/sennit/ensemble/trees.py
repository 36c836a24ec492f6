"""A forest and boosted trees. scikit-learn grows them, and they are kept and run as tensors.

Trees see each number, the indicators of the frequent categories, and the first principal components of each embedding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from sennit.ensemble.problem import Learner, Problem, as_means

_COMPONENTS, _INDICATORS = 12, 64
_TREES, _MOST_LEAF_VALUES = 200, 4_000_000
_MOST_ROUNDS, _PATIENCE, _RATE, _LEAVES = 600, 25, 0.08, 16
_BAND = 1e-4
"""A thousand times the rounding of a standardised feature, and a thousandth of its spread."""


@dataclass(frozen=True)
class TreeModel:
    """Adds up a leaf of each tree. The nodes of all trees are numbered through, and a leaf is its own child."""

    projection: torch.Tensor
    """[columns, features]"""
    roots: torch.Tensor
    features: torch.Tensor
    thresholds: torch.Tensor
    children: torch.Tensor
    """[nodes, 2]"""
    leaves: torch.Tensor
    """[nodes]: a leaf's row of `values`."""
    values: torch.Tensor
    bias: torch.Tensor
    levels: torch.Tensor
    """As long as the deepest tree is deep."""
    band: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    """A feature this near to a threshold takes some of both sides.

    Another batch or runtime rounds an embedding otherwise, and would now and then send a row to another leaf.
    """

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        features, trees = inputs @ self.projection, len(self.roots)
        # Each tree is walked twice. Within the band, the first walk goes left and the second right.
        nodes = self.roots.repeat(2).expand(inputs.shape[0], -1)
        limits = torch.stack([self.band, -self.band]).repeat_interleave(trees)
        nearest = torch.full_like(nodes, torch.inf, dtype=features.dtype)
        children = self.children.flatten()
        for _ in range(len(self.levels)):
            margins = features.gather(1, _taken(self.features, nodes)) - _taken(self.thresholds, nodes)
            nearest = torch.where(margins.abs() < self.band, margins, nearest)
            nodes = _taken(children, 2 * nodes + (margins > limits))
        right = (0.5 + nearest[:, :trees] / (2 * self.band)).clamp(0, 1)
        leaves, shares = _taken(self.leaves, nodes), torch.cat([1 - right, right], 1)
        if torch.compiler.is_exporting():  # In ONNX, embedding_bag becomes a loop over the rows.
            return (shares[:, None] @ F.embedding(leaves, self.values))[:, 0] + self.bias
        return F.embedding_bag(leaves, self.values, mode="sum", per_sample_weights=shares) + self.bias

    @classmethod
    def of(
        cls, projection: torch.Tensor, trees: Sequence[Any], values: Sequence[np.ndarray], bias: torch.Tensor
    ) -> "TreeModel":
        """`trees` are scikit-learn's `tree_`, and `values` has [nodes, outputs] for each."""
        roots = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
        is_leaf = np.concatenate([tree.children_left < 0 for tree in trees])
        children = np.concatenate(
            [np.stack([t.children_left, t.children_right], 1) + root for t, root in zip(trees, roots, strict=True)]
        )
        children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
        return cls(
            projection,
            torch.from_numpy(roots),
            torch.from_numpy(np.concatenate([tree.feature for tree in trees]).clip(min=0)),
            torch.from_numpy(np.concatenate([tree.threshold for tree in trees])).float(),
            torch.from_numpy(children),
            torch.from_numpy((is_leaf.cumsum() - 1).clip(min=0)),
            torch.from_numpy(np.concatenate(values)[is_leaf]).float(),
            bias,
            torch.arange(max(tree.max_depth for tree in trees)),
            torch.tensor(_BAND),
        )


def _taken(table: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """Is `table[numbers]`, which an export would turn into a dozen nodes at every level of the trees."""
    return F.embedding(numbers, table[:, None]).squeeze(2)


def tree_projection(problem: Problem) -> torch.Tensor:
    parts = []
    for block in problem.blocks:
        inputs = problem.at_most(5000).inputs[:, block.columns]
        if block.kind == "embedding":
            parts.append(torch.svd_lowrank(inputs, min(2 * _COMPONENTS, *inputs.shape))[2][:, :_COMPONENTS])
        else:
            variances = inputs.var(0)
            kept = variances.argsort(descending=True, stable=True)[: min(_INDICATORS, int((variances > 0).sum()))]
            parts.append(torch.eye(inputs.shape[1])[:, kept])
    projection = torch.block_diag(*parts)
    return projection if projection.shape[1] else torch.zeros(len(projection), 1)


def forest_learner(problem: Problem) -> Learner:
    """Its models give means: the shares of the classes, or values."""
    from sklearn.ensemble import ExtraTreesRegressor

    projection, outputs = tree_projection(problem), problem.targets.shape[1]
    most_leaves = max(32, min(2000, _MOST_LEAF_VALUES // (_TREES * outputs)))

    def learn(rows: Problem) -> TreeModel:
        forest = ExtraTreesRegressor(
            _TREES,
            max_features=0.3,
            min_samples_leaf=2,
            max_leaf_nodes=most_leaves,
            n_jobs=torch.get_num_threads(),
            random_state=0,
        )
        forest.fit((rows.inputs @ projection).numpy(), rows.targets.squeeze(1).numpy())
        trees = [estimator.tree_ for estimator in forest.estimators_]
        return TreeModel.of(projection, trees, [tree.value[..., 0] / _TREES for tree in trees], torch.zeros(outputs))

    return learn


def boosting_learner(problem: Problem) -> Learner:
    """The first fold chooses the number of trees. Each tree has a value for every output, so classes share splits."""
    projection = tree_projection(problem)
    rest, held = problem.parted(problem.fold_numbers()[0])
    features, scores, losses = (held.inputs @ projection).numpy(), _first_scores(rest), list[float]()
    for tree, values in islice(_boosted(rest, projection), _MOST_ROUNDS):
        scores = scores + torch.from_numpy(values[tree.apply(features)])
        losses.append(float(held.loss(scores)))
        if len(losses) - np.argmin(losses) > _PATIENCE:
            break
    rounds = max(_PATIENCE, round(1.1 * int(np.argmin(losses))))

    def learn(rows: Problem) -> TreeModel:
        trees, values = zip(*islice(_boosted(rows, projection), rounds), strict=True)
        return TreeModel.of(projection, trees, values, _first_scores(rows))

    return learn


def _first_scores(problem: Problem) -> torch.Tensor:
    return problem.as_scores(problem.targets.mean(0, keepdim=True))


def _boosted(problem: Problem, projection: torch.Tensor) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields trees without end, each with a Newton step as the value of every leaf."""
    from sklearn.tree import DecisionTreeRegressor

    features, generator = (problem.inputs @ projection).numpy(), np.random.RandomState(0)
    scores = _first_scores(problem).repeat(len(problem), 1)
    while True:
        means = as_means(problem.kind, scores)
        residuals = (problem.targets - means).clamp(-1, 1)
        curvatures = torch.ones_like(means) if problem.kind == "value" else means * (1 - means)
        drawn = generator.permutation(len(problem))[: min(10_000, round(0.7 * len(problem)))]
        grower = DecisionTreeRegressor(
            max_leaf_nodes=_LEAVES, min_samples_leaf=5, max_features=0.4, random_state=generator
        )
        tree = grower.fit(features[drawn], residuals[drawn].numpy()).tree_
        leaves = torch.from_numpy(tree.apply(features))
        empty = torch.zeros(tree.node_count, scores.shape[1])
        values = _RATE * empty.index_add(0, leaves, residuals) / (empty.index_add(0, leaves, curvatures) + 1)
        scores += values[leaves]
        yield tree, values.numpy()
