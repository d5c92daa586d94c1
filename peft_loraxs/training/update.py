"""`update_adapter`: the one way to train an adapter, for `train_adapter`, `train_bank` and the pooled adapter."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from torch.utils.data import Dataset
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from ..checkpoint.vectors import AdapterVector, get_adapter_vector, set_adapter_vector
from ..data.rows import Example, ExampleStore, Row
from ..files.saved import check_finite
from ..inference.predictor import Predictor
from ..optim.optimizer import build_parameter_groups, create_optimizer_from_groups
from ..optim.rates import ADAMW_RATE_FACTOR
from ..tasks.base import Metrics, Task
from .options import TrainOptions
from .trainer import AdapterTrainer, TrainingPrecision

logger = logging.getLogger(__name__)
Origin = Literal["new", "pooled", "update"]  # an untrained adapter, the pooled one, or the user's own


class Start(NamedTuple):
    vector: AdapterVector | None  # None for the model's adapter as it is
    origin: Origin


class UpdateResult(NamedTuple):
    vector: AdapterVector
    metrics: Metrics  # on the held-out rows. It is empty without any.
    metrics_before: Metrics
    is_accepted: bool  # by the gate


@dataclass(frozen=True)
class UpdateSettings:
    options: TrainOptions
    args: TrainingArguments
    objective_class: type[Objective]
    precision: TrainingPrecision
    source: str  # of the rows, for messages
    seed: int
    as_chat: bool = False  # whether plain prompts of feedback are sent as user messages
    teacher: Predictor | None = None
    rate_factor: float = 1.0  # of the derived learning rate
    checkpoint: Path | None = None
    callbacks: Sequence[TrainerCallback] = ()
    before_training: Callable[[Objective], None] = lambda _: None
    after_training: Callable[[Objective], None] = lambda _: None


def update_adapter(
    task: Task, start: Start, rows: Iterable[Row], held_out: Iterable[Row] | None, settings: UpdateSettings
) -> UpdateResult:
    """Load `start`, train, evaluate and apply the gate. Write nothing, and keep nothing between calls."""
    objective = prepare_update(task, start, rows, held_out, settings)
    objective.train_examples()
    settings.after_training(objective)
    return objective.apply_gate()


def prepare_update(
    task: Task, start: Start, rows: Iterable[Row], held_out: Iterable[Row] | None, settings: UpdateSettings
) -> Objective:
    """The steps of `update_adapter` before training, which joint training does for several users first."""
    set_seed(settings.seed)
    objective = settings.objective_class(task, start, settings)
    if held_out and start.origin == "update" and not settings.options.is_sharded:  # with the entry's own classes
        objective.metrics_before = objective.evaluate_examples(objective.encode_held_out(held_out))
    objective.examples = objective.encode_training_rows(rows)
    if held_out:
        objective.held_out = objective.encode_held_out(held_out)
        if start.origin != "update" and objective.is_for_bank:
            objective.metrics_before = objective.evaluate_examples(objective.held_out)
    settings.before_training(objective)
    return objective


class Objective:
    """Supervised training. A new objective serves each update, so that no state passes between users."""

    rate_factor = 1.0
    head_input_size: float | None = None  # Σ|input| of a class layer on the training rows
    examples: ExampleStore
    held_out: ExampleStore | None = None
    trainer: Trainer | None = None

    def __init__(self, task: Task, start: Start, settings: UpdateSettings) -> None:
        self.task = task
        self.start = start
        self.settings = settings
        self.options = settings.options
        self.is_for_bank = settings.options.bank is not None
        self.log_level = logging.DEBUG if self.is_for_bank else logging.INFO
        self.metrics_before: Metrics = {}
        if start.vector is not None:
            set_adapter_vector(task.model, start.vector)

    def encode_training_rows(self, rows: Iterable[Row]) -> ExampleStore:
        return self.task.build_examples(rows, self.settings.source, self.log_level)

    def encode_held_out(self, rows: Iterable[Row]) -> ExampleStore:
        task = replace(self.task, allows_unknown_classes=self.is_for_bank or self.start.origin == "update")
        return task.build_examples(rows, getattr(rows, "source", "The held-out data"), self.log_level)

    def log_first_example(self) -> None:
        text = self.task.format_example(self.examples[0])
        escaped = "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)  # so that it cannot forge a line
        logger.info(f"The first example as the model sees it. The part in ⟦ ⟧ is scored.\n\n{escaped}\n")

    def evaluate_examples(self, examples: ExampleStore) -> Metrics:
        return self.task.evaluate_examples(examples, self.settings.args.per_device_eval_batch_size)

    def train_examples(self) -> None:
        self.run_trainer(self.examples)

    def get_vector(self) -> AdapterVector:
        vector = get_adapter_vector(self.task.model).cpu()
        check_finite({"R": vector} | (vector.head["tensors"] if vector.head else {}))
        return vector

    def apply_gate(self) -> UpdateResult:
        """Evaluate the model's adapter. An update of the user's own must not raise the held-out loss."""
        metrics = {} if self.held_out is None else self.evaluate_examples(self.held_out)
        is_accepted = True
        if self.start.origin == "update" and self.metrics_before and not self.options.allow_regression:
            is_accepted = metrics["loss"] <= (1 + self.options.gate_tolerance) * self.metrics_before["loss"]
        return UpdateResult(self.get_vector(), metrics, self.metrics_before, is_accepted)

    def count_epochs(self, example_count: int) -> float:
        return self.options.num_train_epochs or 3

    def create_trainer(self, args: TrainingArguments, dataset: Dataset[Example]) -> Trainer:
        return AdapterTrainer(self.task, args, dataset, self.held_out)

    def run_trainer(self, dataset: Dataset[Example]) -> None:
        model = self.task.model
        args = copy.copy(self.settings.args)
        args.seed = self.settings.seed
        args.num_train_epochs = self.count_epochs(len(dataset))  # type: ignore[arg-type]
        if args.fp16:  # its loss scaler rejects float16 gradients
            for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
                parameter.data = parameter.data.float()
        self.trainer = trainer = self.create_trainer(args, dataset)
        self._set_optimizer(trainer)
        for callback in self.settings.callbacks:
            trainer.add_callback(callback)
        if self.is_for_bank:
            trainer.remove_callback(PrinterCallback)
        try:
            with self.settings.precision.activate():
                trainer.train(resume_from_checkpoint=self.settings.checkpoint and str(self.settings.checkpoint))
        finally:
            if self.is_for_bank:  # the next user's Trainer would wrap the model once more, and find stale gradients
                trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).zero_grad()

    def _set_optimizer(self, trainer: Trainer) -> None:
        options = self.options
        groups = build_parameter_groups(
            self.task.model,
            options.learning_rate,
            options.head_learning_rate,
            trainer.args.weight_decay,
            self.head_input_size,
        )
        uses_soap = not (options.optim or trainer.is_deepspeed_enabled)  # DeepSpeed flattens R
        if options.learning_rate is None:
            groups[0]["lr"] *= self.rate_factor * self.settings.rate_factor * (1 if uses_soap else ADAMW_RATE_FACTOR)
        if uses_soap:
            trainer.optimizer = create_optimizer_from_groups(self.task.model, groups)
            return
        trainer.args.learning_rate = groups[0]["lr"]
        optimizer_class, arguments = trainer.get_optimizer_cls_and_kwargs(trainer.args, self.task.model)
        trainer.optimizer_cls_and_kwargs = optimizer_class, arguments | {"params": groups}
