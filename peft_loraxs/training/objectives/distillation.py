"""Learning from another adapter's outputs, on inputs that have no targets."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div
from torch.utils.data import Dataset
from tqdm import tqdm
from transformers import Trainer, TrainingArguments

from ...checkpoint.vector_type import replace_head
from ...checkpoint.vectors import replace_classes, set_adapter_vector
from ...data.columns import Table
from ...data.labels import MULTIPLE, SINGLE
from ...data.rows import Row
from ...data.store import Example, ExampleStore
from ...inference.loading import move_to_device
from ...inference.padding import Batch
from ...inference.predictor import Predictor, get_prompt
from ...inference.tasks import ClassificationTask, GenerationTask, create_task
from ..options import TrainOptions
from ..trainer import AdapterTrainer
from .base import Objective, Run
from .classifier import ClassifierObjective

_BATCH_SIZE, _ROWS_PER_WINDOW = 32, 1024


def load_teacher(options: TrainOptions, device: torch.device) -> Predictor:
    """Any PEFT adapter, on the base model that it names."""
    assert options.teacher is not None
    options.reject_options(("problem_type", "minus_one", "score_everything"), "beside --teacher")
    loader = replace(options, model_name_or_path=None, tokenizer=None)
    model, directory, _ = loader.load_adapter(options.teacher, is_name_required=True)
    task = create_task(move_to_device(model, device), loader.load_tokenizer(model, directory), options)
    if not isinstance(task, ClassificationTask | GenerationTask):
        raise ValueError(f"--teacher must be a classifier or a language model, and {options.teacher} is neither.")
    return Predictor(task, batch_size=_BATCH_SIZE)


class ClassifierDistillation(ClassifierObjective):
    """The targets are the teacher's probabilities or scores."""

    teacher: Predictor
    always_trains_r = True

    def configure_for_table(self, table: Table) -> None:
        """The table has only inputs."""

    def prepare_targets(self, rows: Iterable[Row]) -> None:
        assert isinstance(self.teacher.task, ClassificationTask)
        vector, labels = self.get_vector(), self.teacher.task.labels
        assert vector.head is not None
        head = replace_classes(vector.head, labels.names, self.class_layer.name)
        set_adapter_vector(self.model, replace_head(vector, {**head, "problem_type": labels.problem_type}))
        self.start, self.statistics = "new", None

    def encode_rows(self, rows: Iterable[Row], source: str, is_held_out: bool = False) -> ExampleStore:
        return super().encode_rows(rows if is_held_out else self._label_rows(rows), source, is_held_out)

    def _label_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        assert isinstance(task := self.teacher.task, ClassificationTask)
        for window in batched(tqdm(rows, desc="Teacher", unit="row"), _ROWS_PER_WINDOW):
            logits = torch.stack(self.teacher.compute_logits(task.encode_inputs(list(window))))
            targets = {SINGLE: logits.softmax(1), MULTIPLE: logits.sigmoid()}.get(task.labels.problem_type, logits)
            for row, scores in zip(window, targets.tolist(), strict=True):
                yield row._replace(values=row.values | {"scores": scores})


class GenerationDistillation(Objective):
    """The targets are completions sampled from the teacher and, with the same vocabulary, its distributions."""

    task: GenerationTask
    teacher: Predictor

    def configure_for_table(self, table: Table) -> None:
        assert isinstance(self.teacher.task, GenerationTask)
        self.as_chat = self.teacher.task.is_chat_adapter
        super().configure_for_table(table)
        if self.as_chat:
            self.record_stop_tokens()

    def encode_rows(self, rows: Iterable[Row], source: str, is_held_out: bool = False) -> ExampleStore:
        return super().encode_rows(rows if is_held_out else self._complete_rows(rows), source, is_held_out)

    def create_trainer(self, args: TrainingArguments, dataset: Dataset[Example], run: Run) -> Trainer:
        teacher = self.teacher.task
        if type(teacher) is not type(self.task) or teacher.tokenizer.get_vocab() != self.task.tokenizer.get_vocab():
            return super().create_trainer(args, dataset, run)
        trainer = _DistillationTrainer(self.task, args, dataset, run.held_out)
        trainer.teacher = teacher
        return trainer

    def _complete_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        repeated = (row for row in tqdm(rows, desc="Teacher", unit="row") for _ in range(self.options.teacher_samples))
        for window in batched(repeated, _ROWS_PER_WINDOW):
            texts = self.teacher.generate_rows(window, None, self.options.max_new_tokens, self.as_chat, do_sample=True)
            for row, text in zip(window, texts, strict=True):
                if not text.strip():
                    continue
                if isinstance(prompt := get_prompt(row, self.as_chat), str):
                    yield Row(row.where, {"prompt": prompt, "completion": text})
                else:
                    turns = [*(message | {"weight": 0} for message in prompt), {"role": "assistant", "content": text}]
                    yield Row(row.where, {"messages": turns, "tools": row.values.get("tools")})


class _DistillationTrainer(AdapterTrainer):
    task: GenerationTask
    teacher: GenerationTask

    def compute_summed_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = self.task.compute_scored_logits(model, batch)
        with torch.no_grad(), self.teacher.prepare_step(batch):
            targets = self.teacher.compute_scored_logits(self.teacher.model, batch)
        width = min(targets.shape[1], logits.shape[1])  # two models may pad one vocabulary differently
        actual, expected = (scores[:, :width].log_softmax(1) for scores in (logits, targets))
        return kl_div(actual, expected, reduction="sum", log_target=True)
