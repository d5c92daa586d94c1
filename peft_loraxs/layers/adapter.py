"""One adapter on one layer, and where its bases come from: another adapter, its saved records, or a new SVD."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..basis import (
    Basis,
    BasisRecord,
    Matrix,
    check_fit,
    create_bases,
    get_working_dtype,
    restore_bases,
    use_full_precision,
)
from ..compat.torch_internals import EXTRA_STATE_KEY, MovableModule
from ..config import LoraXSConfig
from ..files.saved import build_missing_metadata_error, read_records
from ..files.state_dicts import create_empty_records, serialize_records
from .products import Term, compute_update


class BasisState(NamedTuple):
    """An adapter's bases are in one of three states, and `find_bases` leads from the first two to the third.

    - New: all fields are empty, because the base weight could not be read yet.
    - Saved: `metadata` came from a state dict, and has not been matched to the base weight. It may well describe the
      `former` bases, which then need no new SVD.
    - Ready: `bases` has one basis for each matrix.
    """

    metadata: Tensor | None = None
    former: tuple[Basis, ...] = ()
    bases: tuple[Basis, ...] = ()


class LayerAdapter(MovableModule):
    """R, and one frozen basis for each matrix that it adapts: one for a linear layer, several for fused experts.

    In a state dict, the records of the bases travel as the module's extra state, which no dtype cast touches.
    """

    def __init__(self, weight: Tensor, config: LoraXSConfig, layer_name: str, parameter_names: Sequence[str]) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.config = config
        self.layer_name = layer_name
        self.rank = weight.shape[-1]
        self.matrix_count = weight.numel() // self.rank**2
        self.scaling = self.configured_scaling = config.get_scaling(layer_name, self.rank)
        self.dropout = nn.Dropout(config.lora_dropout) if config.lora_dropout else None
        self.parameter_names = tuple(parameter_names)
        self.state = BasisState()
        self.register_load_state_dict_pre_hook(_require_metadata)

    def forward(self, x: Tensor | None = None) -> Tensor:
        """The update to the layer's output. Without x, s·R: a call, so that offloading hooks fetch R."""
        if x is None:
            return self.scaling * self.weight
        return compute_update(self.dropout(x) if self.dropout else x, Term(self.bases[0], self.weight, self.scaling))

    @property
    def bases(self) -> tuple[Basis, ...]:
        return self.state.bases

    def get_saved_records(self) -> list[BasisRecord]:
        """What the bases must be found from. Empty unless the state is Saved."""
        records = [] if self.state.metadata is None else read_records(self.state.metadata, self.rank, self.layer_name)
        if records and len(records) != self.matrix_count:
            raise ValueError(f"The SVD metadata of {self.layer_name} is damaged: it is for another number of matrices.")
        return records

    def get_records(self) -> list[BasisRecord]:
        return self.get_saved_records() or [basis.to_record(self.config.save_basis) for basis in self.bases]

    def set_bases(self, bases: Sequence[Basis]) -> None:
        self.state = BasisState(bases=tuple(bases))

    def get_extra_state(self) -> Tensor:
        if (values := self.state.metadata) is None:
            values = (
                serialize_records(self.get_records())
                if self.bases
                else create_empty_records(self.rank, self.matrix_count)
            )
        dtype = get_working_dtype(self.weight.dtype) if values.is_floating_point() else values.dtype
        return values.to(self.weight.device, torch.promote_types(values.dtype, dtype), copy=True)

    def set_extra_state(self, state: Tensor) -> None:
        """From now on R refers to the bases that this metadata describes. They are found when they are needed."""
        if state.is_meta or not state.any():
            return
        if not (self.bases and torch.equal(state.cpu(), serialize_records(self.get_records()).to(state.dtype))):
            self.state = BasisState(
                metadata=state.detach().to("cpu", copy=True), former=self.bases or self.state.former
            )

    def on_device_change(self) -> None:
        for basis in self.bases:
            basis.move_to(self.weight.device)

    def extra_repr(self) -> str:
        return f"r={self.rank}, scaling={self.scaling:g}"


