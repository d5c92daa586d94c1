"""Makes a classifier's probabilities and its `is_out_of_scope` reliable, from its own rows. Tensors in, tensors out."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..checkpoint.vectors import ClassStatistics
from .head_fit import LinearHead

_FOLD_COUNT = 10
_MIN_HELD_OUT_ROWS = 4
_ENOUGH_HELD_OUT_ROWS = 300
_SCALES = [2 ** (step / 8) for step in range(-40, 25)]
_MAX_VALUES = 1 << 22  # in one temporary tensor
_SMOOTHING = 0.25  # of Platt's. Each fold lacks a row of its class, so its logits are pessimistic already.
_OFFSET_SHARES = (1, 0.75, 0.5, 0.25, 0)  # of the offset that balances a class. A tie takes the first.
_IN_SCOPE_SHARE = 0.955  # of a user's own rows. Of new valid texts it is about 0.93, since a few rows miss the tail.


def cross_validate(fit: Callable[[Tensor], LinearHead], features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits and the targets of rows that their head was not fitted to.

    `fit` takes the row weights of each fold, (folds, rows), and returns one head for each.
    """
    folds = targets.argmax(1).argsort(stable=True).argsort() % _FOLD_COUNT  # each class is spread over the folds
    fold_count = min(_FOLD_COUNT, len(targets), math.ceil(_FOLD_COUNT * _ENOUGH_HELD_OUT_ROWS / len(targets)))
    is_held_out = folds == torch.arange(fold_count)[:, None]
    logits = fit((~is_held_out).float()).compute_logits(features)
    is_held_out &= targets @ (targets.sum(0) == 1).float() == 0  # the only row of a class could never be predicted
    return logits[is_held_out], targets.expand_as(logits)[is_held_out]


def choose_scale(logits: Tensor, targets: Tensor) -> float:
    """Return the factor of the held-out logits with the lowest loss. Smoothing keeps it finite without any error."""
    if len(targets) < _MIN_HELD_OUT_ROWS:
        return 1.0
    smoothing = _SMOOTHING / (len(targets) + 2)
    smoothed = targets * (1 - smoothing) + (1 - targets) * smoothing / (targets.shape[1] - 1)
    chunks = torch.tensor(_SCALES).split(max(1, _MAX_VALUES // logits.numel()))
    losses = [-(smoothed * (scales[:, None, None] * logits).log_softmax(2)).sum((1, 2)) for scales in chunks]
    return _SCALES[int(torch.cat(losses).argmin())]


def choose_offsets(logits: Tensor, targets: Tensor, frequencies: Tensor) -> Tensor:
    """With several labels a text, return what to add to each class's logit, so that rare classes are predicted too."""
    balancing = -frequencies.logit(eps=1e-4)

    def compute_macro_f1(offsets: Tensor) -> float:
        predicted = logits + offsets > 0
        return float((2 * (predicted * targets).sum(0) / (predicted.sum(0) + targets.sum(0)).clamp_min(1)).mean())

    return max((share * balancing for share in _OFFSET_SHARES), key=compute_macro_f1)


def compute_thresholds(features: Tensor, statistics: ClassStatistics, targets: Tensor | None = None) -> Tensor:
    """Return a squared distance for each class mean, such that most of these rows are that near to one of them.

    With `targets`, the rows are part of those means, and each is measured as if it were not.
    """
    counts = statistics["counts"]
    factors = counts / (counts + 1)  # the mean of a few rows is itself far from the class's true mean
    if targets is not None:
        factors = torch.where(targets > 0.5, counts / (counts - 1), factors)
    distances = torch.cdist(features, statistics["means"].float()).square() * factors
    distances = distances.nan_to_num(torch.inf, torch.inf).masked_fill(counts == 0, torch.inf)
    return distances.amin(1).quantile(_IN_SCOPE_SHARE) * (counts + 1) / counts.clamp_min(1)
