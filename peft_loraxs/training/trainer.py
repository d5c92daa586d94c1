"""The `Trainer` behind `train_adapter` and `train_bank`. It trains any PEFT model on a `Task`."""

import math
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from transformers import EvalPrediction, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..compat.weights import to_full_tensor
from ..data.store import Example
from ..inference.padding import Batch
from ..inference.tasks import Metrics, Task
from ..layers import get_adapted_layers
from ..layers.heads import get_module_wrappers

MAX_R_VALUE = 1e3  # an update of a thousand times the weight's top singular values


class DivergenceError(ValueError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"Training diverged: {symptom}. Nothing was saved. Lower --learning_rate, or look for bad rows."
        )


class AdapterTrainer(Trainer):
    """The loss of a step is the mean over its targets, however it is split by accumulation and among ranks."""

    def __init__(
        self,
        task: Task,
        args: TrainingArguments,
        train_dataset: Dataset[Example],
        eval_dataset: Dataset[Example] | None = None,
    ) -> None:
        self.task, self.guard = task, DivergenceGuard(self, has_bounded_loss=task.has_bounded_loss)
        super().__init__(
            task.model,
            args,
            data_collator=task.collate_examples,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=task.tokenizer,
            compute_metrics=self._compute_task_metrics,
            callbacks=[self.guard],
        )
        self.loss_is_scaled_for_ga = True
        task.label_smoothing = args.label_smoothing_factor
        task.allows_several_passes = args.world_size == 1 and not (args.torch_compile or args.deepspeed or args.fsdp)
        task.allows_packing &= args.n_gpu <= 1 and not (
            args.torch_compile or args.deepspeed or args.fsdp or args.parallelism_config
        )
        if args.neftune_noise_alpha:  # its magnitude depends on the width of the batch
            task.allows_packing = task.allows_several_passes = False

    def compute_loss_context_manager(self) -> AbstractContextManager[object]:
        """A float32 head on a bf16 body runs only under autocast."""
        is_bfloat16 = self.task.root.get_input_embeddings().weight.dtype == torch.bfloat16
        is_needed = is_bfloat16 and bool(get_module_wrappers(self.task.root))
        return torch.autocast(self.args.device.type, torch.bfloat16) if is_needed else nullcontext()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor]:
        batches = list(islice(epoch_iterator, num_batches))
        count = sum((self.task.count_targets(batch).to(device) for batch in batches), torch.zeros((), device=device))
        return batches, self.accelerator.reduce(count, "mean")

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | None = None) -> Tensor:
        with self.task.prepare_step(inputs):
            loss = super().training_step(model, inputs, num_items_in_batch)
        self.guard.record_loss(loss * self.current_gradient_accumulation_steps)
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor:
        count = self.task.count_targets(inputs) if num_items_in_batch is None else num_items_in_batch
        return self.compute_summed_loss(model, inputs) / count

    def compute_summed_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.task.compute_loss(model, batch)

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Batch, *_: object, **__: object) -> tuple[None, Tensor, Tensor]:
        """Trainer gathers the scores, and calls `compute_metrics` only if there are labels too."""
        with self.compute_loss_context_manager():
            scores = self.task.score_batch(model, {key: x.to(self.args.device) for key, x in inputs.items()})
        return None, scores, scores[:, 0]

    def _compute_task_metrics(self, prediction: EvalPrediction) -> Metrics:
        return self.task.compute_metrics(torch.as_tensor(prediction.predictions))


class DivergenceGuard(TrainerCallback):
    """Raises before a diverged adapter can be saved. It reads the device only when Trainer logs, saves or stops."""

    def __init__(self, trainer: Trainer, has_bounded_loss: bool = False) -> None:
        self.trainer, self.has_bounded_loss = weakref.proxy(trainer), has_bounded_loss
        self._losses: Tensor | None = None  # the first, and a moving average

    def record_loss(self, loss: Tensor) -> None:
        first, recent = (loss, loss) if self._losses is None else self._losses
        self._losses = torch.stack([first, 0.8 * recent + 0.2 * loss])

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not (control.should_log or control.should_save or control.should_training_stop):
            return
        # Every rank must reach the same result, or the others would wait for the one that stops.
        first, recent = (
            (0, 0) if self._losses is None else self.trainer.accelerator.reduce(self._losses, "mean").tolist()
        )
        adapters = [adapter for layer in get_adapted_layers(self.trainer.model) for adapter in layer.adapters.values()]
        values = [to_full_tensor(x.weight).flatten().to(args.device) for x in adapters if x.weight.numel()]
        if not math.isfinite(recent) or (values and not torch.cat(values).abs().max() < MAX_R_VALUE):
            raise DivergenceError("the loss or R is NaN or extremely large")
        if control.should_training_stop and self.has_bounded_loss and recent > 2 * first + 2:
            raise DivergenceError(f"the loss rose from {first:.3g} to {recent:.3g}")
