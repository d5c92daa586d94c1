"""`AdapterVector`: an adapter as one flat tensor with its metadata, and how a model's is read and written."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NotRequired, Self, TypedDict, cast

import torch
from torch import Tensor, nn

from ..compat import weights
from ..compat.torch_internals import disable_subclass_dispatch
from ..config import LoraXSConfig
from ..layers import LayerAdapter, get_ordered_layers
from ..layers.heads import get_class_count, get_class_layer, get_head_tensors, get_module_copies, resize_classes
from .loading import check_target_tensors
from .model_state import apply_settings, get_base_model, record_labels

_FINGERPRINT_TOLERANCE = 0.02
_COPY_FUNCTIONS = {
    *("clone", "detach", "contiguous", "to", "type", "type_as", "cpu", "cuda", "pin_memory", "share_memory_"),
    *("half", "bfloat16", "float", "double", "requires_grad_", "detach_", "view", "reshape", "flatten", "__get__"),
}
_IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__", "__setitem__"}


class ClassStatistics(TypedDict):
    """What an update of a classifier needs to know about its earlier rows."""

    counts: Tensor  # (classes,)
    means: Tensor  # (classes, features)
    thresholds: NotRequired[Tensor]  # (classes,): the squared distance from a mean past which a text is out of scope
    scale: NotRequired[Tensor]  # (1,): the factor by which calibration has multiplied the last layer


class Head(TypedDict):
    """An adapter's modules_to_save. These are dicts, so that `torch.load` reads them with `weights_only`."""

    tensors: dict[str, Tensor]
    labels: list[str] | None
    problem_type: str | None
    pooling: NotRequired[str | None]
    statistics: NotRequired[ClassStatistics | None]


class VectorMetadata(TypedDict):
    fingerprints: Tensor  # (matrices, 32): the output fingerprint of each basis
    scalings: list[float]  # for each matrix
    head: Head | None


class AdapterVector(Tensor):
    """Every R of an adapter, with its basis, scale, head and classes.

    Copies and casts keep all of these. Arithmetic keeps the basis and the scale, and raises `ValueError` if they
    differ between its operands. Its result has no head.
    """

    origin: VectorMetadata

    @property
    def head(self) -> Head | None:
        return self.origin["head"]

    @property
    def labels(self) -> list[str] | None:
        return None if self.head is None else self.head["labels"]

    if TYPE_CHECKING:

        def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> Self: ...

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: dict | None = None
    ) -> object:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        operands = list(_iter_vectors([args, list(kwargs.values())]))
        is_in_place = name in _IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__")
        target = kwargs.get("out", args[0] if is_in_place and name not in _COPY_FUNCTIONS else None)
        if isinstance(target, AdapterVector) and operands:
            is_copy = name == "copy_" and len(operands) == 2
            target.origin = operands[1].origin if is_copy else _merge_metadata(operands)
        with disable_subclass_dispatch():
            result = func(*args, **kwargs)
            is_factory = name.endswith("_like") or name.startswith("new_")
            if target is not None or is_factory or not operands or type(result) is not Tensor:
                return result
            source = operands[0]
            if name in _COPY_FUNCTIONS:
                return attach_metadata(result, source.origin) if source is args[0] else result
            # Stacks of vectors and their means are vectors too. Slices, norms and masks are not.
            is_vector = result.ndim and source.ndim and source.shape[-1] in (result.shape[0], result.shape[-1])
            if is_vector and result.is_floating_point():
                return attach_metadata(result, _merge_metadata(operands))
            return result

    def __deepcopy__(self, memo: dict[int, object]) -> AdapterVector:
        return attach_metadata(copy.deepcopy(to_plain_tensor(self).detach(), memo), copy.deepcopy(self.origin, memo))


torch.serialization.add_safe_globals([AdapterVector])


def attach_metadata(values: Tensor, metadata: VectorMetadata) -> AdapterVector:
    """Return a vector that shares the memory of `values`."""
    vector = values.as_subclass(AdapterVector)
    vector.origin = metadata
    return vector


