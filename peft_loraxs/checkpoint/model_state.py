"""What all LoRA-XS adapters of one base model share. It hangs on that model until `unload()`."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from transformers import PreTrainedModel

from ..basis.base_fingerprint import SavedFingerprint, TensorSketch

_ATTRIBUTE = "loraxs_state"


@dataclass
class ModelState:
    sketches: dict[str, TensorSketch] | None = None  # the base model's fingerprint, once its weights could be read
    unrecorded: set[str] = field(default_factory=set)  # sketches of parameters that are different at every load
    unchecked: list[SavedFingerprint] = field(default_factory=list)  # of files loaded before the weights were
    is_vocabulary_resized: bool = False
    is_ready: bool = False
    ranks_agree: bool = False
    originals: dict[tuple[str, str], Any] = field(default_factory=dict)  # settings of the model that we changed


def get_base_model(model: PeftModel | PreTrainedModel) -> Any:
    """The base model, from any of PEFT's or torch's wrappers around it."""
    while _ATTRIBUTE not in vars(model):
        if isinstance(model, PeftModel | BaseTuner):
            model = model.base_model if isinstance(model, PeftModel) else model.model
        else:
            return next((module for module in model.modules() if _ATTRIBUTE in vars(module)), model)
    return model


def get_model_state(model: nn.Module) -> ModelState:
    return vars(get_base_model(model)).setdefault(_ATTRIBUTE, ModelState())


def has_state(root: nn.Module) -> bool:
    return _ATTRIBUTE in vars(root)


def override_setting(root: nn.Module, owner_path: str, name: str, value: object) -> None:
    """Change a setting of the model, or of something within it, until `forget`."""
    owner = _get_attribute(root, owner_path)
    get_model_state(root).originals.setdefault((owner_path, name), getattr(owner, name))
    setattr(owner, name, value)


def get_original_setting(root: nn.Module, owner_path: str, name: str) -> Any:
    return get_model_state(root).originals.get((owner_path, name), getattr(_get_attribute(root, owner_path), name))


def remove_state(root: nn.Module, keep: tuple[tuple[str, str], ...] = ()) -> None:
    """Restore the settings, but for those to keep, and take the state off the model."""
    for (owner_path, name), value in vars(root).pop(_ATTRIBUTE, ModelState()).originals.items():
        if (owner_path, name) not in keep:
            setattr(_get_attribute(root, owner_path), name, value)


def _get_attribute(root: nn.Module, path: str) -> Any:
    return attrgetter(path)(root) if path else root
