"""One class for each kind of model, and the registry that finds it. A new task is a module and an entry of TASKS."""

from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..data.columns import Table
from .base import EncodingOptions, Metrics, PredictionOptions, Task
from .classification import ClassificationTask
from .embedding import EmbeddingTask
from .language import CausalTask
from .reranking import RerankingTask
from .seq2seq import Seq2SeqTask

__all__ = ["TASKS", "EncodingOptions", "Metrics", "PredictionOptions", "Task", "create_task", "find_task_class"]

TASKS: tuple[type[Task], ...] = (Seq2SeqTask, CausalTask, RerankingTask, ClassificationTask, EmbeddingTask)


def create_task(model: PeftModel, tokenizer: PreTrainedTokenizerBase, options: EncodingOptions) -> Task:
    for task_class in TASKS:
        if task_class.accepts_model(model.get_base_model()):
            return task_class.from_model(model, tokenizer, options)
    raise ValueError(
        f"{type(model.get_base_model()).__name__} is not a language model, a text classifier or a text encoder."
    )


def find_task_class(table: Table, config: PreTrainedConfig, roles: set[str] | None = None) -> type[Task]:
    """Return the task of a new adapter that is trained on `table`, for a base model with `config`.

    `roles` are those of the rows, if a teacher is to complete them.
    """
    for task_class in TASKS:
        if task_class.can_create_adapter(roles or table.roles, config):
            return task_class
    if table.is_feedback:
        raise ValueError(f"{table.source} holds feedback, which needs a causal language model.")
    raise ValueError(
        f"{config.name_or_path} is an encoder, which can only classify or embed, but {table.source} has no `label` "
        "column. Name it with `label_column=`."
    )
