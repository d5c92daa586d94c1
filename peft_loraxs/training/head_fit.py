"""Fits a classifier's last layer to frozen features, from scratch or as an update. Tensors in, tensors out.

An update has only the new rows. Each earlier class is represented by the mean of its features, weighted by its number
of rows, and the weights are regularized toward their earlier values.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoint.vector_type import ClassStatistics
from ..data.labels import MULTIPLE, SCORES, SINGLE
from ..inference.tasks.classification import compute_row_losses

# The L2 penalty, over the total variance of the features, so that it does not depend on their scale.
_PENALTY = {SINGLE: 0.02, MULTIPLE: 0.02, SCORES: 0.5}
_PENALTY_FACTORS = (1, 10, 100, 1000)
_BIAS_PENALTY = 0.01
_ROWS_PER_PENALTY = 5  # this many earlier rows constrain the weights about as much as the penalty does
_MAX_PENALTY_FACTOR = 30  # so that a corrected row still has an effect, however many rows came before
_MEAN_CONFIDENCE = 0.9  # the probability that a class mean has of its own class
_MAX_ITERATIONS = 100


class LinearHead(NamedTuple):
    weight: Tensor  # (outputs, features)
    bias: Tensor | None

    def compute_logits(self, features: Tensor) -> Tensor:
        return torch.nn.functional.linear(features, self.weight, self.bias)


def fit_head(
    features: Tensor, targets: Tensor, problem_type: str, has_bias: bool, penalty_factor: float = 1
) -> LinearHead:
    """Logistic or ridge regression. `targets` has shape (rows, outputs)."""
    zeros = features.new_zeros(targets.shape[1], features.shape[1])
    start, variance = (
        LinearHead(zeros, zeros[:, 0] if has_bias else None),
        _compute_variance(features, features.mean(0)),
    )
    weights = features.new_ones(len(features))
    return _minimize_loss(start, features, targets, weights, problem_type, variance, penalty_factor)


def choose_penalty_factor(
    fit: Callable[[float], LinearHead], features: Tensor, targets: Tensor, problem_type: str
) -> float:
    """Return the factor whose head has the lowest loss on these rows, which `fit` must not use."""

    def compute_loss(factor: float) -> float:
        return float(compute_row_losses(fit(factor).compute_logits(features), targets, problem_type).sum())

    return min(_PENALTY_FACTORS, key=compute_loss)


def update_head(
    head: LinearHead, statistics: ClassStatistics, features: Tensor, targets: Tensor, problem_type: str
) -> LinearHead:
    """A class with a count of 0 is new."""
    is_earlier = statistics["counts"] > 0
    counts, means = statistics["counts"][is_earlier].to(features), statistics["means"][is_earlier].to(features)
    logits = head.compute_logits(means)
    if problem_type == SINGLE:
        one_hot = torch.eye(len(is_earlier))[is_earlier]
        mean_targets = _MEAN_CONFIDENCE * one_hot + (1 - _MEAN_CONFIDENCE) * is_earlier / is_earlier.sum()
        if counts.sum() > _ROWS_PER_PENALTY * _MAX_PENALTY_FACTOR:  # a well-determined head keeps its own confidence
            mean_targets = logits.masked_fill(~is_earlier, -torch.inf).softmax(1)
    else:
        mean_targets = logits.sigmoid() * is_earlier if problem_type == MULTIPLE else logits
    variance = _compute_variance(features, counts @ means / counts.sum())
    factor = min(_MAX_PENALTY_FACTOR, 1 + float(counts.sum()) / _ROWS_PER_PENALTY)
    rows = (
        torch.cat([features, means]),
        torch.cat([targets, mean_targets]),
        torch.cat([torch.ones(len(features)), counts]),
    )
    return _minimize_loss(head, *rows, problem_type, variance, factor)


def compute_statistics(features: Tensor, targets: Tensor) -> ClassStatistics:
    """A single output, such as a score, has the mean of all rows."""
    members = torch.ones_like(targets) if targets.shape[1] == 1 else (targets > 0.5).to(features)
    counts = members.sum(0)
    return ClassStatistics(counts=counts.int(), means=members.T @ features / counts.clamp_min(1)[:, None])


def merge_statistics(first: ClassStatistics, second: ClassStatistics) -> ClassStatistics:
    counts = first["counts"] + second["counts"]
    sums = sum(part["counts"][:, None] * part["means"].float() for part in (first, second))
    return ClassStatistics(counts=counts, means=sums / counts.clamp_min(1)[:, None])


def estimate_statistics(head: LinearHead, counts: Tensor, features: Tensor, problem_type: str) -> ClassStatistics:
    """For a head that has none: the points nearest to the new rows' mean at which it predicts each of its classes."""
    centre, is_earlier = features.mean(0), counts > 0
    means, weight = centre.repeat(len(counts), 1), head.weight[is_earlier]
    if (class_count := len(weight)) > 1:
        logits = head.compute_logits(centre)[is_earlier]
        odds = torch.tensor(_MEAN_CONFIDENCE / (1 - _MEAN_CONFIDENCE))
        if problem_type == SINGLE:  # softmax ignores a shift of all logits
            weight, changes = weight - weight.mean(0), (odds * class_count).log() * torch.eye(class_count) - logits
            changes -= changes.mean(1, keepdim=True)
        else:
            changes = odds.log() * (2 * torch.eye(class_count) - 1) - logits
        means[is_earlier] += changes @ torch.linalg.pinv(weight, rtol=1e-3).T
    return ClassStatistics(counts=counts, means=means)


def _compute_variance(features: Tensor, centre: Tensor) -> float:
    variance, mean_square = (float(x.square().sum(1).mean()) for x in (features - centre, features))
    return variance if variance > 1e-8 * mean_square else mean_square or 1.0  # all rows may be equal


@torch.enable_grad()
def _minimize_loss(
    start: LinearHead,
    features: Tensor,
    targets: Tensor,
    weights: Tensor,
    problem_type: str,
    variance: float,
    penalty_factor: float,
) -> LinearHead:
    """Optimize the change from `start` on centred, scaled features. Without a bias, their mean takes its role."""
    centre, scale = weights @ features / weights.sum(), variance**0.5
    direction = centre / centre.square().sum().clamp_min(1e-30)
    offsets = features @ direction if start.bias is None else torch.ones(len(features))
    inputs, start_logits = (features - offsets[:, None] * centre) / scale, start.compute_logits(features)
    change, shift = (
        torch.zeros_like(start.weight, requires_grad=True),
        torch.zeros(len(start.weight), requires_grad=True),
    )
    optimizer = torch.optim.LBFGS(
        [change, shift], max_iter=_MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )
    outputs_per_loss = 1 if problem_type == SINGLE else targets.shape[1]

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        losses = compute_row_losses(start_logits + inputs @ change.T + offsets[:, None] * shift, targets, problem_type)
        penalty = _PENALTY[problem_type] * penalty_factor * change.square().sum() + _BIAS_PENALTY * shift.square().sum()
        objective = (outputs_per_loss * losses @ weights + penalty / 2) / weights.sum()
        objective.backward()
        return objective

    optimizer.step(compute_objective)
    weight = change.detach() / scale
    bias = shift.detach() - weight @ centre
    if start.bias is None:
        return LinearHead(start.weight + weight + bias[:, None] * direction, None)
    return LinearHead(start.weight + weight, start.bias + bias)
