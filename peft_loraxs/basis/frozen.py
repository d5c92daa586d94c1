"""The frozen half of an adapter: made for a new one, or found again and checked for a saved one."""

import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .anchor import Anchor, align_to_anchor, count_neighbours, is_recoverable, match_anchor, project_onto_probes
from .arithmetic import get_working_dtype, multiply_rows, use_full_precision
from .decompose import Matrix, decompose_matrices
from .svd import Triplets

_WARN_ABOVE_MEDIAN = 0.05
_REJECT_ABOVE_MEDIAN = 0.5
_REJECT_ABOVE = 0.8


class BasisRecord(NamedTuple):
    fingerprint: Tensor  # bfloat16, (32,): see `compute_output_fingerprint`
    anchor: Anchor
    stored: Triplets | None  # the basis itself, where it is not to be computed again


def compute_output_fingerprint(images: Tensor) -> Tensor:
    """32 numbers from the rows (WV)ᵀ. The anchor describes only V, and these tie a basis to the weight's other side."""
    return project_onto_probes(images.sum(0)).bfloat16()


@dataclass(eq=False)
class Basis:
    """Vᵀ and (UΣ)ᵀ of one matrix. It never changes, so adapters share it.

    It is no module buffer: `model.to(dtype)` would round it for good, and DDP would broadcast it at every step.
    """

    triplets: Triplets
    fingerprint: Tensor
    anchor: Anchor
    must_store: bool = False  # the weight cannot give this basis back, so files hold it in full
    residual: float = 0.0  # estimated relative error against the basis that was saved
    is_weight_svd: bool = False  # the weight's own singular vectors, so that its first rows are a basis too
    _casts: dict[tuple[torch.device, torch.dtype], Triplets] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_weight_svd(cls, triplets: Triplets, rank: int) -> Basis:
        top = triplets.truncate(rank)
        must_store = not is_recoverable(triplets, rank)
        return cls(top, compute_output_fingerprint(top.left), Anchor.from_triplets(top), must_store, is_weight_svd=True)

    @classmethod
    def from_factors(cls, triplets: Triplets, weight: Tensor) -> Basis:
        dtype = get_working_dtype(weight.dtype)
        triplets = Triplets(*(part.to(weight.device, dtype).contiguous() for part in triplets))
        return cls(
            triplets,
            compute_output_fingerprint(multiply_rows(weight, triplets.right)),
            Anchor.from_triplets(triplets),
            must_store=True,
        )

    @property
    def is_given(self) -> bool:
        """It came from the user or from a file, and not from the weight."""
        return self.must_store and not self.is_weight_svd

    @property
    def rank(self) -> int:
        return len(self.triplets.right)

    def cast_factors(self, device: torch.device, dtype: torch.dtype) -> Triplets:
        """The factors where, and as, a product needs them."""
        cast = self._casts.get((device, dtype))
        if cast is None:
            right, left = self.triplets
            if torch.compiler.is_compiling():
                return Triplets(right.to(device, dtype), left.to(device, dtype))
            with torch.inference_mode(False):
                cast = self._casts[device, dtype] = Triplets(right.to(device, dtype), left.to(device, dtype))
        return cast

    def move_to(self, device: torch.device) -> None:
        """Follow the model, so that `model.cpu()` frees the GPU."""
        if device != self.triplets.right.device and device.type != "meta":
            self.triplets = self.cast_factors(device, self.triplets.right.dtype)
            self._casts = {}

    def to_record(self, store: bool = False) -> BasisRecord:
        return BasisRecord(self.fingerprint, self.anchor, self.triplets if store or self.must_store else None)

    def matches_record(self, record: BasisRecord) -> bool:
        """Whether the record describes this basis, up to the rounding of another machine."""
        if record.stored is not None:
            return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(self.triplets, record.stored, strict=True))
        signs = None if self.must_store else self.anchor.find_signs(record.anchor)
        return signs is not None and bool((signs > 0).all()) and is_same_output(self.fingerprint, record.fingerprint)


def is_same_output(first: Tensor, second: Tensor) -> bool:
    return compute_distance(first, second) < 0.02


