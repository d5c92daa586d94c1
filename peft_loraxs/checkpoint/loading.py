"""The one validator of a saved adapter, which every loader goes through. It changes nothing until all is checked."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from peft import PeftConfig, PeftModel, set_peft_model_state_dict
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat import weights
from ..compat.torch_internals import EXTRA_STATE_KEY
from ..config import LoraXSConfig
from ..files import PEFT_PREFIX, SavedAdapter
from ..files.state_dicts import serialize_records
from ..layers import LoraXSLayer, get_adapted_layers
from ..layers.adapter import find_bases
from ..layers.heads import get_class_count, get_class_layer, get_head_tensors, resize_classes
from .base_check import check_base
from .model_state import apply_settings, get_base_model, get_model_state
from .readiness import finalize_adapter
from .saving import get_embedding_names, get_key_prefix
from .undo import Change, rollback_on_error, running_change


@contextmanager
def track_load(after_injection: Callable[[str], None] | None = None) -> Iterator[Change]:
    """Around an entire load, from wrapping the layers to the last tensor."""
    is_outermost = running_change.get() is None
    with rollback_on_error(is_load=True, after_injection=after_injection) as change:
        try:
            yield change
        except SafetensorError as error:
            if not change.adapters:
                raise
            raise ValueError(f"adapter_model.safetensors is truncated or damaged: {error}") from error
        except KeyError as error:
            if not change.adapters:
                raise
            raise ValueError(f"The adapter file lacks {error}, which its config lists in modules_to_save.") from error
        if is_outermost:
            if change.awaiting_file:
                raise ImportError("This release of PEFT or transformers loads past peft_loraxs. Upgrade peft_loraxs.")
            for root, name in change.adapters:  # weights offloaded to disk can be read only now
                finalize_adapter(root, name)


def save_model_state(change: Change, model: nn.Module, adapter_name: str, *extra: object) -> None:
    root = get_base_model(model)
    settings = [getattr(root, name, None) for name in ("config", "generation_config", "loraxs_state")]
    change.save_objects(model, *(thing for thing in settings if hasattr(thing, "__dict__")), *extra)
    change.adapters.append((root, adapter_name))


def validate_reload(change: Change, model: PeftModel | PreTrainedModel, adapter_name: str, saved: PeftConfig) -> None:
    """Before a file is loaded into an adapter that exists, whose config stays in place."""
    config = model.peft_config[adapter_name]
    if not isinstance(saved, LoraXSConfig):
        raise ValueError(
            f"The file holds a {getattr(saved.peft_type, 'value', None)} adapter, "
            f"and {adapter_name!r} is a LoRA-XS adapter."
        )
    if (saved.pooling, saved.identity_layers) != (config.pooling, config.identity_layers):
        raise ValueError(
            f"The file has another pooling or identity_layers than adapter {adapter_name!r}. Load it under a new name."
        )
    layers = get_adapted_layers(model, adapter_name)
    saved.check_patterns(layer.name for layer in layers)
    for layer in layers:
        adapter = layer.adapters[adapter_name]
        if saved.get_scaling(layer.name, adapter.rank) != adapter.configured_scaling:
            raise ValueError(
                f"The file was saved with another lora_alpha or r than adapter {adapter_name!r} has at {layer.name}. "
                "Load it under a new name."
            )
    save_model_state(change, model, adapter_name, config)
    for key, parameter in model.named_parameters():
        if f".{adapter_name}." in key:
            change.save_values(parameter)
    config.stop_token_ids = saved.stop_token_ids
    config.encoder_settings = saved.encoder_settings
    if saved.labels:
        config.labels = saved.labels
        config.problem_type = saved.problem_type
    if adapter_name in layers[0].active_adapters:
        apply_settings(get_base_model(model), config)


def load_tensors(root: nn.Module, adapter_name: str, tensors: Mapping[str, Tensor]) -> None:
    """For transformers' own loader."""
    if any(tensor.is_meta for tensor in get_head_tensors(root, adapter_name).values()):
        raise ValueError(
            "transformers cannot load modules_to_save that are offloaded to disk. Load the base model first, then "
            "use PeftModel.from_pretrained."
        )
    set_peft_model_state_dict(root, {key.removeprefix(PEFT_PREFIX): t for key, t in tensors.items()}, adapter_name)


