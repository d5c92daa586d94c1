"""Builds the model that a run starts from, within any `max_bytes`, and chooses its objective."""

import copy
import json
import logging
import math
import shutil
import tempfile
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model
from peft.tuners.tuners_utils import check_target_module_exists
from transformers import AutoConfig, PreTrainedModel, TrainingArguments

from ..basis.anchor import get_compact_precision
from ..compat.weights import get_linear_shape
from ..config import LoraXSConfig
from ..data.columns import Table
from ..data.labels import Labels
from ..files import ADAPTER_FILES, rounding
from ..files.rounding import should_quantize
from ..inference.loading import LoadedAdapter
from ..inference.predictor import Predictor
from ..interop import export_compact
from ..layers.heads import (
    find_untrained_heads,
    get_base_modules,
    get_class_layer,
    get_class_layer_name,
    get_head_names,
    is_classifier,
)
from ..optim.optimizer import disable_base_dropout
from ..tasks import TASKS, find_task_class
from ..tasks.base import Task
from ..tuner.targets import find_default_targets, is_linear
from .classifier import ClassifierObjective
from .distillation import TEACHER_BATCH_SIZE, ClassifierDistillation, GenerationDistillation
from .options import CONFIG_OPTIONS, TrainOptions
from .preferences import PreferenceObjective
from .trainer import TrainingPrecision
from .update import Objective, UpdateSettings

logger = logging.getLogger(__name__)
_OBJECTIVES: dict[str, type[Objective]] = {"classification": ClassifierObjective}
_DISTILLATIONS: dict[str, type[Objective]] = {
    "classification": ClassifierDistillation,
    "generation": GenerationDistillation,
}

_MAX_RANK = 128
_BANK_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "int4": 4}


def load_start(
    options: TrainOptions, table: Table, device: torch.device, teacher: Predictor | None = None
) -> LoadedAdapter:
    """Return the model with a new adapter, or with the one that `options.adapter` names."""
    target = None if options.is_sharded else device
    if not options.adapter:
        return LoadedAdapter(_create_adapter(options, table, target, teacher), None, None)
    loaded = options.load_adapter(options.adapter, None, target, is_trainable=True)
    if not isinstance(loaded.model.active_peft_config, LoraXSConfig):
        raise ValueError(f"{options.adapter} is not a LoRA-XS adapter. To distil it into one, pass it as `teacher=`.")
    options.reject_options(["max_bytes"], "beside `adapter=`, which has its own settings")
    options.check_unchanged(vars(loaded.model.active_peft_config), [*CONFIG_OPTIONS, "pooling"], options.adapter)
    return loaded


def load_teacher(options: TrainOptions, device: torch.device) -> Predictor:
    """Any PEFT adapter, on the base model that it names."""
    loader = replace(options, model_name_or_path=None, tokenizer=None)
    task = loader.load_task(loader.load_adapter(options.teacher or "", None, device), options)
    if task.purpose not in _DISTILLATIONS:
        raise ValueError(f"`teacher=` must be a classifier or a language model, and {options.teacher} is neither.")
    return Predictor(task, batch_size=TEACHER_BATCH_SIZE)


def build_task(options: TrainOptions, loaded: LoadedAdapter) -> Task:
    if not options.base_dropout:
        disable_base_dropout(loaded.model)
    return options.load_task(loaded, options)


def check_task_options(options: TrainOptions, task: Task, table: Table) -> None:
    other_options = {name for task_class in TASKS for name in task_class.option_names} - set(task.option_names)
    options.reject_options(sorted(other_options), f"on an adapter for {task.purpose}")
    if table.is_feedback:
        options.reject_options(
            ("score_everything", "eval_strategy", "label_smoothing_factor", "allow_dropped_rows"), "on feedback"
        )
    else:
        options.reject_options(("chat", "beta"), f"on {table.source}, which holds no feedback")


def build_settings(
    task: Task,
    table: Table,
    options: TrainOptions,
    args: TrainingArguments,
    is_new: bool,
    teacher: Predictor | None = None,
) -> UpdateSettings:
    """Check that the table suits the model, and give a chat adapter its stop tokens. `is_new` is of its config."""
    objective_class = _OBJECTIVES.get(task.purpose, Objective)
    as_chat = False
    if teacher is None:
        task.check_table(table)
    elif teacher.task.purpose != task.purpose:
        raise ValueError("`teacher=` and `adapter=` must both be classifiers, or both be language models.")
    else:
        objective_class = _DISTILLATIONS[task.purpose]
        as_chat = teacher.task.is_chat_adapter
    if table.is_feedback:
        objective_class = PreferenceObjective
        is_chat_model = task.is_chat_adapter or (is_new and bool(task.tokenizer.chat_template))
        as_chat = is_chat_model if options.chat is None else options.chat
    if as_chat or any(isinstance(value, list) for row in islice(table, 1000) for value in row.values.values()):
        task.record_stop_tokens()
    args.per_device_train_batch_size = options.per_device_train_batch_size or task.default_batch_size
    precision = TrainingPrecision(task.root, args, options)
    return UpdateSettings(options, args, objective_class, precision, table.source, args.seed, as_chat, teacher)


