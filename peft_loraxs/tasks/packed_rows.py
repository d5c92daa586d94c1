"""A causal model's batch as one sequence: the prefix that all rows share, then the rest of each row.

Every layer but attention then computes no padding, and computes the prefix once. Attention restores the rows, so
that they never attend to each other.
"""

from itertools import batched, takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn.functional import scaled_dot_product_attention

from ..basis import get_working_dtype
from .batching import plan_batches

_MIN_PREFIX_LENGTH = 16  # a shorter one saves less than its own call of attention costs
_ATTENTION_CALL_COST = 30  # on a CPU, in tokens of padding
_WIDTH_MULTIPLE = 64
_CPU_LOGITS = 1 << 23
_ACCELERATOR_LOGITS = 1 << 27


class _AttentionGroup(NamedTuple):
    """One call of attention. The indices point into the packed sequence."""

    queries: Tensor  # (rows, tokens)
    keys: Tensor
    mask: Tensor | None  # None means causal


class PackedBatch:
    """An `AttentionLayout` for a batch that is padded on the right. Each user has an equal, adjacent share of its rows.

    With several users, the sequence is cut into blocks that each belong to one user, and so can take that user's R.
    """

    def __init__(self, input_ids: Tensor, attention_mask: Tensor, user_count: int, block_size: int) -> None:
        device = input_ids.device
        rows, masks = torch.stack([input_ids, attention_mask]).tolist()  # the only read of the device
        lengths = list(map(sum, masks))
        tokens: list[tuple[int, int]] = []  # each has its id and its position
        indices: list[list[int]] = []  # of each row's tokens in the sequence
        prefixes = []  # of each row
        block_users = []
        for user, members in enumerate(batched(range(len(rows)), len(rows) // user_count)):
            texts = [rows[row][: lengths[row]] for row in members]
            prefix = _measure_shared_prefix(texts)
            start = len(tokens)
            tokens += zip(texts[0], range(prefix), strict=False)
            for text in texts:
                indices.append([*range(start, start + prefix), *range(len(tokens), len(tokens) + len(text) - prefix)])
                tokens += zip(text[prefix:], range(prefix, len(text)), strict=True)
                prefixes.append(prefix)
            if user_count > 1:
                tokens += tokens[-1:] * (-len(tokens) % block_size)
                block_users += [user] * ((len(tokens) - start) // block_size)
        packed = torch.tensor(tokens).T.to(device).view(2, max(1, len(block_users)), -1)
        self.input_ids, self.position_ids = packed
        self.block_users = torch.tensor(block_users, device=device)
        self.token_indices = _pad_indices(indices, input_ids.shape[1]).to(device)
        self.groups = _plan_attention(indices, prefixes, device)
        self._output_indices = _find_output_indices(self.groups, len(tokens)).to(device)
        self.groups = [
            group._replace(queries=group.queries.to(device), keys=group.keys.to(device)) for group in self.groups
        ]

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        # On a CPU, attention's backward pass is several times slower in 16 bits.
        dtype = torch.float32 if query.is_cpu and value.dtype.itemsize == 2 else value.dtype
        queries = _gather_groups(query, [group.queries for group in self.groups])
        keys, values = (_gather_groups(x, [group.keys for group in self.groups]) for x in (key, value))
        outputs = []
        with torch.autocast(query.device.type, enabled=False):
            for (_, _, mask), q, k, v in zip(self.groups, queries, keys, values, strict=True):
                output = scaled_dot_product_attention(
                    q.to(dtype), k.to(dtype), v.to(dtype), mask, dropout, mask is None, scale=scale, enable_gqa=True
                )
                outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_indices).unflatten(0, (len(query), -1)).to(value.dtype)


def _measure_shared_prefix(texts: list[list[int]]) -> int:
    """Each text keeps at least one token of its own."""
    length = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))))
    length = min(length, min(map(len, texts)) - 1)
    return length if len(texts) > 1 and length >= _MIN_PREFIX_LENGTH else 0


def _pad_indices(rows: list[list[int]], width: int) -> Tensor:
    """Padding repeats its row's last token, so it never reads another user's."""
    return torch.tensor([row + row[-1:] * (width - len(row)) for row in rows])


def _plan_attention(indices: list[list[int]], prefixes: list[int], device: torch.device) -> list[_AttentionGroup]:
    if device.type != "cpu":  # one call with no mask has a fused kernel, and cuDNN compiles one for each width
        width = -(-max(map(len, indices)) // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
        return [_AttentionGroup(padded := _pad_indices(indices, width), padded, None)]
    groups = []
    causal_rows = list({row[0]: row[: prefix or None] for row, prefix in zip(indices, prefixes, strict=True)}.values())
    for members in plan_batches(list(map(len, causal_rows)), len(causal_rows), _ATTENTION_CALL_COST):
        padded = _pad_indices([causal_rows[member] for member in members], len(causal_rows[members[0]]))
        groups.append(_AttentionGroup(padded, padded, None))
    for row, prefix in zip(indices, prefixes, strict=True):
        if prefix:
            keys = torch.tensor([row])
            groups.append(_AttentionGroup(keys[:, prefix:], keys, keys <= keys[0, prefix:, None]))
    return groups


def _find_output_indices(groups: list[_AttentionGroup], token_count: int) -> Tensor:
    """Return the first output of each token among those of all groups. A block's padding takes the token before it."""
    queries = torch.cat([group.queries.flatten() for group in groups])
    first = torch.full((token_count,), -1).scatter_reduce(
        0, queries, torch.arange(len(queries)), "amin", include_self=False
    )
    return first[torch.arange(token_count).where(first >= 0, 0).cummax(0).values]


def _gather_groups(states: Tensor, groups: list[Tensor]) -> list[Tensor]:
    """From (blocks, heads, tokens, size), return (rows, heads, tokens, size) for each group, in one gather."""
    gathered = (
        states.transpose(1, 2).flatten(0, 1).index_select(0, torch.cat([indices.flatten() for indices in groups]))
    )
    parts = gathered.split([indices.numel() for indices in groups])
    return [part.unflatten(0, indices.shape).transpose(1, 2) for part, indices in zip(parts, groups, strict=True)]


def compute_token_losses(states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Return each token's loss, from `states` (tokens, hidden) and `weight` (vocabulary, hidden)."""
    needs_gradient = torch.is_grad_enabled() and states.requires_grad
    return _ChunkedCrossEntropy.apply(states.to(weight.dtype), weight, bias, targets, needs_gradient)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The forward pass also computes the gradient of each token's loss, so no logit is kept or computed twice."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, needs_gradient: bool
    ) -> Tensor:
        chunk_size = max(1, (_CPU_LOGITS if states.is_cpu else _ACCELERATOR_LOGITS) // len(weight))
        losses = []
        gradients = []
        for chunk, indices in zip(states.split(chunk_size), targets[:, None].split(chunk_size), strict=True):
            logits = torch.nn.functional.linear(chunk, weight, bias)
            log_probabilities = logits.log_softmax(1, dtype=get_working_dtype(logits.dtype))
            losses.append(-log_probabilities.gather(1, indices)[:, 0])
            if needs_gradient:
                errors = log_probabilities.exp_().scatter_(1, indices, torch.expm1(-losses[-1][:, None]))
                gradients.append(errors.to(weight.dtype) @ weight)
        if needs_gradient:
            ctx.save_for_backward(torch.cat(gradients))
        return torch.cat(losses)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, loss_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors  # type: ignore[attr-defined]
        return (gradients * loss_gradients[:, None]).to(gradients.dtype), None, None, None, None
