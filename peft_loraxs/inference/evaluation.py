"""An adapter's loss and metrics on a dataset."""

import logging
from dataclasses import dataclass, replace

from accelerate import PartialState

from ..checkpoint.vectors import set_adapter_vector
from ..data.columns import DataOptions, Table, read_user_rows
from ..data.rows import DatasetSource, ExampleStore, UserRows
from ..tasks.base import EncodingOptions, Metrics, Task
from .loading import AdapterSource, ModelOptions, open_bank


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
        table = self.load_table(task, dataset)
        return task.adapt_to_held_out_rows(table).build_examples(table, table.source)

    def load_table(self, task: Task, dataset: DatasetSource, adapter_column: str | None = None) -> Table:
        limit = None if adapter_column else self.max_eval_samples
        table = Table(self, dataset, self.dataset_test_split, limit, adapter_column=adapter_column)
        if table.is_feedback:
            raise ValueError(f"{table.source} holds feedback, which only training can evaluate, as `eval_dataset=`.")
        task.check_table(table)
        return table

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
    return _compare_adapter(settings, task, settings.build_examples(task, dataset), compare_with_base)


def evaluate_bank(
    bank: AdapterSource, dataset: DatasetSource, adapter_column: str, compare_with_base: bool = False, **options: object
) -> dict[str, Metrics]:
    """Return the result of `evaluate_adapter` for each name in `adapter_column`, on that name's rows.

    A label that is not among an entry's classes counts as a wrong prediction.
    """
    settings = EvaluationOptions(**options)  # type: ignore[arg-type]
    if (entries := open_bank(bank, None)) is None:
        raise ValueError("`adapter_column=` needs a bank as `adapter=`.")
    task = settings.load_task(
        settings.load_adapter(entries, None, PartialState().device, is_name_required=False), settings
    )
    task = replace(task, allows_unknown_classes=True)
    table = settings.load_table(task, dataset, adapter_column)
    results = {}
    with UserRows(table) as store:
        if unknown := entries.find_absent_names(store.list_names()):
            raise ValueError(f"{entries.path} has no entry named {unknown[0]!r}, which is in {table.source}.")
        for name in store.list_names():
            set_adapter_vector(task.model, entries[name])
            rows = read_user_rows(store, name, settings.max_eval_samples)
            examples = task.adapt_to_held_out_rows(rows).build_examples(rows, table.source, logging.DEBUG)
            results[name] = _compare_adapter(settings, task, examples, compare_with_base)
    return results


def _compare_adapter(
    settings: EvaluationOptions, task: Task, examples: ExampleStore, compare_with_base: bool
) -> Metrics:
    metrics = {}
    if compare_with_base and task.has_comparable_base():
        with task.model.disable_adapter():
            metrics = settings.compute_metrics(task, examples, "base")
    return metrics | settings.compute_metrics(task, examples, "eval")
