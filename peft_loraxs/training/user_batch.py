"""Several users in each batch: their adapters, an optimizer in which none affects another, and `users_per_step`."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched, groupby, islice, zip_longest
from typing import Any, cast

import torch
from torch import Tensor
from transformers import get_scheduler

from ..checkpoint.vectors import AdapterVector, Head, VectorMetadata, attach_metadata, to_plain_tensor
from ..data.rows import Example
from ..layers import LayerAdapter
from ..layers.heads import get_module_wrappers
from ..layers.layer import LoraXSLayer
from ..layers.route import AdapterRoute
from ..mixed_batch.architectures import supports_one_pass
from ..optim import steps
from ..optim.rates import derive_rates
from ..tasks.base import Task
from ..tasks.generation import has_router_loss
from .trainer import MAX_R_VALUE
from .update import Objective, UpdateSettings

# With padding. Each is about what one user with a batch of 8 takes at an ordinary length.
_CPU_STEP_TOKENS = 2048
_ACCELERATOR_STEP_TOKENS = 8192


class UserBatch:
    """One row of `values` for each user: the adapter vector, then those tensors of its head that are trained.

    Users may have different numbers of classes, so the rows are as long as the longest and end in zeros.
    """

    def __init__(self, starts: Mapping[str, AdapterVector], head_keys: Sequence[str], device: torch.device) -> None:
        self.starts = starts
        self.head_keys = list(head_keys)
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
        tensors = dict(start["tensors"])
        position = self.vector_size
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
        self.users = users
        self.head_rates = head_rates
        self.max_norm = max_norm
        # Neighbouring layers of one rank are one stack of matrices. Usually that is the entire vector.
        layers = zip(adapters, derive_rates(adapters)[1], strict=True)
        self.stacks = [
            (rank, users.values.new_tensor([share for _, share in run])[:, None, None])
            for rank, run in groupby(layers, lambda layer: layer[0].rank)
        ]
        self.parts = [self._split_row(row) for row in users.values]
        matrices = [part for parts in self.parts for part in parts[:-1]]
        heads = [parts[-1] for parts in self.parts]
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
        lr, head_lr = (group["lr"] for group in self.param_groups)
        decay = self.param_groups[0]["weight_decay"]
        updates = []
        for row, grad in grads.items():
            factor = self.schedules[row][self.state[self.parts[row][0]].get("step", 0)] if self.schedules else 1.0
            rates = [*(factor * lr * shares for _, shares in self.stacks), factor * head_lr * self.head_rates[row]]
            parts = zip(self.parts[row], self._split_row(grad), rates, strict=True)
            updates.append(
                [steps.ParameterUpdate(part, part_grad, self.state[part], rate) for part, part_grad, rate in parts]
            )
        steps.apply_soap_step([update for user_updates in updates for update in user_updates[:-1]], steps.BETAS, decay)
        if self.users.head_keys:
            steps.apply_adam_step([user_updates[-1] for user_updates in updates], steps.ADAM_BETAS, decay)

    def _compute_mean_gradients(self) -> dict[int, Tensor]:
        """Of the users who move."""
        rows = list(self._pending)
        sums, counts = map(torch.stack, zip(*self._pending.values(), strict=True))
        self._pending.clear()
        means = sums / counts[:, None].clamp_min(1)
        norms = means.norm(dim=1)
        if self.max_norm > 0:
            means *= (self.max_norm / (norms + 1e-6)).clamp_max(1)[:, None]
        is_finite, has_labels = torch.stack([norms.isfinite(), counts > 0]).tolist()
        self.users.failed_rows.update(row for row, finite in zip(rows, is_finite, strict=True) if not finite)
        return {row: means[i] for i, row in enumerate(rows) if is_finite[i] and has_labels[i]}


def can_train_jointly(task: Task, settings: UpdateSettings) -> bool:
    """Noise, a router loss and LongRoPE depend on the entire batch, and so would depend on the other users."""
    args = settings.args
    has_noise = settings.options.base_dropout or task.model.active_peft_config.lora_dropout or args.neftune_noise_alpha
    needs_trainer = settings.options.optim or args.torch_compile or getattr(args, "activation_checkpointing", False)
    has_default_order = args.train_sampling_strategy == "random" and not args.dataloader_drop_last
    if has_noise or needs_trainer or not has_default_order or settings.objective_class is not Objective:
        return False
    has_frozen_head = not (get_module_wrappers(task.root) or isinstance(task.root.get_output_embeddings(), LoraXSLayer))
    return (
        task.root.can_generate() and has_frozen_head and supports_one_pass(task.root) and not has_router_loss(task.root)
    )


def fits_one_step(objectives: Sequence[Objective]) -> bool:
    """Without `users_per_step`, small users share a step until it has enough tokens to keep the device busy."""
    if (limit := objectives[0].options.users_per_step) is not None:
        return len(objectives) <= limit
    plans = [objective.plan_run(len(objective.examples)) for objective in objectives]
    row_count = max(
        min(x.train_batch_size * x.gradient_accumulation_steps, len(y.examples))
        for x, y in zip(plans, objectives, strict=True)
    )
    token_count = len(objectives) * row_count * max(objective.examples.max_length for objective in objectives)
    return token_count <= (_CPU_STEP_TOKENS if plans[0].device.type == "cpu" else _ACCELERATOR_STEP_TOKENS)


def train_jointly(objectives: Mapping[str, Objective]) -> dict[str, AdapterVector]:
    """Return the trained vector of each user who did not diverge. It equals that of `update_adapter`, to rounding."""
    first = next(iter(objectives.values()))
    args = first.settings.args
    task = replace(first.task, label_smoothing=args.label_smoothing_factor)
    adapters = task.model.base_model.adapter_source.adapters
    users = UserBatch({name: cast(AdapterVector, x.start.vector) for name, x in objectives.items()}, [], args.device)
    rate = first.options.learning_rate
    if rate is None:
        rate = derive_rates(adapters)[0]
    optimizer = UserBatchOptimizer(
        users, adapters, rate, [0.0] * len(objectives), args.weight_decay, args.max_grad_norm
    )
    optimizer.schedules = list(map(_compute_schedule, objectives.values()))
    task.model.train()
    first_losses = recent_losses = None
    with first.settings.precision.activate():
        for batches in zip_longest(*map(_iter_batches, objectives.values())):
            present = {row: batch for row, batch in enumerate(batches) if batch}
            losses = _accumulate_gradients(task, optimizer, present, args.bf16)
            optimizer.step()
            if first_losses is None or recent_losses is None:
                first_losses = losses
                recent_losses = losses.clone()
            recent_losses[list(present)] = recent_losses[list(present)].lerp(losses, 0.2)
    has_risen = cast(Tensor, recent_losses) > 2 * cast(Tensor, first_losses) + 2  # as in DivergenceGuard
    users.failed_rows.update(has_risen.nonzero()[:, 0].tolist())
    vectors = {name: users.get_vector(name).cpu() for name, row in users.rows.items() if row not in users.failed_rows}
    return {name: vector for name, vector in vectors.items() if vector.abs().max() < MAX_R_VALUE}


def _accumulate_gradients(
    task: Task, optimizer: UserBatchOptimizer, batches: dict[int, list[Example]], bf16: bool
) -> Tensor:
    """Return each user's mean loss. `batches` maps a user's row in the optimizer to their examples."""
    size = max(map(len, batches.values()))
    examples = []
    for user_examples in batches.values():
        filler = user_examples[0] | {"labels": [-100] * len(user_examples[0]["labels"])}  # to an equal number of rows
        examples += user_examples + [filler] * (size - len(user_examples))
    task = replace(task, user_count=len(batches))
    batch = task.build_batch(examples)
    values = optimizer.users.values[list(batches)].requires_grad_()
    route = AdapterRoute(len(batches))
    task.model.base_model.adapter_source.add_matrices(route, range(len(batches)), values)
    with route.activate(), task.prepare_step(batch), torch.autocast(values.device.type, torch.bfloat16, enabled=bf16):
        losses = task.compute_example_losses(task.model, batch).view(len(batches), -1).sum(1)
    (gradients,) = torch.autograd.grad(losses.sum(), values)
    counts = task.count_targets(batch).view(len(batches), -1).sum(1)
    optimizer.accumulate_gradients(list(batches), gradients, counts)
    return losses.detach() / counts


def _count_steps(objective: Objective) -> int:
    args = objective.plan_run(len(objective.examples))
    steps_per_epoch = math.ceil(len(objective.examples) / (args.train_batch_size * args.gradient_accumulation_steps))
    return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)


def _iter_batches(objective: Objective) -> Iterator[list[Example]]:
    """Yield the examples of each step, in the order of Trainer's sampler."""
    args = objective.plan_run(len(objective.examples))
    generators = (torch.Generator().manual_seed(objective.settings.seed + epoch) for epoch in itertools.count())
    orders = (torch.randperm(len(objective.examples), generator=generator).tolist() for generator in generators)
    steps = (
        indices
        for order in orders
        for indices in batched(order, args.train_batch_size * args.gradient_accumulation_steps)
    )
    return ([objective.examples[index] for index in indices] for indices in islice(steps, _count_steps(objective)))


def _compute_schedule(objective: Objective) -> list[float]:
    """Return the factor of the learning rate at each step."""
    args = objective.plan_run(len(objective.examples))
    step_count = _count_steps(objective)
    peak = objective.compute_rate_factor(args) if objective.options.learning_rate is None else 1.0
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    factors = []
    scheduler = get_scheduler(
        args.lr_scheduler_type,
        optimizer,
        args.get_warmup_steps(step_count),
        step_count,
        cast(dict, args.lr_scheduler_kwargs),
    )
    for _ in range(step_count):
        factors.append(peak * scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return factors
