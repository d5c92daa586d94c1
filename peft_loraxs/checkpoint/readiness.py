"""Finishes what had to wait for the base weights or for the other ranks."""

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from ..compat.patches import is_first_rank_loading
from ..layers import get_adapted_layers
from ..layers.find_bases import make_ready
from .base_check import run_waiting_checks
from .model_state import get_model_state
from .ranks import get_active_process_group, sync_bases


def prepare_adapter(root: nn.Module, adapter_name: str) -> None:
    """Check the base model and find the adapter's bases, as far as the weights can be read."""
    run_waiting_checks(root)
    waiting = {layer: layer.adapters[adapter_name] for layer in get_adapted_layers(root, adapter_name)}
    # An R on the meta device is about to be loaded, and its file will say what its bases are.
    make_ready(
        layer.build_basis_request(adapter)
        for layer, adapter in waiting.items()
        if not adapter.bases
        and layer.is_readable(adapter)
        and (adapter.get_saved_records() or not adapter.weight.is_meta)
    )


def finish_change(root: nn.Module, adapter_name: str) -> None:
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