def _create_adapter(
    options: TrainOptions, table: Table, device: torch.device | None, teacher: Predictor | None
) -> PeftModel:
    source = options.model_name_or_path
    if source is None:
        raise ValueError("Pass `model_name_or_path=`.")
    base_config = (
        source.config
        if isinstance(source, PreTrainedModel)
        else AutoConfig.from_pretrained(source, trust_remote_code=options.trust_remote_code)
    )
    task_class = find_task_class(table, base_config, teacher.task.columns[0] if teacher else None)
    settings = {name: getattr(options, name) for name in CONFIG_OPTIONS if getattr(options, name) is not None}
    config = LoraXSConfig(task_type=task_class.peft_task_type, **settings)
    base = options.load_base_model(config, device)
    if not any(x.accepts_model(base) for x in TASKS if x.purpose == task_class.purpose):
        raise ValueError(f"{table.source} is for {task_class.purpose}, which a {type(base).__name__} cannot do.")
    has_new_head = get_class_layer_name(base) in find_untrained_heads(base)
    task_class.configure_adapter(base, config, options.pooling)
    if options.max_bytes is not None:
        sized = copy.copy(config)
        if is_classifier(base) and options.bank is None:
            labels = getattr(teacher and teacher.task, "labels", None)
            sized.labels = (labels or Labels.from_rows(table, options.problem_type, options.minus_one)).names
        config.r = choose_rank(options.max_bytes, base, sized, None if options.bank is None else options.new_bank_dtype)
    model = get_peft_model(base, config)
    if has_new_head:
        _reset_class_layer(model)
    return model


def _reset_class_layer(model: PeftModel) -> None:
    """A last layer of zeros counts as untrained, so it gets the classes of the rows."""
    if class_layer := get_class_layer(model.get_base_model(), "default"):
        for parameter in class_layer[1].parameters():
            torch.nn.init.zeros_(parameter)


def choose_rank(budget: int, base: PreTrainedModel, config: LoraXSConfig, bank_dtype: str | None) -> int:
    """At 4 bits, which gives the most quality for a size: more bits add nothing that a higher rank would not."""
    modules = get_base_modules(base)
    targets = copy.copy(config)
    if config.target_modules in (None, "all-linear"):
        targets.target_modules = find_default_targets(base, config)
    sides = [
        min(get_linear_shape(m))
        for name, m in modules.items()
        if is_linear(m) and check_target_module_exists(targets, name)
    ]
    fixed = 0 if bank_dtype else _estimate_fixed_bytes(base, config)

    def estimate_size(rank: int) -> int:
        ranks = [min(rank, side) for side in sides]
        if bank_dtype:
            return rounding.get_packed_size([each**2 for each in ranks], _BANK_BITS[bank_dtype])
        return sum(map(_estimate_layer_bytes, ranks)) + fixed

    ranks = range(1, min(_MAX_RANK, max(sides, default=1)) + 1)
    if not (fitting := [rank for rank in ranks if estimate_size(rank) <= budget]):
        raise ValueError(f"`max_bytes={budget:,}` is too small: at rank 1 this adapter needs {estimate_size(1):,}.")
    logger.info(f"rank {fitting[-1]} fits in {budget:,} bytes")
    return fitting[-1]


def _estimate_layer_bytes(rank: int) -> int:
    """An upper bound: R, the anchor at its entropy and a margin, σ, and the layer's other fields."""
    probe_count, coarseness = get_compact_precision(rank)
    anchor_bits = probe_count * (math.log2(4.13 * 28 / coarseness) + 0.7)
    return math.ceil(rank**2 / 2 + rank * anchor_bits / 8 + 2 * rank + 85)


def _estimate_fixed_bytes(base: PreTrainedModel, config: LoraXSConfig) -> int:
    """The full modules, the base model's fingerprint, and the config."""
    named = tuple(f".{name}." for name in (*(config.modules_to_save or []), *find_untrained_heads(base)))
    heads = {name for name in get_head_names(base) if config.labels and "pooler" not in name}
    total = 2700 + len(json.dumps(config.labels, indent=4))
    class_layer = get_class_layer_name(base)
    for key, parameter in base.named_parameters():
        module = key.rpartition(".")[0]
        shape = (len(config.labels or ()), *parameter.shape[1:]) if module == class_layer else parameter.shape
        if module in (config.identity_layers or ()):
            continue
        if module not in heads and not any(name in f".{key}" for name in named):
            total += 17
        elif config.labels and should_quantize(shape):
            total += 300 + math.prod(shape) + 4 * shape[0]
        else:
            total += 150 + 2 * math.prod(shape)
    return total


def export_within_budget(budget: int, model: PeftModel, directory: Path) -> None:
    """With the most bits that fit."""
    for bits in rounding.BITS:
        with tempfile.TemporaryDirectory() as scratch:
            export_compact(model, scratch, bits)
            size = sum(Path(scratch, name).stat().st_size for name in ADAPTER_FILES)
            if size <= budget:
                logger.info(f"{bits} bits give {size:,} bytes")
                shutil.copytree(scratch, directory, copy_function=shutil.copyfile, dirs_exist_ok=True)
                return
    raise ValueError(
        f"Even at 2 bits the adapter takes {size:,} bytes, since some of its bases must be stored in full."
    )
