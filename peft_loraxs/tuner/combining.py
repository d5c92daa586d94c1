"""Weighted sums of adapters. On a shared basis the sum of the R is the sum of the updates, exactly."""

import copy
import math
import re
from collections.abc import Sequence

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import ModulesToSaveWrapper
from torch import Tensor
from transformers import PreTrainedModel

from ..basis import Basis, use_full_precision
from ..compat import weights
from ..config import LoraXSConfig
from ..layers import LayerAdapter, LoraXSLayer, get_adapted_layers

_SAME_SPAN = 2e-3


def add_weighted_adapter(tuner: BaseTuner, names: Sequence[str], factors: Sequence[float], adapter_name: str) -> None:
    if adapter_name in tuner.peft_config:
        raise ValueError(f"Adapter with name {adapter_name!r} already exists.")
    if not names or len(names) != len(factors) or not all(map(math.isfinite, factors)):
        raise ValueError(f"Give one finite weight for each adapter, not {list(factors)} for {list(names)}.")
    if len({str(tuner.peft_config[name].labels) for name in names if name in tuner.peft_config} - {"None"}) > 1:
        raise ValueError(f"The adapters {list(names)} have different classes, so their heads cannot be summed.")
    configs = [tuner.peft_config[name] for name in names if name in tuner.peft_config]
    if len({(config.pooling, str(config.identity_layers)) for config in configs}) > 1:
        raise ValueError(f"The adapters {list(names)} differ in pooling or identity_layers, so they cannot be summed.")
    parts: dict[LoraXSLayer, list[tuple[LayerAdapter, float]]] = {}
    for name, factor in zip(names, factors, strict=True):
        for layer in get_adapted_layers(tuner.model, name):
            parts.setdefault(layer, []).append((layer.get_ready_adapter(name), factor))
    widest = {
        layer: max((adapter for adapter, _ in adapters), key=lambda adapter: adapter.rank)
        for layer, adapters in parts.items()
    }
    with use_full_precision():
        sums = {
            layer: sum(
                factor * adapter.scaling * _project_onto_basis(adapter, widest[layer], layer.name)
                for adapter, factor in adapters
            )
            for layer, adapters in parts.items()
        }
    tuner.peft_config[adapter_name] = _build_covering_config([tuner.peft_config[name] for name in names], widest)
    tuner.inject_adapter(tuner.model, adapter_name)
    for layer, total in sums.items():
        adapter = layer.adapters[adapter_name]
        adapter.set_bases(widest[layer].bases)
        weights.write_parameter(adapter, "weight", torch.as_tensor(total) / adapter.scaling)
    _sum_heads(tuner.model, names, factors, adapter_name)


def _project_onto_basis(adapter: LayerAdapter, target: LayerAdapter, layer_name: str) -> Tensor:
    """R as it reads on the target's basis."""
    if adapter.parameter_names != target.parameter_names:
        raise ValueError(f"The adapters target different weights of {layer_name}, so they cannot be summed.")
    matrix = weights.read_parameter(adapter).cpu().double()  # a Mac's GPU has no float64
    if adapter.bases == target.bases:
        return matrix
    changes = [_compute_basis_change(*pair, layer_name) for pair in zip(adapter.bases, target.bases, strict=True)]
    inner, outer = (torch.stack(side) if matrix.ndim == 3 else side[0] for side in zip(*changes, strict=True))
    return outer.mT @ matrix.to(outer) @ inner


def _compute_basis_change(source: Basis, target: Basis, layer_name: str) -> list[Tensor]:
    changes = []
    for ours, theirs in zip(source.triplets, target.triplets, strict=True):
        ours = ours.cpu().double()
        theirs = theirs.cpu().double()
        changes.append(ours @ torch.linalg.pinv(theirs))
        if torch.dist(changes[-1] @ theirs, ours) > _SAME_SPAN * ours.norm():
            raise ValueError(
                f"The adapters do not share a basis at {layer_name}, as when they were trained on different forms of "
                "the base model, so their sum is not a LoRA-XS adapter. Activate them together with set_adapter."
            )
    return changes


def _build_covering_config(configs: Sequence[LoraXSConfig], widest: dict[LoraXSLayer, LayerAdapter]) -> LoraXSConfig:
    config = copy.deepcopy(configs[0])
    config.init_weights = True
    if all(other == configs[0] for other in configs):
        return config
    linear = [layer.name for layer, adapter in widest.items() if adapter.parameter_names == ("weight",)]
    config.target_modules = "|".join(map(re.escape, linear))
    config.target_parameters = [
        f"{layer.name}.{key}" for layer, adapter in widest.items() for key in adapter.parameter_names if key != "weight"
    ]
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = config.lora_alpha = None
    config.r = max(adapter.rank for adapter in widest.values())
    config.alpha_pattern = {}
    config.rank_pattern = {f"^{re.escape(layer.name)}": c.rank for layer, c in widest.items() if c.rank != config.r}
    config.modules_to_save = sorted({name for other in configs for name in other.modules_to_save or []}) or None
    return config


@torch.no_grad()
def _sum_heads(
    model: PeftModel | PreTrainedModel, names: Sequence[str], factors: Sequence[float], adapter_name: str
) -> None:
    """A module in `modules_to_save` moves from the base's by the weighted sum of each copy's change."""
    for wrapper in model.modules():
        if isinstance(wrapper, ModulesToSaveWrapper) and adapter_name in wrapper.modules_to_save:
            copies = wrapper.modules_to_save
            for key, total in copies[adapter_name].named_parameters():
                original = total.clone()
                for name, factor in zip(names, factors, strict=True):
                    if name in copies:
                        total.add_(copies[name].get_parameter(key) - original, alpha=factor)
