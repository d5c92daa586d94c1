"""The one driver of each update rule, for `create_optimizer` and for joint training. No tensor affects another.

Each takes tensors of one device and dtype, with a gradient, a state and a rate for each. A state starts empty, and is
float32 even for a 16-bit tensor, in which squared gradients would underflow.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from ..basis import get_working_dtype, use_full_precision
from ..compat.torch_internals import add_each, copy_each, scale_each
from ..compat.weights import distribute_like, is_sharded, to_full_tensor

ADAM_BETAS = (0.9, 0.999)
MOMENTS = 6  # the mean, the variance in the eigenbases, two covariances, and their eigenvectors
BETAS = (0.9, 0.99)
_DAMPING = 1e-3


class ParameterUpdate(NamedTuple):
    tensor: Tensor
    grad: Tensor
    state: dict[str, Any]
    rate: Any  # a number, or a tensor that broadcasts


def apply_soap_step(updates: Sequence[ParameterUpdate], betas: tuple[float, float], decay: float) -> None:
    """For tensors of shape (..., r, r). All of one shape go through SOAP in one batch."""
    groups = defaultdict(list)
    for update in updates:
        groups[update.tensor.shape].append(update)
    with use_full_precision():
        for shape, group in groups.items():
            grads = to_full_tensor(torch.stack([update.grad for update in group])).to(
                get_working_dtype(group[0].tensor.dtype)
            )
            for update in group:
                if not update.state:
                    update.state.update(step=0, moments=grads.new_zeros(MOMENTS, *shape))
                update.state["step"] += 1
            moments = torch.stack([update.state["moments"] for update in group], dim=1)
            steps = [int(update.state["step"]) for update in group for _ in range(shape[:-2].numel())]
            changes = (
                compute_direction(grads.flatten(0, -3), moments.flatten(1, -3), steps, betas).neg_().view(grads.shape)
            )
            copy_each([update.state["moments"] for update in group], moments.unbind(1))
            if is_sharded(group[0].tensor):  # every rank keeps the entire state of each R, which is small
                _apply_changes(
                    group, [distribute_like(m.tensor, change) for m, change in zip(group, changes, strict=True)], decay
                )
            else:
                _apply_changes(group, changes.unbind(), decay)


@torch.no_grad()
def apply_adam_step(
    updates: Sequence[ParameterUpdate], betas: tuple[float, float], decay: float, eps: float = 1e-8
) -> None:
    dtype = get_working_dtype(updates[0].tensor.dtype)
    changes = [torch.zeros_like(update.tensor, dtype=dtype) for update in updates]
    for update, zeros in zip(updates, changes, strict=True):
        if not update.state:
            update.state.update(step=torch.tensor(0.0, device="cpu"), mean=zeros.clone(), var=zeros.clone())
    means, variances, steps = ([update.state[key] for update in updates] for key in ("mean", "var", "step"))
    settings: dict[str, Any] = {"beta1": betas[0], "beta2": betas[1], "eps": eps, "lr": 1.0, "weight_decay": 0.0}
    adam(
        changes,
        [m.grad.to(dtype) for m in updates],
        means,
        variances,
        [],
        steps,
        amsgrad=False,
        maximize=False,
        **settings,
    )
    _apply_changes(updates, changes, decay)


def _apply_changes(updates: Sequence[ParameterUpdate], changes: Sequence[Tensor], decay: float) -> None:
    """`changes` are for a rate of 1."""
    tensors = [update.tensor for update in updates]
    if decay:
        scale_each(tensors, [1 - update.rate * decay for update in updates])
    scale_each(changes, [update.rate for update in updates])
    if tensors[0].dtype == changes[0].dtype:
        add_each(tensors, changes)
        return
    for update, change in zip(updates, changes, strict=True):
        # What rounding to 16 bits takes from a step is carried over to the next, so that small steps add up.
        exact = update.tensor.to(change.dtype) + change + update.state.get("remainder", 0)
        update.tensor.copy_(exact)
        update.state["remainder"] = exact - update.tensor


def compute_direction(grad: Tensor, moments: Tensor, steps: Sequence[int], betas: tuple[float, float]) -> Tensor:
    """What to subtract from each matrix at a rate of 1. No matrix affects another.

    Args:
        grad: (n, r, r).
        moments: (MOMENTS, n, r, r), zero at first. Updated in place.
        steps: Each matrix's step, counted from 1. Where all are equal, nothing is copied to the device.
    """
    mean, variance, row_covariance, column_covariance, rows, columns = moments
    mean.lerp_(grad, 1 - betas[0])
    row_covariance.baddbmm_(grad, grad.mT, beta=betas[1])
    column_covariance.baddbmm_(grad.mT, grad, beta=betas[1])
    distinct = set(steps)
    if refreshing := {step for step in distinct if _is_refresh_due(step, grad.shape[-1])}:
        due = slice(None) if refreshing == distinct else [i for i, step in enumerate(steps) if step in refreshing]
        new_rows, new_columns = _compute_eigenvectors(moments[2:4, due])
        variance[due] = (new_rows.mT @ rows[due]).square() @ variance[due] @ (columns[due].mT @ new_columns).square()
        rows[due] = new_rows
        columns[due] = new_columns
    variance.lerp_((rows.mT @ grad @ columns).square_(), 1 - betas[1])
    counts = steps[0] if len(distinct) == 1 else grad.new_tensor(steps)[:, None, None]
    mean_debias, variance_debias = (1 - beta**counts for beta in betas)
    spread = variance / variance_debias
    # Directions that no gradient has visited yet would otherwise get full-size steps of rounding noise.
    floor = _DAMPING * spread.mean((1, 2), keepdim=True).sqrt_() + 1e-12
    return rows @ (rows.mT @ mean @ columns).div_(spread.sqrt_().add_(floor).mul_(mean_debias)) @ columns.mT


def _is_refresh_due(step: int, rank: int) -> bool:
    """At steps 1, 2, 4 and so on while the covariances change fast, then at a period that keeps the cost small."""
    period = max(10, rank // 2)
    return step % period == 0 or (step < period and step & (step - 1) == 0)


def _compute_eigenvectors(covariances: Tensor) -> Tensor:
    scale = covariances.diagonal(dim1=-2, dim2=-1).amax(-1).clamp_min(1e-30)
    scaled = (covariances / scale[..., None, None]).nan_to_num_(0, 0, 0)
    # An uneven ridge gives the null space of the first steps definite eigenvectors, the same on every machine.
    scaled.diagonal(dim1=-2, dim2=-1).add_(torch.linspace(1e-5, 2e-5, scaled.shape[-1], device=scaled.device))
    # A Mac's GPU has no eigh. Above size 32, CUDA's takes the matrices one at a time and waits for the host after each.
    device = scaled.device if scaled.is_cuda and scaled.shape[-1] <= 32 else "cpu"
    return torch.linalg.eigh(scaled.to(device)).eigenvectors.to(scaled.device)
