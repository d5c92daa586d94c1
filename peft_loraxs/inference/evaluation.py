"""An adapter's loss and metrics on a dataset."""

import logging
from dataclasses import dataclass

from ..data.columns import DataOptions, Table
from ..data.labels import SCORES, Labels
from ..data.rows import DatasetSource
from ..data.store import ExampleStore
from .loading import AdapterSource, ModelOptions, move_to_device
from .tasks import ClassificationTask, EncodingOptions, Metrics, Task, create_task

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class EvaluationOptions(ModelOptions, DataOptions, EncodingOptions):
    """How to evaluate.

    Args:
        dataset_test_split: The split of a Hub dataset.
        max_eval_samples: Evaluate on a random sample of this size.
        per_device_eval_batch_size: Examples in a batch.
    """

    dataset_test_split: str = "validation"
    max_eval_samples: int | None = None
    per_device_eval_batch_size: int = 8

    def build_examples(self, task: Task, dataset: DatasetSource) -> ExampleStore:
        table = Table(self, dataset, self.dataset_test_split, self.max_eval_samples)
        check_table_kind(table, task)
        if isinstance(task, ClassificationTask) and task.labels.classes is None and self.minus_one is None:
            task.minus_one = Labels.from_rows(table, SCORES).minus_one
        return task.build_examples(table, table.source)

    def compute_metrics(self, task: Task, examples: ExampleStore, prefix: str) -> Metrics:
        metrics = task.compute_metrics(task.score_examples(examples, self.per_device_eval_batch_size))
        return {f"{prefix}_{name}": value for name, value in metrics.items()}


def evaluate_adapter(
    adapter: AdapterSource,
    dataset: DatasetSource,
    name: str | None = None,
    compare_with_base: bool = False,
    **options: object,
) -> Metrics:
    """Return an adapter's loss on a dataset, with a classifier's accuracy or an embedding adapter's recall.

    Args:
        adapter: An adapter's directory or Hub id, or a bank.
        dataset: A file, a dataset directory or a Hub id.
        name: The entry of that bank.
        compare_with_base: Also give the base model's results.
    """
    settings = EvaluationOptions(**options)  # type: ignore[arg-type]
    model, directory, _ = settings.load_adapter(adapter, name, is_name_required=True)
    task = create_task(move_to_device(model), settings.load_tokenizer(model, directory), settings)
    examples, metrics = settings.build_examples(task, dataset), {}
    if compare_with_base and has_comparable_base(task):
        with model.disable_adapter():
            metrics = settings.compute_metrics(task, examples, "base")
    return metrics | settings.compute_metrics(task, examples, "eval")


def check_table_kind(table: Table, task: Task) -> None:
    if table.kind != task.table_kind:
        raise ValueError(
            f"{table.source} has {' and '.join(table.columns)}, which does not suit a {task.peft_task_type} adapter."
        )


def has_comparable_base(task: Task) -> bool:
    """A head that the base model lacks is random, and its results would mean nothing."""
    if not isinstance(task, ClassificationTask):
        return True
    base, labels = task.get_base_labels(), task.labels
    if base is not None and len(base.names) == len(labels.names):
        indices = list(map(base.find_index, labels.names))
        if len(indices) == 1 or indices == list(range(len(indices))):
            return True
    logger.warning("The base model has no head for these classes, so there is nothing to compare with.")
    return False
