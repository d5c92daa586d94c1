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
from ...data.columns import Table
from ...data.rows import Row, is_blank
from ...data.store import Example, ExampleStore
from ...inference.tasks import CausalTask, Metrics
from ...inference.tasks.language import locate_errors
from ..trainer import DivergenceGuard
from .base import Objective, Run, Start

_RESPONSE_ROLES = ("chosen", "rejected", "completion")


class PreferenceObjective(Objective):
    """Each row becomes one example for each of its responses, which evaluation scores. TRL gets the same as text."""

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
            self._records = list(map(self._render_record, rows))
        return examples

    def evaluate_examples(self, examples: ExampleStore) -> Metrics:
        """Both metrics are relative to the reference. KTO's loss is without its KL term."""
        assert self._reference_losses is not None
        rewards = self.options.beta * (self._reference_losses - self._compute_losses(examples))
        margins = rewards[::2] - rewards[1::2] if self.is_paired else rewards * self._signs
        losses = -logsigmoid(margins) if self.is_paired else (-margins).sigmoid()
        return {"loss": float(losses.mean()), "accuracy": float((margins.sign().mean() + 1) / 2)}

    def train_examples(self, run: Run) -> None:
        try:
            super().train_examples(run)
        finally:
            if "ref" in self.model.peft_config:
                self.model.delete_adapter("ref")

    def create_trainer(self, args: TrainingArguments, dataset: Dataset[Example], run: Run) -> Trainer:
        import datasets
        import trl

        config_class, trainer_class = (
            (trl.DPOConfig, trl.DPOTrainer) if self.is_paired else (trl.KTOConfig, trl.KTOTrainer)
        )
        values = {field.name: getattr(args, field.name) for field in fields(TrainingArguments) if field.init}
        values |= {"beta": self.options.beta, "max_length": self.options.max_length, "disable_dropout": False}
        if not self.is_paired:  # the two ratings count equally, however many rows each has
            positive = sum(bool(record["label"]) for record in self._records)
            negative = len(self._records) - positive
            values |= {"undesirable_weight": positive / negative if positive and negative else 1.0}
            values |= {"train_sampling_strategy": "sequential"}  # TRL shuffles once, and pairs rows within a batch
        records = datasets.Dataset.from_list(self._records)
        trainer = trainer_class(
            self.model,
            args=config_class(**values),  # type: ignore[arg-type]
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
            messages = [*(turn | {"weight": 0} for turn in turns), *reply]
            yield Row(row.where, {"messages": messages, "tools": row.values["tools"]})

    def _render_record(self, row: Row) -> dict[str, str | bool]:
        record: dict[str, str | bool] = {"label": row.values["rating"]} if "rating" in row.values else {}
        tokenizer, roles = self.task.tokenizer, [role for role in _RESPONSE_ROLES if role in row.values]
        for role, response in zip(roles, self._split_row(row), strict=True):
            if "messages" in response.values:
                with locate_errors(row.where):
                    text, start = self.task.chat.render_turn(response.values["messages"], response.values["tools"])
                prompt, record[role] = text[:start], text[start:]
            else:
                prompt, record[role] = response.values["prompt"], response.values["completion"]
            adds_bos = tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]
            record["prompt"] = prompt.removeprefix(tokenizer.bos_token) if adds_bos else prompt
        return record
