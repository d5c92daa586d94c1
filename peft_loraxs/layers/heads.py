"""Task heads: which modules they are, an adapter's own copies of them, their classes and their input features."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from ..compat.patches import is_from_checkpoint
from ..compat.torch_internals import get_children, get_direct_parameters, has_forward_hook
from ..compat.weights import get_full_shape
from ..config import LoraXSConfig
from .route import current

_HEAD_NAMES = {"pooler", "lm_head", "classifier", "pre_classifier", "score", "qa_outputs"}


def get_base_modules(
    model: nn.Module, prefix: str = "", with_saved: bool = False, excluded: nn.Module | None = None
) -> dict[str, nn.Module]:
    """The modules by name as they were before any adapter. Those in modules_to_save are left out unless asked for."""
    modules = {}
    for key, child in model.named_children():
        if child is excluded:
            continue
        if isinstance(child, BaseTunerLayer):
            modules[prefix + key] = child.get_base_layer()
        elif with_saved or not isinstance(child, ModulesToSaveWrapper):
            modules[prefix + key] = original = (
                child.original_module if isinstance(child, ModulesToSaveWrapper) else child
            )
            modules.update(get_base_modules(original, f"{prefix}{key}.", with_saved))
    return modules


def get_head_names(model: nn.Module) -> set[str]:
    """The modules that turn the body's output into a task's, by where they are or by what they are called."""
    modules = get_base_modules(model, with_saved=True)
    models: list[Any] = list(filter(_is_transformer, (model, *modules.values())))
    outputs = [each.get_output_embeddings() for each in models]
    added = _find_head_modules(model) | {part for output in outputs if output is not None for part in output.modules()}
    return {name for name, module in modules.items() if module in added or _HEAD_NAMES.intersection(name.split("."))}


def _is_transformer(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel)


def _find_head_modules(model: PeftModel | PreTrainedModel) -> set[nn.Module]:
    if not _is_transformer(model):
        return {head for child in model.children() for head in _find_head_modules(child)}
    heads = set(model.modules()) - set(model.base_model.modules())
    for child in filter(_is_transformer, model.children()):
        heads = (heads - set(child.modules())) | _find_head_modules(child)
    return heads


def build_untrained_test(model: nn.Module) -> Callable[[Tensor], bool]:
    """A test for parameters that got random values because the base checkpoint lacks them."""
    is_marked = any(map(is_from_checkpoint, model.parameters()))
    return lambda parameter: is_marked and type(parameter) is nn.Parameter and not is_from_checkpoint(parameter)


def find_untrained_heads(model: PeftModel | PreTrainedModel) -> list[str]:
    """The heads that would be different at the next load. A bare body's pooler feeds nothing, so it is left out."""
    if not _is_transformer(model) or model.base_model is model:
        return []
    is_new = build_untrained_test(model)
    heads = get_head_names(model)
    output = model.get_output_embeddings()
    modules = get_base_modules(model)
    names = [name for name in heads & modules.keys() if modules[name] is not output]
    return sorted(name for name in names if any(map(is_new, modules[name].parameters(recurse=False))))


def find_new_head_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """The parameters of the adapters' task heads that the base checkpoint lacks, or has for other classes."""
    heads = get_head_names(model)
    parameters = set()
    for name, wrapper in get_module_wrappers(model).items():
        if name in heads and wrapper is not model.get_output_embeddings():
            originals = wrapper.original_module.named_parameters()
            pretrained = {(key, tuple(get_full_shape(x))) for key, x in originals if is_from_checkpoint(x)}
            for copy in wrapper.modules_to_save.values():
                parameters |= {
                    x for key, x in copy.named_parameters() if (key, tuple(get_full_shape(x))) not in pretrained
                }
    return parameters


