"""Exports: plain LoRA with `B = s·UΣR` and `A = Vᵀ`, the same as GGUF, R in few bits, and a merged model."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, PeftModel
from torch import Tensor
from torch.nn.functional import pad
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from ..checkpoint.model_state import get_base_model
from ..checkpoint.saving import build_saved_adapter
from ..compat.patches import get_checkpoint_name
from ..compat.torch_internals import get_direct_parameters
from ..config import LoraXSConfig
from ..files import PEFT_PREFIX, check_finite, rounding, stage_files, write_adapter_files
from ..layers import LoraXSLayer, get_adapted_layers
from ..layers.experts import get_fused_weight_names
from ..layers.heads import (
    build_identity_tensors,
    get_base_modules,
    get_class_layer,
    get_head_tensors,
    get_module_wrappers,
    reject_pooled_head,
)
from ..layers.layer import DeltaFactors
from .hub import write_card, write_labels
from .sentence_encoders import EncoderSettings

_SHARED_FIELDS = ("base_model_name_or_path", "revision", "task_type", "auto_mapping", "lora_dropout", "modules_to_save")
# Each is tested against llama.cpp itself. Its converter reorders the rows of q and k for the `llama` architecture.
_ARCHITECTURES = {"llama": "LLAMA", "mistral": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def export_lora(
    model: PeftModel | PreTrainedModel, output_dir: str | os.PathLike[str], adapter_name: str = "default"
) -> None:
    """Write a LoRA adapter with the same update, which loads without this package.

    Every layer is padded with zeros to one rank and carries its scale in B, and the targets are a plain list. So a
    server needs neither patterns nor regexes.
    """
    root = get_base_model(model)
    layers = get_adapted_layers(model, adapter_name)
    reject_pooled_head(model.peft_config[adapter_name], "A LoRA export")
    rank = max(layer.adapters[adapter_name].rank for layer in layers)
    tensors = {PEFT_PREFIX + key: tensor for key, tensor in build_saved_adapter(model, adapter_name).others.items()}
    tensors |= {
        PEFT_PREFIX + key: x for key, x in build_identity_tensors(root, model.peft_config[adapter_name]).items()
    }
    is_renamed = is_multimodal_checkpoint(root)  # vLLM ignores every key that is not one of the checkpoint's
    linear = []
    fused = []
    for layer in layers:
        updates = layer.get_updates(adapter_name)
        if updates[0].slot.expert is None:
            tensors |= _build_lora_weights(
                PEFT_PREFIX + (get_checkpoint_name(root, layer.name) if is_renamed else layer.name), updates, rank
            )
            linear.append(layer.name)
        else:
            tensors |= _build_expert_weights(
                layer, _get_expert_name(root, layer.name) if is_renamed else layer.name, updates, rank
            )
            fused += [f"{layer.name}.{name}" for name in layer.adapters[adapter_name].parameter_names]
    check_finite(tensors)
    source = prepare_config(root, model.peft_config[adapter_name])
    settings = {name: getattr(source, name) for name in _SHARED_FIELDS}
    settings["target_modules"] = _get_short_targets(root, linear)
    if fused:
        settings |= {"target_parameters": fused, "lora_dropout": 0.0}
    is_conv1d = all(layer.is_transposed for layer in layers) and not fused
    directory = Path(output_dir).expanduser()
    write_adapter_files(directory, LoraConfig(r=rank, lora_alpha=rank, fan_in_fan_out=is_conv1d, **settings), tensors)
    if source.labels:  # LoRA's config has no place for them
        write_labels(directory, source.labels)


def prepare_config(root: PreTrainedModel, config: LoraXSConfig) -> LoraXSConfig:
    """With what PEFT's `save_pretrained` adds, so that `AutoPeftModel` can build the base model."""
    config = copy.copy(config)
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(root, "name_or_path", None) or None
    if config.task_type is None:
        config.auto_mapping = {"base_model_class": type(root).__name__, "parent_library": type(root).__module__}
    return config


def _get_short_targets(root: PreTrainedModel, names: list[str]) -> list[str]:
    """Endings such as "q_proj", which SGLang needs, where they name exactly these layers. Otherwise the full names.

    Beside fused experts the names stay full, since PEFT would read "up_proj" as the experts' too.
    """
    modules = get_base_modules(root)
    endings = {name.rpartition(".")[2] for name in names}
    is_exact = {name for name in modules if name.rpartition(".")[2] in endings} == set(names)
    has_experts = any(get_fused_weight_names(name, module) for name, module in modules.items())
    return sorted(endings) if is_exact and not has_experts else names


