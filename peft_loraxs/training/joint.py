"""`users_per_step`: several users of a language model in each batch, each with their own batches and schedule."""

import copy
import math
import random
from collections.abc import Iterator, Mapping
from itertools import batched, islice
from typing import cast

import torch
from transformers import PrinterCallback, SchedulerType, TrainingArguments, get_scheduler

from ..bank import AdapterBank
from ..checkpoint.vector_type import AdapterVector
from ..inference.tasks import GenerationTask
from .bank_trainer import BankTrainer
from .objectives import Objective, Run
from .trainer import MAX_R_VALUE


def can_train_jointly(objective: Objective) -> bool:
    """Dropout and NEFTune draw their noise for a batch, so its values would depend on the other users."""
    options = objective.options
    has_dropout = options.base_dropout or objective.model.active_peft_config.lora_dropout
    is_plain = not (
        has_dropout or objective.args.neftune_noise_alpha or options.optim or objective.args.label_smoothing_factor
    )
    return type(objective) is Objective and isinstance(objective.task, GenerationTask) and is_plain


def train_jointly(
    objective: Objective, bank: AdapterBank, users: Mapping[str, tuple[AdapterVector, Run]]
) -> dict[str, AdapterVector]:
    """Return the trained vector of each user who did not diverge. The bank is not written."""
    steps = {name: list(_iter_steps(objective, run)) for name, (_, run) in users.items()}
    args = copy.copy(objective.args)
    args.per_device_train_batch_size = args.gradient_accumulation_steps = args.num_train_epochs = 1
    args.lr_scheduler_type, args.train_sampling_strategy, args.max_steps = SchedulerType.CONSTANT, "sequential", -1

    def collate_step(batch: list[dict[str, int]]) -> dict[str, object]:
        step = batch[0]["step"]
        rows = [
            (name, users[name][1].examples[i])
            for name in steps
            for indices in steps[name][step : step + 1]
            for i in indices
        ]
        return {
            **objective.task.collate_examples([example for _, example in rows]),
            "adapter": [name for name, _ in rows],
        }

    trainer = BankTrainer(objective.model, bank, args=args, lr=objective.options.learning_rate)
    trainer.train_dataset = [{"step": step} for step in range(max(map(len, steps.values())))]
    trainer.data_collator = collate_step
    trainer.set_users({name: vector for name, (vector, _) in users.items()})
    trainer.schedules = [_compute_schedule(objective.args, len(indices)) for indices in steps.values()]
    trainer.remove_callback(PrinterCallback)
    with objective.use_training_precision():
        vectors = trainer.train_without_writing()
    trainer.accelerator.unwrap_model(objective.model, keep_fp32_wrapper=False)
    return {name: vector.cpu() for name, vector in vectors.items() if vector.abs().max() < MAX_R_VALUE}


def _iter_steps(objective: Objective, run: Run) -> Iterator[tuple[int, ...]]:
    """Yield the indices of the examples in each of one user's steps."""
    args, generator, count = objective.args, random.Random(run.seed), len(run.examples)
    size = args.per_device_train_batch_size * args.gradient_accumulation_steps
    step_count = (
        args.max_steps if args.max_steps > 0 else math.ceil(objective.count_epochs(count) * math.ceil(count / size))
    )
    epochs = (batched(generator.sample(range(count), count), size) for _ in range(step_count))
    return islice((indices for epoch in epochs for indices in epoch), step_count)


def _compute_schedule(args: TrainingArguments, step_count: int) -> list[float]:
    """Return the factor of the learning rate at each step."""
    optimizer, factors = torch.optim.SGD([torch.zeros(1)], lr=1.0), []
    scheduler = get_scheduler(
        args.lr_scheduler_type,
        optimizer,
        args.get_warmup_steps(step_count),
        step_count,
        cast(dict, args.lr_scheduler_kwargs),
    )
    for _ in range(step_count):
        factors.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return factors
