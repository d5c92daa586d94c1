"""What the adapters of one base model share, and the settings that the model takes on from its active adapter."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from transformers import PreTrainedModel

from ..basis.anchor import SavedFingerprint, TensorSketch
from ..config import LoraXSConfig
from ..layers.heads import get_class_layer, resize_classes

_ATTRIBUTE = "loraxs_state"
_LABELS = (("config", "id2label"), ("config", "label2id"), ("config", "problem_type"), ("", "num_labels"))
_STOPS = ("generation_config", "eos_token_id")
TASK_SETTINGS = (*_LABELS, _STOPS)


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


def record_labels(root: PreTrainedModel, config: LoraXSConfig, adapter_name: str) -> None:
    """From the model into the adapter's config."""
    class_layer = get_class_layer(root, adapter_name)
    if class_layer is not None and class_layer[1].out_features == len(names := root.config.id2label):
        config.labels = [str(names[index]) for index in sorted(names)]
        config.problem_type = root.config.problem_type


def fit_new_head(root: PreTrainedModel, config: LoraXSConfig, adapter_name: str) -> None:
    """A new adapter takes the model's classes, unless its config names its own."""
    if config.labels is None:
        record_labels(root, config, adapter_name)
    elif (class_layer := get_class_layer(root, adapter_name)) is not None:
        resize_classes(class_layer[1], len(config.labels))


def apply_settings(root: PreTrainedModel, config: LoraXSConfig) -> None:
    """From the adapter's config into the model."""
    if config.labels and hasattr(root, "config"):
        names = dict(enumerate(config.labels))
        values = names, {name: index for index, name in names.items()}, config.problem_type, len(names)
        for (path, name), value in zip(_LABELS, values, strict=True):
            if path or hasattr(root, name):
                override_setting(root, path, name, value)
    if getattr(root, "generation_config", None) and (
        config.stop_token_ids or _STOPS in get_model_state(root).originals
    ):
        base_stops = get_original_setting(root, *_STOPS)
        override_setting(
            root,
            *_STOPS,
            list(dict.fromkeys(to_token_list(base_stops) + config.stop_token_ids))
            if config.stop_token_ids
            else base_stops,
        )


def to_token_list(token_ids: int | list[int] | None) -> list[int]:
    return [] if token_ids is None else [token_ids] if isinstance(token_ids, int) else list(token_ids)
