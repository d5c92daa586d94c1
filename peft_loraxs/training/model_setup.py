"""Builds the model that a run starts from."""

import copy
import re

import torch
from peft import PeftModel, get_peft_model
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, PreTrainedModel

from ..config import LoraXSConfig
from ..data.columns import Table
from ..data.labels import Labels
from ..inference.loading import LoadedAdapter
from ..inference.tasks import Task, create_task
from ..interop.sentence_encoders import EncoderSettings
from ..layers.heads import find_untrained_heads, get_class_layer, get_class_layer_name, is_classifier
from ..layers.pooling import find_untrained_hidden_layers
from ..optim import disable_base_dropout
from .budget import choose_rank
from .options import CONFIG_OPTIONS, TrainOptions

_TASK_TYPES = {"classification": "SEQ_CLS", "retrieval": "FEATURE_EXTRACTION"}


def build_start(options: TrainOptions, table: Table, teacher_labels: Labels | None = None) -> LoadedAdapter:
    """Return the model with a new adapter, or with the one that `options.adapter` names."""
    if not options.adapter:
        return LoadedAdapter(_create_adapter(options, table, teacher_labels), None, None)
    loaded = options.load_adapter(options.adapter, is_trainable=True, is_name_required=True)
    if not isinstance(config := loaded.model.active_peft_config, LoraXSConfig):
        raise ValueError(f"{options.adapter} is no LoRA-XS adapter. To distil it into one, pass it as --teacher.")
    changed = [name for name in CONFIG_OPTIONS if not _is_same_setting(getattr(options, name), getattr(config, name))]
    options.reject_options((*changed, "max_bytes"), "beside --adapter, which has its own settings")
    check_pooling(options, config)
    if options.reset_head:
        _reset_class_layer(loaded.model)
    return loaded


def build_task(options: TrainOptions, loaded: LoadedAdapter) -> Task:
    if not options.base_dropout:
        disable_base_dropout(loaded.model)
    return create_task(loaded.model, options.load_tokenizer(loaded.model, loaded.directory), options)


def check_pooling(options: TrainOptions, config: LoraXSConfig) -> None:
    if options.pooling not in ("auto", config.pooling or "model"):
        raise ValueError(f"The adapter was made with --pooling {config.pooling or 'model'}, which cannot change.")


def _is_same_setting(option: object, saved: object) -> bool:
    """A config keeps a list of modules as a set."""
    return (set(option) if isinstance(option, list) and isinstance(saved, set) else option) == saved


def _create_adapter(options: TrainOptions, table: Table, teacher_labels: Labels | None) -> PeftModel:
    settings = {key: value for key in CONFIG_OPTIONS if (value := getattr(options, key)) is not None}
    config = LoraXSConfig(task_type=_choose_task_type(options, table, teacher_labels), **settings)
    base = options.load_base_model(config)
    if config.task_type == "SEQ_CLS" and not is_classifier(base):
        raise ValueError(f"{table.source} has labels, so the model must be a classifier, not a {type(base).__name__}.")
    has_new_head = get_class_layer_name(base) in find_untrained_heads(base)
    config.pooling = _choose_pooling(options, base, config, has_new_head)
    config.identity_layers = (find_untrained_hidden_layers(base) or None) if has_new_head else None
    if config.task_type == "FEATURE_EXTRACTION":
        config.encoder_settings = EncoderSettings.from_adapter(base, config).to_record()
    if config.task_type == "CAUSAL_LM":
        config.exclude_modules = _match_other_modalities(base)
    if options.max_bytes is not None:
        sized = copy.copy(config)
        if config.task_type == "SEQ_CLS" and options.bank is None:
            sized.labels = (teacher_labels or Labels.from_rows(table, options.problem_type, options.minus_one)).names
        config.r = choose_rank(
            options.max_bytes, base, sized, None if options.bank is None else options.bank_dtype or "int4"
        )
    model = get_peft_model(base, config)
    if has_new_head:
        _reset_class_layer(model)
    return model


def _reset_class_layer(model: PeftModel) -> None:
    """A last layer of zeros counts as untrained, so it gets the classes of the rows."""
    if class_layer := get_class_layer(model.get_base_model(), "default"):
        for parameter in class_layer[1].parameters():
            torch.nn.init.zeros_(parameter)


def _choose_task_type(options: TrainOptions, table: Table, teacher_labels: Labels | None) -> str:
    if (source := options.model_name_or_path) is None:
        raise ValueError("Pass --model_name_or_path.")
    if task_type := _TASK_TYPES.get("classification" if teacher_labels else table.kind):
        return task_type
    config = (
        source.config
        if isinstance(source, PreTrainedModel)
        else AutoConfig.from_pretrained(source, trust_remote_code=options.trust_remote_code)
    )
    if config.is_encoder_decoder:
        return "SEQ_2_SEQ_LM"
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:  # it would see the next token
        raise ValueError(
            f"{config.name_or_path} is an encoder, which can only classify or embed, but {table.source} has no `label` "
            "column. Name it with --label_column."
        )
    return "CAUSAL_LM"


def _choose_pooling(
    options: TrainOptions, base: PreTrainedModel, config: LoraXSConfig, has_new_head: bool
) -> str | None:
    if config.task_type not in _TASK_TYPES.values():
        options.reject_options(("pooling",), "on a language model")
        return None
    if options.pooling == "mean":
        if base.config.is_encoder_decoder or (config.task_type == "SEQ_CLS" and not has_new_head):
            raise ValueError("--pooling mean needs an encoder or a decoder that has no trained classification head.")
        return "mean"
    trained_pooling = EncoderSettings.from_pretrained(base.name_or_path).pooling
    if config.task_type == "FEATURE_EXTRACTION":
        return trained_pooling or "mean"
    return (
        trained_pooling if options.pooling == "auto" and has_new_head and not base.config.is_encoder_decoder else None
    )


def _match_other_modalities(base: PreTrainedModel) -> str | None:
    """Return a regex for the modules beside a multimodal model's language model, which text never reaches."""
    if base.config.get_text_config() is base.config:
        return None
    decoder = next(name for name, module in base.named_modules() if module is base.get_decoder())
    parent = decoder.rpartition(".")[0]
    siblings = [f"{parent}.{name}".lstrip(".") for name, _ in base.get_submodule(parent).named_children()]
    others = [
        re.escape(name)
        for name in siblings
        if name != decoder and base.get_submodule(name) is not base.get_output_embeddings()
    ]
    return "|".join(f"{name}\\b.*" for name in others) or None
