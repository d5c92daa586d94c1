"""TRL's DPO and KTO trainers on rows that are already tokenized."""

from collections import Counter
from dataclasses import fields
from typing import Any

import trl
from datasets import Dataset
from peft import PeftModel
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from .trainer import restrict_to_one_device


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
        super().__init__(model, **arguments)  # type: ignore[call-arg]


class DPOTrainer(_TokenizedRowsMixin, trl.DPOTrainer):
    """Each row has `prompt_ids`, `chosen_ids` and `rejected_ids`."""


class KTOTrainer(_TokenizedRowsMixin, trl.KTOTrainer):
    """Each row has `prompt_ids`, `completion_ids`, `KL_completion_ids` and `label`."""


def create_feedback_trainer(
    model: PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    args: TrainingArguments,
    rows: list[dict],
    beta: float,
    is_one_device: bool,
) -> Trainer:
    values = {field.name: getattr(args, field.name) for field in fields(TrainingArguments) if field.init}
    values |= {"beta": beta, "max_length": None, "disable_dropout": False}
    dataset = Dataset.from_list(rows)
    is_paired = "chosen_ids" in rows[0]
    if is_paired:  # DPO alone only ranks the two responses, and often makes both less likely
        values["loss_type"] = ["sigmoid", "sft"]
    else:
        counts = Counter(row["label"] for row in rows)  # the two ratings count equally, however many rows each has
        values["undesirable_weight"] = counts[True] / counts[False] if len(counts) == 2 else 1.0
        values["train_sampling_strategy"] = "sequential"  # the KL estimate pairs the rows within each batch
        dataset = dataset.shuffle(seed=args.seed).map(
            _rotate_completions, batched=True, batch_size=args.per_device_train_batch_size
        )
    config_class: Any = trl.DPOConfig if is_paired else trl.KTOConfig
    config = (restrict_to_one_device(config_class) if is_one_device else config_class)(**values)
    return (DPOTrainer if is_paired else KTOTrainer)(
        model, args=config, train_dataset=dataset, processing_class=tokenizer
    )


def _rotate_completions(batch: dict[str, list]) -> dict[str, list]:
    return {"KL_completion_ids": batch["completion_ids"][-1:] + batch["completion_ids"][:-1]}
