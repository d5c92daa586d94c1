"""The products of the forward and backward passes. ΔW is never built, and x is never copied to float32."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..basis import Basis
from ..compat.torch_internals import is_any_autocast_enabled

_MAX_FLOAT32_ROWS = 16


class Term(NamedTuple):
    """`scaling · UΣRVᵀ`, with one R (r, r) or one for each sample (samples, r, r)."""

    basis: Basis
    matrix: Tensor
    scaling: float


def compute_update(x: Tensor, term: Term) -> Tensor:
    right, left = term.basis.cast_factors(x.device, x.dtype)
    projected = linear(x, right)
    return multiply_by_matrices(projected, (term.scaling * term.matrix).to(projected).mT) @ left


def apply_adapted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, basis: Basis, matrix: Tensor, scaling: float
) -> Tensor:
    """A frozen linear layer plus its update, added in place to the layer's own product in both directions."""
    device = x.device
    dtype = x.dtype
    shape = x.shape
    if is_any_autocast_enabled() and dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        x = x.to(dtype)
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    right, left = basis.cast_factors(device, dtype)
    run = _AdaptedLinear.apply if torch.is_grad_enabled() else _compute_forward
    result = run(x.reshape(-1, shape[-1]), matrix, weight, bias, right, left, scaling)[0]
    return result.view(*shape[:-1], result.shape[1])


def multiply_by_matrices(rows: Tensor, matrix: Tensor) -> Tensor:
    """Each sample's rows are adjacent, also once beams are repeated or tokens flattened."""
    if matrix.ndim == 2:
        return rows @ matrix
    return torch.bmm(rows.reshape(len(matrix), -1, rows.shape[-1]), matrix).view(rows.shape)


def _compute_forward(
    rows: Tensor, matrix: Tensor, weight: Tensor, bias: Tensor | None, right: Tensor, left: Tensor, scaling: float
) -> tuple[Tensor, Tensor]:
    result = linear(rows, weight, bias)
    projected = linear(rows, right)
    if matrix.dtype is not rows.dtype:
        matrix = matrix.to(rows.dtype)
    mixed = linear(projected, matrix) if matrix.ndim == 2 else multiply_by_matrices(projected, matrix.mT)
    return result.addmm_(mixed, left, alpha=scaling), projected


class _AdaptedLinear(torch.autograd.Function):
    """Keeps only Vᵀx for the backward pass. That is a second output so that second derivatives reach x through it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, *frozen: Any) -> tuple[Tensor, Tensor]:
        weight, _, right, left, ctx.scaling = frozen
        result, projected = _compute_forward(rows, matrix, *frozen)
        ctx.save_for_backward(projected, matrix, weight, right, left)
        ctx.set_materialize_grads(False)
        return result, projected

    @staticmethod
    def backward(ctx: Any, result_grad: Tensor | None, projected_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        projected, matrix, weight, right, left = ctx.saved_tensors
        grad = projected.new_zeros(len(projected), len(weight)) if result_grad is None else result_grad
        mixed_grad = linear(grad, left)
        if ctx.scaling != 1:
            mixed_grad = mixed_grad * ctx.scaling
        x_grad = matrix_grad = None
        if ctx.needs_input_grad[0]:
            through = multiply_by_matrices(mixed_grad, matrix.to(grad.dtype))
            if projected_grad is not None:
                through = through + projected_grad
            x_grad = (grad @ weight).addmm_(through, right)
        if ctx.needs_input_grad[1]:
            mixed_grad = mixed_grad.to(matrix.dtype)
            projected = projected.to(matrix.dtype)
            if matrix.ndim == 3:
                mixed_grad, projected = (rows.unflatten(0, (len(matrix), -1)) for rows in (mixed_grad, projected))
            matrix_grad = mixed_grad.mT @ projected
        return x_grad, matrix_grad, None, None, None, None, None


class Prepared(NamedTuple):
    signature: tuple[object, ...]  # what else the layer's result depended on
    weight: Tensor
    bias: Tensor | None
    down: Tensor  # V, (in, r)
    up: Tensor  # (s·UΣR)ᵀ, (r, out); or (UΣ)ᵀ where each sample has its own R
    matrices: Tensor | None  # (s·R)ᵀ of each sample


def prepare_decoding(
    signature: tuple[object, ...], x: Tensor, weight: Tensor, bias: Tensor | None, term: Term
) -> Prepared:
    basis, matrix, scaling = term
    exact = basis.cast_factors(x.device, basis.triplets.left.dtype)
    # A CPU takes several times longer to start a 16-bit product than to do one of a few rows in float32.
    right, left = exact if x.is_cpu and len(x) <= _MAX_FLOAT32_ROWS else basis.cast_factors(x.device, x.dtype)
    scaled = (matrix if scaling == 1 else scaling * matrix).mT
    if matrix.ndim == 3:
        return Prepared(signature, weight, bias, right.T, left, scaled.to(left).contiguous())
    return Prepared(signature, weight, bias, right.T, (scaled.to(exact.left) @ exact.left).to(left.dtype), None)


def decode_token(x: Tensor, prepared: Prepared) -> Tensor:
    _, weight, bias, down, up, matrices = prepared
    if down.dtype is not x.dtype:
        return linear(x, weight, bias).add_(_apply_matrices(x.to(down.dtype) @ down, matrices) @ up)
    rows = x.reshape(-1, x.shape[-1])
    result = linear(rows, weight, bias).addmm_(_apply_matrices(torch.mm(rows, down), matrices), up)
    return result.view(*x.shape[:-1], -1)


def _apply_matrices(projected: Tensor, matrices: Tensor | None) -> Tensor:
    return projected if matrices is None else multiply_by_matrices(projected, matrices)