def compute_distance(first: Tensor, second: Tensor) -> float:
    """Relative to the smaller of the two, so that halving a weight counts as much as doubling it."""
    first = first.double()
    second = second.double()
    return float(torch.dist(first, second) / torch.minimum(first.norm(), second.norm()).clamp_min(1e-300))


def _count_edge_vectors(rank: int) -> int:
    """One more than the rank shows a tie at the edge."""
    return 1


def create_bases(matrices: Sequence[Matrix]) -> list[Basis]:
    with use_full_precision():
        solved = decompose_matrices(matrices, _count_edge_vectors)
        return [Basis.from_weight_svd(triplets, matrix.rank) for matrix, triplets in zip(matrices, solved, strict=True)]


def restore_bases(matrices: Sequence[Matrix], records: Sequence[BasisRecord]) -> list[Basis]:
    """The basis that each record describes, on the weights at hand, with its residual."""
    bases: dict[int, Basis] = {}
    anchored = [index for index, record in enumerate(records) if record.stored is None]

    def try_restore(indices: list[int], extra: Callable[[int], int]) -> None:
        for index, triplets in zip(indices, decompose_matrices([matrices[i] for i in indices], extra), strict=True):
            fingerprint, anchor, _ = records[index]
            same = match_anchor(anchor, triplets)
            if same is not None or extra is count_neighbours:
                solved, fit_error = (same, 0.0) if same is not None else align_to_anchor(anchor, triplets)
                residual = max(fit_error, compute_distance(compute_output_fingerprint(solved.left), fingerprint))
                # The saved anchor stays, so that saving and loading again gives this very basis.
                bases[index] = Basis(solved, fingerprint, anchor, residual=residual, is_weight_svd=same is not None)

    with use_full_precision():
        for index, (fingerprint, _, stored) in enumerate(records):
            if stored is not None:
                if stored.shape != (matrix := matrices[index]).shape:
                    raise ValueError(
                        f"{matrix.name} has shape {matrix.shape}, and the adapter's basis {stored.shape}: "
                        "this is another base model."
                    )
                basis = Basis.from_factors(stored, matrix.read())
                bases[index] = replace(
                    basis, fingerprint=fingerprint, residual=compute_distance(basis.fingerprint, fingerprint)
                )
        # On unchanged weights the decomposition of a new adapter is enough, which is cheaper and often cached.
        # The first matrix shows whether that is worth trying on the others.
        probe = anchored[:1]
        rest = anchored[1:]
        try_restore(probe, _count_edge_vectors)
        if rest and probe[0] in bases:
            try_restore(rest, _count_edge_vectors)
        try_restore([index for index in anchored if index not in bases], count_neighbours)
    return [bases[index] for index in range(len(records))]


def check_fit(residuals: dict[str, float], is_full_model: bool, warn: bool = True) -> None:
    """Reject unrelated weights, and warn once if the weights have moved noticeably."""
    if not residuals:
        return
    median = statistics.median(residuals.values())
    unfit = [name for name, residual in residuals.items() if not residual <= _REJECT_ABOVE]
    if unfit or (is_full_model and median > _REJECT_ABOVE_MEDIAN):
        worst = unfit[0] if unfit else max(residuals, key=residuals.__getitem__)
        raise ValueError(
            f"This adapter was trained on other base weights: {worst} has a residual of {residuals[worst]:.2f}, where "
            f"0 means the same weights and about 1 unrelated ones. {len(unfit)} of its {len(residuals)} layers are "
            f"that far off, and the median is {median:.2f}. Even allow_other_base cannot fit it. Either this is the "
            "wrong base model, or the base checkpoint does not hold that layer, which then gets new random values at "
            "each load. Such a layer, often a task head or a pooler, belongs in modules_to_save."
        )
    if warn and is_full_model and median > _WARN_ABOVE_MEDIAN:
        warnings.warn(
            "The base weights differ from those that this adapter was saved on, as they do after quantization or "
            f"fine-tuning. The adapter was fitted to them, with a median residual of {median:.2f}.",
            stacklevel=2,
        )
