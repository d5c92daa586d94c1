"""How a run on a bank starts: it creates or opens the bank, and trains the pooled adapter."""

import json
import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from peft import PeftModel
from transformers import TrainingArguments, set_seed

from ..bank.bank import AdapterBank
from ..bank.storage import BankLocation, open_storage
from ..checkpoint.vectors import AdapterVector
from ..data.columns import DataOptions, Table
from ..data.rows import DatasetSource, hash_values
from ..inference.loading import LoadedAdapter, ModelSource
from ..interop.hub import resolve_adapter_directory
from ..layers.heads import get_class_layer, get_module_copies
from ..optim.rates import REFINING_RATE_FACTOR
from ..tasks.base import Task
from .bank_trainer import build_start_vector
from .options import TrainOptions
from .ranks import Ranks
from .setup import build_settings, build_task, check_task_options, load_start
from .update import Start, update_adapter

logger = logging.getLogger(__name__)
_EXAMPLE_ROWS: dict[str, dict[str, object]] = {
    "chat": {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
    "language": {"prompt": "a", "completion": "b"},
    "seq2seq": {"prompt": "a", "completion": "b"},
    "classification": {"text": "a", "label": "b"},
    "embedding": {"query": "a", "document": "b"},
    "reranking": {"query": "a", "document": "b", "label": 1},
}
_CREATION_KEY = "made with"
_POOLED_KEY = "pooled data"
_RECORDED_OPTIONS = ("target_modules", "modules_to_save", "max_bytes", "adapter")


def open_existing_bank(options: TrainOptions, ranks: Ranks, stack: ExitStack) -> AdapterBank | None:
    if isinstance(options.bank, AdapterBank):
        return options.bank
    location = cast(BankLocation, options.bank)
    storage = open_storage(location)
    if not ranks.is_one_machine and isinstance(storage.location, Path):
        raise ValueError("A file is locked only within one machine. On several, pass a postgresql:// URL as `bank=`.")
    return stack.enter_context(AdapterBank.open(location)) if storage.has_bank() else None


def create_bank(model_name_or_path: ModelSource, bank: BankLocation, task: str, **options: object) -> None:
    """Create an empty bank, for training jobs to fill. `options` are those of `train_bank` that describe a bank.

    Args:
        model_name_or_path: The base model's directory or Hub id.
        task: chat, language, seq2seq, classification, embedding or reranking.
    """
    if (row := _EXAMPLE_ROWS.get(task.lower())) is None:
        raise ValueError(f"`task=` must be one of {', '.join(_EXAMPLE_ROWS)}, not {task!r}.")
    settings = TrainOptions.from_keywords(
        model_name_or_path=model_name_or_path, dataset=[row], bank=bank, adapter_column="", **options
    )
    if open_storage(bank).has_bank():
        raise FileExistsError(f"{open_storage(bank).location} exists. Choose another bank.")
    table = Table(DataOptions(), [row])  # only its columns are read
    with tempfile.TemporaryDirectory() as scratch:
        args = settings.build_bank_arguments(Path(scratch))
        set_seed(args.seed)
        model = create_bank_for_table(settings, table, args)
        with AdapterBank.open(bank) as created:
            update_shared_state(settings, created, attach_task(settings, args, created, model), args)


def create_bank_for_table(options: TrainOptions, table: Table, args: TrainingArguments) -> PeftModel:
    """The bank's config and default head are made before any user's row is read."""
    if options.modules_to_save and options.pooled_dataset is None:
        raise ValueError("All users share a bank's `modules_to_save=`, so only `pooled_dataset=` can train them.")
    task = build_task(options, load_start(options, table, args.device))
    check_task_options(options, task, table)
    options.tokenizer = task.tokenizer  # so that it is loaded once
    build_settings(task, table, options, args, is_new=not options.adapter)  # records the stop tokens
    # modules_to_save become the bank's defaults, so that no entry stores a copy.
    pooled = _train_pooled(options, task, args, None) if options.modules_to_save else None
    with AdapterBank.create(cast(BankLocation, options.bank), task.model, options.new_bank_dtype) as bank:
        if pooled is not None:
            _store_pooled(options, bank, pooled)
    return task.model


def attach_task(options: TrainOptions, args: TrainingArguments, bank: AdapterBank, model: PeftModel | None) -> Task:
    """Return the task of a model that has the bank's bases."""
    options.check_unchanged(
        vars(bank.config) | {"bank_dtype": bank.schema.dtype_name},
        ("r", "lora_alpha", "lora_dropout", "save_basis", "bank_dtype", "pooling"),
        bank.path,
    )
    if not _is_uninitialized(bank):
        options.check_unchanged(json.loads(bank.get_annotation(_CREATION_KEY) or "{}"), _RECORDED_OPTIONS, bank.path)
    with options.apply_base_policy():
        set_seed(args.seed)
        base = options.load_base_model(bank.config, args.device) if model is None else model
        try:
            attached = bank.attach(base)
        except ValueError as error:
            raise ValueError(
                f"{bank.path} is for the base model {bank.config.base_model_name_or_path}. To move to another, train "
                f"into a new bank, and carry the keys over with `loraxs bank key copy`. {error}"
            ) from error
    attached.set_requires_grad("default")
    return build_task(options, LoadedAdapter(attached, None, bank))


def choose_start(
    bank: AdapterBank, task: Task, options: TrainOptions, entry: AdapterVector | None
) -> tuple[Start, float]:
    """Return where a user with this entry, or with none, starts, and the factor of their learning rate."""
    has_pooled = bank.settings.shares_pooled
    rate_factor = REFINING_RATE_FACTOR if has_pooled else 1.0
    if entry is not None:
        return Start(entry, "new" if options.reset_head else "update"), rate_factor
    return Start(build_start_vector(bank, task.root).cpu(), "pooled" if has_pooled else "new"), rate_factor


def derive_user_seed(seed: int, name: str) -> int:
    return int(hash_values([seed, name])[:7], 16)


def freeze_shared_modules(task: Task) -> None:
    """Of modules_to_save, each user trains only a classifier's last layer."""
    for module in get_module_copies(task.root, "default").values():
        module.requires_grad_(False)
    if class_layer := get_class_layer(task.root, "default"):
        class_layer[1].requires_grad_(True)


def update_shared_state(options: TrainOptions, bank: AdapterBank, task: Task, args: TrainingArguments) -> None:
    """Each step can be repeated, so a run that is killed here can be started again."""
    if options.max_revisions is not None:
        bank.set_max_revisions(options.max_revisions)
    if _is_uninitialized(bank):
        if options.adapter and bank.pooled is None:
            bank.pooled = bank.read_adapter(resolve_adapter_directory(options.adapter))
        bank.set_annotation(_CREATION_KEY, json.dumps({name: getattr(options, name) for name in _RECORDED_OPTIONS}))
    if options.pooled_dataset is not None and (
        bank.pooled is None or bank.get_annotation(_POOLED_KEY) != _hash_pooled_rows(options)
    ):
        start = build_start_vector(bank, task.root, use_pooled=bool(options.adapter))
        _store_pooled(options, bank, _train_pooled(options, task, args, start))
    if bank.pooled is not None and not bank.settings.shares_pooled:
        logger.warning(
            "This bank's pooled adapter was trained on all users' rows, so new users do not start from it. "
            "`loraxs bank pooled remove` erases it, and `loraxs bank pooled share` lets them use it."
        )


def _is_uninitialized(bank: AdapterBank) -> bool:
    return bank.get_annotation(_CREATION_KEY) is None and next(iter(bank), None) is None


def _load_pooled_table(options: TrainOptions) -> Table:
    return Table(
        options,
        cast(DatasetSource, options.pooled_dataset),
        options.dataset_train_split,
        ignored_column=options.adapter_column,
    )


def _hash_pooled_rows(options: TrainOptions) -> str:
    return hash_values(row.values for row in _load_pooled_table(options))


def _store_pooled(options: TrainOptions, bank: AdapterBank, vector: AdapterVector) -> None:
    bank.pooled = vector
    bank.set_annotation(_POOLED_KEY, _hash_pooled_rows(options))


def _train_pooled(
    options: TrainOptions, task: Task, args: TrainingArguments, start: AdapterVector | None
) -> AdapterVector:
    table = _load_pooled_table(options)
    logger.info(f"Training the pooled adapter on {table.source}. Every new user starts from it.")
    settings = build_settings(task, table, options, args, is_new=start is None and not options.adapter)
    if not options.modules_to_save:
        freeze_shared_modules(task)
    return update_adapter(task, Start(start, "update" if options.adapter else "new"), table, None, settings).vector
