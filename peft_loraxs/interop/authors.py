"""Checkpoints of the LoRA-XS authors' code: a LoRA directory with frozen A and B, and R between them."""

import os
import re
from collections.abc import Mapping

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from torch import Tensor, nn

from ..basis import Basis, Triplets, check_fit, use_full_precision
from ..basis.arithmetic import multiply_rows
from ..basis.frozen import compute_distance
from ..checkpoint.loading import track_load
from ..config import LoraXSConfig
from ..files import PEFT_PREFIX, SavedAdapter, check_finite, read_adapter_files
from ..layers import LoraXSLayer, get_adapted_layers
from ..layers.heads import get_base_modules, get_module_wrappers

_LATENT = "_lora_latent_mapping.weight"
_PARTS = (".lora_A.weight", ".lora_B.weight", _LATENT)


def import_checkpoint(base_model: nn.Module, path: str | os.PathLike[str]) -> PeftModel:
    """A trainable LoRA-XS model with exactly the checkpoint's update, `(alpha / r) · B R A`, and its classifier.

    The authors' SVD has not converged, so their bases are kept, and saving the result stores them.
    """
    source, tensors = read_adapter_files(path)
    names = check_checkpoint_layout(path, source, tensors)
    if absent := set(names) - get_base_modules(base_model).keys():
        raise ValueError(f"{path} adapts {min(absent)}, which this base model does not have.")
    check_finite(tensors)
    config = _build_config(source, names)
    with track_load():
        model = get_peft_model(base_model, config)
        rest = {key.removeprefix(PEFT_PREFIX): t for key, t in tensors.items()}
        saved = SavedAdapter()
        residuals = {}
        for layer in get_adapted_layers(model):
            parts = [rest.pop(layer.name + part, None) for part in _PARTS]
            basis, saved.matrices[layer.name], residuals[layer.name] = _convert_layer(layer, parts)
            saved.records[layer.name] = [basis.to_record()]
        check_fit(residuals, is_full_model=True)
        saved.others = _normalize_head_keys(base_model, rest)
        set_peft_model_state_dict(model, saved.to_state_dict())
    return model


def check_checkpoint_layout(
    path: str | os.PathLike[str], source: PeftConfig, tensors: Mapping[str, Tensor]
) -> list[str]:
    """Returns the names of the adapted layers."""
    names = [key.removeprefix(PEFT_PREFIX).removesuffix(_LATENT) for key in tensors if key.endswith(_LATENT)]
    if not isinstance(source, LoraConfig) or not names:
        raise ValueError(
            f"{path} is not in the layout of the authors' code: it has no *{_LATENT} tensors. A plain LoRA does not "
            f"fit into R without training: distil it with `loraxs train --teacher {path} --dataset PROMPTS`."
        )
    if source.use_dora or source.use_rslora or source.bias != "none":
        raise ValueError(f"{path} uses DoRA, rsLoRA or trained biases, which LoRA-XS does not have.")
    return names


def _build_config(source: LoraConfig, names: list[str]) -> LoraXSConfig:
    """The layers come from the tensors: GLUE's targets also match layers inside the classifier."""
    shared = ("task_type", "r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "modules_to_save")
    targets = "|".join(map(re.escape, names))
    return LoraXSConfig(target_modules=targets, save_basis=True, **{key: getattr(source, key) for key in shared})


def _convert_layer(layer: LoraXSLayer, parts: list[Tensor | None]) -> tuple[Basis, Tensor, float]:
    """Their Σ lies in A. With A = ΣVᵀ, `B R' A = (BΣ) (Σ⁻¹R'Σ) Vᵀ`."""
    rank = layer.adapters["default"].rank
    slot = layer.get_slots(["weight"])[0]
    shapes = [(rank, slot.shape[1]), (slot.shape[0], rank), (rank, rank)]
    if (actual_shapes := [None if part is None else tuple(part.shape) for part in parts]) != shapes:
        raise ValueError(
            f"A, B and R of {layer.name} have shapes {actual_shapes}, but this base model calls for {shapes}."
        )
    with use_full_precision():
        weight = layer.read_matrix(slot).cpu()  # a Mac's GPU has no float64
        down, up, matrix = (part.double() for part in parts if part is not None)
        sigma = down.norm(dim=1)
        sigma = sigma.where(sigma > 0, 1)
        basis = Basis.from_factors(Triplets(down / sigma[:, None], up.T * sigma[:, None]), weight)
        return basis, matrix * sigma / sigma[:, None], compute_distance(multiply_rows(weight.T, up.T), down)


def _normalize_head_keys(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some PEFT releases saved a head's trained and original copies under their wrapper's names."""
    originals = tuple(f"{name}.original_module." for name in get_module_wrappers(model))
    retained = {key: tensor for key, tensor in tensors.items() if not key.startswith(originals)}
    return {re.sub(r"\.modules_to_save(\.default)?\.", ".", key): tensor for key, tensor in retained.items()}
