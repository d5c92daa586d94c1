"""Learning from feedback with TRL: DPO on pairs of responses, and KTO on rated ones.

The reference is the adapter as it was before the run.
"""

import math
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
from ..optim.rates import PREFERENCE_RATE_FACTOR
from ..tasks.base import Metrics
from .trainer import DivergenceGuard
from .update import GATE_TOLERANCE, Objective


class PreferenceObjective(Objective):
    """Each row becomes one example for each of its responses, which both evaluation and TRL read."""

    rate_factor = PREFERENCE_RATE_FACTOR
    min_batch_size = 2  # KTO's KL estimate pairs the rows within a batch
    _reference_scores: Tensor | None = None  # of the held-out examples, before training

    def encode_training_rows(self, rows: Iterable[Row]) -> ExampleStore:
        rows = list(rows)
        examples = super().encode_training_rows(response for row in rows for response in self._split_row(row))
        self._records = _build_records(rows, examples)
        if "rating" in rows[0].values:
            examples.digest += hash_values(row.values["rating"] for row in rows)
        return examples

    def encode_held_out(self, rows: Iterable[Row]) -> ExampleStore:
        examples = super().encode_held_out(response for row in rows for response in self._split_row(row))
        ratings = [row.values["rating"] for row in rows if "rating" in row.values]
        self._is_paired = not ratings
        self._is_preferred = torch.tensor(ratings or [True, False] * (len(examples) // 2))
        return examples

    def evaluate_examples(self, examples: ExampleStore) -> Metrics:
        """Return the loss of the preferred responses and of the others, and how often the former have the lower one."""
        self._scores = self.task.score_examples(examples, self.settings.args.per_device_eval_batch_size)
        if self._reference_scores is None:
            self._reference_scores = self._scores
        parts = {"loss": self._scores[self._is_preferred], "rejected_loss": self._scores[~self._is_preferred]}
        metrics = {name: self.task.compute_metrics(part)["loss"] for name, part in parts.items() if len(part)}
        if len(metrics) == len(parts):
            preferred, others = (part[:, 0] / part[:, 1] for part in parts.values())
            if self._is_paired:
                wins = (preferred < others).double()
            else:  # over all pairs of an up and a down
                wins = torch.searchsorted(preferred.sort().values, others) / len(preferred)
            metrics["accuracy"] = float(wins.mean())
        return metrics

    def is_regression(self, metrics: Metrics) -> bool:
        """The preferred responses must not become less likely, absolutely or relative to the others."""
        tolerance = self.options.gate_tolerance
        if "loss" in metrics and not metrics["loss"] <= (1 + (tolerance or 0)) * self.metrics_before["loss"]:
            return True
        rewards = self.options.beta * (cast(Tensor, self._reference_scores) - self._scores)[:, 0]
        if self._is_paired:
            loss_ratio = -logsigmoid(rewards[::2] - rewards[1::2]).mean() / math.log(2)  # DPO's, over its start
        else:
            loss_ratio = rewards.where(~self._is_preferred, -rewards).sigmoid().mean() / 0.5  # KTO's, without its KL
        return not loss_ratio <= 1 + (GATE_TOLERANCE if tolerance is None else tolerance)

    def plan_run(self, example_count: int) -> TrainingArguments:
        return super().plan_run(len(self._records))

    def create_trainer(self, args: TrainingArguments, dataset: Dataset[Example]) -> Trainer:
        from ..compat.trl import create_feedback_trainer

        trainer = create_feedback_trainer(
            self.task.model, self.task.tokenizer, args, self._records, self.options.beta, self.is_for_bank
        )
        trainer.add_callback(DivergenceGuard(trainer))
        return trainer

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
