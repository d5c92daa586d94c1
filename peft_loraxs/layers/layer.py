"""What every adapted layer does: hold adapters, give access to their factors, merge and scale."""

import re
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..basis import Basis, BasisRecord, Matrix, get_working_dtype, use_full_precision
from ..basis.arithmetic import add_product
from ..basis.svd import compute_top_triplets
from ..compat import weights
from ..compat.torch_internals import get_children, get_direct_parameters, set_float32_lock
from ..config import LoraXSConfig
from .adapter import BasisRequest, LayerAdapter, create_initial_matrix, initialize_bases


class Slot(NamedTuple):
    """Where one matrix of shape (out, in) lies in the base layer."""

    parameter_name: str
    expert: int | None
    shape: tuple[int, int]


class DeltaFactors(NamedTuple):
    """`ΔW = up @ down` of one matrix."""

    slot: Slot
    up: Tensor
    down: Tensor


class Factors(NamedTuple):
    """Copies, with `ΔW = scaling · U diag(S) R Vh`. Fused experts add a leading axis."""

    U: Tensor
    S: Tensor
    Vh: Tensor
    R: Tensor
    scaling: float


class LoraXSLayer(nn.Module, BaseTunerLayer):
    adapter_layer_names = ("loraxs_R",)
    active_adapters: list[str]
    _active_adapter: Any
    weight: Tensor
    is_transposed = False  # the base layer stores (in, out)

    def __init__(
        self, base_layer: nn.Module, name: str, quantization_backend: weights.QuantizationBackend | None = None
    ) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.loraxs_R = nn.ModuleDict()
        self.name = name
        self.quantization_backend = quantization_backend
        self.training = base_layer.training
        self.shares_weight = self.allows_lossy_merge = False
        self.merged_adapters: list[str] = []
        self._merged_terms: list[tuple[Sequence[str], Sequence[Basis], Tensor]] = []

    def get_slots(self, parameter_names: Sequence[str]) -> list[Slot]:
        raise NotImplementedError

    @property
    def adapters(self) -> dict[str, LayerAdapter]:
        return get_children(self.loraxs_R)

    def add_adapter(self, adapter_name: str, config: LoraXSConfig, parameter_names: Sequence[str]) -> None:
        slots = self.get_slots(parameter_names)
        rank = min(config.get_rank(self.name), *(side for slot in slots for side in slot.shape))
        shape = (rank, rank) if slots[0].expert is None else (len(slots), rank, rank)
        dtype = get_working_dtype(getattr(self.base_layer, parameter_names[0]).dtype)
        matrix = create_initial_matrix(shape, config.init_weights, self.get_device(parameter_names[0]), dtype)
        self.loraxs_R[adapter_name] = LayerAdapter(matrix, config, self.name, parameter_names)
        set_float32_lock(self.adapters[adapter_name].weight, self.quantization_backend is not None)

    def get_device(self, parameter_name: str) -> torch.device:
        return weights.get_device(self.base_layer, parameter_name)

    def is_readable(self, adapter: LayerAdapter) -> bool:
        return weights.is_readable(self.base_layer, adapter.parameter_names[0])

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        """PEFT's version also rounds R to the base layer's dtype."""
        if (adapter := self.adapters.get(adapter_name)) is not None and not adapter.weight.is_meta:
            device = device or self.get_device(adapter.parameter_names[0])
            if device.type != "meta":
                adapter.to(device)

    def build_basis_request(
        self, adapter: LayerAdapter, records: Sequence[BasisRecord] | None = None, incoming: Tensor | None = None
    ) -> BasisRequest:
        """For `find_bases`. `records` and `incoming`, a base weight, come from a file that is not loaded yet."""
        if not self.is_readable(adapter):
            raise ValueError(f"The base weight of {self.name} is on the meta device, so it has no SVD yet.")
        exact = adapter.config.svd_algorithm == "exact"
        names = adapter.parameter_names
        matrices = [
            Matrix(
                self._get_slot_name(slot), slot.shape, adapter.rank, partial(self.read_matrix, slot, incoming), exact
            )
            for slot in self.get_slots(names)
        ]
        siblings = [other for other in self.adapters.values() if other.bases and other.parameter_names == names]
        return BasisRequest(adapter, matrices, siblings, adapter.get_saved_records() if records is None else records)

    def _get_slot_name(self, slot: Slot) -> str:
        return self.name if slot.expert is None else f"{self.name}.{slot.parameter_name}[{slot.expert}]"

    def get_matrix_view(self, weight: Tensor, slot: Slot) -> Tensor:
        matrix = weight if slot.expert is None else weight[slot.expert]
        return matrix.T if self.is_transposed else matrix

    def read_matrix(self, slot: Slot, incoming: Tensor | None = None) -> Tensor:
        """The pretrained matrix, less any merged update."""
        if incoming is not None:
            return self.get_matrix_view(incoming, slot)
        matrix = self.get_matrix_view(
            weights.read_parameter(self.base_layer, slot.parameter_name, self.quantization_backend), slot
        )
        for term in self._merged_terms:
            for update in self._iter_updates(*term):
                if update.slot == slot:
                    matrix = matrix.clone()
                    add_product(matrix, -update.up, update.down)
        return matrix

    def get_ready_adapter(self, adapter_name: str) -> LayerAdapter:
        """The adapter with its bases, which are found now if the weights were not there to read before."""
        if adapter_name not in self.adapters:
            raise ValueError(f"{self.name} has no adapter named {adapter_name!r}, only {sorted(self.adapters)}.")
        if not self.adapters[adapter_name].bases:
            torch.compiler.disable(self._find_bases)(self.adapters[adapter_name])
        return self.adapters[adapter_name]

    def _find_bases(self, adapter: LayerAdapter) -> None:
        initialize_bases([self.build_basis_request(adapter)], is_full_model=False)

    def get_R(self, adapter_name: str = "default") -> Tensor:
        return weights.read_parameter(self.get_ready_adapter(adapter_name)).clone()

    def get_factors(self, adapter_name: str = "default") -> Factors:
        adapter = self.get_ready_adapter(adapter_name)
        if len(adapter.parameter_names) > 1:
            raise ValueError(f"{self.name} holds matrices of several shapes: use get_updates.")
        right, left = (torch.stack(parts) for parts in zip(*(basis.triplets for basis in adapter.bases), strict=True))
        matrix = self.get_R(adapter_name)
        if matrix.ndim == 2:
            right = right[0]
            left = left[0]
        unit = nn.functional.normalize(left, dim=-1, eps=1e-30)
        return Factors(unit.mT, left.norm(dim=-1), right, matrix, adapter.scaling)

    def reset_R(self, adapter_name: str = "default", init_weights: bool | str = True) -> None:
        adapter = self.get_unmerged_adapter(adapter_name)
        shape = weights.get_full_shape(adapter.weight)
        weights.write_parameter(
            adapter, "weight", create_initial_matrix(shape, init_weights, torch.device("cpu"), adapter.weight.dtype)
        )

    def set_basis_from(self, matrix: Tensor, adapter_name: str = "default") -> None:
        """Take U, Σ and V from a matrix of shape (out, in) in place of the weight. Files then store that basis."""
        adapter = self.get_unmerged_adapter(adapter_name)
        slots = self.get_slots(adapter.parameter_names)
        if [slot.shape for slot in slots] != [matrix.shape]:
            raise ValueError(f"{self.name} adapts one of shape {slots[0].shape}, not {tuple(matrix.shape)}.")
        if not matrix.isfinite().all():
            raise ValueError(f"The matrix given for {self.name} holds NaN or infinite values.")
        with use_full_precision():
            triplets = compute_top_triplets([matrix.detach()], adapter.rank, adapter.config.svd_algorithm == "exact")[0]
            adapter.set_bases([Basis.from_factors(triplets, self.read_matrix(slots[0]))])

    def get_unmerged_adapter(self, adapter_name: str) -> LayerAdapter:
        if adapter_name in self.merged_adapters:
            raise ValueError(f"Adapter {adapter_name!r} is merged into {self.name}: unmerge it before changing it.")
        return self.get_ready_adapter(adapter_name)

    def get_updates(self, adapter_name: str = "default") -> list[DeltaFactors]:
        return list(self._iter_updates(*self._get_term(adapter_name)))

    def _get_term(self, adapter_name: str) -> tuple[Sequence[str], Sequence[Basis], Tensor]:
        adapter = self.get_ready_adapter(adapter_name)
        precise = adapter.bases[0].triplets.left.dtype
        return adapter.parameter_names, adapter.bases, adapter.scaling * weights.read_parameter(adapter).to(precise)

    def _iter_updates(
        self, parameter_names: Sequence[str], bases: Sequence[Basis], scaled: Tensor
    ) -> Iterator[DeltaFactors]:
        matrices = scaled.reshape(len(bases), *scaled.shape[-2:])
        for slot, basis, matrix in zip(self.get_slots(parameter_names), bases, matrices, strict=True):
            right, left = basis.triplets
            with use_full_precision():
                up = left.T @ matrix.to(left)
            yield DeltaFactors(slot, up, right)

    def get_delta_weight(self, adapter_name: str = "default") -> Tensor:
        """ΔW, laid out like the base weight."""
        updates = self.get_updates(adapter_name)
        if len({update.slot.parameter_name for update in updates}) > 1:
            raise ValueError(f"{self.name} holds matrices of several shapes: use get_updates.")
        with use_full_precision():
            deltas = [update.up @ update.down for update in updates]
        delta = deltas[0] if updates[0].slot.expert is None else torch.stack(deltas)
        return delta.mT if self.is_transposed else delta

    def check_merge(self, adapter_names: Sequence[str] | None) -> None:
        """Raise if the merged weights would not be finite."""
        names = self.active_adapters if adapter_names is None else adapter_names
        names = [name for name in names if name in self.adapters and name not in self.merged_adapters]
        updates = [update for name in names for update in self.get_updates(name)]
        for slot in dict.fromkeys(update.slot for update in updates):
            matrix = self.read_matrix(slot).clone()
            for update in updates:
                if update.slot == slot:
                    add_product(matrix, update.up, update.down)
            if not matrix.isfinite().all():
                raise ValueError(
                    f"NaNs detected in the merged weights. The adapter {', '.join(names)} seems to be broken "
                    f"at {self._get_slot_name(slot)}."
                )

    def check_lossless_merge(self) -> None:
        if weights.is_requantized(self.quantization_backend) and not self.allows_lossy_merge:
            raise ValueError(
                f"{self.name} is quantized, so a merge would round away most of the update. Keep the adapter unmerged, "
                "merge it into the unquantized model, or pass allow_lossy=True."
            )

    def merge(
        self, safe_merge: bool = False, adapter_names: list[str] | None = None, allow_lossy: bool = False
    ) -> None:
        self.allows_lossy_merge |= allow_lossy
        self.check_lossless_merge()
        self.allows_lossy_merge = False
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.adapters]
        if safe_merge:
            self.check_merge(names)
        for name in names:
            term = self._get_term(name)
            self._add_updates(list(self._iter_updates(*term)))
            self.merged_adapters.append(name)
            self._merged_terms.append(term)  # unmerging takes off this, whatever happens to R or the scale meanwhile

    def unmerge(self) -> None:
        if not self.merged:
            warnings.warn("Already unmerged. Nothing to do.", stacklevel=2)
        while self.merged_adapters:
            self._add_updates(
                [update._replace(up=-update.up) for update in self._iter_updates(*self._merged_terms[-1])]
            )
            del self.merged_adapters[-1], self._merged_terms[-1]

    def _add_updates(self, updates: list[DeltaFactors]) -> None:
        base = self.base_layer
        backend = self.quantization_backend
        for name in dict.fromkeys(update.slot.parameter_name for update in updates):
            if name not in get_direct_parameters(base):
                raise ValueError(f"Cannot merge into {self.name}: its {name} is computed, not stored.")
            if self.shares_weight:  # such as a head tied to the embeddings, which must not change
                base.weight = nn.Parameter(self.weight.detach().clone(), False)
                self.shares_weight = False
            with use_full_precision(), weights.materialize_parameter(base, name, write=True) as parameter:
                in_place = backend is None and not isinstance(parameter, DTensor)
                dense = parameter.data if in_place else weights.read_parameter(base, name, backend).clone()
                for slot, up, down in updates:
                    if slot.parameter_name == name:
                        add_product(self.get_matrix_view(dense, slot), up, down)
                if backend is not None:
                    weights.write_quantized(self, dense)
                elif not in_place:
                    weights.write_parameter(base, name, dense)

    def get_applied_adapters(self) -> Sequence[str]:
        """The adapters that `forward` adds to the base layer."""
        if self._disable_adapters:
            if self.merged_adapters:
                self.unmerge()
            return ()
        adapters = self.adapters
        return () if self.merged_adapters else [name for name in self.active_adapters if name in adapters]

    def set_scale(self, adapter: str, scale: float) -> None:
        if adapter in self.adapters:
            self.adapters[adapter].scaling = scale * self.adapters[adapter].configured_scaling

    def scale_layer(self, scale: float) -> None:
        for name in self.adapters.keys() & self.active_adapters:
            self.adapters[name].scaling *= scale

    def unscale_layer(self, scale: float | None = None) -> None:
        for name in self.adapters.keys() & self.active_adapters:
            adapter = self.adapters[name]
            adapter.scaling = adapter.configured_scaling if scale is None else adapter.scaling / scale

    def __repr__(self) -> str:
        return "loraxs." + super().__repr__()


def get_adapted_layers(model: nn.Module, adapter_name: str | None = None) -> list[LoraXSLayer]:
    """The layers that hold the adapter (or any), in the order of `model.modules()`."""
    layers = list(dict.fromkeys(_iter_layers(model)))
    if adapter_name is None:
        return layers
    layers = [layer for layer in layers if adapter_name in layer.adapters]
    if not layers:
        raise ValueError(f"The model has no LoRA-XS adapter named {adapter_name!r}.")
    return layers


def _iter_layers(module: nn.Module) -> Iterator[LoraXSLayer]:
    """Unlike `modules()`, this does not visit every adapter of every layer."""
    if isinstance(module, LoraXSLayer):
        yield module
        module = module.base_layer
    for child in get_children(module).values():
        if child is not None:
            yield from _iter_layers(child)


def get_sort_key(name: str) -> list[str | int]:
    """Sorts by name, with numbers compared as numbers. Unlike module order, no library release can change that."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def get_ordered_layers(model: nn.Module, adapter_name: str) -> list[LoraXSLayer]:
    """In the order of an adapter vector."""
    return sorted(get_adapted_layers(model, adapter_name), key=lambda layer: get_sort_key(layer.name))
