"""The keys and values of running sequences, and the attention over them.

A sequence attends only to its own slot, so its cost and its result do not depend on any other. A few sequences of
similar length share a pool, and so one call of attention. Nothing outlives its request, so no prefix is shared.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import PreTrainedModel

from ...compat.patches import get_sliding_window

_POOL_SLOTS = 8  # a pool is copied whenever it changes, so it stays small
_GROWTH = 1.125
_MAX_SLACK = 1.3  # a sequence joins no pool whose slots are longer than this many times its own length
_SPARE_TOKENS = 32
MAX_OVERHEAD = _GROWTH * _MAX_SLACK  # a slot's capacity, over its sequence's length and 2 · _SPARE_TOKENS


class PromptChunk(NamedTuple):
    buffer: Tensor  # (layers, 2, heads, tokens, size), for the entire prompt
    start: int
    stop: int


class KVCache:
    def __init__(self, root: PreTrainedModel) -> None:
        """Runs the model on one token, to learn the shapes."""
        self.pools: list[_Pool] = []
        self._keys: dict[int, Tensor] = {}
        zeros = torch.zeros(1, 1, dtype=torch.long, device=root.device)
        root(input_ids=zeros, position_ids=zeros, attention_layout=self, use_cache=False)
        self.windows = [get_sliding_window(root, index) for index in range(len(self._keys))]
        self.token_bytes = self.allocate_buffer(1).nbytes

    def compute_attention(self, layer: int, query: Tensor, key: Tensor, *_: object) -> Tensor:
        self._keys[layer] = key
        return torch.zeros_like(query).transpose(1, 2)

    def estimate_bytes(self, token_count: int) -> int:
        """Return the most memory that a sequence takes until it has this length."""
        return int(MAX_OVERHEAD * (token_count + 2 * _SPARE_TOKENS) * self.token_bytes)

    def count_fitting_tokens(self, byte_count: int) -> int:
        return int(byte_count / (MAX_OVERHEAD * self.token_bytes)) - 2 * _SPARE_TOKENS

    def allocate_buffer(self, token_count: int) -> Tensor:
        _, heads, _, size = self._keys[0].shape
        return self._keys[0].new_empty(len(self._keys), 2, heads, token_count, size)

    def insert_sequence(self, sequence: Hashable, buffer: Tensor) -> None:
        length = buffer.shape[3]
        pools = [x for x in self.pools if length < x.capacity <= _MAX_SLACK * length + 2 * _SPARE_TOKENS]
        pool = next((x for x in pools if len(x.lengths) < _POOL_SLOTS), None) or _Pool(buffer)
        pool.append_slot(sequence, buffer)
        if pool not in self.pools:
            self.pools.append(pool)

    def remove_sequences(self, sequences: Sequence[Hashable]) -> None:
        for pool in self.pools:
            pool.remove_slots(sequences)
        self.pools = [pool for pool in self.pools if pool.lengths]

    def prepare_decoding(self) -> tuple[dict[Hashable, int], DecodeLayout]:
        """Make space for one more token of every sequence. Return their positions in batch order, and the layout."""
        for pool in self.pools:
            pool.grow_if_full()
        positions = {sequence: length for pool in self.pools for sequence, length in pool.lengths.items()}
        return positions, DecodeLayout(self.pools, self.windows)

    def finish_decoding(self) -> None:
        for pool in self.pools:
            pool.lengths = {sequence: length + 1 for sequence, length in pool.lengths.items()}


class _Pool:
    """One slot for each of its sequences, all of one capacity. Unused tokens are 0: a mask does not hide NaN."""

    def __init__(self, like: Tensor) -> None:
        self.lengths: dict[Hashable, int] = {}
        self.slots = like.new_empty(0, *like.shape[:3], _choose_capacity(like.shape[3]), like.shape[4])

    @property
    def capacity(self) -> int:
        return self.slots.shape[4]

    def append_slot(self, sequence: Hashable, buffer: Tensor) -> None:
        length = buffer.shape[3]
        self.slots = torch.cat([self.slots, pad(buffer, (0, 0, 0, self.capacity - length))[None]])
        self.lengths[sequence] = length

    def remove_slots(self, sequences: Sequence[Hashable]) -> None:
        slots = [slot for sequence, slot in zip(self.lengths, self.slots, strict=True) if sequence not in sequences]
        if len(slots) < len(self.lengths):
            self.slots = torch.stack(slots) if slots else self.slots[:0]
            self.lengths = {sequence: length for sequence, length in self.lengths.items() if sequence not in sequences}

    def grow_if_full(self) -> None:
        if max(self.lengths.values()) == self.capacity:
            self.slots = pad(self.slots, (0, 0, 0, _choose_capacity(self.capacity) - self.capacity))


def _choose_capacity(length: int) -> int:
    return int(_GROWTH * length) + _SPARE_TOKENS


class DecodeLayout:
    """An `AttentionLayout` for one new token of each sequence, pool after pool."""

    def __init__(self, pools: Sequence[_Pool], windows: Sequence[int | None]) -> None:
        self.windows = windows
        self.sizes = [len(pool.lengths) for pool in pools]
        self.groups = []
        device = pools[0].slots.device
        lengths = torch.tensor([length for pool in pools for length in pool.lengths.values()], device=device)
        for pool, positions in zip(pools, lengths.split(self.sizes), strict=True):
            width = max(pool.lengths.values()) + 1
            distances = (positions[:, None] - torch.arange(width, device=device))[:, None, None]
            masks = {x: _build_mask(distances, x or width, pool.slots) for x in set(windows)}
            slots = pool.slots[:, :, :, :, :width].permute(1, 2, 0, 3, 4, 5)
            self.groups.append((slots, torch.arange(len(positions), device=device), positions, masks))

    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        outputs = []
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])  # heads that share keys act as tokens
        new_states = torch.stack([key, value], 1)[:, :, :, 0]
        parts = zip(self.groups, grouped.split(self.sizes), new_states.split(self.sizes), strict=True)
        for (slots, rows, positions, masks), queries, states in parts:
            cache = slots[layer]
            cache[:, rows, :, positions] = states
            outputs.append(
                scaled_dot_product_attention(queries, cache[0], cache[1], masks[self.windows[layer]], scale=scale)
            )
        return torch.cat(outputs).view(len(query), 1, query.shape[1], -1)


class PrefillLayout:
    """An `AttentionLayout` for one chunk of a prompt in each row, padded on the left."""

    def __init__(self, chunks: Sequence[PromptChunk], windows: Sequence[int | None]) -> None:
        self.chunks = chunks
        self.windows = windows
        self.masks = []
        for buffer, start, stop in chunks:
            columns = torch.arange(stop, device=buffer.device)
            distances = columns[start:, None] - columns
            self.masks.append(
                {x: _build_mask(distances, x or stop, buffer) if start or x else None for x in set(windows)}
            )

    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        output = torch.zeros_like(query)
        states = torch.stack([key, value], 1)
        for row, ((buffer, start, stop), masks) in enumerate(zip(self.chunks, self.masks, strict=True)):
            cache = buffer[layer, :, None, :, :stop]
            mask = masks[self.windows[layer]]
            cache[:, 0, :, start:] = states[row, :, :, start - stop :]
            if mask is not None and not query.is_cpu:  # CUDA has no fused kernel for a mask with shared keys
                cache = cache.repeat_interleave(query.shape[1] // key.shape[1], dim=2)
            queries = query[row : row + 1, :, start - stop :]
            output[row : row + 1, :, start - stop :] = scaled_dot_product_attention(
                queries,
                cache[0],
                cache[1],
                mask,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=cache.shape[2] < query.shape[1],
            )
        return output.transpose(1, 2)


def _build_mask(distances: Tensor, window: int, like: Tensor) -> Tensor:
    """Attention would convert a boolean mask to this form in every layer."""
    return like.new_zeros(distances.shape).masked_fill_((distances < 0) | (distances >= window), -torch.inf)
