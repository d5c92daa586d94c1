"""In vLLM's workers: one basis for all adapters, and a slot of R for each running request.

Every tensor that a forward pass reads is allocated once and written in place, and the pass never branches on their
values. That is what CUDA graphs need.
"""

import base64
import json
import os
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...basis.arithmetic import from_bytes
from ...compat import vllm_internals
from ...compat.vllm_internals import replace_lora_manager

BASES_VARIABLE = "LORAXS_VLLM_BASES"


class SlotManager:
    """Takes the place of vLLM's LoRA manager, whose method names it has."""

    def __init__(self, model: nn.Module, vllm_config: Any, device: torch.device) -> None:
        config = vllm_config.lora_config
        with safetensors.safe_open(os.environ[BASES_VARIABLE], "pt") as file:
            names = json.loads(file.metadata()["layers"])  # in the order of a vector
            factors = [(file.get_tensor(f"{name}.down"), file.get_tensor(f"{name}.up")) for name in names]
        indices = {vllm_internals.get_vllm_name(model, name): index for index, name in enumerate(names)}
        matches = {
            name: [indices.pop(part, None) for part in parts]
            for name, parts in vllm_internals.list_linear_layers(model).items()
        }
        adapted = {name: parts for name, parts in matches.items() if any(part is not None for part in parts)}
        if missing := [name for name in indices if not vllm_internals.is_on_another_rank(model, name)]:
            raise ValueError(
                f"The adapters change {missing[0]}, which is not a linear layer in vLLM. Use `engine='transformers'`."
            )
        layers = {name: _match_slices(model, name, parts, factors) for name, parts in adapted.items()}
        ranks = [len(down) for down, _ in factors]
        order = [None if part is None else part.index for parts in layers.values() for part in parts]
        rank = max(ranks)
        self.indices = _build_gather_indices(ranks, order)
        # The last slot stays zero, for tokens that have no adapter.
        # One more follows it, so that each layer's view has the same shape, and layers can share a compiled graph.
        self.table = torch.zeros(config.max_loras + 2, len(order), rank, rank, dtype=config.lora_dtype, device=device)
        self.slots = self.table[:-1]
        self.token_slots = list[int]()
        tokens = 2 * vllm_config.scheduler_config.max_num_batched_tokens  # vLLM pads a batch to a graph's size
        # For layers that fuse so many matrices: which rows of the slots each token needs, from the layer's first on.
        self.rows = {
            count: torch.zeros(tokens, count * rank, dtype=torch.int32, device=device)
            for count in {len(parts) for parts in layers.values()}
        }
        self.row_starts = torch.arange(0, tokens * max(self.rows) * rank, rank, dtype=torch.int32, device=device)
        self._assign_token_slots([config.max_loras] * tokens)
        self.loaded: OrderedDict[str, int] = OrderedDict()  # the least recently used first
        self.is_idle = False
        start = 0
        for name, parts in layers.items():
            update = partial(_SharedBasisUpdate, self, start)
            vllm_internals.wrap_layer(model, name, vllm_config, [x and (x.down, x.up) for x in parts], update)
            start += len(parts)
        for layer in vllm_internals.list_attention_layers(model):
            layer.register_forward_pre_hook(_keep_cache_finite)

    def set_active_adapters(self, requests: Iterable[Any], mapping: Any) -> None:
        """Before each step. Requests are told apart by name, which for us is a digest of the vector."""
        requests = [request for request in requests if request]
        for request in requests:
            if request.lora_name in self.loaded:
                self.loaded.move_to_end(request.lora_name)
        slots = {request.lora_int_id: self._get_slot(request) for request in requests}
        if mapping is not None:
            none = len(self.slots) - 1
            self._assign_token_slots([slots.get(number, none) for number in mapping.index_mapping])
        self.is_idle = not requests

    def _assign_token_slots(self, slots: list[int]) -> None:
        if slots == self.token_slots:  # as in most steps of decoding
            return
        self.token_slots = slots
        _, matrices, rank, _ = self.slots.shape
        first_rows = self._upload_tensor(torch.tensor(slots, dtype=torch.int32))[:, None] * (matrices * rank)
        for rows in self.rows.values():
            rows[: len(slots)] = first_rows + torch.arange(rows.shape[1], device=rows.device)

    def _upload_tensor(self, values: Tensor) -> Tensor:
        """From pinned memory, so that the host does not wait for the device."""
        return (values.pin_memory() if self.slots.is_cuda else values).to(self.slots.device, non_blocking=True)

    def _get_slot(self, request: Any) -> int:
        if (payload := vllm_internals.get_payload(request)) is None:  # one of vLLM's own warm-up requests
            return len(self.slots) - 1
        if request.lora_name not in self.loaded:
            is_full = len(self.loaded) == len(self.slots) - 1
            slot = self.loaded[request.lora_name] = self.loaded.popitem(last=False)[1] if is_full else len(self.loaded)
            vector = from_bytes(base64.b64decode(payload), torch.float32)
            self.slots[slot].view(-1).copy_(self._upload_tensor(torch.cat([vector, vector.new_zeros(1)])[self.indices]))
        return self.loaded[request.lora_name]

    def remove_all_adapters(self) -> None:
        self.loaded.clear()

    def list_adapters(self) -> set[int]:
        return set()

    def supports_tower_connector_lora(self) -> bool:
        return False

    def get_dummy_lora_warmup_rank(self, default_rank: int) -> int:
        return default_rank

    def dummy_lora_cache(self) -> Any:
        return nullcontext()

    def add_dummy_lora(self, request: Any, rank: int) -> bool:
        """A warm-up needs no slot of its own."""
        return True


