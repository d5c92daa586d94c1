"""The `Trainer` behind `train_adapter` and `train_bank`. It trains any PEFT model on a `Task`."""

import math
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..compat.torch_internals import has_fast_bfloat16
from ..compat.weights import to_full_tensor
from ..data.rows import Example
from ..inference.loading import is_placed
from ..layers import get_adapted_layers
from ..layers.heads import get_module_wrappers
from ..tasks.base import Task
from ..tasks.batching import Batch
from .options import TrainOptions

MAX_R_VALUE = 1e3  # an update of a thousand times the weight's top singular values
_MIN_HIDDEN_SIZE = 256  # below it, the time of a product is mostly its call


class DivergenceError(ValueError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"Training diverged: {symptom}. Nothing was saved. Lower `learning_rate=`, or look for bad rows."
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
        # NEFTune's magnitude depends on the width of the batch.
        needs_whole_batch = args.torch_compile or args.deepspeed or args.fsdp or args.neftune_noise_alpha
        self.task = replace(
            task,
            label_smoothing=args.label_smoothing_factor,
            allows_several_passes=args.world_size == 1 and not needs_whole_batch,
            allows_packing=args.n_gpu <= 1 and not (needs_whole_batch or args.parallelism_config),
        )
        self.guard = DivergenceGuard(self, has_bounded_loss=task.has_bounded_loss)
        super().__init__(
            task.model,
            args,
            data_collator=task.collate_examples,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=task.tokenizer,
            compute_metrics=lambda prediction: task.compute_metrics(torch.as_tensor(prediction.predictions)),
            callbacks=[self.guard],
        )
        self.loss_is_scaled_for_ga = True

    def compute_loss_context_manager(self) -> AbstractContextManager[object]:
        """A float32 head on a bf16 body runs only under autocast."""
        is_bfloat16 = self.task.root.get_input_embeddings().weight.dtype == torch.bfloat16
        is_needed = is_bfloat16 and bool(get_module_wrappers(self.task.root))
        return torch.autocast(self.args.device.type, torch.bfloat16) if is_needed else nullcontext()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor]:
        batches = list(islice(epoch_iterator, num_batches))
        count = sum(
            (self.task.count_targets(batch).sum().to(device) for batch in batches), torch.zeros((), device=device)
        )
        return batches, self.accelerator.reduce(count, "mean")

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | None = None) -> Tensor:
        with self.task.prepare_step(inputs):
            loss = super().training_step(model, inputs, num_items_in_batch)
        self.guard.record_loss(loss * self.current_gradient_accumulation_steps)
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor:
        count = self.task.count_targets(inputs).sum() if num_items_in_batch is None else num_items_in_batch
        return self.compute_summed_loss(model, inputs) / count

    def compute_summed_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.task.compute_example_losses(model, batch).sum()

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Batch, *_: object, **__: object) -> tuple[None, Tensor, Tensor]:
        """Trainer gathers the scores, and calls `compute_metrics` only if there are labels too."""
        with self.compute_loss_context_manager():
            scores = self.task.score_batch(model, {key: x.to(self.args.device) for key, x in inputs.items()})
        return None, scores, scores[:, 0]


class DivergenceGuard(TrainerCallback):
    """Raises before a diverged adapter can be saved. It reads the device only when Trainer logs, saves or stops."""

    def __init__(self, trainer: Trainer, has_bounded_loss: bool = False) -> None:
        self.trainer = weakref.proxy(trainer)
        self.has_bounded_loss = has_bounded_loss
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


class TrainingPrecision:
    """Frozen weights in bf16 during the steps, where the device is faster in it and the user has chosen no precision.

    The float32 weights are restored after each use, so that bases, features and held-out results stay exact.
    """

    def __init__(self, root: PreTrainedModel, args: TrainingArguments, options: TrainOptions) -> None:
        is_chosen = options.dtype or args.fp16 or args.bf16 or options.is_sharded or is_placed(root) or args.n_gpu > 1
        is_wide = getattr(root.config.get_text_config(), "hidden_size", 0) >= _MIN_HIDDEN_SIZE
        uses_bfloat16 = not is_chosen and root.dtype == torch.float32 and is_wide and has_fast_bfloat16(args.device)
        self._parameters = [
            parameter
            for name, parameter in root.named_parameters()
            if uses_bfloat16
            and parameter.dtype == torch.float32
            and "loraxs_R" not in name
            and "modules_to_save" not in name
        ]

    @cached_property
    def _copies(self) -> list[Tensor]:
        return [parameter.data.bfloat16() for parameter in self._parameters]

    @contextmanager
    def activate(self) -> Iterator[None]:
        with ExitStack() as stack:
            for parameter, rounded in zip(self._parameters, self._copies, strict=True):
                stack.callback(setattr, parameter, "data", parameter.data)
                parameter.data = rounded
            yield