def replace_head(vector: AdapterVector, head: Head | None) -> AdapterVector:
    return attach_metadata(vector, {**vector.origin, "head": head})


def get_vector_metadata(vector: object) -> VectorMetadata | None:
    return getattr(vector, "origin", None)


def to_plain_tensor(vector: Tensor) -> Tensor:
    return vector.as_subclass(Tensor) if isinstance(vector, AdapterVector) else vector


def check_same_basis(first: VectorMetadata, second: VectorMetadata) -> None:
    if first["fingerprints"] is second["fingerprints"]:
        return
    actual, expected = (metadata["fingerprints"].float().cpu() for metadata in (first, second))
    limits = _FINGERPRINT_TOLERANCE * expected.norm(dim=1)
    if actual.shape != expected.shape or ((actual - expected).norm(dim=1) > limits).any():
        raise ValueError(
            "The vector comes from another basis: from another base model, or another precision or quantization "
            "of it. Attach the bank, or load the same adapter file, on both sides first."
        )


def _merge_metadata(operands: Sequence[AdapterVector]) -> VectorMetadata:
    first = operands[0].origin
    for operand in operands[1:]:
        check_same_basis(operand.origin, first)
        if operand.origin["scalings"] != first["scalings"]:
            raise ValueError(
                "The vectors have different scales (lora_alpha / r). Store them in one bank, or pass each through "
                "set_adapter_vector and get_adapter_vector on one model, to convert them to one scale."
            )
    return {**first, "head": None}


def _iter_vectors(values: object) -> Iterator[AdapterVector]:
    if isinstance(values, list | tuple):
        for value in values:
            yield from _iter_vectors(value)
    elif isinstance(values, AdapterVector) and hasattr(values, "origin"):  # unpickling sets it last
        yield values


def get_adapter_vector(model: nn.Module, adapter_name: str = "default") -> AdapterVector:
    """Return a copy of every R, row-major, with the layers sorted by name and numbers compared as numbers."""
    adapters = [layer.get_ready_adapter(adapter_name) for layer in get_ordered_layers(model, adapter_name)]
    matrices = [weights.read_parameter(adapter) for adapter in adapters]
    vector = torch.cat([matrix.flatten().to(matrices[0].device) for matrix in matrices])
    return attach_metadata(vector, _build_metadata(adapters, _read_head(model, adapter_name, adapters[0].config)))


def set_adapter_vector(model: nn.Module, vector: Tensor, adapter_name: str = "default") -> None:
    """The inverse of `get_adapter_vector`."""
    adapters = [layer.get_unmerged_adapter(adapter_name) for layer in get_ordered_layers(model, adapter_name)]
    sizes = [adapter.rank**2 for adapter in adapters for _ in adapter.bases]
    values = validate_vector(vector, sum(sizes), adapters[0].weight.dtype)
    metadata = get_vector_metadata(vector)
    values = rescale_vector(values, metadata, _build_metadata(adapters, None), sizes)
    for adapter in adapters:
        weights.check_writable(adapter, "weight")
    if metadata and metadata["head"]:
        _write_head(get_base_model(model), adapter_name, metadata["head"], adapters[0].config)
    parts = values.split([adapter.matrix_count * adapter.rank**2 for adapter in adapters])
    for adapter, part in zip(adapters, parts, strict=True):
        weights.write_parameter(adapter, "weight", part.view(weights.get_full_shape(adapter.weight)))


def replace_classes(head: Head, labels: Sequence[str], class_layer: str, indices: Sequence[int | None] = ()) -> Head:
    """Return `head` with the classes `labels`. Each has its row of `indices` (default: of its name), or zeros."""
    indices = indices or list(map({label: index for index, label in enumerate(head["labels"] or [])}.get, labels))

    def select_rows(rows: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(rows[0]) if index is None else rows[index] for index in indices])

    tensors = {
        key: select_rows(tensor) if key.rpartition(".")[0] == class_layer else tensor
        for key, tensor in head["tensors"].items()
    }
    if statistics := head.get("statistics"):
        selected = {key: x if key == "scale" else select_rows(cast(Tensor, x)) for key, x in statistics.items()}
        statistics = cast(ClassStatistics, selected)
    return {**head, "tensors": tensors, "labels": list(labels), "statistics": statistics}


