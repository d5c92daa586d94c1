"""The converged top-k SVD of a batch of weights that share a shape, a dtype and a device."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .arithmetic import get_working_dtype, iter_row_blocks, multiply_rows
from .lanczos import compute_top_eigenvectors, estimate_vector_count

_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-13}
_WIDEST_SPECTRUM = 100  # beyond this σ₁/σₖ, squaring the weight costs σₖ too many digits
_GRAM_STRIPS = 4
_CACHED_VALUES = 1 << 20  # a core's share of the last-level cache
_SPARE = 8  # vectors beyond k that join the float64 finish, so that the k-th is told from its neighbours


class Triplets(NamedTuple):
    """One row per singular vector, largest first."""

    right: Tensor  # Vᵀ, (k, in)
    left: Tensor  # (UΣ)ᵀ = (WV)ᵀ, (k, out)

    @property
    def sigma(self) -> Tensor:
        return self.left.norm(dim=1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[1], self.right.shape[1]

    def truncate(self, k: int) -> Triplets:
        return Triplets(self.right[:k], self.left[:k])


def compute_top_triplets(weights: Sequence[Tensor], k: int, exact: bool = False) -> list[Triplets]:
    if exact:
        return [_from_full_svd(weight, k) for weight in weights]
    results = _from_gram(weights, k, get_working_dtype(weights[0].dtype))
    for index, weight in enumerate(weights):
        sigma = results[index].sigma.tolist()
        if not 1e-10 < sigma[0] <= _WIDEST_SPECTRUM * sigma[-1]:
            is_double = weight.dtype == torch.float64
            results[index] = _from_full_svd(weight, k) if is_double else _from_gram([weight], k, torch.float64)[0]
    return results


def estimate_workspace_bytes(shape: tuple[int, int], k: int) -> int:
    """Roughly the memory that one weight takes while it is solved."""
    long, short = max(shape), min(shape)
    operator = short if _should_use_gram_matrix(long, short, k) else long
    return 4 * short * (operator + 3 * min(estimate_vector_count(k, short), short))


def _from_full_svd(weight: Tensor, k: int) -> Triplets:
    return _refine_triplets([weight], torch.linalg.svd(weight.double(), full_matrices=False).Vh[None, :k], k)[0]


def _from_gram(weights: Sequence[Tensor], k: int, dtype: torch.dtype) -> list[Triplets]:
    is_wide = weights[0].shape[0] < weights[0].shape[1]
    talls = [weight.T if is_wide else weight for weight in weights]
    vectors = _compute_gram_eigenvectors(talls, k, dtype)
    if is_wide:  # these are U: Wᵀ maps them onto V, and QR completes V where σ is zero
        images = torch.stack([multiply_rows(tall, rows) for tall, rows in zip(talls, vectors, strict=True)])
        vectors = torch.linalg.qr(images.mT.double()).Q.mT.to(dtype)
    return _refine_triplets(weights, vectors, k)


def _compute_gram_eigenvectors(talls: Sequence[Tensor], k: int, dtype: torch.dtype) -> Tensor:
    long, short = talls[0].shape
    if estimate_vector_count(k, short) > 0.45 * short:
        return _compute_dense_eigenvectors(_compute_gram_matrices(talls, dtype), k)
    if _should_use_gram_matrix(long, short, k):
        grams = _compute_gram_matrices(talls, dtype)
        vectors, trusted = compute_top_eigenvectors(lambda rows: rows @ grams, grams, k, _SPARE, _TOLERANCE[dtype])
    else:
        stack = _stack_matrices(talls, dtype)
        vectors, trusted = compute_top_eigenvectors(
            partial(_multiply_by_gram_matrix, stack), stack, k, _SPARE, _TOLERANCE[dtype]
        )
    for index, is_trusted in enumerate(trusted.tolist()):
        if not is_trusted:
            vectors[index] = _compute_dense_eigenvectors(_compute_gram_matrices([talls[index]], dtype), k)[0]
    return vectors


def _multiply_by_gram_matrix(stack: Tensor, rows: Tensor) -> Tensor:
    """`rows @ WᵀW`. On a CPU each core takes a strip of W through both products while it is still in cache."""
    if not stack.is_cpu or len(stack) > 1:
        return rows @ stack.mT @ stack
    cores, height = torch.get_num_threads(), max(64, _CACHED_VALUES // stack.shape[2])
    even = stack.shape[1] - stack.shape[1] % (cores * height)
    rest, sums = stack[:, even:], rows.new_zeros(cores, *rows.shape[1:])
    for strips in stack[0, :even].unflatten(0, (even // (cores * height), cores, height)):
        sums.baddbmm_(torch.bmm(rows.expand_as(sums), strips.mT), strips)
    return sums.sum(0, keepdim=True).baddbmm_(rows @ rest.mT, rest)


def _should_use_gram_matrix(long: int, short: int, k: int) -> bool:
    """Forming WᵀW takes more operations than using W twice a step, but they run faster."""
    return 0.65 * long * short < estimate_vector_count(k, short) * (4 * long - 2 * short)


def _stack_matrices(matrices: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if len(matrices) == 1:
        return matrices[0].to(dtype)[None]
    stack = matrices[0].new_empty((len(matrices), *matrices[0].shape), dtype=dtype)
    for slot, matrix in zip(stack, matrices, strict=True):
        slot.copy_(matrix)
    return stack


def _compute_gram_matrices(talls: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """WᵀW of each, computing only the strips on and below the diagonal."""
    size = talls[0].shape[1]
    step = max(128, -(-size // _GRAM_STRIPS))
    strips = [slice(start, start + step) for start in range(0, size, step)]
    grams = talls[0].new_zeros((len(talls), size, size), dtype=dtype)
    for gram, tall in zip(grams, talls, strict=True):
        for block in iter_row_blocks(tall, dtype):
            for strip in strips:
                gram[strip, : strip.stop].addmm_(block[:, strip].T, block[:, : strip.stop])
    for strip in strips[1:]:
        grams[:, : strip.start, strip] = grams[:, strip, : strip.start].mT
    return grams


def _compute_dense_eigenvectors(grams: Tensor, k: int) -> Tensor:
    return torch.linalg.eigh(grams).eigenvectors[:, :, -k - _SPARE :].flip(2).mT.contiguous()


def _refine_triplets(weights: Sequence[Tensor], right: Tensor, k: int) -> list[Triplets]:
    """Separate close singular vectors in float64, order them, and make each one's largest entry positive."""
    left = torch.stack([multiply_rows(weight, rows) for weight, rows in zip(weights, right, strict=True)]).double()
    rotation = torch.linalg.eigh(left @ left.mT).eigenvectors.flip(2).mT[:, :k]
    right = rotation @ right.double()
    signs = right.gather(2, right.abs().argmax(2, keepdim=True)).sign()
    dtype = get_working_dtype(weights[0].dtype)
    pairs = zip(right * signs, (rotation * signs) @ left, strict=True)
    return [Triplets(*(part.to(dtype, copy=True) for part in pair)) for pair in pairs]
