"""A Gaussian process, whose kernel is a linear part plus a Gaussian one, each with a weight for every block.

The weights are learned, so three numbers are not drowned by the 1,536 columns of four photos. The Gaussian part is a
product over the blocks, and so it learns how a picture and a text act together. Classes are fitted by least squares.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from sennit.ensemble.problem import Learner, Problem

MOST_ROWS = 6000
"""Time grows with the cube of the rows, so beyond this many it takes a sample."""
_ROWS_FOR_WEIGHTS, _STEPS, _WIDEST_KEPT_AS_COLUMNS = 1000, 40, 16
_LEAST_NOISE = 1e-3


class KernelWeights(NamedTuple):
    linear: torch.Tensor
    """[columns]: what each is multiplied by in the linear part."""
    gaussian: torch.Tensor
    """[columns]: the same in the Gaussian part."""
    height: torch.Tensor
    """Of the Gaussian part."""
    noise: torch.Tensor


@dataclass(frozen=True)
class KernelModel:
    rows: torch.Tensor
    """The training rows, times `column_weights`."""
    column_weights: torch.Tensor
    coefficients: torch.Tensor
    weight: torch.Tensor
    """The linear part, as [columns, outputs]."""
    bias: torch.Tensor

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        nearness = _gaussian(inputs * self.column_weights, self.rows)
        return nearness @ self.coefficients + inputs @ self.weight + self.bias


def _gaussian(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    lengths = first.square().sum(1, keepdim=True) + second.square().sum(1)
    return (first @ second.T).sub_(lengths / 2).clamp_(max=0).exp_()


def kernel_weights(problem: Problem) -> KernelWeights:
    """Finds the weights under which the targets are likeliest."""
    problem = problem.at_most(_ROWS_FOR_WEIGHTS)
    inputs, blocks = problem.inputs, problem.blocks
    targets = problem.targets - problem.targets.mean(0)
    targets = targets / targets.square().mean().sqrt().clamp(min=1e-6)
    widths = torch.tensor([block.columns.stop - block.columns.start for block in blocks])
    block_of = torch.arange(len(blocks)).repeat_interleave(widths)
    is_wide = widths > _WIDEST_KEPT_AS_COLUMNS
    parts = [inputs[:, block.columns] for block, wide in zip(blocks, is_wide, strict=True) if wide]
    grams = torch.stack([part @ part.T for part in parts]) if parts else inputs.new_zeros(0, len(inputs), len(inputs))
    narrow, narrow_blocks = inputs[:, ~is_wide[block_of]], block_of[~is_wide[block_of]]

    def gram(weights: torch.Tensor) -> torch.Tensor:
        return torch.tensordot(weights[is_wide], grams, 1) + (narrow * weights[narrow_blocks]) @ narrow.T

    start = torch.tensor([0.3 / len(blocks)] * len(blocks) + [1 / len(blocks)] * len(blocks) + [0.5, 0.3]).log()
    logs = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([logs], lr=0.25, betas=(0.7, 0.9))
    for step in range(_STEPS):
        linear, gaussian, height, noise = logs.exp().split([len(blocks), len(blocks), 1, 1])
        products = gram(gaussian)
        lengths = products.diagonal() / 2
        kernel = gram(linear) + height * (products - lengths - lengths[:, None]).exp()
        kernel = kernel + torch.eye(len(inputs)) * (noise + _LEAST_NOISE)
        with torch.no_grad():  # The gradient of the negative log-likelihood by the kernel is known in closed form.
            inverse = torch.cholesky_inverse(_cholesky(kernel))
            solved = inverse @ targets
            by_kernel = (inverse - solved @ solved.T / targets.shape[1]) / 2
        optimizer.zero_grad()
        ((kernel * by_kernel).sum() + (logs - start).square().sum() / 50).backward()
        optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / _STEPS)
        optimizer.step()
    linear, gaussian, height, noise = logs.detach().exp().split([len(blocks), len(blocks), 1, 1])
    return KernelWeights(linear[block_of].sqrt(), gaussian[block_of].sqrt(), height, noise + _LEAST_NOISE)


def _cholesky(kernel: torch.Tensor) -> torch.Tensor:
    """Rounding can leave a kernel of nearly equal rows short of positive definite, which more noise mends."""
    for added in (1e-2, 1e-1, 1.0):
        factor, failure = torch.linalg.cholesky_ex(kernel)
        if not failure:
            return factor
        kernel = kernel + added * torch.eye(len(kernel))
    return torch.linalg.cholesky(kernel)


def kernel_learner(weights: KernelWeights) -> Learner:
    def learn(problem: Problem) -> KernelModel:
        problem = problem.at_most(MOST_ROWS)
        rows, linear = problem.inputs * weights.gaussian, problem.inputs * weights.linear
        kernel = _gaussian(rows, rows).mul_(weights.height).addmm_(linear, linear.T)
        kernel.diagonal().add_(weights.noise)
        mean = problem.targets.mean(0)
        solved = torch.cholesky_solve(problem.targets - mean, _cholesky(kernel))
        return KernelModel(rows, weights.gaussian, solved * weights.height, (linear * weights.linear).T @ solved, mean)

    return learn
