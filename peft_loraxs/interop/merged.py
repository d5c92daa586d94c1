"""Export to a full model with the adapter merged into its weights."""

import copy
import os
from pathlib import Path

import transformers
from peft import PeftModel
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from ..files import stage_files
from ..layers import get_adapted_layers
from ..layers.heads import get_class_layer, get_module_wrappers
from .exports import load_multimodal_config
from .sentence_encoders import EncoderSettings

_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def export_merged(
    model: PeftModel,
    output_dir: str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
    in_place: bool = False,
) -> None:
    """Write the base model with the active adapter merged into it. It loads without this package.

    An adapter with `pooling` becomes a sentence-transformers model. A vision-language checkpoint keeps its vision
    weights and its processor. `in_place=True` saves a copy of the model, and leaves `model` unusable.
    """
    model = model if in_place else copy.deepcopy(model)
    with stage_files(Path(output_dir)) as staging:
        if getattr(model.active_peft_config, "pooling", None):
            _save_sentence_transformer(model, staging, tokenizer)
            return
        merged = _restore_other_modalities(model.merge_and_unload(safe_merge=True), staging)
        generation_config = merged.generation_config if merged.can_generate() else None
        if generation_config is not None:
            merged.generation_config = GenerationConfig()
        merged.save_pretrained(staging)
        if generation_config is not None:
            save_generation_config(generation_config, staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)


def save_generation_config(config: GenerationConfig, directory: Path) -> None:
    """`save_pretrained` rejects values that published checkpoints have, such as `temperature` without `do_sample`."""
    config = copy.copy(config)
    config._from_model_config = False  # otherwise a load rebuilds it from config.json, without the stop tokens
    config.to_json_file(directory / "generation_config.json")


def _restore_other_modalities(merged: PreTrainedModel, staging: Path) -> PreTrainedModel:
    if not merged.can_generate() or (config := load_multimodal_config(merged)) is None:
        return merged
    for filename in _PROCESSOR_FILES if merged.name_or_path else ():
        if path := cached_file(merged.name_or_path, filename, _raise_exceptions_for_missing_entries=False):
            (staging / filename).write_bytes(Path(path).read_bytes())
    if config is merged.config:
        return merged
    full = transformers.AutoModelForImageTextToText.from_pretrained(
        merged.name_or_path, dtype=merged.dtype, use_kernels=False
    )
    full.get_decoder().load_state_dict(merged.get_decoder().state_dict(), assign=True)
    full.set_output_embeddings(merged.get_output_embeddings())
    if merged.get_output_embeddings().weight is merged.get_input_embeddings().weight:
        full.tie_weights()
    else:
        full.config.tie_word_embeddings = full.config.get_text_config().tie_word_embeddings = False
    full.generation_config = merged.generation_config
    return full


def _save_sentence_transformer(model: PeftModel, staging: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """A classifier's last layer becomes a `Dense` module, so `encode` returns its logits."""
    root, name = model.get_base_model(), model.active_adapters[0]
    config = model.active_peft_config
    class_layer = get_class_layer(root, name)
    settings = EncoderSettings(config.pooling) if class_layer else EncoderSettings.from_adapter(root, config)
    model.merge_adapter(safe_merge=True)
    for layer in get_adapted_layers(root):
        root.set_submodule(layer.name, layer.base_layer)
    for path, wrapper in get_module_wrappers(root).items():
        root.set_submodule(path, wrapper.modules_to_save[name])
    vars(root).pop("peft_config", None)
    root.base_model.save_pretrained(staging)
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(root.name_or_path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(staging)
    settings.write_files(staging, root.config.get_text_config().hidden_size, class_layer and class_layer[1])
