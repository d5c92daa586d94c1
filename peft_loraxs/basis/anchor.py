"""The few bytes that identify a basis or a base model, and how to find a basis again in weights that have moved."""

import hashlib
import math
import zlib
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arithmetic import iter_row_blocks
from .svd import Triplets

PROBES = 32
_STEPS_PER_UNIT = 28
_COMPACT_SIGMA_STEP = 1 << 11  # of float32's last place, which leaves 12 bits of mantissa
_ARITHMETIC_SLACK = 0.05  # of a step, for the arithmetic of another machine
VALUES = 6
_ALLOWED_CHANGE = {0: 0.006, 8: 0.1, 4: 0.5}  # by the bits of the quantized side, or 0 if neither is quantized
_FLOAT16_UNDERFLOW = 2e-7
_FLOAT16_RANGE = 6e4


class Anchor(NamedTuple):
    sigma: Tensor  # float32, (r,)
    sketch: Tensor  # int8, (r, 32): round(28 · VᵀP / coarseness). Trailing columns of zeros are unused probes.
    coarseness: int = 1

    @classmethod
    def from_triplets(cls, triplets: Triplets) -> Anchor:
        return cls(triplets.sigma.float().cpu(), _compute_steps(triplets.right).round().to(torch.int8))

    @property
    def probe_count(self) -> int:
        used = np.flatnonzero(self.sketch.numpy().any(0))
        return int(used[-1]) + 1 if len(used) else PROBES

    def to_compact(self) -> Anchor:
        """Return the anchor with fewer probes and fewer bits. Applying it again changes nothing."""
        probe_count, coarseness = get_compact_precision(len(self.sigma))
        # The factor is odd, so rounding the rounded sketch gives what rounding once would have.
        coarseness = coarseness if self.coarseness == 1 else self.coarseness
        sketch = (self.sketch * (self.coarseness / coarseness)).round().to(torch.int8)
        sketch[:, probe_count:] = 0
        sigma = self.sigma.view(torch.int32) + _COMPACT_SIGMA_STEP // 2 & -_COMPACT_SIGMA_STEP
        return Anchor(sigma.view(torch.float32), sketch, coarseness)

    def find_signs(self, other: Anchor) -> Tensor | None:
        """The ±1 per vector that turns this basis into the other, or None if they differ by more than rounding."""
        if self.sketch.shape != other.sketch.shape or not torch.allclose(self.sigma, other.sigma, rtol=1e-3):
            return None
        probe_count = min(self.probe_count, other.probe_count)
        first, second = (anchor.sketch[:, :probe_count].float() * anchor.coarseness for anchor in (self, other))
        signs = (first * second).sum(1).sign()
        # The distance between two rounding intervals, which is negative where they overlap.
        gaps = (first * signs[:, None] - second).abs() - (self.coarseness + other.coarseness) / 2
        is_near = gaps.max() < max(self.coarseness, other.coarseness)
        return signs if is_near and (gaps >= 0).sum() <= 1 + 0.01 * gaps.numel() else None


