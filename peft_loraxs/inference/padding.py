"""Splits a padded batch into sub-batches of similar length, so that little of the computation is padding."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

Batch = dict[str, Tensor]
_PER_TOKEN = {"input_ids", "attention_mask", "token_type_ids"}
# What one more forward pass costs, in tokens.
_CPU_PASS_COST, _ACCELERATOR_PASS_COST = 80, 4000


def split_by_length(inputs: Mapping[str, Tensor]) -> Iterator[tuple[list[int], Batch]]:
    """Yield the row indices and the inputs of each sub-batch. Anything but plain text stays one batch."""
    mask, labels = inputs.get("attention_mask"), inputs.get("labels")
    is_text = "input_ids" in inputs and inputs.keys() <= _PER_TOKEN | {"labels"}
    if not (is_text and isinstance(mask, Tensor) and mask.ndim == 2):
        yield list(range(len(next(iter(inputs.values()))))), dict(inputs)
        return
    token_keys, is_used = inputs.keys() & _PER_TOKEN, mask.bool()
    if labels is not None and labels.shape == mask.shape and not labels.is_floating_point():
        token_keys, is_used = token_keys | {"labels"}, is_used | (labels != -100)
    lengths = (is_used * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).clamp_min(1).tolist()
    for rows in group_by_length(lengths, mask.device):
        yield rows, {key: x[rows, : lengths[rows[0]]] if key in token_keys else x[rows] for key, x in inputs.items()}


def trim_padding(inputs: Batch) -> Batch:
    """Remove the columns that only other rows of a batch have needed."""
    mask = inputs.get("attention_mask")
    if mask is None or mask.ndim != 2 or not inputs.keys() <= _PER_TOKEN | {"labels"}:
        return inputs
    is_used = mask.any(0)
    if "labels" in inputs and inputs["labels"].shape == mask.shape:
        is_used |= (inputs["labels"] != -100).any(0)
    columns = is_used.nonzero()[:, 0].tolist() or [0]
    return {key: x[:, columns[0] : columns[-1] + 1] if x.shape == mask.shape else x for key, x in inputs.items()}


def group_by_length(lengths: Sequence[int], device: torch.device) -> list[list[int]]:
    """Return the indices of the rows that share each forward pass, longest first."""
    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    return _split_rows(longest_first, lengths, _CPU_PASS_COST if device.type == "cpu" else _ACCELERATOR_PASS_COST)


def _split_rows(rows: list[int], lengths: Sequence[int], pass_cost: int) -> list[list[int]]:
    """Split where it saves the most padding, as long as that exceeds `pass_cost`."""
    saved, cut = max(((lengths[rows[0]] - lengths[row]) * (len(rows) - index), index) for index, row in enumerate(rows))
    if saved <= pass_cost:
        return [rows]
    return _split_rows(rows[:cut], lengths, pass_cost) + _split_rows(rows[cut:], lengths, pass_cost)
