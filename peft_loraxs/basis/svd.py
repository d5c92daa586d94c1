"""The converged top-k SVD of a batch of weights that share a shape, a dtype and a device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .arithmetic import draw_seeded_normal, get_working_dtype, iter_row_blocks, multiply_rows

_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-13}
_WIDEST_SPECTRUM = 100  # beyond this σ₁/σₖ, squaring the weight costs σₖ too many digits
_GRAM_STRIPS = 4
_CACHED_VALUES = 1 << 20  # a core's share of the last-level cache
_OVERSAMPLING = 8  # vectors beyond k that join the float64 finish, so that the k-th is told from its neighbours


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
    long = max(shape)
    short = min(shape)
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
        vectors, trusted = compute_top_eigenvectors(
            lambda rows: rows @ grams, grams, k, _OVERSAMPLING, _TOLERANCE[dtype]
        )
    else:
        stack = _stack_matrices(talls, dtype)
        vectors, trusted = compute_top_eigenvectors(
            partial(_multiply_by_gram_matrix, stack), stack, k, _OVERSAMPLING, _TOLERANCE[dtype]
        )
    for index, is_trusted in enumerate(trusted.tolist()):
        if not is_trusted:
            vectors[index] = _compute_dense_eigenvectors(_compute_gram_matrices([talls[index]], dtype), k)[0]
    return vectors


def _multiply_by_gram_matrix(stack: Tensor, rows: Tensor) -> Tensor:
    """`rows @ WᵀW`. On a CPU each core takes a strip of W through both products while it is still in cache."""
    if not stack.is_cpu or len(stack) > 1:
        return rows @ stack.mT @ stack
    cores = torch.get_num_threads()
    height = max(64, _CACHED_VALUES // stack.shape[2])
    even = stack.shape[1] - stack.shape[1] % (cores * height)
    rest = stack[:, even:]
    sums = rows.new_zeros(cores, *rows.shape[1:])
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
    return torch.linalg.eigh(grams).eigenvectors[:, :, -k - _OVERSAMPLING :].flip(2).mT.contiguous()


def _refine_triplets(weights: Sequence[Tensor], right: Tensor, k: int) -> list[Triplets]:
    """Separate close singular vectors in float64, order them, and make each one's largest entry positive."""
    left = torch.stack([multiply_rows(weight, rows) for weight, rows in zip(weights, right, strict=True)]).double()
    rotation = torch.linalg.eigh(left @ left.mT).eigenvectors.flip(2).mT[:, :k]
    right = rotation @ right.double()
    signs = right.gather(2, right.abs().argmax(2, keepdim=True)).sign()
    dtype = get_working_dtype(weights[0].dtype)
    pairs = zip(right * signs, (rotation * signs) @ left, strict=True)
    return [Triplets(*(part.to(dtype, copy=True) for part in pair)) for pair in pairs]


def estimate_vector_count(k: int, size: int) -> int:
    """About how many Lanczos vectors a pretrained weight needs for its top k."""
    return int(3 * k + 3.5 * size**0.5)


def compute_top_eigenvectors(
    operator: Callable[[Tensor], Tensor], like: Tensor, k: int, spare: int, tolerance: float
) -> tuple[Tensor, Tensor]:
    """The top k eigenvectors and `spare` rougher ones (batch, k + spare, size), and which to trust (batch,).

    `like` gives the batch (first axis), the size (last axis), the dtype and the device.
    """
    batch = like.shape[0]
    size = like.shape[-1]
    width = 8 if size < 2048 else 16
    block = _orthonormalize_rows(draw_seeded_normal(width, size, like=like)).expand(batch, -1, -1)
    space = like.new_empty(batch, 0, size)
    projected = like.new_empty(batch, 0, 0)
    # On a CPU, a step with a large operator costs more than a check, so the checks come early and often.
    goal, growth = (3.0 * k + 128, 1.125) if like.is_cpu and size >= 2048 else (estimate_vector_count(k, size), 1.25)
    while True:
        start = space.shape[1]
        stop = -(-int(goal) // width) * width
        space = torch.nn.functional.pad(space, (0, 0, 0, stop - start))
        projected = torch.nn.functional.pad(projected, (0, stop - start, 0, stop - start))
        for end in range(start + width, stop + 1, width):
            space[:, end - width : end] = block
            subspace = space[:, :end]
            image = operator(block)
            overlap = image @ subspace.mT
            projected[:, end - width : end, :end] = overlap
            remainder = image.baddbmm_(overlap, subspace, alpha=-1)
            # Normalising magnifies what rounding left of the known vectors, so project a second time.
            block = _orthonormalize_rows(remainder)
            block = _orthonormalize_rows(block.baddbmm_(block @ subspace.mT, subspace, alpha=-1))

        values, mix = torch.linalg.eigh(projected.nan_to_num(0, 0, 0))
        values = values[:, -k:].flip(1)
        mix = mix[:, :, -k - spare :].flip(2).mT
        rounding = torch.finfo(like.dtype).eps * values[:, :1]
        limit = tolerance * values + rounding
        unfinished = ((mix[:, :k, -width:] @ remainder).norm(dim=2) > limit).any()
        goal = stop * growth
        if goal > 0.7 * size or not unfinished:
            vectors = mix @ space
            residual = (operator(vectors[:, :k]) - values[:, :, None] * vectors[:, :k]).norm(dim=2)
            converged = (residual <= 2 * limit + 100 * rounding).all(1)
            orthonormal = ((vectors.norm(dim=2) - 1).abs() < 1e-4).all(1)
            return vectors, converged & orthonormal & ~_has_repeated_eigenvalues(values, width)


def _orthonormalize_rows(rows: Tensor) -> Tensor:
    """Cholesky QR, which unlike Householder's is batched on a GPU. Float64 keeps nearly dependent rows apart."""
    exact = rows.double()
    factor = torch.linalg.cholesky_ex(exact @ exact.mT).L
    return torch.linalg.solve_triangular(factor.mT, exact.mT, upper=True, left=False).mT.to(rows.dtype)


def _has_repeated_eigenvalues(values: Tensor, width: int) -> Tensor:
    """A block sees at most `width` copies of an eigenvalue, and smaller values would take the others' place."""
    first = values[:, : -width + 1]
    last = values[:, width - 1 :]
    return ((first - last < 1e-5 * first) & (last - values[:, -1:] > 1e-5 * values[:, :1])).any(1)