def get_compact_precision(rank: int) -> tuple[int, int]:
    """Return the probe count and the coarseness in a compact file. Higher ranks have closer singular values."""
    return min(PROBES, max(12, rank // 2)), 5 if rank <= 40 else 3 if rank <= 60 else 1


@lru_cache(maxsize=64)
def get_probes(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """P, (size, 32), of ±1. It comes from SHAKE-128 because torch's generators may change."""
    stream = np.frombuffer(hashlib.shake_128(b"peft_loraxs").digest(size * PROBES // 8), np.uint8)
    bits = torch.from_numpy(np.unpackbits(stream, bitorder="little").reshape(size, PROBES))
    with torch.inference_mode(False):
        return bits.to(device, dtype) * 2 - 1


def project_onto_probes(rows: Tensor) -> Tensor:
    return (rows @ get_probes(rows.shape[-1], rows.device, rows.dtype)).cpu()


def _compute_steps(right: Tensor) -> Tensor:
    return (_STEPS_PER_UNIT * project_onto_probes(right)).clamp(-127, 127)


def count_neighbours(rank: int) -> int:
    """How many singular vectors beyond the rank a saved vector may have rotated into."""
    return max(16, rank // 4)


def is_recoverable(triplets: Triplets, rank: int) -> bool:
    """False where singular values tie, so that the weight does not determine its singular vectors."""
    sigma = triplets.sigma[: rank + 1].cpu()
    vanishing = sigma[rank - 1] <= 1e-4 * sigma[0]
    tied_pair = (sigma[:-1] - sigma[1:] <= 1e-6 * sigma[1:]).any()
    flat_run = (sigma[:-8] - sigma[8:] <= 4e-4 * sigma[8:]).any()
    return not (vanishing or tied_pair or flat_run)


def match_anchor(anchor: Anchor, triplets: Triplets) -> Triplets | None:
    """The top triplets with the anchor's signs, if they round to the anchor: its rounding then stays out of V."""
    right, left = triplets.truncate(len(anchor.sigma))
    probe_count = anchor.probe_count
    # NumPy starts such small operations several times faster than torch.
    steps, sketch = (values.numpy()[:, :probe_count] for values in (_compute_steps(right), anchor.sketch))
    signs = np.sign((steps * sketch).sum(1, keepdims=True))
    if abs(steps * signs / anchor.coarseness - sketch).max() > 0.5 + _ARITHMETIC_SLACK / anchor.coarseness:
        return None
    if signs.min() > 0:
        return Triplets(right, left)
    factors = torch.from_numpy(signs).to(right.device)
    return Triplets(right * factors, left * factors)


def align_to_anchor(anchor: Anchor, triplets: Triplets) -> tuple[Triplets, float]:
    """Express each saved vector as a mix of its spectral neighbours, by ridge regression on the anchor.

    Also returns the leave-one-out residual, which tracks the relative error of the result.
    """
    rank = len(anchor.sigma)
    probe_count = anchor.probe_count
    sigma = triplets.sigma.cpu().double()
    saved = anchor.sketch[:, :probe_count].double() * anchor.coarseness / _STEPS_PER_UNIT
    candidates = project_onto_probes(triplets.right)[:, :probe_count].double()
    shift = sigma[:rank] - anchor.sigma
    moved = 2 * (shift - shift.quantile(0.5)).abs().quantile(0.5) + 1e-6 * sigma[0] + 1e-30
    # Few singular values say little about how far the weights moved, so wider priors compete on their residual.
    widths = (1,) if rank >= 8 else (1, 30, 1000)
    rounding = 2e-4 * anchor.coarseness**2
    fits = [_fit_ridge(saved, candidates, sigma, moved * width, rounding) for width in widths]
    gain, residual = min(fits, key=lambda fit: fit[1])
    # At high ranks a vector spreads over more neighbours than its probes can tell apart. Orthogonality to the
    # other vectors supplies the rest, so fitting and orthogonalising alternate.
    mix = saved.new_zeros(rank, len(sigma))
    for _ in range(1 + min(3, rank // 32)):
        mix = mix + (gain @ (saved - mix @ candidates)[:, :, None])[:, :, 0]
        outer, _, inner = torch.linalg.svd(mix, full_matrices=False)
        mix = outer @ inner
    rotation = mix.to(triplets.right)
    return Triplets(rotation @ triplets.right, rotation @ triplets.left), residual


def _fit_ridge(
    saved: Tensor, candidates: Tensor, sigma: Tensor, moved: Tensor, rounding: float
) -> tuple[Tensor, float]:
    """For each saved vector, the map (k, probes) from its probes to its mix; and the leave-one-out residual."""
    prior = 1 / (1 + ((sigma[: len(saved), None] - sigma) / moved).square())
    prior /= prior.sum(1, keepdim=True)
    beyond = prior[:, len(saved) :][:, -8:]
    noise = 2 * len(sigma) * beyond.sum(1) / max(1, beyond.shape[1]) + rounding
    weighted = prior[:, :, None] * candidates
    kernel = weighted.mT @ candidates
    kernel.diagonal(dim1=1, dim2=2).add_(noise[:, None])
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    left_out = (inverse @ saved[:, :, None])[:, :, 0] / inverse.diagonal(dim1=1, dim2=2)
    return weighted @ inverse, float(left_out.norm() / saved.norm())


class TensorSketch(NamedTuple):
    values: list[float]  # six, each about as large as a typical entry of the tensor
    bits: int
    typical: float = 0.0  # the root mean square of the entries, which only the loading side needs

    @classmethod
    def from_tensor(cls, tensor: Tensor, bits: int = 0) -> TensorSketch:
        matrix = tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)
        rows, columns = (get_probes(size, matrix.device, torch.float32) for size in (len(matrix), matrix.shape[1]))
        parts = [
            (columns[:, :VALUES].T @ block.T, torch.linalg.vector_norm(block, dim=1))
            for block in iter_row_blocks(matrix, torch.float32)
        ]
        images, norms = (torch.cat(part, dim=-1) for part in zip(*parts, strict=True))
        figures = torch.cat([(images * rows[:, -VALUES:].T).sum(1), norms.norm()[None]]).cpu() / matrix.numel() ** 0.5
        figures = figures.nan_to_num().clamp(-_FLOAT16_RANGE, _FLOAT16_RANGE)
        return cls(figures[:VALUES].tolist(), bits, float(figures[VALUES]))


SavedFingerprint = dict[int, TensorSketch]  # by the CRC-32 of each name, which is shorter than the name


def hash_name(name: str) -> int:
    return zlib.crc32(name.encode())


def to_saved(sketches: Mapping[str, TensorSketch], leave_out: Collection[str]) -> SavedFingerprint:
    return {hash_name(name): sketch for name, sketch in sketches.items() if name not in leave_out}


def find_differences(saved: SavedFingerprint, present: Mapping[str, TensorSketch]) -> dict[str, float]:
    """The relative change of each tensor that both sides have, where rounding cannot explain it."""
    changes = {
        name: compute_relative_change(saved[key], ours)
        for name, ours in present.items()
        if (key := hash_name(name)) in saved
    }
    return {name: size for name, size in changes.items() if size}


def compute_relative_change(saved: TensorSketch, present: TensorSketch) -> float:
    """Relative to the tensor's size, or 0 if rounding explains it."""
    distance = math.dist(saved.values, present.values) / VALUES**0.5
    allowed = max(_ALLOWED_CHANGE[saved.bits], _ALLOWED_CHANGE[present.bits]) * present.typical + _FLOAT16_UNDERFLOW
    return distance / max(present.typical, distance) if distance > allowed else 0.0


def estimate_magnitude(saved: TensorSketch) -> TensorSketch:
    """With a size that errs on the large side, since a file does not hold the true one."""
    return saved._replace(typical=2 * max(map(abs, saved.values)))