def rescale_vector(
    values: Tensor, source: VectorMetadata | None, target: VectorMetadata, sizes: Sequence[int]
) -> Tensor:
    """Return the values that give the same update at the scales of `target`. Another basis is an error."""
    if source is None:
        return values
    check_same_basis(source, target)
    if source["scalings"] == target["scalings"]:
        return values
    ratios = values.new_tensor([a / b for a, b in zip(source["scalings"], target["scalings"], strict=True)])
    return values * ratios.repeat_interleave(torch.tensor(sizes, device=values.device))


def validate_vector(vector: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Return the values of `vector` as a plain tensor in `dtype`."""
    vector = torch.as_tensor(to_plain_tensor(vector)).detach()
    if vector.shape != (size,):
        raise ValueError(f"This adapter's vector has length {size}, but the one given has shape {tuple(vector.shape)}.")
    values = vector.to(dtype)
    if not math.isfinite(values.sum()) and not values.isfinite().all():  # the sum is faster, but can overflow
        cause = f"values too large for {dtype}" if vector.isfinite().all() else "NaN or infinite values"
        raise ValueError(f"The vector holds {cause}.")
    return values


def build_head(tensors: dict[str, Tensor], config: LoraXSConfig) -> Head | None:
    if not tensors:
        return None
    return Head(tensors=tensors, labels=config.labels, problem_type=config.problem_type, pooling=config.pooling)


def check_same_pooling(head: Head, expected: str | None) -> None:
    if head.get("pooling") != expected:
        raise ValueError(f"The vector's head has pooling={head.get('pooling')!r}, and the target pooling={expected!r}.")


def _build_metadata(adapters: Sequence[LayerAdapter], head: Head | None) -> VectorMetadata:
    fingerprints = torch.stack([basis.fingerprint for adapter in adapters for basis in adapter.bases])
    scalings = [adapter.configured_scaling for adapter in adapters for _ in adapter.bases]
    return VectorMetadata(fingerprints=fingerprints, scalings=scalings, head=head)


def _read_head(model: nn.Module, adapter_name: str, config: LoraXSConfig) -> Head | None:
    root = get_base_model(model)
    tensors = {
        key: weights.read_parameter(*location).to("cpu", copy=True)
        for key, location in _locate_head_tensors(root, adapter_name).items()
    }
    if tensors and adapter_name in get_ordered_layers(root, adapter_name)[0].active_adapters:
        record_labels(root, config, adapter_name)
    return build_head(tensors, config)


def _write_head(root: nn.Module, adapter_name: str, head: Head, config: LoraXSConfig) -> None:
    check_same_pooling(head, config.pooling)
    locations = _locate_head_tensors(root, adapter_name)
    targets = get_head_tensors(root, adapter_name)
    class_layer = get_class_layer(root, adapter_name)
    count = get_class_count(root, head["tensors"])
    if class_layer and count:  # everything is checked before anything changes
        for key, tensor in class_layer[1].named_parameters(prefix=class_layer[0]):
            targets[key] = torch.empty(count, *weights.get_full_shape(tensor)[1:], dtype=tensor.dtype, device="meta")
    check_target_tensors(head["tensors"], targets)
    if missing := sorted(locations.keys() - head["tensors"].keys()):
        raise ValueError(f"The vector's head has no {missing[0]}, which is in this adapter's modules_to_save.")
    if class_layer and count:
        resize_classes(class_layer[1], count)
    for key, location in locations.items():
        weights.write_parameter(*location, head["tensors"][key])
    if head["labels"]:
        config.labels = head["labels"]
        config.problem_type = head["problem_type"]
    if adapter_name in get_ordered_layers(root, adapter_name)[0].active_adapters:
        apply_settings(root, config)


def _locate_head_tensors(root: nn.Module, adapter_name: str) -> dict[str, tuple[nn.Module, str]]:
    return {
        f"{name}.{key}": (module.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2])
        for name, module in get_module_copies(root, adapter_name).items()
        for key in module.state_dict()
    }