def _require_metadata(adapter: LayerAdapter, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    if f"{prefix}weight" in state_dict and prefix + EXTRA_STATE_KEY not in state_dict:
        raise build_missing_metadata_error(adapter.layer_name)


def create_initial_matrix(
    shape: Sequence[int], init_weights: bool | str, device: torch.device, dtype: torch.dtype
) -> Tensor:
    if init_weights == "identity":
        return torch.eye(shape[-1], device=device, dtype=dtype).expand(*shape).clone()
    if init_weights:
        return torch.zeros(*shape, device=device, dtype=dtype)
    return torch.randn(*shape, device=device, dtype=dtype) / shape[-1] ** 0.5


class BasisRequest(NamedTuple):
    """What is needed to find the bases of one adapter on one layer."""

    adapter: LayerAdapter
    matrices: list[Matrix]
    siblings: list[LayerAdapter]  # the layer's adapters that are ready and adapt the same matrices
    records: Sequence[BasisRecord]  # empty for a new adapter


def initialize_bases(requests: Iterable[BasisRequest], is_full_model: bool = True, warn: bool = True) -> None:
    for adapter, bases in find_bases(requests, is_full_model, warn).items():
        adapter.set_bases(bases)


def find_bases(
    requests: Iterable[BasisRequest], is_full_model: bool = True, warn: bool = True
) -> dict[LayerAdapter, Sequence[Basis]]:
    """Saved bases are checked against the base weights. Nothing is changed."""
    resolved = {}
    saved = list[BasisRequest]()
    new = list[BasisRequest]()
    for request in requests:
        if shared := _find_matching_bases(request) if request.records else _find_shareable_bases(request):
            resolved[request.adapter] = shared
        else:
            (saved if request.records else new).append(request)
    matrices = [matrix for request in saved for matrix in request.matrices]
    restored = restore_bases(matrices, [record for request in saved for record in request.records])
    check_fit(
        {matrix.name: basis.residual for matrix, basis in zip(matrices, restored, strict=True)}, is_full_model, warn
    )
    created = create_bases([matrix for request in new for matrix in request.matrices])
    return resolved | dict(_group_by_adapter(saved + new, restored + created))


def _find_matching_bases(request: BasisRequest) -> Sequence[Basis]:
    adapter = request.adapter
    candidates = [adapter.state.former, *(other.bases for other in request.siblings if other.rank == adapter.rank)]
    return next(
        (bases for bases in candidates if bases and all(map(Basis.matches_record, bases, request.records))),
        (),
    )


def _find_shareable_bases(request: BasisRequest) -> Sequence[Basis]:
    adapter = request.adapter
    # A twin made from the same config, such as DPO's reference, is about to receive a copy of the other's R.
    for other in sorted(request.siblings, key=lambda other: other.config is not adapter.config):
        is_usual = _is_as_exact(other, adapter) and not any(basis.is_given for basis in other.bases)
        if other.rank == adapter.rank and (other.config is adapter.config or is_usual):
            return other.bases
    for other in request.siblings:
        if other.rank > adapter.rank and _is_as_exact(other, adapter) and all(b.is_weight_svd for b in other.bases):
            with use_full_precision():
                return [Basis.from_weight_svd(basis.triplets, adapter.rank) for basis in other.bases]
    return ()


def _is_as_exact(other: LayerAdapter, adapter: LayerAdapter) -> bool:
    return other.config.svd_algorithm in (adapter.config.svd_algorithm, "exact")


def _group_by_adapter(requests: list[BasisRequest], bases: list[Basis]) -> Mapping[LayerAdapter, Sequence[Basis]]:
    remaining = iter(bases)
    return {request.adapter: tuple(next(remaining) for _ in request.matrices) for request in requests}
