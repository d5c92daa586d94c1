"""Fits a classifier's last layer to frozen features, from scratch or as an update. Tensors in, tensors out.

An update has only the new rows. Each earlier class is represented by the mean of its features, weighted by its number
of rows, and the weights are regularized toward their earlier values.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoint.vectors import AdapterVector, ClassStatistics, Head, replace_classes
from ..data.labels import MULTIPLE, RELEVANCE, SCORES, SINGLE, Labels
from ..data.rows import Row
from ..tasks.classification import compute_row_losses
from .linear_solver import solve_linear_model
from .options import TrainOptions
from .update import Origin

# The L2 penalty, over the total variance of the features, so that it does not depend on their scale.
_PENALTY = {SINGLE: 0.02, MULTIPLE: 0.02, SCORES: 0.5}
_PENALTY_FACTORS = (1, 10, 100, 1000)
_BIAS_PENALTY = 0.01
_ROWS_PER_PENALTY = 5  # this many earlier rows constrain the weights about as much as the penalty does
_MAX_PENALTY_FACTOR = 30  # so that a corrected row still has an effect, however many rows came before
_MEAN_CONFIDENCE = 0.9  # the probability that a class mean has of its own class
# How many rows of each class a starting head counts as, where that is unknown or they are not the user's own.
_PRIOR_COUNTS = {"new": 100, "update": 10, "pooled": 5}


class LinearHead(NamedTuple):
    weight: Tensor  # (outputs, features), or (folds, outputs, features) for the heads of a cross-validation
    bias: Tensor | None

    def compute_logits(self, features: Tensor) -> Tensor:
        return features @ self.weight.mT + (0 if self.bias is None else self.bias[..., None, :])

    def scale_logits(self, factor: float) -> LinearHead:
        return LinearHead(factor * self.weight, None if self.bias is None else factor * self.bias)

    def shift_logits(self, offsets: Tensor, centre: Tensor) -> LinearHead:
        """Without a bias, the features' mean `centre` takes its role."""
        if self.bias is not None:
            return LinearHead(self.weight, self.bias + offsets)
        return LinearHead(self.weight + offsets[..., None] * centre / centre.square().sum().clamp_min(1e-30), None)


def fit_head(
    features: Tensor, targets: Tensor, weights: Tensor, problem_type: str, has_bias: bool, penalty_factor: float = 1
) -> LinearHead:
    """Logistic or ridge regression. `targets` has shape (rows, outputs), and `weights` (rows,) or (folds, rows)."""
    zeros = features.new_zeros(targets.shape[1], features.shape[1])
    start = LinearHead(zeros, zeros[:, 0] if has_bias else None)
    variance = _compute_variance(features, features.mean(0))
    return _minimize_loss(start, features, targets, weights, problem_type, variance, penalty_factor)


def choose_penalty_factor(
    fit: Callable[[float], LinearHead], features: Tensor, targets: Tensor, problem_type: str
) -> float:
    """Return the factor whose head has the lowest loss on these rows, which `fit` must not use."""

    def compute_loss(factor: float) -> float:
        return float(compute_row_losses(fit(factor).compute_logits(features), targets, problem_type).sum())

    best_factor = _PENALTY_FACTORS[0]
    best_loss = compute_loss(best_factor)
    for factor in _PENALTY_FACTORS[1:]:
        if (loss := compute_loss(factor)) >= best_loss:  # it only rises from here on
            break
        best_factor = factor
        best_loss = loss
    return best_factor


def update_head(
    head: LinearHead, statistics: ClassStatistics, features: Tensor, targets: Tensor, weights: Tensor, problem_type: str
) -> LinearHead:
    """A class with a count of 0 is new."""
    is_earlier = statistics["counts"] > 0
    counts = statistics["counts"][is_earlier].to(features)
    means = statistics["means"][is_earlier].to(features)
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
        torch.cat([weights, counts.expand(*weights.shape[:-1], -1)], dim=-1),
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
    centre = features.mean(0)
    is_earlier = counts > 0
    means = centre.repeat(len(counts), 1)
    weight = head.weight[is_earlier]
    if (class_count := len(weight)) > 1:
        logits = head.compute_logits(centre[None])[0, is_earlier]
        odds = torch.tensor(_MEAN_CONFIDENCE / (1 - _MEAN_CONFIDENCE))
        if problem_type == SINGLE:  # softmax ignores a shift of all logits
            weight = weight - weight.mean(0)
            changes = (odds * class_count).log() * torch.eye(class_count) - logits
            changes -= changes.mean(1, keepdim=True)
        else:
            changes = odds.log() * (2 * torch.eye(class_count) - 1) - logits
        means[is_earlier] += changes @ torch.linalg.pinv(weight, rtol=1e-3).T
    return ClassStatistics(counts=counts, means=means)


