"""The options of `train_adapter` and `train_bank`, which are also the flags of `loraxs train`."""

import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum
from pathlib import Path
from typing import Any, Literal, Self

import torch
import yaml
from accelerate import PartialState
from peft import PeftConfig
from transformers import PreTrainedModel, TrainingArguments

from ..bank import AdapterBank, BankLocation
from ..compat.torch_internals import has_fast_bfloat16
from ..compat.trainer import restrict_to_one_device
from ..data.columns import DataOptions, Table
from ..data.rows import DatasetSource
from ..files.directories import reject_password
from ..inference.loading import ModelOptions
from ..tasks.base import EncodingOptions

logger = logging.getLogger(__name__)
CONFIG_OPTIONS = ("r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "save_basis")
TRAINER_DEFAULTS = {"warmup_steps": 0.05, "logging_steps": 10, "save_total_limit": 2}
# Trainer leaves these to the script that calls it, or they belong to its own way of pushing.
_UNUSED_TRAINER_OPTIONS = (
    "do_train",
    "do_eval",
    "do_predict",
    "hub_strategy",
    "hub_always_push",
    "hub_revision",
    "hub_token",
)
# The options that have an effect only with one of the first ones, and those that have none with the first one.
_DEPENDENT_OPTIONS = {
    ("bank",): (
        "bank_dtype",
        "users_per_step",
        "users_per_commit",
        "pooled_dataset",
        "max_revisions",
        "allow_similar_names",
    ),
    ("adapter", "bank"): ("reset_head",),
    ("teacher",): ("teacher_samples", "max_new_tokens"),
    ("eval_dataset",): ("gate_tolerance", "allow_regression"),
    ("optim", "deepspeed"): ("adam_beta1", "adam_beta2", "adam_epsilon", "optim_args", "optim_target_modules"),
}
_EXCLUDED_OPTIONS = {
    "bank": (
        *("output_dir", "overwrite_output_dir", "teacher", "push_to_hub", "deepspeed", "fsdp"),
        *("eval_strategy", "save_strategy", "save_steps", "load_best_model_at_end", "data_seed"),
    ),
    "teacher": ("problem_type", "minus_one", "score_everything"),
    "reset_head": ("gate_tolerance", "allow_regression"),
    "max_bytes": ("r", "save_basis"),
}
# The options that neither change what a step computes, nor show in the tokenized data, may differ in a resumed run.
_RESUMABLE_OPTIONS = re.compile(
    r"num_train_epochs|max_steps|model_name_or_path|tokenizer|adapter|bank.*|.*dataset.*|.*_column|max_.*_samples"
    r"|(overwrite_)?output_dir|resume_.*|restore_.*|ignore_data_skip|allow_.*|gate_tolerance|trust_remote_code"
    r"|users_per_.*|max_revisions|.*eval.*|.*_for_.*|load_best.*|greater_is_better|prediction_.*|save_(?!basis).*"
    r"|log.*|report_to|run_name|project|trackio.*|disable_tqdm|include_.*|skip_.*|debug|.*hub.*|use_cpu|local_rank"
    r"|dataloader_(?!drop_last).*|.*checkpoint.*|torch_.*|ddp_.*|fsdp.*|deepspeed.*|.*_config|trainer_options"
)
_TARGET_ROLES = {"label", "chosen", "rating", "document"}
_PATH_OPTIONS = ("model_name_or_path", "adapter", "teacher", "output_dir")


@dataclass(kw_only=True)
class TrainOptions(ModelOptions, DataOptions, EncodingOptions):
    """Fine-tune a model. Every field of transformers' TrainingArguments is an option too.

    Args:
        dataset: A CSV, TSV, JSON, JSONL, text, Excel or Parquet file, plain or gzipped, or a Hub id.
        output_dir: Where the adapter goes.
        overwrite_output_dir: Replace an earlier run's output, once this run has succeeded.
        adapter: Continue from this adapter.
        reset_head: Keep the R of `adapter=`, or of each entry of `bank=`, and replace its classes by those of the rows.
        teacher: Distil this LoRA or LoRA-XS adapter, from inputs with no targets.
        teacher_samples: How many completions a language model as teacher writes for each prompt.
        max_new_tokens: The longest of those completions.
        bank: Train an adapter for each value of `adapter_column=` into this file or postgresql:// URL.
        adapter_column: The column that names each row's adapter.
        pooled_dataset: Rows that every user may learn from. They train the adapter that new users start from.
        bank_dtype: The precision of a new bank.
        max_revisions: How many revisions of each entry the bank keeps. By default, 20.
        users_per_step: The most users of a language model that share a batch. By default, as many as fill the device.
        users_per_commit: How many adapters are written to the bank at a time.
        max_bytes: Choose the rank and the bits so that the adapter's two files, or a bank's vector, fit in this size.
        eval_dataset: Held-out data. An update that raises its loss by more than `gate_tolerance=` is not written.
        gate_tolerance: The allowed relative increase of the held-out loss. By default 0.05, and 0 on feedback.
        allow_regression: Write an update even if it raises the held-out loss.
        allow_similar_names: Accept a new name that differs from another only in case, spaces or number format.
        allow_embedding_change: Replace an embedding adapter, whose stored embeddings must then be computed again.
        dataset_train_split: The split of a Hub dataset to train on.
        dataset_test_split: The split of a Hub dataset to evaluate on.
        max_train_samples: Train on a random sample of this size. With `bank=`, for each user.
        max_eval_samples: Evaluate on a random sample of this size. With `bank=`, for each user.
        problem_type: By default, integers and names are classes, other numbers scores, and lists several classes.
        pooling: A classifier's features. auto follows a sentence encoder's configuration, and is model elsewhere.
        chat: Send the plain prompts of preference data as user messages. By default, for a chat model or adapter.
        beta: The strength with which DPO and KTO keep the adapter near its start.
        r: The rank. By default, 16.
        lora_alpha: By default, r.
        lora_dropout: Dropout on the adapter's input.
        base_dropout: Keep the base model's dropout, which is otherwise disabled.
        target_modules: A list such as [q_proj,v_proj], or a regex. By default, every linear layer but the heads.
        modules_to_save: Modules to train in full. A classifier's last layer always is.
        save_basis: Store the bases in the adapter file.
        num_train_epochs: By default 3, and more on a few rows.
        per_device_train_batch_size: Examples in a step. By default 8, less for a language model on a few rows, and
            32 for retrieval pairs.
        learning_rate: The rate for R. By default it is derived from the model.
        head_learning_rate: The rate for modules_to_save. By default it is derived too.
        optim: One of Trainer's optimizers, such as adamw_torch, in place of create_optimizer.
    """

    dataset: DatasetSource
    output_dir: str | os.PathLike[str] | None = None
    overwrite_output_dir: bool = False
    adapter: str | None = None
    reset_head: bool = False
    teacher: str | None = None
    teacher_samples: int = 2
    max_new_tokens: int = 128
    bank: BankLocation | AdapterBank | None = field(default=None, repr=False)
    adapter_column: str | None = None
    pooled_dataset: DatasetSource | None = None
    bank_dtype: Literal["float32", "float16", "bfloat16", "int8", "int4"] | None = None
    max_revisions: int | None = None
    users_per_step: int | None = None
    users_per_commit: int = 64
    max_bytes: int | None = None
    eval_dataset: DatasetSource | None = None
    gate_tolerance: float | None = None
    allow_regression: bool = False
    allow_similar_names: bool = False
    allow_embedding_change: bool = False
    dataset_train_split: str = "train"
    dataset_test_split: str = "validation"
    max_train_samples: int | None = None
    max_eval_samples: int | None = None
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    pooling: Literal["auto", "model", "mean"] = "auto"
    chat: bool | None = None
    beta: float = 0.1
    r: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    base_dropout: bool = False
    target_modules: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    save_basis: bool | None = None
    num_train_epochs: float | None = None
    per_device_train_batch_size: int | None = None
    learning_rate: float | None = None
    head_learning_rate: float | None = None
    optim: str | None = None
    trainer_options: dict[str, Any] = field(default_factory=dict, init=False)  # those of TrainingArguments

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        names = {x.name for x in fields(cls) if x.init}
        trainer_names = {x.name for x in fields(TrainingArguments)}
        if unknown := sorted(keywords.keys() - names - trainer_names):
            raise TypeError(f"{unknown[0]!r} is not a training option.")
        for name in _PATH_OPTIONS:
            if isinstance(keywords.get(name), str | os.PathLike):
                keywords[name] = os.path.expanduser(keywords[name])  # noqa: PTH111 (it may be a Hub id)
        for name in keywords.keys() - {"bank"}:
            reject_password(keywords[name])
        options = cls(**{name: value for name, value in keywords.items() if name in names})
        options.trainer_options = {name: value for name, value in keywords.items() if name not in names}
        options.validate_options()
        return options

    def get_option(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self.trainer_options.get(name, _get_default(name))

    def is_given(self, name: str) -> bool:
        value = self.get_option(name)
        default = _get_default(name)
        return value is not None if default is None else value != default

    def reject_options(self, names: Iterable[str], condition: str) -> None:
        """An option that would have no effect is an error."""
        if given := [name for name in names if self.is_given(name)]:
            raise ValueError(f"`{given[0]}=` has no effect {condition}. Leave it out.")

    def check_unchanged(self, settings: Mapping[str, object], names: Iterable[str], location: object) -> None:
        """A setting of an existing adapter or bank may be repeated, but cannot change."""
        for name in filter(self.is_given, names):
            given = getattr(self, name)
            actual = settings.get(name) or ("model" if name == "pooling" else settings.get(name))
            if (set(given) if isinstance(given, list) and isinstance(actual, set) else given) != actual:
                raise ValueError(f"{location} was made with {name} {actual}, which cannot change. Leave `{name}=` out.")

    def validate_options(self) -> None:
        self.reject_options(_UNUSED_TRAINER_OPTIONS, "in loraxs train")
        if (self.bank is None) != (self.adapter_column is None):
            raise ValueError("`bank=` and `adapter_column=` go together.")
        for required, names in _DEPENDENT_OPTIONS.items():
            if not any(map(self.is_given, required)):
                self.reject_options(names, f"without `{required[0]}=`")
        for name in filter(self.is_given, _EXCLUDED_OPTIONS):
            self.reject_options(_EXCLUDED_OPTIONS[name], f"beside `{name}=`")
        if self.bank is not None and self.get_option("fp16"):
            raise ValueError("`fp16=True` is not supported with `bank=`. Use `bf16=True`.")
        if not self.output_dir and self.bank is None:
            raise ValueError("Pass `output_dir=`, or `bank=` and `adapter_column=`.")
        for name in (
            *("users_per_step", "users_per_commit", "teacher_samples", "max_new_tokens", "num_train_epochs", "beta"),
            *("per_device_train_batch_size", "max_train_samples", "max_eval_samples"),
        ):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"`{name}=` must be above 0, not {value}.")
        if not (self.gate_tolerance or 0) >= 0:
            raise ValueError(f"`gate_tolerance=` must be at least 0, not {self.gate_tolerance}.")

    @property
    def has_fixed_length(self) -> bool:
        return self.num_train_epochs is not None or self.get_option("max_steps") > 0

    @property
    def is_sharded(self) -> bool:
        is_launched = any(os.environ.get(f"ACCELERATE_USE_{name}") == "true" for name in ("FSDP", "DEEPSPEED"))
        return is_launched or self.is_given("deepspeed") or bool(self.get_option("fsdp"))

    @property
    def new_bank_dtype(self) -> str:
        return self.bank_dtype or ("float16" if self.max_bytes is None else "int4")

    def load_base_model(self, config: PeftConfig, device: torch.device | None = None) -> PreTrainedModel:
        """Without the loss scaler of `fp16`, gradients underflow in float16, so such weights are converted."""
        base = super().load_base_model(config, device)
        has_scaler = self.get_option("fp16") or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
        if base.dtype == torch.float16 and not (has_scaler or self.get_option("deepspeed")):
            dtype = torch.bfloat16 if has_fast_bfloat16(PartialState().device) else torch.float32
            logger.info(f"The float16 weights are trained on as {dtype}. With `fp16=True`, they stay in float16.")
            for tensor in (*base.parameters(), *base.buffers()):
                if tensor.dtype == torch.float16:
                    tensor.data = tensor.data.to(dtype)
        return base

    def load_tables(
        self, inputs_for: Literal["generation", "classification"] | None = None
    ) -> tuple[Table, Table | None]:
        """Return the training rows and the held-out rows. With a bank, each user's rows are sampled later."""
        limits = (self.max_train_samples, self.max_eval_samples) if self.bank is None else (None, None)
        table = Table(self, self.dataset, self.dataset_train_split, limits[0], inputs_for, self.adapter_column)
        if self.eval_dataset is None:
            return table, None
        held_out = Table(self, self.eval_dataset, self.dataset_test_split, limits[1], None, self.adapter_column)
        if inputs_for is None and table.roles & _TARGET_ROLES != held_out.roles & _TARGET_ROLES:
            raise ValueError(
                f"{held_out.source} has {sorted(held_out.roles)}, and {table.source} has {sorted(table.roles)}."
            )
        return table, held_out

    def build_training_arguments(self, output_dir: Path, **overrides: object) -> TrainingArguments:
        values = TRAINER_DEFAULTS | {"dataloader_pin_memory": torch.cuda.is_available()} | self.trainer_options
        values |= {"output_dir": str(output_dir), "push_to_hub": False, "resume_from_checkpoint": None}
        values |= {"remove_unused_columns": False} | ({"optim": self.optim} if self.optim else {})
        arguments_class = TrainingArguments if self.bank is None else restrict_to_one_device(TrainingArguments)
        return arguments_class(**values | overrides)  # type: ignore[arg-type]

    def build_bank_arguments(self, scratch_directory: Path) -> TrainingArguments:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        return self.build_training_arguments(scratch_directory, **quiet)

    def get_identity(self) -> dict[str, object]:
        """Return the settings that a resumed run must share with the one that it continues. Its length may change."""
        names = sorted(x.name for x in (*fields(self), *fields(TrainingArguments)) if x.init)
        return {name: self.get_option(name) for name in names if not _RESUMABLE_OPTIONS.fullmatch(name)}

    def format_config(self) -> str:
        """Return a YAML file for `--config`, without the objects that only Python can pass."""
        values = (
            {x.name: getattr(self, x.name) for x in fields(self) if x.init} | TRAINER_DEFAULTS | self.trainer_options
        )
        plain = {}
        for name, value in values.items():
            if isinstance(value, os.PathLike | Enum):
                value = value.value if isinstance(value, Enum) else os.fspath(value)
            is_data = name.endswith("dataset") and not isinstance(value, str | None)
            if isinstance(value, None | str | int | float | list | dict) and not is_data:
                plain[name] = value
        return yaml.safe_dump(plain, allow_unicode=True)


def _get_default(name: str) -> object:
    declared = TrainOptions.__dataclass_fields__.get(name) or TrainingArguments.__dataclass_fields__.get(name)
    default = TRAINER_DEFAULTS.get(name, None if declared is None else declared.default)
    return None if default is MISSING else default
