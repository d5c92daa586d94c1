"""Minimizes a linear model's loss with an L2 penalty. Most problems are so small that overhead decides the time."""

import numpy as np
import scipy.optimize
import scipy.special
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from ..data.labels import MULTIPLE, SINGLE

_MAX_ITERATIONS = 100
_TOLERANCE = 1e-9  # of the loss
_FOLD_TOLERANCE = 1e-5  # calibration needs only approximate logits
_CURVATURE = 0.03  # a typical second derivative of a row's loss at the optimum
_THREAD_POOLS = ThreadpoolController().select(internal_api="openblas")


def solve_linear_model(
    inputs: Tensor, penalties: Tensor, start_logits: Tensor, targets: Tensor, weights: Tensor, problem_type: str
) -> Tensor:
    """Return the coefficients (folds, outputs, columns) that minimize each fold's weighted loss plus its penalty.

    Args:
        inputs: (rows, columns).
        penalties: (columns,). The penalty is half the sum of these times the squared coefficients.
        start_logits: (rows, outputs), to which the model's logits are added.
        weights: (folds, rows).
    """
    # The optimum lies in the span of the rows. In these coordinates of it, all directions have a similar curvature.
    scaled = inputs.double() / penalties.sqrt()
    root_weights = weights.double().mean(0).clamp_min(1e-3).sqrt()[:, None]
    weighted = scaled * root_weights
    if len(inputs) < inputs.shape[1]:
        variances, left = torch.linalg.eigh(weighted @ weighted.T)
        directions = torch.nn.functional.normalize(weighted.T @ left, dim=0) * (variances > 1e-10 * variances[-1])
    else:
        variances, directions = torch.linalg.eigh(weighted.T @ weighted)
    steps = (1 + _CURVATURE * variances.clamp_min(0)).rsqrt()
    arrays = (scaled @ directions * steps, steps.square(), start_logits.T, targets.T, weights[:, None])
    basis, decays, offsets, expected, row_weights = (tensor.double().contiguous().numpy() for tensor in arrays)
    shape = (len(weights), targets.shape[1], len(steps))

    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = values.reshape(-1, len(steps))
        logits = offsets + _multiply_matrices(coefficients, basis.T).reshape(*shape[:2], -1)
        losses, errors = _compute_losses(logits, expected, problem_type)
        gradient = _multiply_matrices((errors * row_weights).reshape(len(coefficients), -1), basis)
        gradient += decays * coefficients
        return (losses * row_weights).sum() + (decays * coefficients**2).sum() / 2, gradient.ravel()

    options = {"maxiter": _MAX_ITERATIONS, "ftol": _TOLERANCE if len(weights) == 1 else _FOLD_TOLERANCE, "maxcor": 5}
    start = np.zeros(np.prod(shape))
    with _THREAD_POOLS.limit(limits=1):  # idle threads of NumPy's BLAS would spin on the cores that torch's need
        result = scipy.optimize.minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    return ((torch.from_numpy(result.x).view(shape) * steps) @ directions.T / penalties.sqrt()).float()


def _multiply_matrices(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """torch gives a large product all its threads."""
    return (torch.from_numpy(first) @ torch.from_numpy(second)).numpy()


def _compute_losses(logits: np.ndarray, targets: np.ndarray, problem_type: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the losses and their derivatives, for logits (folds, outputs, rows)."""
    if problem_type == SINGLE:
        shifted = logits - logits.max(1, keepdims=True)
        exponentials = np.exp(shifted)
        totals = exponentials.sum(1, keepdims=True)
        return targets * (np.log(totals) - shifted), exponentials * (targets.sum(0) / totals) - targets
    if problem_type == MULTIPLE:
        return np.logaddexp(0, logits) - targets * logits, scipy.special.expit(logits) - targets
    return (logits - targets) ** 2, 2 * (logits - targets)
