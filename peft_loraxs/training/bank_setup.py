"""Creates or opens the bank of a run, and trains its pooled adapter."""

import json
import logging
from dataclasses import replace

from transformers import TrainingArguments, set_seed

from ..bank import AdapterBank
from ..bank.class_statistics import read_class_statistics
from ..bank.storage import open_storage
from ..checkpoint.vector_type import AdapterVector
from ..checkpoint.vectors import get_adapter_vector
from ..data.columns import Table
from ..data.store import hash_values
from ..files import read_loraxs_adapter
from ..inference.loading import LoadedAdapter
from ..interop.hub import resolve_adapter_directory
from ..layers.heads import get_class_layer, get_module_copies
from .bank_trainer import build_start_vector
from .model_setup import build_start, build_task, check_pooling
from .objectives import Objective, Run, create_objective
from .options import CONFIG_OPTIONS, TrainOptions
from .ranks import Ranks

logger = logging.getLogger(__name__)
_CREATION_KEY, _POOLED_KEY = "made with", "pooled data"
_FIXED_OPTIONS = ("target_modules", "modules_to_save", "max_bytes", "adapter")


def prepare_bank(
    options: TrainOptions, table: Table, args: TrainingArguments, ranks: Ranks
) -> tuple[AdapterBank, Objective]:
    """Return the bank, and an objective on a model that has the bank's bases. Only the first rank writes here."""
    assert options.bank is not None
    objective = None
    if isinstance(options.bank, AdapterBank):
        bank = options.bank
    else:
        storage = open_storage(options.bank)
        if not ranks.is_one_machine and not isinstance(storage.location, str):
            raise ValueError(
                "A file is locked only within one machine. On several, pass a postgresql:// URL as --bank."
            )
        if ranks.index == 0 and not storage.has_bank():
            objective = _create_bank(options, table, args)
        ranks.wait_for_all()
        bank = AdapterBank.open(options.bank)
    bank.check_writable()
    _check_fixed_options(options, bank)
    with options.apply_base_policy():
        set_seed(args.seed)
        model = bank.attach(options.load_base_model(bank.config) if objective is None else objective.model)
    if objective is None:
        model.set_requires_grad("default")
        objective = create_objective(build_task(options, LoadedAdapter(model, None, bank)), table, options, args, False)
    if ranks.index == 0:
        _update_shared_state(options, bank, objective)
    ranks.wait_for_all()
    if bank.pooled is not None and not bank.settings.shares_pooled:
        logger.warning(
            "This bank's pooled adapter was trained on all users' rows, so new users do not start from it. "
            "`loraxs bank pooled remove` erases it, and `loraxs bank pooled share` lets them use it."
        )
    _freeze_shared_modules(objective)
    return bank, objective


def _create_bank(options: TrainOptions, table: Table, args: TrainingArguments) -> Objective:
    """The bank's config and default head are made before any user's row is read."""
    assert options.bank is not None and not isinstance(options.bank, AdapterBank)
    set_seed(args.seed)
    objective = create_objective(
        build_task(options, build_start(options, table)), table, options, args, not options.adapter
    )
    if options.modules_to_save and options.pooled_dataset is None:
        raise ValueError("All users share a bank's --modules_to_save, so only --pooled_dataset can train them.")
    pooled = get_adapter_vector(objective.model)
    if options.modules_to_save:  # they become the bank's defaults, so that no entry stores a copy
        pooled, digest = _train_pooled(options, objective, pooled, None)
    dtype = options.bank_dtype or ("float16" if options.max_bytes is None else "int4")
    with AdapterBank.create(options.bank, objective.model, dtype) as bank:
        if options.modules_to_save:
            bank.pooled = pooled
            bank.set_annotation(_POOLED_KEY, digest)
    return objective


def _check_fixed_options(options: TrainOptions, bank: AdapterBank) -> None:
    actual = vars(bank.config) | {"bank_dtype": bank.schema.dtype_name}
    for name in ("r", "lora_alpha", "lora_dropout", "save_basis", "bank_dtype"):
        if options.is_given(name) and getattr(options, name) != actual[name]:
            raise ValueError(
                f"{bank.path} was made with {name} {actual[name]}, which cannot change. Leave --{name} out."
            )
    check_pooling(options, bank.config)
    if not _is_uninitialized(bank):
        recorded = json.loads(bank.get_annotation(_CREATION_KEY) or "{}")
        changed = [name for name in _FIXED_OPTIONS if getattr(options, name) != recorded.get(name)]
        options.reject_options(changed, f"on {bank.path}, which exists")


def _is_uninitialized(bank: AdapterBank) -> bool:
    return bank.get_annotation(_CREATION_KEY) is None and next(iter(bank), None) is None


def _update_shared_state(options: TrainOptions, bank: AdapterBank, objective: Objective) -> None:
    """Each step can be repeated, so a run that is killed here can be started again."""
    if options.max_revisions is not None:
        bank.set_max_revisions(options.max_revisions)
    if _is_uninitialized(bank):
        if options.adapter and bank.pooled is None:
            directory = resolve_adapter_directory(options.adapter)
            bank.pooled = read_class_statistics(directory, bank.schema.build_vector(*read_loraxs_adapter(directory)))
        recorded = {name: getattr(options, name) for name in (*CONFIG_OPTIONS, "max_bytes", "adapter")}
        bank.set_annotation(_CREATION_KEY, json.dumps(recorded))
    if options.pooled_dataset is not None:
        previous = bank.get_annotation(_POOLED_KEY) if bank.pooled is not None else None
        start = build_start_vector(bank, objective.task.root, use_pooled=bool(options.adapter))
        pooled, digest = _train_pooled(options, objective, start, previous)
        if digest != previous:
            bank.pooled = pooled
            bank.set_annotation(_POOLED_KEY, digest)


def _train_pooled(
    options: TrainOptions, objective: Objective, start: AdapterVector, skip_digest: str | None
) -> tuple[AdapterVector, str]:
    """Return the pooled adapter and the digest of its rows. It is not trained if that equals `skip_digest`."""
    assert options.pooled_dataset is not None
    table = Table(options, options.pooled_dataset, options.dataset_train_split, ignored_column=options.adapter_column)
    if (digest := hash_values(row.values for row in table)) == skip_digest:
        return start, digest
    logger.info(f"Training the pooled adapter on {table.source}. Every new user starts from it.")
    if table.kind not in ("preference", "feedback"):
        options = replace(options, chat=None, beta=TrainOptions.beta)
        options.trainer_options = objective.options.trainer_options
    objective = create_objective(objective.task, table, options, objective.args, objective.is_new_config)
    if not options.modules_to_save:
        _freeze_shared_modules(objective)
    objective.load_start(start, "update" if options.adapter else "new")
    objective.prepare_targets(table)
    objective.train_examples(Run(objective.encode_rows(table, table.source), objective.args.seed))
    return objective.get_vector(), digest


def _freeze_shared_modules(objective: Objective) -> None:
    """Of modules_to_save, each user trains only a classifier's last layer."""
    for module in get_module_copies(objective.task.root, "default").values():
        module.requires_grad_(False)
    if class_layer := get_class_layer(objective.task.root, "default"):
        class_layer[1].requires_grad_(True)
