"""Learning from feedback with TRL: DPO on pairs of responses, and KTO on rated ones.

The reference is the adapter as it was before the run.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.utils.data import Dataset
from transformers import Trainer, TrainingArguments

from ...checkpoint.vector_type import AdapterVector
from ...compat.trainer import restrict_to_one_device
from ...data.columns import Table
from ...data.rows import Row, is_blank
from ...data.store import Example, ExampleStore, hash_values
from ...inference.tasks import CausalTask, Metrics
from ..trainer import DivergenceGuard
from .base import Objective, Run, Start

_RESPONSE_ROLES = ("chosen", "rejected", "completion")


class PreferenceObjective(Objective):
    """Each row becomes one example for each of its responses, which both evaluation and TRL read."""

    task: CausalTask
    rate_share = 0.25  # the loss is a sum over each response's tokens, and larger steps damage its fluency

    def configure_for_table(self, table: Table) -> None:
        if not isinstance(self.task, CausalTask):
            raise ValueError(f"{table.source} holds feedback, which needs a causal language model.")
        self.options.reject_options(("score_everything", "eval_strategy", "label_smoothing_factor"), "on feedback")
        self.is_paired, is_new = table.kind == "preference", self.is_new_config
        is_chat = self.task.is_chat_adapter or (is_new and bool(self.task.tokenizer.chat_template))
        self.as_chat = is_chat if self.options.chat is None else self.options.chat
        if self.as_chat or any(isinstance(value, list) for row in islice(table, 1000) for value in row.values.values()):
            self.record_stop_tokens()

    def load_start(self, vector: AdapterVector | None, start: Start) -> None:
        super().load_start(vector, start)
        self._reference_losses: Tensor | None = None

    def encode_rows(self, rows: Iterable[Row], source: str, is_held_out: bool = False) -> ExampleStore:
        self.options.reject_options(("allow_dropped_rows",), "on feedback")
        rows = list(rows)
        examples = super().encode_rows((response for row in rows for response in self._split_row(row)), source)
        if is_held_out:
            self._signs = torch.tensor([1 if row.values.get("rating", True) else -1 for row in rows])
            if self._reference_losses is None:
                self._reference_losses = self._compute_losses(examples)
        else:
            self._records = _build_records(rows, examples)
            if not self.is_paired:
                examples.digest += hash_values(row.values["rating"] for row in rows)
        return examples

    def evaluate_examples(self, examples: ExampleStore) -> Metrics:
        """Both metrics are relative to the reference. KTO's loss is without its KL term."""
        assert self._reference_losses is not None
        rewards = self.options.beta * (self._reference_losses - self._compute_losses(examples))
        margins = rewards[::2] - rewards[1::2] if self.is_paired else rewards * self._signs
        losses = -logsigmoid(margins) if self.is_paired else (-margins).sigmoid()
        return {"loss": float(losses.mean()), "accuracy": float((margins.sign().mean() + 1) / 2)}

    def create_trainer(self, args: TrainingArguments, dataset: Dataset[Example], run: Run) -> Trainer:
        import datasets
        import trl

        from ...compat.trl import DPOTrainer, KTOTrainer

        config_class, trainer_class = (trl.DPOConfig, DPOTrainer) if self.is_paired else (trl.KTOConfig, KTOTrainer)
        if self.is_for_bank:
            config_class = restrict_to_one_device(config_class)
        values = {field.name: getattr(args, field.name) for field in fields(TrainingArguments) if field.init}
        values |= {"beta": self.options.beta, "max_length": None, "disable_dropout": False}
        if not self.is_paired:  # the two ratings count equally, however many rows each has
            positive = sum(bool(record["label"]) for record in self._records)
            negative = len(self._records) - positive
            values |= {"undesirable_weight": positive / negative if positive and negative else 1.0}
            values |= {"train_sampling_strategy": "sequential"}  # TRL shuffles once, and pairs rows within a batch
        records = datasets.Dataset.from_list(self._records)
        trainer = trainer_class(
            self.model,
            args=config_class(**values),
            train_dataset=records,
            processing_class=self.task.tokenizer,
        )
        trainer.add_callback(DivergenceGuard(trainer))
        return trainer

    def _compute_losses(self, examples: ExampleStore) -> Tensor:
        return self.task.score_examples(examples, self.args.per_device_eval_batch_size)[:, 0]

    def _split_row(self, row: Row) -> Iterator[Row]:
        """Yield a supervised row for each response."""
        prompt, responses = row.values["prompt"], [row.values[role] for role in _RESPONSE_ROLES if role in row.values]
        if not self.as_chat and all(isinstance(value, str) for value in (prompt, *responses)):
            yield from (Row(row.where, {"prompt": prompt, "completion": response}) for response in responses)
            return
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not is_blank(row.values["system"]) and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": str(row.values["system"])}, *turns]
        for response in responses:
            reply = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            yield Row(row.where, {"messages": turns, "response": reply[0], "tools": row.values["tools"]})


def _build_records(rows: list[Row], examples: ExampleStore) -> list[dict[str, object]]:
    """Return the rows as TRL's trainers have them after tokenizing."""
    records, remaining = [], iter(examples)
    for row in rows:
        record: dict[str, object] = {"label": row.values["rating"]} if "rating" in row.values else {}
        for role in filter(row.values.__contains__, _RESPONSE_ROLES):
            example = next(remaining)
            prompt_length = example["labels"].count(-100)
            record["prompt_ids"] = example["input_ids"][:prompt_length]
            record[f"{role}_ids"] = example["input_ids"][prompt_length:]
        records.append(record)
    return records
