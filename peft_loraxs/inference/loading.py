"""Loads base models, adapters and tokenizers."""

import copy
import json
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
import transformers
from accelerate import PartialState
from peft import PeftConfig, PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..bank import AdapterBank, is_bank_location
from ..bank.entries import read_statistics_file
from ..checkpoint.base_check import allow_other_base
from ..checkpoint.vectors import set_adapter_vector
from ..config import LoraXSConfig
from ..data.labels import SCORES, Labels
from ..files import read_adapter_files
from ..files.directories import reject_password
from ..files.saved import PEFT_PREFIX
from ..interop.hub import LABELS_FILE, resolve_adapter_directory
from ..interop.sentence_encoders import EncoderSettings
from ..layers.heads import get_class_count, get_class_layer_name, resize_classes
from ..tasks import TASKS, create_task
from ..tasks.base import EncodingOptions, Task

ModelSource: TypeAlias = str | os.PathLike[str] | PreTrainedModel  # noqa: UP040 (the command line reads its members)
AdapterSource = str | os.PathLike[str] | AdapterBank
_OTHER_AUTO_CLASSES = {"TOKEN_CLS": "AutoModelForTokenClassification", "QUESTION_ANS": "AutoModelForQuestionAnswering"}


class LoadedAdapter(NamedTuple):
    model: PeftModel
    directory: Path | None  # None for a bank
    bank: AdapterBank | None


@dataclass(kw_only=True)
class ModelOptions:
    """How to load the base model.

    Args:
        model_name_or_path: The base model's directory or Hub id. By default, the one that the adapter or bank names.
        tokenizer: A tokenizer's directory or Hub id. By default, the adapter's, or else the base model's.
        dtype: By default float32 on a CPU, and otherwise the checkpoint's own.
        load_in_4bit: Quantize the base model to NF4 with bitsandbytes.
        load_in_8bit: Quantize the base model to 8 bits with bitsandbytes.
        trust_remote_code: Run code that comes with the model, and the Hub kernels that transformers picks for it.
        allow_other_base: Accept a sibling of the adapter's base model, such as a fine-tuned form of it.
    """

    model_name_or_path: ModelSource | None = None
    tokenizer: str | PreTrainedTokenizerBase | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    trust_remote_code: bool = False
    allow_other_base: bool = False

    def __post_init__(self) -> None:
        reject_password(self.model_name_or_path)
        reject_password(self.tokenizer)

    def apply_base_policy(self) -> AbstractContextManager[None]:
        return allow_other_base() if self.allow_other_base else nullcontext()

    def load_base_model(self, config: PeftConfig, device: torch.device | None = None) -> PreTrainedModel:
        """The model goes to `device` before it gets an adapter, so that the SVD runs there."""
        source = self.model_name_or_path or config.base_model_name_or_path
        if not source:
            raise ValueError("The adapter does not name its base model. Pass `model_name_or_path=`.")
        base = (
            copy_modules(source)
            if isinstance(source, torch.nn.Module)
            else self._load_checkpoint(os.fspath(source), config)
        )
        if device is not None and not is_placed(base):
            attributes = {name: vars(parameter) for name, parameter in base.named_parameters()}
            for name, parameter in base.to(device).named_parameters():
                vars(parameter).update(attributes.get(name, {}))  # on some devices, a move creates new parameters
        return base

    def _load_checkpoint(self, name: str, config: PeftConfig) -> PreTrainedModel:
        dtype = self.dtype or ("auto" if torch.cuda.is_available() else "float32")
        arguments: dict[str, Any] = {"trust_remote_code": self.trust_remote_code}
        if config.revision and name == config.base_model_name_or_path:
            arguments["revision"] = config.revision
        class_name = _OTHER_AUTO_CLASSES.get(config.task_type or "") or (config.auto_mapping or {}).get(
            "base_model_class", ""
        )
        model_class: Any = getattr(transformers, class_name, transformers.AutoModel)
        for task_class in TASKS:
            if task_class.peft_task_type == config.task_type:
                model_class = task_class.get_model_class(transformers.AutoConfig.from_pretrained(name, **arguments))
        if self.load_in_4bit or self.load_in_8bit:
            arguments["device_map"] = {"": PartialState().device}
            arguments["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=self.load_in_4bit,
                load_in_8bit=self.load_in_8bit,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype="bfloat16" if dtype == "auto" else dtype,
            )
        if not self.trust_remote_code:  # on a GPU, transformers would download kernels from the Hub and run them
            arguments["use_kernels"] = False
        return model_class.from_pretrained(name, dtype=dtype, **arguments)

    def load_tokenizer(self, model: PeftModel, directory: Path | None = None) -> PreTrainedTokenizerBase:
        has_tokenizer = directory is not None and (directory / "tokenizer_config.json").exists()
        tokenizer = self.tokenizer or (directory if has_tokenizer else model.name_or_path)
        if not tokenizer:
            raise ValueError("The model was not loaded from a checkpoint, so pass its `tokenizer`.")
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=self.trust_remote_code)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return tokenizer

    def load_task(self, loaded: LoadedAdapter, options: EncodingOptions) -> Task:
        task = create_task(loaded.model, self.load_tokenizer(loaded.model, loaded.directory), options)
        return replace(task, statistics=read_statistics_file(loaded.directory)) if loaded.directory else task

    def load_base_for_directory(
        self, directory: Path, device: torch.device | None = None
    ) -> tuple[PreTrainedModel, PeftConfig]:
        """Return the base model and the adapter's config."""
        config, tensors = read_adapter_files(directory)
        base = self.load_base_model(config, device)
        class_count = get_class_count(base, {key.removeprefix(PEFT_PREFIX): x for key, x in tensors.items()})
        if class_count and not getattr(config, "labels", None):
            _restore_classes(base, config, directory, class_count)
        return base, config

    def load_adapter(
        self,
        adapter: AdapterSource,
        name: str | None = None,
        device: torch.device | None = None,
        is_trainable: bool = False,
        is_name_required: bool = True,
    ) -> LoadedAdapter:
        """From a directory, a Hub id or a bank. With a bank, the entry `name` becomes the active adapter."""
        if (bank := open_bank(adapter, name, is_name_required)) is not None:
            with self.apply_base_policy():
                model = bank.attach(self.load_base_model(bank.config, device))
            if name is not None:
                set_adapter_vector(model, bank[name])
            return LoadedAdapter(model, None, bank)
        directory = resolve_adapter_directory(str(adapter))
        base, config = self.load_base_for_directory(directory, device)
        config.base_model_name_or_path = base.name_or_path
        if isinstance(config, LoraXSConfig) and not config.encoder_settings and (directory / "modules.json").exists():
            settings = EncoderSettings.from_pretrained(str(directory))  # saved by sentence-transformers
            config.encoder_settings = None if settings.unsupported else settings.to_record()
        with self.apply_base_policy():
            model = PeftModel.from_pretrained(base, str(directory), config=config, is_trainable=is_trainable)
        return LoadedAdapter(model, directory, None)


