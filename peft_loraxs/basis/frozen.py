"""The frozen half of an adapter."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .anchor import Anchor, is_recoverable, project_onto_probes
from .arithmetic import get_working_dtype, multiply_rows
from .record import Record
from .svd import Triplets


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

    def to_record(self, store: bool = False) -> Record:
        return Record(self.fingerprint, self.anchor, self.triplets if store or self.must_store else None)

    def matches_record(self, record: Record) -> bool:
        """Whether the record describes this basis, up to the rounding of another machine."""
        if record.stored is not None:
            return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(self.triplets, record.stored, strict=True))
        signs = None if self.must_store else self.anchor.find_signs(record.anchor)
        return signs is not None and bool((signs > 0).all()) and is_same_output(self.fingerprint, record.fingerprint)


def is_same_output(first: Tensor, second: Tensor) -> bool:
    return compute_distance(first, second) < 0.02


def compute_distance(first: Tensor, second: Tensor) -> float:
    """Relative to the smaller of the two, so that halving a weight counts as much as doubling it."""
    first, second = first.double(), second.double()
    return float(torch.dist(first, second) / torch.minimum(first.norm(), second.norm()).clamp_min(1e-300))
