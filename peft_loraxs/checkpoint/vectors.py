"""Reads and writes an adapter as one flat tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..compat import weights
from ..config import LoraXSConfig
from ..layers import LayerAdapter, get_ordered_layers
from ..layers.heads import get_class_count, get_class_layer, get_head_tensors, get_module_copies, resize_classes
from .loading import check_target_tensors, snapshot_model
from .model_state import get_base_model
from .task_settings import apply_settings, record_labels
from .undo import rollback_on_error
from .vector_type import (
    AdapterVector,
    Head,
    VectorMetadata,
    attach_metadata,
    check_same_basis,
    get_vector_metadata,
    to_plain_tensor,
)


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
    values, metadata = validate_vector(vector, sum(sizes), adapters[0].weight.dtype), get_vector_metadata(vector)
    values = rescale_vector(values, metadata, _build_metadata(adapters, None), sizes)
    for adapter in adapters:
        weights.check_writable(adapter, "weight")
    if metadata and metadata["head"]:
        _write_head(get_base_model(model), adapter_name, metadata["head"], adapters[0].config)
    parts = values.split([adapter.matrix_count * adapter.rank**2 for adapter in adapters])
    for adapter, part in zip(adapters, parts, strict=True):
        weights.write_parameter(adapter, "weight", part.view(weights.get_full_shape(adapter.weight)))


def replace_classes(head: Head, labels: Sequence[str], class_layer: str) -> Head:
    """Return `head` with the classes `labels`. An existing class keeps its row, and a new one starts at zero."""
    indices = {label: index for index, label in enumerate(head["labels"] or [])}

    def select_rows(rows: Tensor) -> Tensor:
        return torch.stack([rows[indices[x]] if x in indices else torch.zeros_like(rows[0]) for x in labels])

    tensors = {
        key: select_rows(tensor) if key.rpartition(".")[0] == class_layer else tensor
        for key, tensor in head["tensors"].items()
    }
    if statistics := head.get("statistics"):
        statistics = {"counts": select_rows(statistics["counts"]), "means": select_rows(statistics["means"])}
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
    with rollback_on_error() as change:
        snapshot_model(change, root, adapter_name, config)
        if (class_layer := get_class_layer(root, adapter_name)) and (count := get_class_count(root, head["tensors"])):
            resize_classes(class_layer[1], count)
        check_target_tensors(head["tensors"], get_head_tensors(root, adapter_name))
        if missing := sorted(locations.keys() - head["tensors"].keys()):
            raise ValueError(f"The vector's head has no {missing[0]}, which is in this adapter's modules_to_save.")
    for key, location in locations.items():
        weights.write_parameter(*location, head["tensors"][key])
    if head["labels"]:
        config.labels, config.problem_type = head["labels"], head["problem_type"]
    if adapter_name in get_ordered_layers(root, adapter_name)[0].active_adapters:
        apply_settings(root, config)


def _locate_head_tensors(root: nn.Module, adapter_name: str) -> dict[str, tuple[nn.Module, str]]:
    return {
        f"{name}.{key}": (module.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2])
        for name, module in get_module_copies(root, adapter_name).items()
        for key in module.state_dict()
    }
