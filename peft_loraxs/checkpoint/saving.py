"""From a model to an adapter's state dict or file."""

from contextlib import suppress

from peft import PeftModel, get_peft_model_state_dict
from peft.utils.integrations import remove_torch_wrapper_names
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat import weights
from ..compat.patches import is_writing_file
from ..files import MATRIX_KEY, SavedAdapter, check_finite
from ..layers import LoraXSLayer, get_ordered_layers
from .base_check import get_saved_fingerprint
from .model_state import get_base_model, get_model_state, record_labels
from .readiness import prepare_adapter


def build_saved_adapter(model: PeftModel | PreTrainedModel, adapter_name: str) -> SavedAdapter:
    """Everything that `save_pretrained` would write, checked."""
    saved = SavedAdapter.from_tensors(get_peft_model_state_dict(model, adapter_name=adapter_name))
    saved.check_complete()
    return saved


def get_key_prefix(model: nn.Module) -> str:
    """What the model's state dict puts before the base model's own names."""
    root = get_base_model(model)
    name = next(name for name, module in model.named_modules() if module is root)
    return remove_torch_wrapper_names(f"{name}.") if name else ""


def prepare_tensors_to_save(
    model: PeftModel | PreTrainedModel, adapter_name: str, state_dict: dict[str, Tensor]
) -> dict[str, Tensor]:
    """PEFT's hook. R comes from the state dict, which distributed training has gathered. PEFT adds modules_to_save."""
    root = get_base_model(model)
    prefix = get_key_prefix(model)
    prepare_adapter(root, adapter_name)
    layers = get_ordered_layers(root, adapter_name)
    if adapter_name in layers[0].active_adapters:  # the user may have named the classes since the adapter was made
        record_labels(root, model.peft_config[adapter_name], adapter_name)
    saved = SavedAdapter(base=get_saved_fingerprint(root, adapter_name))
    for layer in layers:
        adapter = layer.adapters[adapter_name]
        if (matrix := state_dict.get(f"{prefix}{layer.name}.loraxs_R.{adapter_name}.weight")) is not None:
            saved.matrices[layer.name] = weights.read_parameter(adapter) if matrix.is_meta else matrix
            saved.records[layer.name] = adapter.get_records() or layer.get_ready_adapter(adapter_name).get_records()
    if not saved.matrices:  # a rank that was given no state dict to write
        return {}
    if is_writing_file.get():  # before the file is opened, so that a diverged run never replaces a good one
        infix = f".modules_to_save.{adapter_name}."
        heads = {key.removeprefix(prefix): value for key, value in state_dict.items() if infix in key}
        saved.others = {key.replace(infix, "."): value for key, value in heads.items() if not value.is_meta}
        check_finite({f"R of {name}": matrix for name, matrix in saved.matrices.items()} | saved.others)
    tensors = saved.to_file(prefix) if is_writing_file.get() else saved.to_state_dict(prefix)
    named = {key.replace(MATRIX_KEY, f".loraxs_R.{adapter_name}.weight"): tensor for key, tensor in tensors.items()}
    return named | _select_embeddings(root, prefix, layers, state_dict)


def get_embedding_names(root: PreTrainedModel) -> list[str]:
    """The input and the output embeddings, which a file holds in full if the vocabulary was resized."""
    modules = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            modules.append(getattr(root, getter)())
    return [remove_torch_wrapper_names(name) for name, module in root.named_modules() if module in modules]


def detect_resized_vocabulary(root: PreTrainedModel, layers: list[LoraXSLayer]) -> None:
    """When the adapter is made, since the base model's directory may be gone by the time that it is saved."""
    if getattr(root, "name_or_path", None) and root.get_output_embeddings() in layers:
        try:
            original = type(root.config).from_pretrained(root.name_or_path, local_files_only=True)
            is_resized = original.get_text_config().vocab_size != root.config.get_text_config().vocab_size
        except OSError:
            is_resized = True  # a larger file is the lesser harm
        get_model_state(root).is_vocabulary_resized = is_resized


def _select_embeddings(
    root: PreTrainedModel, prefix: str, layers: list[LoraXSLayer], state_dict: dict[str, Tensor]
) -> dict[str, Tensor]:
    """PEFT would add the entire weight of an adapted `lm_head` from `state_dict`, and never the input embeddings."""
    names = get_embedding_names(root)
    head = next((layer.name for layer in layers if layer.name in names), None)
    if head is None:
        return {}
    if not get_model_state(root).is_vocabulary_resized:
        for suffix in ("weight", "bias"):
            state_dict.pop(f"{prefix}{head}.base_layer.{suffix}", None)
        return {}
    starts = (*(f"{prefix}{name}.weight" for name in names), f"{prefix}{head}.base_layer.")
    return {key: value for key, value in state_dict.items() if key.startswith(starts)}
