"""A causal model's batch as one sequence: the prefix that all rows share, then the rest of each row.

Every layer but attention then computes no padding, and computes the prefix once. Attention restores the rows, so
that they never attend to each other.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from ..basis import get_working_dtype

_MIN_PREFIX_LENGTH = 16  # a shorter one saves less than its own call of attention costs
_CPU_LOGITS = 1 << 23
_ACCELERATOR_LOGITS = 1 << 27


class _AttentionGroup(NamedTuple):
    """One call of attention. The indices point into the packed sequence."""

    queries: Tensor  # (rows, tokens)
    keys: Tensor
    mask: Tensor | None  # None means causal
    unpadded: Tensor | None  # the outputs to keep, if some are padding


class PackedBatch:
    """An `AttentionLayout` for a batch that is padded on the right. Each user's rows become one sequence."""

    def __init__(self, input_ids: Tensor, attention_mask: Tensor, user_count: int) -> None:
        users = list(map(_PackedRows, input_ids.chunk(user_count), attention_mask.chunk(user_count)))
        self.input_ids = pad_sequence([user.input_ids for user in users], batch_first=True)
        self.position_ids = pad_sequence([user.position_ids for user in users], batch_first=True)
        width = self.input_ids.shape[1]
        self.token_indices = torch.cat([user.token_indices + index * width for index, user in enumerate(users)])
        self.users = users

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        if len(self.users) == 1:  # without the copies
            return self.users[0].compute_attention(query.squeeze(0), key.squeeze(0), value.squeeze(0), scale, dropout)[
                None
            ]
        parts = zip(self.users, query, key, value, strict=True)
        return pad_sequence(
            [user.compute_attention(q, k, v, scale, dropout) for user, q, k, v in parts], batch_first=True
        )


class _PackedRows:
    def __init__(self, input_ids: Tensor, attention_mask: Tensor) -> None:
        is_token = attention_mask.bool()
        row_count, width = input_ids.shape
        is_shared = ((input_ids == input_ids[0]) & is_token).all(0)[:-1]
        shared_length = int(is_shared.cumprod(0).sum()) if row_count > 1 else 0
        prefix = shared_length if shared_length >= _MIN_PREFIX_LENGTH else 0
        columns = torch.arange(width, device=input_ids.device)
        is_suffix = is_token[:, prefix:]
        suffix_indices = is_suffix.flatten().nonzero()[:, 0]
        positions = prefix + suffix_indices % (width - prefix)
        self.position_ids = torch.cat([columns[:prefix], positions])
        self.input_ids = torch.cat([input_ids[0, :prefix], input_ids[:, prefix:].flatten()[suffix_indices]])
        # The index of each (row, column) in the sequence. Padding repeats its row's last token.
        counts = is_suffix.flatten().cumsum(0).view_as(is_suffix)
        suffix = torch.where(is_suffix.any(1, keepdim=True), prefix - 1 + counts, 0)
        self.token_indices = torch.cat([columns[:prefix].expand(row_count, -1), suffix], dim=1)
        self.groups = []
        if prefix:
            self.groups.append(_AttentionGroup(columns[None, :prefix], columns[None, :prefix], None, None))
        mask = columns <= columns[prefix:, None] if prefix else None
        if not input_ids.is_cpu:  # where one call with padding costs less than one for each row
            self.groups.append(
                _AttentionGroup(self.token_indices[:, prefix:], self.token_indices, mask, suffix_indices)
            )
            return
        for indices, length in zip(self.token_indices.split(1), is_token.sum(1).tolist(), strict=True):
            if length > prefix:
                row_mask = None if mask is None else mask[: length - prefix, :length]
                self.groups.append(_AttentionGroup(indices[:, prefix:length], indices[:, :length], row_mask, None))

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        # On a CPU, attention's backward pass is several times slower in 16 bits.
        dtype = torch.float32 if query.is_cpu and value.dtype.itemsize == 2 else value.dtype
        query_indices = [x.queries for x in self.groups]
        key_indices = [x.keys for x in self.groups]
        states = (
            _gather_groups(query, query_indices),
            _gather_groups(key, key_indices),
            _gather_groups(value, key_indices),
        )
        outputs = []
        with torch.autocast(query.device.type, enabled=False):
            for (_, _, mask, unpadded), q, k, v in zip(self.groups, *states, strict=True):
                output = scaled_dot_product_attention(
                    q.to(dtype), k.to(dtype), v.to(dtype), mask, dropout, mask is None, scale=scale, enable_gqa=True
                )
                output = output.transpose(1, 2).flatten(0, 1)
                outputs.append(output if unpadded is None else output.index_select(0, unpadded))
        return torch.cat(outputs).to(value.dtype)


def _gather_groups(states: Tensor, groups: list[Tensor]) -> list[Tensor]:
    """From (heads, tokens, size), return (rows, heads, tokens, size) for each group. One gather serves them all."""
    gathered = states.transpose(0, 1).index_select(0, torch.cat([indices.flatten() for indices in groups]))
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
