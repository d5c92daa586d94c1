"""Learning from feedback with TRL: DPO on pairs of responses, and KTO on rated ones.

The reference is the adapter as it was before the run.
"""

from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.utils.data import Dataset
from transformers import Trainer, TrainingArguments

from ..data.columns import RESPONSE_ROLES
from ..data.conversations import add_system_message, to_messages
from ..data.rows import Example, ExampleStore, Row, hash_values
from ..tasks.base import Metrics
from .trainer import DivergenceGuard
from .update import Objective


class PreferenceObjective(Objective):
    """Each row becomes one example for each of its responses, which both evaluation and TRL read."""

    rate_factor = 0.25  # the loss is a sum over each response's tokens, and larger steps damage its fluency
    _reference_losses: Tensor | None = None  # of the held-out examples

    def encode_training_rows(self, rows: Iterable[Row]) -> ExampleStore:
        rows = list(rows)
        examples = super().encode_training_rows(response for row in rows for response in self._split_row(row))
        self._records = _build_records(rows, examples)
        if "rating" in rows[0].values:
            examples.digest += hash_values(row.values["rating"] for row in rows)
        return examples

    def encode_held_out(self, rows: Iterable[Row]) -> ExampleStore:
        examples = super().encode_held_out(response for row in rows for response in self._split_row(row))
        self._signs = [1 if row.values["rating"] else -1 for row in rows if "rating" in row.values]
        if self._reference_losses is None:
            self._reference_losses = self._compute_losses(examples)
        return examples

    def evaluate_examples(self, examples: ExampleStore) -> Metrics:
        """Both metrics are relative to the reference. KTO's loss is without its KL term."""
        rewards = self.options.beta * (cast(Tensor, self._reference_losses) - self._compute_losses(examples))
        margins = rewards * torch.tensor(self._signs) if self._signs else rewards[::2] - rewards[1::2]
        losses = (-margins).sigmoid() if self._signs else -logsigmoid(margins)
        return {"loss": float(losses.mean()), "accuracy": float((margins.sign().mean() + 1) / 2)}

    def create_trainer(self, args: TrainingArguments, dataset: Dataset[Example]) -> Trainer:
        from ..compat.trl import create_feedback_trainer

        trainer = create_feedback_trainer(
            self.task.model, self.task.tokenizer, args, self._records, self.options.beta, self.is_for_bank
        )
        trainer.add_callback(DivergenceGuard(trainer))
        return trainer

    def _compute_losses(self, examples: ExampleStore) -> Tensor:
        return self.task.score_examples(examples, self.settings.args.per_device_eval_batch_size)[:, 0]

    def _split_row(self, row: Row) -> Iterator[Row]:
        """Yield a supervised row for each response."""
        prompt = row.values["prompt"]
        responses = [row.values[role] for role in RESPONSE_ROLES if role in row.values]
        if not self.settings.as_chat and all(isinstance(value, str) for value in (prompt, *responses)):
            yield from (Row(row.location, {"prompt": prompt, "completion": response}) for response in responses)
            return
        turns = add_system_message(to_messages(prompt, "user"), row.values["system"])
        for response in responses:
            yield Row(
                row.location,
                {"messages": turns, "response": to_messages(response, "assistant")[0], "tools": row.values["tools"]},
            )


def _build_records(rows: list[Row], examples: ExampleStore) -> list[dict[str, object]]:
    """Return the rows as TRL's trainers have them after tokenizing."""
    records = []
    remaining = iter(examples)
    for row in rows:
        record: dict[str, object] = {"label": row.values["rating"]} if "rating" in row.values else {}
        for role in filter(row.values.__contains__, RESPONSE_ROLES):
            example = next(remaining)
            prompt_length = example["labels"].count(-100)
            record["prompt_ids"] = example["input_ids"][:prompt_length]
            record[f"{role}_ids"] = example["input_ids"][prompt_length:]
        records.append(record)
    return records
