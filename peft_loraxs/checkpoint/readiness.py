"""Finishes what had to wait for the base weights or for the other ranks."""

import hashlib
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from ..basis import Basis, Triplets
from ..basis.arithmetic import to_bytes
from ..basis.decompose import get_world_size
from ..compat.patches import is_first_rank_loading
from ..compat.torch_internals import get_active_ddp_group
from ..layers import LayerAdapter, get_adapted_layers
from ..layers.adapter import initialize_bases
from .base_check import run_waiting_checks
from .model_state import get_model_state


def prepare_adapter(root: nn.Module, adapter_name: str) -> None:
    """Check the base model and find the adapter's bases, as far as the weights can be read."""
    run_waiting_checks(root)
    waiting = {layer: layer.adapters[adapter_name] for layer in get_adapted_layers(root, adapter_name)}
    # An R on the meta device is about to be loaded, and its file will say what its bases are.
    initialize_bases(
        layer.build_basis_request(adapter)
        for layer, adapter in waiting.items()
        if not adapter.bases
        and layer.is_readable(adapter)
        and (adapter.get_saved_records() or not adapter.weight.is_meta)
    )


def finalize_adapter(root: nn.Module, adapter_name: str) -> None:
    """After an injection or a load."""
    get_model_state(root).is_ready = get_model_state(root).ranks_agree = False
    prepare_adapter(root, adapter_name)
    if is_first_rank_loading():
        sync_bases(root, dist.group.WORLD)


def prepare_forward(root: PreTrainedModel, _: object) -> None:
    """A hook on the base model, so that it runs with or without PEFT's wrapper."""
    if torch.compiler.is_compiling():
        return
    state = get_model_state(root)
    if not state.ranks_agree and (group := get_active_process_group(root)) is not None:
        sync_bases(root, group)
    if not state.is_ready:
        run_waiting_checks(root)
        state.is_ready = True


def get_active_process_group(root: nn.Module) -> Any:
    """The ranks that are running this forward pass together, or None. Only among them is a collective safe."""
    if get_world_size() == 1:
        return None
    if (group := get_active_ddp_group()) is not None:
        return group if root.training else None
    is_sharded = any(isinstance(module, FSDPModule) for module in root.modules())
    return dist.group.WORLD if is_sharded or hasattr(next(root.parameters()), "ds_id") else None


def sync_bases(root: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Every rank takes the first rank's bases, as it takes its weights."""
    pairs = [(layer, adapter) for layer in get_adapted_layers(root) for adapter in layer.adapters.values()]
    adapters = [adapter for _, adapter in pairs]
    state = get_model_state(root)
    unready_on_first = _gather_objects([index for index, adapter in enumerate(adapters) if not adapter.bases], group)[0]
    initialize_bases(
        pairs[index][0].build_basis_request(adapters[index]) for index in unready_on_first
    )  # sharded weights need all ranks
    if len(set(_gather_objects(_compute_digest(adapters), group))) > 1:
        # One message, so that adapters that share a basis still do afterwards.
        on_cpu = {basis: _copy_to_cpu(basis) for adapter in adapters for basis in adapter.bases}
        message: list[Any] = [[tuple(on_cpu[basis] for basis in adapter.bases) for adapter in adapters]]
        message += [state.sketches, state.unrecorded]
        dist.broadcast_object_list(message, group=group, group_src=0)
        every_bases, state.sketches, state.unrecorded = message
        state.unchecked.clear()
        for adapter, bases in zip(adapters, every_bases, strict=True):
            adapter.set_bases(bases)
            adapter.on_device_change()
    state.ranks_agree = True


def _gather_objects(value: object, group: dist.ProcessGroup | None) -> list[Any]:
    values: list[object] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _compute_digest(adapters: list[LayerAdapter]) -> str:
    digest = hashlib.sha256()
    for basis in (basis for adapter in adapters for basis in adapter.bases):
        digest.update(to_bytes(basis.triplets.right) + to_bytes(basis.fingerprint))
    return digest.hexdigest()


def _copy_to_cpu(basis: Basis) -> Basis:
    return replace(basis, triplets=Triplets(*(part.to(torch.device("cpu"), copy=True) for part in basis.triplets)))
