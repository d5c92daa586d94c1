"""Loads base models, adapters and tokenizers."""

import copy
import json
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import torch
import transformers
from accelerate import PartialState
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..bank import AdapterBank, is_bank_location
from ..checkpoint.base_check import allow_other_base
from ..checkpoint.vectors import set_adapter_vector
from ..config import LoraXSConfig
from ..data.labels import SCORES, Labels
from ..files import read_adapter_files
from ..interop.hub import LABELS_FILE, resolve_adapter_directory
from ..interop.sentence_encoders import EncoderSettings
from ..passwords import reject_password

ModelSource: TypeAlias = str | os.PathLike[str] | PreTrainedModel  # noqa: UP040 (the command line reads its members)
AdapterSource = str | os.PathLike[str] | AdapterBank
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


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

    def load_base_model(self, config: PeftConfig, **arguments: object) -> PreTrainedModel:
        if isinstance(source := self.model_name_or_path or config.base_model_name_or_path, torch.nn.Module):
            return copy_modules(source)
        if not source:
            raise ValueError("The adapter does not name its base model. Pass --model_name_or_path.")
        name, dtype = os.fspath(source), self.dtype or ("auto" if torch.cuda.is_available() else "float32")
        arguments["trust_remote_code"] = self.trust_remote_code
        if config.revision and name == config.base_model_name_or_path:
            arguments["revision"] = config.revision
        class_name = _AUTO_CLASSES.get(config.task_type or "") or (config.auto_mapping or {}).get(
            "base_model_class", ""
        )
        if config.task_type == "CAUSAL_LM":
            config_class = type(transformers.AutoConfig.from_pretrained(name, **arguments))
            is_multimodal = config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            if is_multimodal and config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                class_name = "AutoModelForImageTextToText"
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
        model_class: type[PreTrainedModel] = getattr(transformers, class_name, transformers.AutoModel)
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

    def load_base_for_directory(self, directory: Path) -> tuple[PreTrainedModel, PeftConfig]:
        """Return the base model and the adapter's config. Only a LoRA-XS adapter brings its own number of classes."""
        (config, tensors), arguments = read_adapter_files(directory), {}
        if not getattr(config, "labels", None) and (labels := _read_labels(directory, tensors)):
            if isinstance(config, LoraXSConfig):  # of format 1
                config.labels, config.problem_type = labels.names, labels.problem_type
            else:
                arguments = {"id2label": dict(enumerate(labels.names)), "ignore_mismatched_sizes": True}
        return self.load_base_model(config, **arguments), config

    def load_adapter(
        self,
        adapter: AdapterSource,
        name: str | None = None,
        is_trainable: bool = False,
        is_name_required: bool = False,
    ) -> LoadedAdapter:
        """From a directory, a Hub id or a bank. With a bank, the entry `name` becomes the active adapter."""
        if (bank := open_bank(adapter, name, is_name_required)) is not None:
            with self.apply_base_policy():
                model = bank.attach(self.load_base_model(bank.config))
            if name is not None:
                set_adapter_vector(model, bank[name])
            return LoadedAdapter(model, None, bank)
        directory = resolve_adapter_directory(str(adapter))
        base, config = self.load_base_for_directory(directory)
        config.base_model_name_or_path = base.name_or_path
        if isinstance(config, LoraXSConfig) and not config.encoder_settings and (directory / "modules.json").exists():
            settings = EncoderSettings.from_pretrained(str(directory))  # saved by sentence-transformers
            config.encoder_settings = None if settings.unsupported else settings.to_record()
        with self.apply_base_policy():
            model = PeftModel.from_pretrained(base, str(directory), config=config, is_trainable=is_trainable)
        return LoadedAdapter(model, directory, None)


def open_bank(adapter: AdapterSource, name: str | None, is_name_required: bool = False) -> AdapterBank | None:
    """Return None if `adapter` is not a bank."""
    is_bank = isinstance(adapter, AdapterBank) or is_bank_location(adapter)
    if is_bank != (name is not None) and (is_name_required or not is_bank):
        raise ValueError("--name goes with a bank: pass both the bank as --adapter and the entry as --name.")
    bank = (
        adapter if isinstance(adapter, AdapterBank) else AdapterBank.open(adapter, read_only=True) if is_bank else None
    )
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


def move_to_device(model: PeftModel, device: torch.device | None = None) -> PeftModel:
    """A quantized or dispatched model stays where it is."""
    is_placed = getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None)
    return model if is_placed else model.to(device or PartialState().device)


def _read_labels(directory: Path, tensors: dict[str, Tensor]) -> Labels | None:
    """A classifier without a file of labels has numbers for names, as many as its head has rows."""
    if (directory / LABELS_FILE).exists():
        classes = json.loads((directory / LABELS_FILE).read_text(encoding="utf-8")).get("classes")
    else:
        suffixes = (".classifier.weight", ".score.weight", ".classifier.out_proj.weight", "_head.out_proj.weight")
        if (count := next((len(tensor) for key, tensor in tensors.items() if key.endswith(suffixes)), None)) is None:
            return None
        classes = None if count == 1 else [str(index) for index in range(count)]
    return Labels(classes) if classes else Labels(None, SCORES)
