"""The one way to group rows by length, so that little of a forward pass is spent on padding."""

from collections.abc import Iterable, Sequence
from itertools import batched

import torch
from torch import Tensor

from ..mixed_batch.calls import slice_inputs

Batch = dict[str, Tensor]
_PER_TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
# What one more forward pass costs, in tokens.
_CPU_PASS_COST = 80
_ACCELERATOR_PASS_COST = 4000


def get_pass_cost(device: torch.device) -> float:
    return _CPU_PASS_COST if device.type == "cpu" else _ACCELERATOR_PASS_COST


def plan_batches(lengths: Sequence[int], batch_size: int, pass_cost: float) -> list[list[int]]:
    """Return the indices of the rows of each batch, longest first. A batch is split where that saves `pass_cost`."""

    def split_rows(rows: list[int]) -> list[list[int]]:
        savings = [(lengths[rows[0]] - lengths[row]) * (len(rows) - index) for index, row in enumerate(rows)]
        if max(savings) <= pass_cost:
            return [rows]
        cut = savings.index(max(savings))
        return split_rows(rows[:cut]) + split_rows(rows[cut:])

    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    return [batch for rows in batched(longest_first, batch_size) for batch in split_rows(list(rows))]


def split_by_length(batch: Batch, groups: Iterable[list[int]] | None = None) -> list[tuple[list[int], Batch]]:
    """Return the row indices and the inputs of each part of a padded batch, without the padding that it does not need.

    `groups` sets the rows of the parts. Anything but plain text keeps its padding, and by default stays one batch.
    """
    mask = batch.get("attention_mask")
    is_text = "input_ids" in batch and batch.keys() <= _PER_TOKEN_INPUTS | {"labels"}
    if not is_text or mask is None or mask.ndim != 2:
        if groups is None:
            return [(list(range(len(next(iter(batch.values()))))), batch)]
        return [(rows, slice_inputs(batch, rows)) for rows in groups]
    token_keys = set(_PER_TOKEN_INPUTS)
    is_used = mask.bool()
    labels = batch.get("labels")
    if labels is not None and labels.shape == mask.shape and not labels.is_floating_point():
        token_keys.add("labels")
        is_used = is_used | (labels != -100)
    lengths = (is_used * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).clamp_min(1).tolist()
    parts = []
    for rows in groups or plan_batches(lengths, len(lengths), get_pass_cost(mask.device)):
        width = max(lengths[row] for row in rows)
        parts.append((rows, {key: x[rows, :width] if key in token_keys else x[rows] for key, x in batch.items()}))
    return parts