def _compute_variance(features: Tensor, centre: Tensor) -> float:
    variance, mean_square = (float(x.square().sum(1).mean()) for x in (features - centre, features))
    return variance if variance > 1e-8 * mean_square else mean_square or 1.0  # all rows may be equal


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
    centre = (weights @ features).view(-1, features.shape[1]).sum(0) / weights.sum()
    scale = variance**0.5
    direction = centre / centre.square().sum().clamp_min(1e-30)
    offsets = features @ direction if start.bias is None else torch.ones(len(features))
    inputs = (features - offsets[:, None] * centre) / scale
    start_logits = start.compute_logits(features)
    penalties = torch.full((inputs.shape[1] + 1,), _PENALTY[problem_type] * penalty_factor)
    penalties[-1] = _BIAS_PENALTY
    columns = torch.cat([inputs, offsets[:, None]], dim=1)
    solution = solve_linear_model(
        columns, penalties, start_logits, targets, weights.view(-1, len(features)), problem_type
    )
    solution = solution.view(*weights.shape[:-1], *solution.shape[1:])
    weight = solution[..., :-1] / scale
    return LinearHead(start.weight + weight, start.bias).shift_logits(solution[..., -1] - weight @ centre, centre)


class ClassSelection(NamedTuple):
    head: Head
    prior_counts: Tensor | None  # None if no row of the head is trained
    minus_one: str | None


def select_classes(
    vector: AdapterVector,
    class_layer: str,
    rows: Iterable[Row],
    start: Origin,
    has_pretrained_head: bool,
    options: TrainOptions,
) -> ClassSelection:
    assert vector.head is not None
    head = vector.head
    weight = vector.head["tensors"][f"{class_layer}.weight"]
    current = Labels.from_names(head["labels"] or [f"LABEL_{i}" for i in range(len(weight))], head["problem_type"])
    if options.reset_head:
        weight = torch.zeros_like(weight)  # it then counts as untrained
    if start == "update":
        labels = _extend_labels(current, rows, options)
        indices = [index if index < len(weight) else None for index in range(len(labels.names))]
    else:
        has_names = not current.names[0].startswith("LABEL_")
        is_trained = bool(weight.any()) and (start == "pooled" or has_pretrained_head or has_names)
        labels, indices = _match_labels(current if is_trained else None, rows, start == "pooled", options)
    head = {**replace_classes(head, labels.names, class_layer, indices), "problem_type": labels.problem_type}
    counts = torch.tensor([0 if index is None else _PRIOR_COUNTS[start] for index in indices], dtype=torch.int32)
    if (statistics := head.get("statistics")) and start == "pooled":
        head["statistics"] = {**statistics, "counts": statistics["counts"].minimum(counts)}
    if not counts.any() or not weight.any():
        return ClassSelection({**head, "statistics": None}, None, labels.minus_one)
    return ClassSelection(head, counts, labels.minus_one)


def _extend_labels(current: Labels, rows: Iterable[Row], options: TrainOptions) -> Labels:
    """Return the adapter's classes in their order, followed by the new ones."""
    if current.is_relevance:
        return current
    problem_type = options.problem_type or (None if current.problem_type == SINGLE else current.problem_type)
    minus_one = options.minus_one or ("label" if current.find_index("-1") is not None else None)
    observed = Labels.from_rows(rows, problem_type, minus_one, min_classes=1, known_classes=current.names)
    if observed.problem_type != current.problem_type:
        raise ValueError(f"The adapter is for {current.problem_type}, and these rows are for {observed.problem_type}.")
    return Labels(current.extend_classes(observed.classes or []).classes, current.problem_type, observed.minus_one)


def _match_labels(
    trained: Labels | None, rows: Iterable[Row], is_pooled: bool, options: TrainOptions
) -> tuple[Labels, list[int | None]]:
    """Return the rows' classes, and the index that each has in the trained head."""
    if "query" in next(iter(rows)).values:
        return Labels(RELEVANCE, MULTIPLE), [0 if trained is not None and len(trained.names) == 1 else None]
    labels = Labels.from_rows(rows, options.problem_type, options.minus_one, min_classes=1)
    if trained is not None and len(trained.names) == 1:
        if labels.problem_type == SINGLE and set(labels.names) <= {"0", "1"} and not options.problem_type:
            return Labels(RELEVANCE, MULTIPLE), [0]
        if labels.classes is None:
            return labels, [0]
    if labels.problem_type == SINGLE and len(labels.names) < 2:
        raise ValueError(f"The rows have 1 distinct label, {labels.names[0]!r}. A new classifier needs at least 2.")
    if trained is None or labels.classes is None or (is_pooled and trained.problem_type != labels.problem_type):
        return labels, [None] * len(labels.names)
    indices = list(map(trained.find_index, labels.classes))
    if is_pooled:
        return labels, indices
    if None in indices or len(indices) != len(trained.names):
        return labels, [None] * len(indices)
    # A base model that has these classes keeps its order, and its spelling unless it has only numbers.
    by_index = dict(zip(indices, labels.classes, strict=True))
    names = [by_index[index] if name.startswith("LABEL_") else name for index, name in enumerate(trained.names)]
    return Labels(names, labels.problem_type, labels.minus_one), list(range(len(names)))
