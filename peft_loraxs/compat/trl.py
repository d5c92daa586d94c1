"""TRL's DPO and KTO trainers on rows that are already tokenized."""

from typing import Any

import trl
from datasets import Dataset
from transformers.trainer_utils import TrainOutput


class _TokenizedRowsMixin:
    model: Any

    def _send_telemetry(self) -> None:
        """TRL would report each user's training to the Hub."""

    def _prepare_dataset(self, dataset: Dataset, *_: object) -> Dataset:
        """TRL would add other special tokens than the server does."""
        return dataset

    def train(self, *args: object, **kwargs: object) -> TrainOutput:
        """Each trainer wraps `forward` and adds a reference adapter, and leaves both in the model."""
        root = self.model.get_base_model()
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            vars(root).pop("forward", None)
            if self._original_forward is not None:
                root.forward = self._original_forward
            if "ref" in self.model.peft_config:
                self.model.delete_adapter("ref")

    def __init__(self, model: Any, **arguments: object) -> None:
        self._original_forward = vars(model.get_base_model()).get("forward")  # accelerate's, on a dispatched model
        super().__init__(model, **arguments)


class DPOTrainer(_TokenizedRowsMixin, trl.DPOTrainer):
    """Each row has `prompt_ids`, `chosen_ids` and `rejected_ids`."""


class KTOTrainer(_TokenizedRowsMixin, trl.KTOTrainer):  # type: ignore[misc]
    """Each row has `prompt_ids`, `completion_ids` and `label`."""

    def _prepare_dataset(self, dataset: Dataset, processing_class: object, args: Any, *_: object) -> Dataset:  # type: ignore[override]
        """The KL estimate pairs each prompt with another completion of its batch."""

        def add_mismatched_completions(batch: dict[str, list]) -> dict[str, list]:
            return {"KL_completion_ids": batch["completion_ids"][-1:] + batch["completion_ids"][:-1]}

        shuffled = dataset.shuffle(seed=args.seed)
        return shuffled.map(add_mismatched_completions, batched=True, batch_size=args.per_device_train_batch_size)
