"""A summary of each layer of a saved adapter."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from peft import PeftModel

from ..config import LoraXSConfig
from ..files import SavedAdapter
from ..layers import get_adapted_layers, get_sort_key


class LayerSummary(NamedTuple):
    name: str
    rank: int
    value_count: int
    strength: float  # ‖ΔW‖ / ‖UΣVᵀ‖
    is_basis_stored: bool


def summarize_layers(config: LoraXSConfig, saved: SavedAdapter) -> list[LayerSummary]:
    summaries = []
    for name in sorted(saved.matrices, key=get_sort_key):
        matrix = saved.matrices[name].float()
        records = saved.records[name]
        rank = matrix.shape[-1]
        sigma = torch.stack([record.anchor.sigma for record in records])
        strength = config.get_scaling(name, rank) * (sigma[:, :, None] * matrix).norm() / sigma.norm().clamp_min(1e-30)
        is_stored = any(record.stored is not None for record in records)
        summaries.append(LayerSummary(name, rank, matrix.numel(), float(strength), is_stored))
    return summaries


def measure_base_fit(model: PeftModel) -> tuple[dict[str, float], int]:
    """Return each layer's residual on this base model, and the number of values that LoRA has at the same ranks."""
    bases = {layer.name: layer.get_ready_adapter("default").bases for layer in get_adapted_layers(model)}
    lora_value_count = sum(basis.rank * sum(basis.triplets.shape) for group in bases.values() for basis in group)
    return {name: max(basis.residual for basis in group) for name, group in bases.items()}, lora_value_count


def plot_strengths(layers: Sequence[LayerSummary], path: str) -> None:
    """Draw one line for each kind of layer, over the blocks."""
    from matplotlib.figure import Figure

    lines = defaultdict(list)
    for layer in layers:
        parts = layer.name.split(".")
        kind = ".".join("*" if part.isdigit() else part for part in parts)
        lines[kind].append((next((int(part) for part in parts if part.isdigit()), 0), layer.strength))
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "block", "ylabel": "update strength, ‖ΔW‖ / ‖UΣVᵀ‖"})
    for kind, points in lines.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=kind.replace("$", r"\$"))
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path)
