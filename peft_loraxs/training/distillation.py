"""Learning from another adapter's outputs, on inputs that have no targets."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div
from torch.utils.data import Dataset
from tqdm import tqdm
from transformers import Trainer, TrainingArguments

from ..basis.arithmetic import get_working_dtype
from ..checkpoint.vectors import Head, replace_classes, replace_head, set_adapter_vector
from ..data.labels import MULTIPLE, SINGLE
from ..data.rows import Example, ExampleStore, Row
from ..inference.predictor import Predictor
from ..tasks.base import PredictionOptions
from ..tasks.batching import Batch
from ..tasks.classification import ClassificationTask
from ..tasks.generation import GenerationTask
from .classifier import ClassifierObjective
from .trainer import AdapterTrainer
from .update import Objective

TEACHER_BATCH_SIZE = 32
_ROWS_PER_WINDOW = 1024


class ClassifierDistillation(ClassifierObjective):
    """The targets are the teacher's probabilities or scores."""

    always_trains_r = True

    def encode_training_rows(self, rows: Iterable[Row]) -> ExampleStore:
        teacher = cast(ClassificationTask, cast(Predictor, self.settings.teacher).task)
        vector = self.get_vector()
        head = replace_classes(cast(Head, vector.head), teacher.labels.names, self.class_layer.name)
        set_adapter_vector(self.task.model, replace_head(vector, {**head, "problem_type": teacher.labels.problem_type}))
        return Objective.encode_training_rows(self, _label_rows(teacher, rows))


def _label_rows(teacher: ClassificationTask, rows: Iterable[Row]) -> Iterator[Row]:
    for window in batched(tqdm(rows, desc="Teacher", unit="row"), _ROWS_PER_WINDOW):
        examples = teacher.encode_inputs(window, PredictionOptions())
        logits = torch.stack(
            teacher.map_batches(
                lambda x: teacher.compute_logits(teacher.model, teacher.build_batch(x)), examples, TEACHER_BATCH_SIZE
            )
        )
        targets = {SINGLE: logits.softmax(1), MULTIPLE: logits.sigmoid()}.get(teacher.labels.problem_type, logits)
        for row, scores in zip(window, targets.tolist(), strict=True):
            yield row._replace(values=row.values | {"scores": scores})


class GenerationDistillation(Objective):
    """The targets are completions sampled from the teacher and, with the same vocabulary, its distributions."""

    task: GenerationTask

    def encode_training_rows(self, rows: Iterable[Row]) -> ExampleStore:
        return super().encode_training_rows(self._complete_rows(cast(Predictor, self.settings.teacher), rows))

    def create_trainer(self, args: TrainingArguments, dataset: Dataset[Example]) -> Trainer:
        teacher = cast(GenerationTask, cast(Predictor, self.settings.teacher).task)
        if type(teacher) is not type(self.task) or teacher.tokenizer.get_vocab() != self.task.tokenizer.get_vocab():
            return super().create_trainer(args, dataset)
        trainer = _DistillationTrainer(self.task, args, dataset, self.held_out)
        trainer.teacher = teacher
        return trainer

    def _complete_rows(self, teacher: Predictor, rows: Iterable[Row]) -> Iterator[Row]:
        options = PredictionOptions(self.options.max_new_tokens, self.settings.as_chat, do_sample=True)
        repeated = (row for row in tqdm(rows, desc="Teacher", unit="row") for _ in range(self.options.teacher_samples))
        for window in batched(repeated, _ROWS_PER_WINDOW):
            for row, text in zip(window, teacher.predict_rows(window, None, options), strict=True):
                prompt = self.task.get_prompt(row, options.chat)
                if not text.strip():
                    continue
                if isinstance(prompt, str):
                    yield Row(row.location, {"prompt": prompt, "completion": text})
                else:
                    turns = [*(message | {"weight": 0} for message in prompt), {"role": "assistant", "content": text}]
                    yield Row(row.location, {"messages": turns, "tools": row.values.get("tools")})


class _DistillationTrainer(AdapterTrainer):
    task: GenerationTask
    teacher: GenerationTask

    def compute_summed_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = self.task.compute_scored_logits(model, batch)
        with torch.no_grad(), self.teacher.prepare_step(batch):
            targets = self.teacher.compute_scored_logits(self.teacher.model, batch)
        width = min(targets.shape[1], logits.shape[1])  # two models may pad one vocabulary differently
        actual, expected = (x[:, :width].log_softmax(1, dtype=get_working_dtype(x.dtype)) for x in (logits, targets))
        return kl_div(actual, expected, reduction="sum", log_target=True)
