"""Is this the base model that an adapter was saved on, in any precision, or only a sibling of it?"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..basis import use_full_precision
from ..basis.anchor import (
    SavedFingerprint,
    TensorSketch,
    compute_relative_change,
    estimate_magnitude,
    find_differences,
    to_saved,
)
from ..compat import weights
from ..compat.patches import enable_flag
from ..layers import LoraXSLayer, get_adapted_layers
from ..layers.heads import build_untrained_test, get_base_modules, get_head_names, get_module_copies
from .model_state import get_model_state

_FIRST_BAND = 16
_is_other_base_allowed = ContextVar("loraxs_other_base", default=False)


def allow_other_base() -> AbstractContextManager[None]:
    """Let the loads inside accept a sibling of the base model, such as its fine-tuned or instruction-tuned form.

    The adapter is fitted to the sibling's weights, and may work much worse there. Unrelated weights stay rejected.
    """
    return enable_flag(_is_other_base_allowed)


def compute_base_fingerprint(root: nn.Module) -> None:
    """Once for a model, as soon as its weights can be read. Merging and unmerging then cannot blur it."""
    state = get_model_state(root)
    if state.sketches is not None:
        return
    parameters = _list_base_parameters(root)
    layers = {layer.name: layer for layer in get_adapted_layers(root)}
    if not all(weights.is_readable(*location) for location in parameters.values()):
        return
    names = _Names(root)
    is_new = build_untrained_test(root)
    sketches = dict[str, TensorSketch]()
    read_before = {}
    with use_full_precision():
        for name, (module, key) in parameters.items():
            parameter = getattr(module, key)
            if id(parameter) not in read_before:  # tied weights
                dense = _read_dense(module, key, layers.get(name.rpartition(".")[0]))
                read_before[id(parameter)] = {} if dense is None else names.compute_sketches(*dense)
            parts = {names.get_name(name) + part: sketch for part, sketch in read_before[id(parameter)].items()}
            sketches |= parts
            if names.is_unused(name) or (is_new(parameter) and not names.is_head(name)):
                state.unrecorded |= parts.keys()
    state.sketches = sketches


def get_saved_fingerprint(root: nn.Module, adapter_name: str) -> SavedFingerprint | None:
    """Without the modules that the adapter replaces."""
    state = get_model_state(root)
    if state.sketches is None:
        return state.unchecked[-1] if state.unchecked else None
    copies = get_module_copies(root, adapter_name)
    replaced = tuple(map(_Names(root).get_name, (f"{name}." for name in copies))) if copies else ()
    return to_saved(state.sketches, state.unrecorded | {name for name in state.sketches if name.startswith(replaced)})


def check_base(root: nn.Module, saved: SavedFingerprint | None, incoming: Mapping[str, Tensor]) -> bool:
    """Raise for a sibling, and return whether the model is shown to be the same one.

    `incoming` holds base parameters that the file is about to replace.
    """
    if saved is None or _is_other_base_allowed.get():
        return False
    compute_base_fingerprint(root)
    state = get_model_state(root)
    if state.sketches is None:
        state.unchecked.append(saved)
        return True
    present = dict(state.sketches)
    for name, tensor in incoming.items():
        names = _Names(root)
        present |= {names.get_name(name) + part: sketch for part, sketch in names.compute_sketches(tensor, 0).items()}
    _reject_changes(find_differences(saved, present))
    return True


def check_same_base(first: SavedFingerprint | None, second: SavedFingerprint | None) -> None:
    """The same for two files, where there is no model. Each tensor's size is estimated from its sketch."""
    if first and second and not _is_other_base_allowed.get():
        shared = [key for key in first if key in second]
        changes = {
            f"number {index}": compute_relative_change(first[key], estimate_magnitude(second[key]))
            for index, key in enumerate(shared)
        }
        _reject_changes({name: size for name, size in changes.items() if size})


def _reject_changes(changes: dict[str, float]) -> None:
    if changes:
        worst = max(changes, key=changes.__getitem__)
        raise ValueError(
            f"This adapter was trained on other base weights: {len(changes)} of the model's tensors differ by more "
            f"than rounding or quantization explains, such as {worst} by {changes[worst]:.1%}. Load the base model "
            "that it was trained on. To try it on this one all the same, load it inside `with "
            "peft_loraxs.allow_other_base():`, or pass `allow_other_base=True`. If the base checkpoint does not hold "
            "that layer, it belongs in modules_to_save."
        )


def run_waiting_checks(root: nn.Module) -> None:
    compute_base_fingerprint(root)
    state = get_model_state(root)
    while state.sketches is not None and state.unchecked:
        check_base(root, state.unchecked[-1], {})
        state.unchecked.pop()


class _Names:
    """Names for sketches that stay the same under another task head, and after the vocabulary has grown."""

    def __init__(self, root: PreTrainedModel) -> None:
        self.heads = get_head_names(root)
        self.kind = type(root).__name__
        self.is_bare = getattr(root, "base_model", None) is root
        self.body = "" if self.is_bare else f"{getattr(root, 'base_model_prefix', '')}."
        self.vocabularies = {module.num_embeddings for module in root.modules() if isinstance(module, nn.Embedding)}

    def is_head(self, name: str) -> bool:
        return name.rpartition(".")[0] in self.heads

    def is_unused(self, name: str) -> bool:
        """A bare body's pooler feeds nothing, and many checkpoints lack it."""
        return self.is_bare and name.startswith("pooler.")

    def get_name(self, name: str) -> str:
        if name.startswith(self.body):
            return name.removeprefix(self.body)
        return f"{self.kind}.{name}" if self.is_head(name) else name

    def compute_sketches(self, tensor: Tensor, bits: int) -> dict[str, TensorSketch]:
        """A tensor with a row for each token is sketched in bands that double in size. The last rows may be new."""
        if tensor.ndim == 0 or len(tensor) not in self.vocabularies or len(tensor) < _FIRST_BAND:
            return {"": TensorSketch.from_tensor(tensor, bits)}
        ends = [_FIRST_BAND << power for power in range((len(tensor) // _FIRST_BAND).bit_length())]
        return {
            f"[{a}:{b}]": TensorSketch.from_tensor(tensor[a:b], bits) for a, b in zip([0, *ends], ends, strict=False)
        }


def _list_base_parameters(root: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    modules = {"": root} | {f"{name}.": module for name, module in get_base_modules(root, with_saved=True).items()}
    return {
        prefix + key: (module, key)
        for prefix, module in modules.items()
        for key, parameter in module.named_parameters(recurse=False)
        if not isinstance(parameter, nn.UninitializedParameter) and weights.get_full_shape(parameter).numel()
    }


def _read_dense(module: nn.Module, key: str, layer: LoraXSLayer | None) -> tuple[Tensor, int] | None:
    """The dense values and their bits, or None for a quantized form that cannot be read back."""
    with suppress(ValueError, NotImplementedError):
        backend = weights.get_quantization_backend(module, key, key, None) if key != "bias" else None
        bits = weights.get_quantized_bits(backend, getattr(module, key))
        if layer is not None and layer.merged_adapters and key == "weight":
            matrix = layer.read_matrix(layer.get_slots([key])[0])
            return matrix.T if layer.is_transposed else matrix, bits
        if torch.is_floating_point(values := weights.read_parameter(module, key, backend)):
            return values, bits
    return None