def get_module_wrappers(model: nn.Module, prefix: str = "") -> dict[str, Any]:
    """PEFT's wrapper of each module in modules_to_save."""
    wrappers = {}
    for key, child in get_children(model).items():
        if isinstance(child, ModulesToSaveWrapper):
            wrappers[prefix + key] = child
        elif child is not None and not isinstance(child, BaseTunerLayer):
            wrappers |= get_module_wrappers(child, f"{prefix}{key}.")
    return wrappers


def get_module_copies(model: nn.Module, adapter_name: str) -> dict[str, nn.Module]:
    wrappers = get_module_wrappers(model).items()
    return {name: each.modules_to_save[adapter_name] for name, each in wrappers if adapter_name in each.modules_to_save}


def get_head_tensors(model: nn.Module, adapter_name: str) -> dict[str, Tensor]:
    """The tensors of the adapter's modules_to_save, by the names that a file gives them."""
    return {
        f"{name}.{key}": tensor
        for name, module in get_module_copies(model, adapter_name).items()
        for key, tensor in module.state_dict(keep_vars=True).items()
    }


def is_classifier(model: nn.Module) -> bool:
    return _is_transformer(model) and "Classifi" in type(model).__name__


def get_class_layer_name(model: PeftModel | PreTrainedModel) -> str | None:
    """The linear layer that has a row for each class."""
    if not is_classifier(model):
        return None
    modules = get_base_modules(model, with_saved=True, excluded=model.base_model)
    names = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    bodies = tuple(f"{name}." for name, x in modules.items() if _is_transformer(x) and x.base_model is x)
    return next((name for name in reversed(names) if not name.startswith(bodies)), None)


def get_class_layer(model: nn.Module, adapter_name: str) -> tuple[str, nn.Linear] | None:
    """That layer's name and the adapter's copy of it, if it has one."""
    if (name := get_class_layer_name(model)) is not None:
        for prefix, module in get_module_copies(model, adapter_name).items():
            if f"{name}.".startswith(f"{prefix}."):
                return name, module.get_submodule(name[len(prefix) + 1 :])  # type: ignore[return-value]
    return None


def register_feature_hooks(model: PreTrainedModel) -> int:
    """Let the class layer return its input within `current.returns_features`, and return that input's width.

    The features then reach the caller as the logits do, through any routing of a mixed batch.
    """
    name = get_class_layer_name(model) or ""
    layers = [get_base_modules(model, with_saved=True, excluded=model.base_model)[name]]
    layers += [found[1] for adapter in model.peft_config if (found := get_class_layer(model, adapter))]
    for layer in layers:
        if not has_forward_hook(layer, _FeatureHook):
            layer.register_forward_hook(_FeatureHook())
    return cast(nn.Linear, layers[0]).in_features


