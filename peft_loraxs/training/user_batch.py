"""The adapters being trained together, and an optimizer in which no user affects another."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.vector_type import AdapterVector, Head, VectorMetadata, attach_metadata, to_plain_tensor
from ..layers import LayerAdapter
from ..optim import soap, steps
from ..optim.rates import derive_rates


class UserBatch:
    """One row of `values` for each user: the adapter vector, then those tensors of its head that are trained.

    Users may have different numbers of classes, so the rows are as long as the longest and end in zeros.
    """

    def __init__(self, starts: Mapping[str, AdapterVector], head_keys: Sequence[str], device: torch.device) -> None:
        self.starts, self.head_keys = starts, list(head_keys)
        self.rows = {name: row for row, name in enumerate(starts)}
        self.heads = [vector.head for vector in starts.values()]
        rows = [
            torch.cat(
                [to_plain_tensor(vector), *(head["tensors"][key].flatten().to(vector) for key in head_keys if head)]
            )
            for vector, head in zip(starts.values(), self.heads, strict=True)
        ]
        self.vector_size = len(next(iter(starts.values()), ()))
        self.values = torch.nn.utils.rnn.pad_sequence(rows or [torch.empty(0)], batch_first=True).to(device)
        self.is_trained = torch.zeros(len(starts), dtype=torch.bool)
        self.failed_rows: set[int] = set()  # of the users who had a NaN or infinite gradient

    def get_head(self, row: int, values: Tensor) -> Head | None:
        """The user's head, with views of `values` for the tensors that are trained."""
        if (start := self.heads[row]) is None:
            return None
        tensors, position = dict(start["tensors"]), self.vector_size
        for key in self.head_keys:
            tensors[key] = values[position : position + tensors[key].numel()].view(tensors[key].shape)
            position += tensors[key].numel()
        return {**start, "tensors": tensors, "statistics": None}

    def get_vector(self, name: str) -> AdapterVector:
        values = self.values[self.rows[name]]
        metadata: VectorMetadata = {**self.starts[name].origin, "head": self.get_head(self.rows[name], values)}
        return attach_metadata(values[: self.vector_size], metadata)


class UserBatchOptimizer(torch.optim.Optimizer):
    """Each user has their own moments, step count, mean loss and clipping.

    The first group's rate is that of R. The second's starts at 1, and multiplies each user's own rate for the head.
    """

    def __init__(
        self,
        users: UserBatch,
        adapters: Sequence[LayerAdapter],
        lr: float,
        head_rates: Sequence[float],
        decay: float,
        max_norm: float,
    ) -> None:
        self.users, self.head_rates, self.max_norm = users, head_rates, max_norm
        # Neighbouring layers of one rank are one stack of matrices. Usually that is the entire vector.
        layers = zip(adapters, derive_rates(adapters)[1], strict=True)
        self.stacks = [
            (rank, users.values.new_tensor([share for _, share in run])[:, None, None])
            for rank, run in groupby(layers, lambda layer: layer[0].rank)
        ]
        self.parts = [self._split_row(row) for row in users.values]
        matrices, heads = [part for parts in self.parts for part in parts[:-1]], [parts[-1] for parts in self.parts]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": heads, "lr": 1.0}]
        super().__init__(groups, {"lr": lr, "weight_decay": decay})
        self._pending: dict[int, tuple[Tensor, Tensor]] = {}
        self.schedules: Sequence[Sequence[float]] = ()  # for each user, a factor of the rate at each of their steps

    def _split_row(self, row: Tensor) -> list[Tensor]:
        """Views of each stack of matrices, and of the head."""
        sizes = [len(shares) * rank**2 for rank, shares in self.stacks]
        *stacks, head = row.split([*sizes, len(row) - sum(sizes)])
        return [*(stack.view(-1, rank, rank) for stack, (rank, _) in zip(stacks, self.stacks, strict=True)), head]

    def accumulate_gradients(self, rows: Sequence[int], grads: Tensor, counts: Tensor) -> None:
        """For each of these users: the gradient of their summed loss, and how many labels that sums over."""
        for row, grad, count in zip(rows, grads, counts, strict=True):
            before = self._pending.get(row)
            self._pending[row] = (grad, count) if before is None else (before[0] + grad, before[1] + count)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if not self._pending or not (grads := self._compute_mean_gradients()):
            return
        self.users.is_trained[list(grads)] = True
        (lr, head_lr), decay = (group["lr"] for group in self.param_groups), self.param_groups[0]["weight_decay"]
        updates = []
        for row, grad in grads.items():
            factor = self.schedules[row][self.state[self.parts[row][0]].get("step", 0)] if self.schedules else 1.0
            rates = [*(factor * lr * shares for _, shares in self.stacks), factor * head_lr * self.head_rates[row]]
            parts = zip(self.parts[row], self._split_row(grad), rates, strict=True)
            updates.append(
                [steps.ParameterUpdate(part, part_grad, self.state[part], rate) for part, part_grad, rate in parts]
            )
        steps.apply_soap_step([update for user_updates in updates for update in user_updates[:-1]], soap.BETAS, decay)
        if self.users.head_keys:
            steps.apply_adam_step([user_updates[-1] for user_updates in updates], steps.ADAM_BETAS, decay)

    def _compute_mean_gradients(self) -> dict[int, Tensor]:
        """Of the users who move."""
        rows, (sums, counts) = list(self._pending), map(torch.stack, zip(*self._pending.values(), strict=True))
        self._pending.clear()
        means = sums / counts[:, None].clamp_min(1)
        norms = means.norm(dim=1)
        if self.max_norm > 0:
            means *= (self.max_norm / (norms + 1e-6)).clamp_max(1)[:, None]
        is_finite, has_labels = torch.stack([norms.isfinite(), counts > 0]).tolist()
        self.users.failed_rows.update(row for row, finite in zip(rows, is_finite, strict=True) if not finite)
        return {row: means[i] for i, row in enumerate(rows) if is_finite[i] and has_labels[i]}
