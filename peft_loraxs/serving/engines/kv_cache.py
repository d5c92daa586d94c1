"""The keys and values of running sequences, and the attention over them.

A sequence attends only to its own slot, so its cost and its result do not depend on any other. Sequences of similar
length share a pool, and so one call of attention. Nothing outlives its request, so no prefix can pass to another.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from ...compat.patches import get_sliding_window

_MIN_CAPACITY = 64


class PromptChunk(NamedTuple):
    buffer: Tensor  # (layers, 2, heads, tokens, size), for the entire prompt
    start: int
    stop: int


class KVCache:
    def __init__(self, root: PreTrainedModel) -> None:
        """Runs the model on one token, to learn the shapes."""
        self.pools: dict[int, _Pool] = {}
        self._pool_by_sequence: dict[Hashable, _Pool] = {}
        self._keys: dict[int, Tensor] = {}
        zeros = torch.zeros(1, 1, dtype=torch.long, device=root.device)
        root(input_ids=zeros, position_ids=zeros, attention_layout=self, use_cache=False)
        self.windows = [get_sliding_window(root, index) for index in range(len(self._keys))]

    def compute_attention(self, layer: int, query: Tensor, key: Tensor, *_: object) -> Tensor:
        self._keys[layer] = key
        return torch.zeros_like(query).transpose(1, 2)

    def allocate_buffer(self, token_count: int) -> Tensor:
        _, heads, _, size = self._keys[0].shape
        return self._keys[0].new_empty(len(self._keys), 2, heads, token_count, size)

    def insert_sequence(self, sequence: Hashable, buffer: Tensor) -> None:
        capacity = max(_MIN_CAPACITY, 1 << buffer.shape[3].bit_length())
        pool = self.pools.get(capacity) or _Pool(capacity, buffer)
        pool.append_slot(sequence, buffer)
        self.pools[capacity] = self._pool_by_sequence[sequence] = pool

    def remove_sequence(self, sequence: Hashable) -> None:
        if (pool := self._pool_by_sequence.pop(sequence, None)) is not None:
            pool.remove_slot(sequence)
            if not pool.sequences:
                del self.pools[pool.capacity]

    def prepare_decoding(self) -> tuple[list[Hashable], list[int], DecodeLayout]:
        """Reserve one more token for every sequence. Return them in batch order, their positions, and the layout."""
        for pool in list(self.pools.values()):
            for sequence in [
                x for x, length in zip(pool.sequences, pool.lengths, strict=True) if length == pool.capacity
            ]:
                buffer = pool.slots[pool.sequences.index(sequence)].clone()
                self.remove_sequence(sequence)
                self.insert_sequence(sequence, buffer)
        pools = list(self.pools.values())
        layout = DecodeLayout(pools, self.windows)
        positions = [length for pool in pools for length in pool.lengths]
        for pool in pools:
            pool.lengths = [length + 1 for length in pool.lengths]
        return [sequence for pool in pools for sequence in pool.sequences], positions, layout


class _Pool:
    """Slots of one capacity. The first `len(sequences)` are in use."""

    def __init__(self, capacity: int, like: Tensor) -> None:
        self.capacity = capacity
        self.sequences = list[Hashable]()
        self.lengths = list[int]()
        self.slots = like.new_empty(1, *like.shape[:3], capacity, like.shape[4])

    def append_slot(self, sequence: Hashable, buffer: Tensor) -> None:
        index = len(self.sequences)
        length = buffer.shape[3]
        if index == len(self.slots):
            slots = self.slots.new_empty(2 * index, *self.slots.shape[1:])
            slots[:index], self.slots = self.slots, slots
        self.slots[index, :, :, :, :length] = buffer
        self.slots[index, :, :, :, length:] = 0  # a mask does not hide a NaN that an earlier sequence has left
        self.sequences.append(sequence)
        self.lengths.append(length)

    def remove_slot(self, sequence: Hashable) -> None:
        index = self.sequences.index(sequence)
        last = len(self.sequences) - 1
        if index != last:
            self.slots[index] = self.slots[last]
        self.sequences[index] = self.sequences[last]
        self.lengths[index] = self.lengths[last]
        del self.sequences[last], self.lengths[last]


class DecodeLayout:
    """An `AttentionLayout` for one new token of each sequence, pool after pool."""

    def __init__(self, pools: Sequence[_Pool], windows: Sequence[int | None]) -> None:
        self.windows = windows
        self.groups = []
        for pool in pools:
            device = pool.slots.device
            width = max(pool.lengths) + 1
            positions = torch.tensor(pool.lengths, device=device)
            distances = (positions[:, None] - torch.arange(width, device=device))[:, None, None]
            masks = {x: (distances >= 0) & (distances < (x or width)) for x in set(windows)}
            slots = pool.slots[: len(positions), :, :, :, :width].permute(1, 2, 0, 3, 4, 5)
            self.groups.append((slots, torch.arange(len(positions), device=device), positions, masks))
        self.sizes = [len(pool.sequences) for pool in pools]

    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        outputs = []
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])  # heads that share keys act as tokens
        parts = zip(
            self.groups,
            grouped.split(self.sizes),
            torch.stack([key, value], 1)[:, :, :, 0].split(self.sizes),
            strict=True,
        )
        for (slots, rows, positions, masks), queries, states in parts:
            (cache := slots[layer])[:, rows, :, positions] = states
            mask = masks[self.windows[layer]]
            outputs.append(scaled_dot_product_attention(queries, cache[0], cache[1], mask, scale=scale))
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
                {x: (distances >= 0) & (distances < (x or stop)) if start or x else None for x in set(windows)}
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
            queries = query[row : row + 1, :, start - stop :]
            output[row : row + 1, :, start - stop :] = scaled_dot_product_attention(
                queries, cache[0], cache[1], mask, is_causal=mask is None, scale=scale, enable_gqa=True
            )
        return output.transpose(1, 2)
