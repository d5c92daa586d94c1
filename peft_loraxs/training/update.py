"""`update_adapter`: the one way to train an adapter, for `train_adapter`, `train_bank` and the pooled adapter."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch.utils.data import Dataset
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments, set_seed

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
GATE_TOLERANCE = 0.05
_EPOCHS = 3
_MAX_EPOCHS = 10
Origin = Literal["new", "pooled", "update"]  # an untrained adapter, the pooled one, or the user's own


class Start(NamedTuple):
    vector: AdapterVector | None  # None for the model's adapter as it is
    origin: Origin


class UpdateResult(NamedTuple):
    vector: AdapterVector
    metrics: Metrics  # on the held-out rows. It is empty without any.
    metrics_before: Metrics
    is_accepted: bool  # by the gate
    is_r_trained: bool
    added_classes: list[str]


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
    shared_work: object = None  # the result of the objective's `share_work`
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
    min_batch_size = 1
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

    @classmethod
    def share_work(cls, task: Task, new_start: Start, users: Iterable[tuple[Start, list[Row]]]) -> object:
        """Compute in common batches what several users need from the same model. `users` is read on demand."""
        return None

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
        is_gated = self.start.origin == "update" and self.metrics_before and not self.options.allow_regression
        is_accepted = not (is_gated and self.is_regression(metrics))
        vector = self.get_vector()
        start = self.start.vector
        is_r_trained = bool(vector.any()) if start is None else not torch.equal(vector, start.to(vector.dtype).cpu())
        return UpdateResult(vector, metrics, self.metrics_before, is_accepted, is_r_trained, self.list_added_classes())

    def list_added_classes(self) -> list[str]:
        return []

    def is_regression(self, metrics: Metrics) -> bool:
        tolerance = GATE_TOLERANCE if self.options.gate_tolerance is None else self.options.gate_tolerance
        return not metrics["loss"] <= (1 + tolerance) * self.metrics_before["loss"]

    def plan_run(self, example_count: int) -> TrainingArguments:
        """Return the arguments of this update, with its seed, batch size and number of epochs."""
        args = copy.copy(self.settings.args)
        args.seed = self.settings.seed
        if self.settings.checkpoint is not None:  # a resumed run may have another length, but not another batch size
            state = TrainerState.load_from_json(f"{self.settings.checkpoint}/trainer_state.json")
            args.per_device_train_batch_size = state.train_batch_size // max(1, args.n_gpu)
        elif self.options.per_device_train_batch_size is None and not self.options.has_fixed_length:
            args.per_device_train_batch_size = self.choose_batch_size(example_count)
        step_size = args.world_size * args.train_batch_size * args.gradient_accumulation_steps
        args.num_train_epochs = self.options.num_train_epochs or self.count_epochs(math.ceil(example_count / step_size))
        return args

    def choose_batch_size(self, example_count: int) -> int:
        """Small batches give a few rows enough steps, at no more work."""
        args = self.settings.args
        if not self.task.min_step_count:
            return self.task.default_batch_size
        batches_per_step = args.world_size * max(1, args.n_gpu) * args.gradient_accumulation_steps
        size = _EPOCHS * example_count // (self.task.min_step_count * batches_per_step)
        return min(max(size, self.min_batch_size), self.task.default_batch_size)

    def count_epochs(self, steps_per_epoch: int) -> int:
        return min(max(_EPOCHS, math.ceil(self.task.min_step_count / steps_per_epoch)), _MAX_EPOCHS)

    def compute_rate_factor(self, args: TrainingArguments) -> float:
        """Return the multiple of the derived rate. A batch that `plan_run` has made smaller has a noisier gradient."""
        batch_factor = math.sqrt(args.per_device_train_batch_size / self.settings.args.per_device_train_batch_size)
        return self.rate_factor * self.settings.rate_factor * batch_factor

    def create_trainer(self, args: TrainingArguments, dataset: Dataset[Example]) -> Trainer:
        return AdapterTrainer(self.task, args, dataset, self.held_out)

    def run_trainer(self, dataset: Dataset[Example]) -> None:
        model = self.task.model
        args = self.plan_run(len(dataset))  # type: ignore[arg-type]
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
            groups[0]["lr"] *= self.compute_rate_factor(trainer.args) * (1 if uses_soap else ADAMW_RATE_FACTOR)
        if uses_soap:
            trainer.optimizer = create_optimizer_from_groups(self.task.model, groups)
            return
        trainer.args.learning_rate = groups[0]["lr"]
        optimizer_class, arguments = trainer.get_optimizer_cls_and_kwargs(trainer.args, self.task.model)
        trainer.optimizer_cls_and_kwargs = optimizer_class, arguments | {"params": groups}
