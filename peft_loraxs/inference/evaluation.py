"""An adapter's loss and metrics on a dataset."""

from dataclasses import dataclass

from accelerate import PartialState

from ..data.columns import DataOptions, Table
from ..data.rows import DatasetSource, ExampleStore
from ..tasks.base import EncodingOptions, Metrics, Task
from .loading import AdapterSource, ModelOptions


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
        if table.is_feedback:
            raise ValueError(f"{table.source} holds feedback, which only training can evaluate, as `eval_dataset=`.")
        task.check_table(table)
        return task.adapt_to_held_out_rows(table).build_examples(table, table.source)

    def compute_metrics(self, task: Task, examples: ExampleStore, prefix: str) -> Metrics:
        metrics = task.evaluate_examples(examples, self.per_device_eval_batch_size)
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
    task = settings.load_task(settings.load_adapter(adapter, name, PartialState().device), settings)
    examples = settings.build_examples(task, dataset)
    metrics = {}
    if compare_with_base and task.has_comparable_base():
        with task.model.disable_adapter():
            metrics = settings.compute_metrics(task, examples, "base")
    return metrics | settings.compute_metrics(task, examples, "eval")
