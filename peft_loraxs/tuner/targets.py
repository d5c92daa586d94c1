"""Which modules a config adapts."""

import copy
import warnings

from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..config import LoraXSConfig
from ..layers.experts import get_fused_weight_names
from ..layers.heads import get_base_modules, get_head_names

_UNFUSED_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def is_linear(module: nn.Module) -> bool:
    """Quantized linear layers count too, so that one in an unknown format is rejected and not skipped."""
    is_packed = "Linear" in type(module).__name__ and any(hasattr(module, key) for key in ("qweight", "W_q", "codes"))
    return isinstance(module, nn.Linear | Conv1D) or is_packed


def is_never_called(parent: nn.Module, name: str) -> bool:
    """Some parents use a layer's weight directly, so an adapter on it would do nothing until it was merged."""
    if isinstance(parent, nn.MultiheadAttention):
        return True
    return hasattr(parent, "A_log") and hasattr(parent, "D") and name in ("dt_proj", "x_proj", "out_proj")  # Mamba


def find_default_targets(model: nn.Module, config: LoraXSConfig) -> set[str]:
    modules = get_base_modules(model)
    heads = get_head_names(model)
    names = {
        name
        for name, module in modules.items()
        if is_linear(module)
        and name not in heads
        and not is_never_called(modules.get(name.rpartition(".")[0], model), name.rpartition(".")[2])
    }
    if config.layers_to_transform is None:
        return names
    # PEFT applies layers_to_transform only to targets that are given by their ending.
    by_ending = copy.copy(config)
    by_ending.target_modules = {name.rpartition(".")[2] for name in names if "." in name}
    return {name for name in names if check_target_module_exists(by_ending, name)}


def find_expert_targets(model: nn.Module, config: LoraXSConfig) -> dict[str, list[str]]:
    """The targeted weights of each module of fused experts. Records them in `config.target_parameters`."""
    fused = {
        name: keys for name, module in get_base_modules(model).items() if (keys := get_fused_weight_names(name, module))
    }
    if config.target_parameters is None and fused:
        config.target_parameters = _infer_target_parameters(fused, config)
        if not config.target_parameters:
            warnings.warn(
                f"The fused experts of this model, such as {next(iter(fused))}, are not adapted. To adapt them, add "
                '"experts" to target_modules. To silence this, pass target_parameters=[].',
                stacklevel=2,
            )
    selector = copy.copy(config)
    targets: dict[str, set[str]] = {}
    for requested in config.target_parameters or []:
        selector.target_modules = {requested}
        paths = [
            (name, key) for name, keys in fused.items() for key in keys if f".{name}.{key}".endswith(f".{requested}")
        ]
        if not paths:
            raise ValueError(f"target_parameters holds {requested!r}, which is no fused expert weight of this model.")
        for name, key in paths:
            if check_target_module_exists(selector, f"{name}.{key}"):
                targets.setdefault(name, set()).add(key)
    return {name: sorted(keys) for name, keys in targets.items()}


def _infer_target_parameters(fused: dict[str, list[str]], config: LoraXSConfig) -> list[str]:
    """`target_modules` may name the experts, one of their weights, or that weight as it was called before fusing."""
    if config.target_modules is None:
        return []
    implied = []
    for name, keys in fused.items():
        for key in keys:
            spellings = [name, f"{name}.{key}", *(f"{name}.0.{old}" for old in (key, *_UNFUSED_NAMES.get(key, ())))]
            if any(check_target_module_exists(config, spelling) for spelling in spellings):
                implied.append(f"{name}.{key}")
    return implied