def _build_lora_weights(key: str, updates: Sequence[DeltaFactors], rank: int) -> dict[str, Tensor]:
    """PEFT orders the experts' ranks expert first in A and rank first in B."""
    missing = rank - len(updates[0].down)
    down = torch.cat([pad(update.down, (0, 0, 0, missing)) for update in updates])
    up = torch.stack([pad(update.up, (0, missing)) for update in updates], dim=2).flatten(1)
    return {f"{key}.lora_A.weight": down.cpu().contiguous(), f"{key}.lora_B.weight": up.cpu().contiguous()}


def _get_expert_name(root: PreTrainedModel, name: str) -> str:
    """Rename only the parent, since the checkpoint may store fused experts one by one."""
    parent, _, child = name.rpartition(".")
    return f"{get_checkpoint_name(root, parent)}.{child}"


def _build_expert_weights(
    layer: LoraXSLayer, module_name: str, updates: Sequence[DeltaFactors], rank: int
) -> dict[str, Tensor]:
    """PEFT wraps the module once for each parameter, the first one innermost."""
    tensors: dict[str, Tensor] = {}
    key = PEFT_PREFIX + module_name
    for name in reversed(get_direct_parameters(layer.base_layer)):
        if weight_updates := [update for update in updates if update.slot.parameter_name == name]:
            tensors |= _build_lora_weights(key, weight_updates, rank)
            key += ".base_layer"
    return tensors


def export_compact(
    model: PeftModel | PreTrainedModel, output_dir: str | os.PathLike[str], bits: int = 4, adapter_name: str = "default"
) -> None:
    """Write an ordinary adapter directory in which R has 8, 4 or 2 bits a value, and a classifier's head 8.

    Every loader reads it, and it can be trained further. The model is not changed.
    """
    if bits not in rounding.BITS:
        raise ValueError(f"bits must be 8, 4 or 2, not {bits!r}.")
    saved = build_saved_adapter(model, adapter_name)
    root = get_base_model(model)
    directory = Path(output_dir).expanduser()
    config = prepare_config(root, model.peft_config[adapter_name])
    classifier_keys = get_head_tensors(root, adapter_name).keys() if config.labels else ()
    write_adapter_files(directory, config, saved.to_file(bits=int(bits), classifier_keys=classifier_keys))
    if not (directory / "README.md").exists():
        write_card(directory, config, None)


def export_gguf(model: PeftModel, output_dir: str | os.PathLike[str], adapter_name: str = "default") -> None:
    """Write `adapter.gguf`, a LoRA adapter with the same update, for `llama-server --lora`.

    An `output_dir` that ends in `.gguf` is taken as the file's own path.
    """
    path = Path(output_dir)
    path = path if path.suffix == ".gguf" and not path.is_dir() else path / "adapter.gguf"
    with stage_files(path.parent) as staging:
        _write_gguf(model, staging / path.name, adapter_name)


def _write_gguf(model: PeftModel, path: Path, adapter_name: str) -> None:
    import gguf

    reject_pooled_head(model.peft_config[adapter_name], "A GGUF export")
    config = model.config
    if config.model_type not in _ARCHITECTURES or not model.can_generate():
        raise ValueError(
            f"GGUF export knows causal language models of the types {', '.join(_ARCHITECTURES)}, and not "
            f"{type(model.get_base_model()).__name__}. Export with `format='merged'`, and convert that with llama.cpp."
        )
    if full_modules := build_saved_adapter(model, adapter_name).others:
        raise ValueError(
            f"A GGUF adapter cannot hold full modules, and this one has {min(full_modules)}. Use `format='merged'`."
        )
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type]]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)  # llama.cpp then applies no scale, and B carries ours
    for layer in get_adapted_layers(model, adapter_name):
        name = names.get_name(layer.name)
        ((_, up, down),) = layer.get_updates(adapter_name)
        if name is None or (name == "output" and config.tie_word_embeddings):
            raise ValueError(f"llama.cpp has no weight of its own for {layer.name}. Use `format='merged'`.")
        if architecture == gguf.MODEL_ARCH.LLAMA and (count := heads.get(layer.name.rpartition(".")[2])):
            up = _interleave_rows(up, count)
        for suffix, factor in (("lora_a", down), ("lora_b", up)):
            writer.add_tensor(f"{name}.weight.{suffix}", factor.float().cpu().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_rows(rows: Tensor, heads: int) -> Tensor:
    """transformers rotates a head's two halves against each other, and llama.cpp its neighbouring pairs."""
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def load_multimodal_config(model: PreTrainedModel) -> PreTrainedConfig | None:
    """Return the config of the model's vision-language checkpoint. `model` may be only its text model."""
    config = getattr(model, "config", None)
    if getattr(config, "base_config_key", None) == "text_config" and model.name_or_path:
        config = AutoConfig.from_pretrained(model.name_or_path)
    return config if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None


def is_multimodal_checkpoint(model: PreTrainedModel) -> bool:
    return load_multimodal_config(model) is not None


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
    root = model.get_base_model()
    name = model.active_adapters[0]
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
