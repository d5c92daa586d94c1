"""Supervised training of one adapter. `train_adapter` does it once, and `train_bank` once for each user."""

import copy
import logging
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from torch.utils.data import Dataset
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from ...checkpoint.task_settings import apply_settings
from ...checkpoint.vector_type import AdapterVector
from ...checkpoint.vectors import get_adapter_vector, set_adapter_vector
from ...data.columns import Table
from ...data.rows import Row
from ...data.store import Example, ExampleStore
from ...files import check_finite
from ...inference.evaluation import check_table_kind
from ...inference.loading import move_to_device
from ...inference.tasks import CausalTask, Metrics, Task
from ...optim.optimizer import build_parameter_groups, create_optimizer_from_groups
from ...optim.rates import ADAMW_SHARE
from ..options import TrainOptions
from ..precision import Bfloat16Weights, should_use_bfloat16
from ..trainer import AdapterTrainer

logger = logging.getLogger(__name__)
Start = Literal["new", "pooled", "update"]  # an untrained adapter, the pooled one, or the user's own


@dataclass
class Run:
    """One adapter's data, and the settings that differ between adapters."""

    examples: ExampleStore
    seed: int
    held_out: ExampleStore | None = None  # for Trainer's periodic evaluation
    checkpoint: Path | None = None
    callbacks: list[TrainerCallback] = field(default_factory=list)
    rate_share: float = 1.0  # of the derived learning rate


class Objective:
    """Call `load_start`, `prepare_targets`, `encode_rows` and `train_examples`, in that order."""

    rate_share = 1.0
    is_new_config = True  # false for a saved adapter or an existing bank
    head_input_size: float | None = None  # Σ|input| of a class layer on the training rows

    def __init__(self, task: Task, options: TrainOptions, args: TrainingArguments) -> None:
        self.task, self.model, self.options, self.args = task, task.model, options, args
        self.is_for_bank = options.bank is not None
        self.trainer: Trainer | None = None
        self.log_level = logging.DEBUG if self.is_for_bank else logging.INFO
        self.is_sharded = bool(args.deepspeed or args.fsdp) or "true" in (
            os.environ.get(f"ACCELERATE_USE_{x}") for x in ("FSDP", "DEEPSPEED")
        )
        args.per_device_train_batch_size = options.per_device_train_batch_size or task.default_batch_size
        if not self.is_sharded:
            move_to_device(self.model, args.device)
        self._bfloat16_weights: Bfloat16Weights | None = None

    def configure_for_table(self, table: Table) -> None:
        """Check that the table suits the model, and give a chat adapter its stop tokens."""
        check_table_kind(table, self.task)
        has_turns = any(isinstance(row.values.get("messages"), list) for row in islice(table, 1000))
        if has_turns:
            self.record_stop_tokens()

    def record_stop_tokens(self) -> None:
        if isinstance(self.task, CausalTask):
            self.model.active_peft_config.stop_token_ids = self.task.chat.stop_token_ids
            apply_settings(self.task.root, self.model.active_peft_config)

    def load_start(self, vector: AdapterVector | None, start: Start) -> None:
        """With None, the model's adapter is the start as it is."""
        self.start = start
        if vector is not None:
            set_adapter_vector(self.model, vector)

    def prepare_targets(self, rows: Iterable[Row]) -> None:
        """Adapt the model's outputs to the rows, before they are encoded."""

    def encode_rows(self, rows: Iterable[Row], source: str, is_held_out: bool = False) -> ExampleStore:
        return self.task.build_examples(rows, source, self.log_level)

    def log_first_example(self, run: Run) -> None:
        example = self.task.format_example(run.examples[0])
        example = "".join(x if x.isprintable() else repr(x)[1:-1] for x in example)  # so that it cannot forge a line
        logger.info(f"The first example as the model sees it. The part in ⟦ ⟧ is scored.\n\n{example}\n")

    def evaluate_examples(self, examples: ExampleStore) -> Metrics:
        return self.task.compute_metrics(self.task.score_examples(examples, self.args.per_device_eval_batch_size))

    def train_examples(self, run: Run) -> None:
        self.run_trainer(run, run.examples)

    def get_vector(self) -> AdapterVector:
        vector = get_adapter_vector(self.model).cpu()
        check_finite({"R": vector} | (vector.head["tensors"] if vector.head else {}))
        return vector

    def count_epochs(self, example_count: int) -> float:
        return self.options.num_train_epochs or 3

    def create_trainer(self, args: TrainingArguments, dataset: Dataset[Example], run: Run) -> Trainer:
        return AdapterTrainer(self.task, args, dataset, run.held_out)

    def run_trainer(self, run: Run, dataset: Dataset[Example]) -> None:
        args = copy.copy(self.args)
        args.seed, args.num_train_epochs = run.seed, self.count_epochs(len(dataset))  # type: ignore[arg-type]
        if args.fp16:  # its loss scaler rejects float16 gradients
            for parameter in filter(lambda parameter: parameter.requires_grad, self.model.parameters()):
                parameter.data = parameter.data.float()
        self.trainer = trainer = self.create_trainer(args, dataset, run)
        self._set_optimizer(trainer, self.rate_share * run.rate_share)
        for callback in run.callbacks:
            trainer.add_callback(callback)
        if self.is_for_bank:
            trainer.remove_callback(PrinterCallback)
        try:
            with self.use_training_precision():
                trainer.train(resume_from_checkpoint=run.checkpoint and str(run.checkpoint))
        finally:
            if self.is_for_bank:  # the next user's Trainer would wrap the model once more, and find stale gradients
                trainer.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False).zero_grad()

    def use_training_precision(self) -> AbstractContextManager[None]:
        if self.is_sharded or not should_use_bfloat16(self.task.root, self.args, self.options):
            return nullcontext()
        self._bfloat16_weights = self._bfloat16_weights or Bfloat16Weights(self.model)
        return self._bfloat16_weights.activate()

    def _set_optimizer(self, trainer: Trainer, rate_share: float) -> None:
        options, weight_decay = self.options, trainer.args.weight_decay
        groups = build_parameter_groups(
            self.model, options.learning_rate, options.head_learning_rate, weight_decay, self.head_input_size
        )
        uses_soap = not (options.optim or trainer.is_deepspeed_enabled)  # DeepSpeed flattens R
        if options.learning_rate is None:
            groups[0]["lr"] *= rate_share * (1 if uses_soap else ADAMW_SHARE)
        if uses_soap:
            trainer.optimizer = create_optimizer_from_groups(self.model, groups)
            return
        trainer.args.learning_rate = groups[0]["lr"]
        optimizer_class, arguments = trainer.get_optimizer_cls_and_kwargs(trainer.args, self.model)
        trainer.optimizer_cls_and_kwargs = optimizer_class, arguments | {"params": groups}