def prepare_tensors_to_load(
    model: PeftModel | PreTrainedModel, adapter_name: str, state_dict: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """PEFT's hook. Check the entire file, give the adapter its bases, and return the tensors under the model's keys."""
    root = get_base_model(model)
    change = running_change.get()
    saved = SavedAdapter.from_tensors(state_dict)
    layers = get_adapted_layers(root, adapter_name)
    infix = f".modules_to_save.{adapter_name}."  # PEFT has put it into the keys of modules_to_save
    heads = {key.replace(infix, "."): saved.others[key] for key in saved.others if infix in key}
    embeddings = {key: tensor for key, tensor in saved.others.items() if infix not in key}
    is_new = change is not None and adapter_name in change.awaiting_file
    _check_layers(saved, layers, adapter_name)
    saved.check_complete()
    if change is not None and is_new:
        _fit_classes(root, adapter_name, heads, model.peft_config[adapter_name])
        change.awaiting_file.discard(adapter_name)
    targets = get_head_tensors(root, adapter_name) | _get_embedding_tensors(root)
    check_target_tensors(heads | embeddings, targets)

    is_same_base = check_base(root, saved.base, {k.replace(".base_layer.", "."): t for k, t in embeddings.items()})
    adapters = {layer: layer.adapters[adapter_name] for layer in layers}
    requests = [
        layer.build_basis_request(adapter, saved.records[layer.name], embeddings.get(f"{layer.name}.base_layer.weight"))
        for layer, adapter in adapters.items()
        if layer.is_readable(adapter)
    ]
    resolved = find_bases(requests, warn=not is_same_base)

    for adapter, bases in resolved.items():
        adapter.set_bases(bases)
    get_model_state(root).is_ready = False
    tensors = {key: tensor.to(targets[key.replace(infix, ".")].dtype) for key, tensor in saved.others.items()}
    for layer, adapter in adapters.items():
        records = adapter.get_records() if adapter in resolved else saved.records[layer.name]
        key = f"{layer.name}.loraxs_R"
        tensors[f"{key}.{adapter_name}.weight"] = saved.matrices[layer.name]
        tensors[f"{key}.{adapter_name}.{EXTRA_STATE_KEY}"] = serialize_records(records)
    prefix = get_key_prefix(model)
    return {prefix + key: tensor for key, tensor in tensors.items()}


def _check_layers(saved: SavedAdapter, layers: list[LoraXSLayer], adapter_name: str) -> None:
    for layer in layers:
        expected = weights.get_full_shape(layer.adapters[adapter_name].weight)
        matrix = saved.matrices.get(layer.name)
        if adapter_name in layer.merged_adapters:
            raise ValueError(f"Adapter {adapter_name!r} is merged: unmerge it before loading into it.")
        if matrix is None:
            raise ValueError(
                f"The adapter file has no R for {layer.name}: it is incomplete, or from another base model."
            )
        if matrix.shape != expected and (1, *matrix.shape) != expected:
            raise ValueError(
                f"R of {layer.name} has shape {tuple(matrix.shape)} in the file, but the config and the base model "
                f"call for {tuple(expected)}."
            )
        saved.matrices[layer.name] = matrix.view(expected) if matrix.shape != expected else matrix
    for name in sorted(saved.matrices.keys() - {layer.name for layer in layers}):
        raise ValueError(
            f"The adapter file adapts {name}, which this model lacks or the config does not target. It is probably "
            "from another base model."
        )


def check_target_tensors(tensors: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if key not in targets:
            raise ValueError(
                f"The adapter file holds {key}, which is neither part of LoRA-XS nor in the config's modules_to_save. "
                "It is not loaded, since it could replace a weight of the base model."
            )
        if tensor.shape != (expected := weights.get_full_shape(targets[key])):
            raise ValueError(f"{key} has shape {tuple(tensor.shape)} in the file, and {tuple(expected)} in this model.")
        if targets[key].is_floating_point() and not tensor.is_floating_point():
            raise ValueError(f"The adapter file is incomplete: {key} is rounded, but its steps are missing.")


def _get_embedding_tensors(root: nn.Module) -> dict[str, Tensor]:
    """With `save_embedding_layers`, PEFT saves every tensor below the embeddings, its wrapper's original included."""
    return {
        f"{name}.{key}": tensor
        for name in get_embedding_names(root)
        for key, tensor in root.get_submodule(name).state_dict(keep_vars=True).items()
        if not key.startswith(("loraxs_R.", "modules_to_save."))
    }


def _fit_classes(root: nn.Module, adapter_name: str, heads: Mapping[str, Tensor], config: LoraXSConfig) -> None:
    """A base model is built with two classes unless it is told otherwise. The adapter's head has its own number."""
    class_layer = get_class_layer(root, adapter_name)
    count = get_class_count(root, heads)
    if class_layer is None or count is None:
        return
    if config.labels is None and class_layer[1].out_features != count:  # format 1 has no class names
        config.labels = [f"LABEL_{index}" for index in range(count)]
    if config.labels is not None and len(config.labels) != count:
        raise ValueError(f"The adapter's config names {len(config.labels)} classes, and its head has {count}.")
    resize_classes(class_layer[1], count)
    if adapter_name in get_adapted_layers(root, adapter_name)[0].active_adapters:
        apply_settings(root, config)