def open_bank(
    adapter: AdapterSource, name: str | None, is_name_required: bool = False, read_only: bool = True
) -> AdapterBank | None:
    """Return None if `adapter` is not a bank."""
    is_bank = isinstance(adapter, AdapterBank) or is_bank_location(adapter)
    if is_bank != (name is not None) and (is_name_required or not is_bank):
        raise ValueError("`name=` goes with a bank: pass both the bank as `adapter=` and the entry as `name=`.")
    bank = adapter if isinstance(adapter, AdapterBank) else AdapterBank.open(adapter, read_only) if is_bank else None
    if bank is not None and name is not None and name not in bank:
        raise ValueError(f"{bank.path} has no entry named {name!r}.")
    return bank


def copy_modules[Model: torch.nn.Module](model: Model) -> Model:
    """Return a copy that shares the weights' memory, so that the caller's model gets no adapter and can be reused."""
    if isinstance(model, PeftModel) or hasattr(model, "peft_config"):
        raise ValueError(
            "Pass a base model that has no adapter. To continue from an adapter, pass its directory as `adapter`."
        )
    memo: dict[int, object] = {}
    for parameter in model.parameters():
        is_plain = type(parameter) is torch.nn.Parameter
        memo[id(parameter)] = shared = torch.nn.Parameter(parameter.data, False) if is_plain else parameter
        vars(shared).update(vars(parameter), loraxs_is_shared=True)  # a merge then writes to a copy
    return copy.deepcopy(model, memo)


def is_placed(model: PreTrainedModel) -> bool:
    """A quantized or dispatched model must stay where it is."""
    return bool(getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None))


def _restore_classes(base: PreTrainedModel, config: PeftConfig, directory: Path, class_count: int) -> None:
    """For format 1 and for other PEFT methods, whose configs have no classes. Without a file, they are numbers."""
    classes = [str(index) for index in range(class_count)] if class_count > 1 else None
    if (directory / LABELS_FILE).exists():
        classes = json.loads((directory / LABELS_FILE).read_text(encoding="utf-8")).get("classes")
    labels = Labels(classes) if classes else Labels(None, SCORES)
    if isinstance(config, LoraXSConfig):
        config.labels = labels.names
        config.problem_type = labels.problem_type
    else:
        resize_classes(base.get_submodule(get_class_layer_name(base)), class_count)
        base.config.id2label = dict(enumerate(labels.names))
        base.num_labels = class_count