class RowwiseLinear(nn.Linear):
    """A class layer with one weight (outputs, features) and one bias for each sample, so that all run at once."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(len(self.weight), -1, input.shape[-1])
        return torch.baddbmm(self.bias[:, None], rows, self.weight.mT).view(*input.shape[:-1], -1)


class _FeatureHook:
    def __call__(self, layer: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        return torch.cat([args[0], logits], dim=-1) if current.returns_features else logits


def get_class_count(model: nn.Module, tensors: Mapping[str, Tensor]) -> int | None:
    weight = tensors.get(f"{get_class_layer_name(model)}.weight")
    return None if weight is None or weight.ndim != 2 else len(weight)


def resize_classes(layer: nn.Linear, count: int) -> None:
    """A layer with another number of classes starts anew, at zero."""
    if get_full_shape(layer.weight)[0] != count:
        layer.out_features = count
        for key, old in list(layer.named_parameters(recurse=False)):
            values = torch.zeros(count, *old.shape[1:], dtype=old.dtype, device=old.device)
            setattr(layer, key, nn.Parameter(values, old.requires_grad))


class HeadPooling(NamedTuple):
    """The `loraxs_pooling` attribute of a head module that reads pooled features instead of its input."""

    mode: str
    class_layer: str  # relative to that module


def pool_tokens(states: Tensor, mask: Tensor | None, mode: str) -> Tensor:
    """Return unit-length features (batch, hidden) of `states` (batch, tokens, hidden), with padding on either side."""
    states = states.to(torch.promote_types(states.dtype, torch.float32))
    mask = states.new_ones(states.shape[:2]) if mask is None else mask.to(states)
    if mode == "mean":
        return normalize((states * mask[..., None]).sum(1))
    if mode == "max":
        return normalize(states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1))
    indices = (mask if mode == "cls" else mask.cumsum(1)).argmax(1)
    return normalize(states[torch.arange(len(states), device=states.device), indices])


def find_untrained_hidden_layers(root: nn.Module) -> list[str]:
    """Return the square linear layers before the class layer that the base checkpoint lacks."""
    modules = get_base_modules(root)
    class_layer = get_class_layer_name(root)
    layers = {name: modules[name] for name in find_untrained_heads(root) if name != class_layer}
    return [name for name, x in layers.items() if type(x) is nn.Linear and x.in_features == x.out_features]


def build_identity_tensors(root: nn.Module, config: LoraXSConfig) -> dict[str, Tensor]:
    modules = get_base_modules(root, with_saved=True) if config.identity_layers else {}
    tensors = {}
    for name in config.identity_layers or ():
        if not isinstance(layer := modules.get(name), nn.Linear) or layer.in_features != layer.out_features:
            raise ValueError(f"identity_layers holds {name!r}, which is not a square linear layer of this model.")
        tensors[f"{name}.weight"] = torch.eye(layer.in_features, dtype=layer.weight.dtype)
        if layer.bias is not None:
            tensors[f"{name}.bias"] = torch.zeros(layer.in_features, dtype=layer.weight.dtype)
    return tensors


def set_head_pooling(class_layer: str | None, heads: Mapping[str, nn.Module], config: LoraXSConfig) -> None:
    """Mark the module of `heads` that holds the class layer."""
    if config.pooling is None or class_layer is None:
        return
    if (name := next((name for name in heads if f"{class_layer}.".startswith(f"{name}.")), None)) is None:
        raise ValueError(f"pooling={config.pooling!r} needs {class_layer} in modules_to_save.")
    vars(heads[name])["loraxs_pooling"] = HeadPooling(config.pooling, class_layer[len(name) + 1 :])


def configure_heads(root: nn.Module, adapter_name: str, config: LoraXSConfig) -> None:
    """Apply `pooling` and `identity_layers` to the adapter's copies of modules_to_save."""
    copies = get_module_copies(root, adapter_name)
    set_head_pooling(get_class_layer_name(root) if config.pooling else None, copies, config)
    for key, tensor in build_identity_tensors(root, config).items():
        if (name := next((name for name in copies if key.startswith(f"{name}.")), None)) is None:
            raise ValueError(f"identity_layers needs {key.rpartition('.')[0]} in modules_to_save.")
        path, _, attribute = key[len(name) + 1 :].rpartition(".")
        layer = copies[name].get_submodule(path)
        device = get_direct_parameters(layer).pop(attribute).device
        layer.register_buffer(attribute, tensor if device.type == "meta" else tensor.to(device), persistent=False)


def restore_identity_parameters(root: nn.Module) -> None:
    """After unloading, so that a saved model holds its identity layers."""
    for layer in root.modules():
        if type(layer) is nn.Linear:
            for name, buffer in list(layer.named_buffers(recurse=False)):
                if name in ("weight", "bias"):
                    setattr(layer, name, nn.Parameter(buffer, requires_grad=False))


def reject_pooled_head(config: LoraXSConfig, operation: str) -> None:
    if config.pooling and config.labels:
        raise ValueError(
            f"{operation} cannot carry this classifier's pooling={config.pooling!r}. Use export_merged or "
            "`format='merged'`, which write a sentence-transformers model, or train with `pooling='model'`."
        )