def _keep_cache_finite(_: nn.Module, args: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """vLLM reuses a cache block without clearing it, and masks the unused values by a factor of 0.

    So one adapter's NaN would reach the next request in that block. The largest finite value still overflows later,
    which fails the request that caused it.
    """
    cached = [None if x is None else x.nan_to_num(nan=torch.finfo(x.dtype).max) for x in args[1:3]]
    return (*args[:1], *cached, *args[3:])


class _Slice(NamedTuple):
    index: int  # type: ignore[assignment]  # of its R in a vector
    down: Tensor
    up: Tensor


def _match_slices(
    model: nn.Module, name: str, parts: Sequence[int | None], factors: Sequence[tuple[Tensor, Tensor]]
) -> list[_Slice | None]:
    """vLLM may divide one of the checkpoint's layers into several slices, which then share its R."""
    slices = [None if index is None else _Slice(index, *factors[index]) for index in parts]
    sizes = vllm_internals.get_output_sizes(model, name)
    adapted = [part for part in slices if part]
    if len(sizes) <= len(parts) or len(parts) == 1 or len(adapted) < len(parts):
        return slices
    result: list[_Slice | None] = []
    for part in adapted:
        up = part.up
        while len(up):
            result.append(part._replace(up=up[: (size := sizes[len(result)])]))
            up = up[size:]
    return result


def _build_gather_indices(ranks: Sequence[int], order: Sequence[int | None]) -> Tensor:
    """For each value of a slot, its index in a vector, or one past the end where a smaller matrix leaves a zero."""
    size = sum(rank**2 for rank in ranks)
    widest = max(ranks)
    parts = torch.arange(size).split([rank**2 for rank in ranks])
    indices = torch.full((len(order), widest, widest), size)
    for row, index in enumerate(order):
        if index is not None:
            indices[row, : ranks[index], : ranks[index]] = parts[index].view(ranks[index], -1).T
    return indices.flatten()


class _SharedBasisUpdate:
    """One layer of vLLM, which may fuse several of the checkpoint's. A slot holds each one's Rᵀ, from `start` on."""

    def __init__(self, manager: SlotManager, start: int, downs: list[Tensor], ups: list[Tensor]) -> None:
        self.manager = manager
        self.count = len(downs)
        rank = manager.slots.shape[-1]
        self.table = manager.table.view(-1, rank).narrow(0, start * rank, manager.slots.numel() // rank)
        self.rows = manager.rows[self.count].view(-1)
        self.row_starts = manager.row_starts
        self.down = torch.cat([down[:rank] for down in downs])
        self.up = torch.block_diag(*(up[:, :rank].T for up in ups))

    def add_lora_linear(self, output: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
        if not torch.compiler.is_compiling() and self.manager.is_idle and x.is_cpu:  # no graph is being recorded
            return output
        tokens = x.shape[0]
        projected = linear(x, self.down).view(-1)
        rows = self.rows[: projected.shape[0]]
        starts = self.row_starts[: tokens * self.count]
        # A vector times Rᵀ is a weighted sum of its rows. Taken so, no token needs a copy of its R.
        mixed = torch.embedding_bag(self.table, rows, starts, per_sample_weights=projected)[0]
        return output.addmm_(mixed.view(tokens, -1), self.up)


def register_plugin() -> None:
    if os.environ.get(BASES_VARIABLE):
        replace_lora_manager(SlotManager)
