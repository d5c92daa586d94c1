"""Every patch of PEFT and transformers. Each says what a user would miss without it.

A patch passes its arguments on untouched, and looks into them only once it knows that the adapter is LoRA-XS. So a
change upstream cannot break the import or plain LoRA. A missing hook is reported when a LoRA-XS model is made.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import peft
import torch
import transformers
from peft import PeftModel, PeftType
from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import register_peft_method
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel, modeling_utils

# Methods that the tuner overrides or takes over. If one were gone, ours would silently never be called.
_OVERRIDDEN_HOOKS = {
    BaseTuner: (
        *("inject_adapter", "_prepare_adapter_config", "_inject_parameters", "_create_and_replace", "_replace_module"),
        *("_cast_adapter_dtype", "_get_adapter_state_dict", "_remap_adapter_state_dict_for_load"),
    ),
    peft.PeftModel: ("_enable_peft_forward_hooks",),
}
_missing_patches: list[str] = []
# From `save_pretrained` to the hook that it shares with `get_peft_model_state_dict`.
is_writing_file = ContextVar("loraxs_writing_file", default=False)
PREFIX = "loraxs_"
_IMPLEMENTATION = "loraxs_layout"


class Handlers(NamedTuple):
    """What the patches call. They live in higher layers of the package, which this directory must not import."""

    track_load: Callable  # a context manager around an entire load
    validate_reload: Callable[..., None]  # before a load into an adapter that exists
    load_tensors: Callable[..., None]
    write_card: Callable[..., None]
    create_repository: Callable[..., str]


def install_patches(handlers: Handlers) -> None:
    needed: list[tuple[type, str, Callable]] = [
        (peft.PeftModel, "from_pretrained", _from_pretrained),
        (peft.PeftModel, "load_adapter", _load_adapter),
        (peft.PeftModel, "forward", _call_through_tuner),
        (peft.PeftModel, "generate", _call_through_tuner),
        (peft.PeftModel, "push_to_hub", _push_to_hub),
        (transformers.PreTrainedModel, "push_to_hub", _push_to_hub),
        (transformers.PreTrainedModel, "load_adapter", _load_adapter_natively),
    ]
    for owner, name, patch in needed:
        if not wrap_method(owner, name, partial(patch, handlers)):
            _missing_patches.append(f"{owner.__name__}.{name}")
    # Without these, files are larger and cards plainer, but nothing is wrong.
    wrap_method(peft.PeftModel, "save_pretrained", partial(_save_pretrained, handlers))
    wrap_method(transformers.PreTrainedModel, "save_pretrained", partial(_save_pretrained, handlers))
    wrap_method(peft.PeftModel, "_upload_modified_files", partial(_upload_with_card, handlers))


def require_hooks() -> None:
    removed = [
        f"{owner.__name__}.{name}"
        for owner, names in _OVERRIDDEN_HOOKS.items()
        for name in names
        if not hasattr(owner, name)
    ]
    if missing := removed + _missing_patches:
        raise ImportError(
            f"peft_loraxs relies on {', '.join(missing)}, which peft {version('peft')} with transformers "
            f"{version('transformers')} does not have. Upgrade peft_loraxs, or install the versions that it names."
        )


def _uses_loraxs(model: PeftModel | PreTrainedModel) -> bool:
    configs = getattr(model, "peft_config", None)
    return isinstance(configs, dict) and any(config.peft_type == LORAXS for config in configs.values())


def _from_pretrained(handlers: Handlers, original: Callable, *args: object, **kwargs: object) -> Any:
    """PEFT wraps the layers, then reads the file, and leaves the model wrapped if the file is rejected."""
    model = args[1] if len(args) > 1 else kwargs.get("model")
    devices = set((getattr(model, "hf_device_map", None) or {}).values())
    with handlers.track_load() as change:
        if "disk" in devices or len(devices) > 1:  # PEFT takes the offloading hooks off before it injects
            change.save_objects(model)
        return original(*args, **kwargs)


def _load_adapter(
    handlers: Handlers, original: Callable, model: PeftModel | PreTrainedModel, *args: object, **kwargs: object
) -> Any:
    """The same. Also, PEFT does not read the config again when it loads into an adapter that exists."""
    if not _uses_loraxs(model):
        return original(model, *args, **kwargs)
    arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
    with handlers.track_load() as change:
        if arguments["adapter_name"] in model.peft_config and not change.adapters:
            saved = peft.PeftConfig.from_pretrained(str(arguments["model_id"]), **model._split_kwargs(kwargs)[0])
            handlers.validate_reload(change, model, arguments["adapter_name"], saved)
        return original(model, *args, **kwargs)


def _load_adapter_natively(
    handlers: Handlers, original: Callable, model: PeftModel | PreTrainedModel, *args: object, **kwargs: object
) -> Any:
    """transformers sets a file's tensors one by one, past all of PEFT's hooks. So that step is replaced by PEFT's."""

    def replace_loader(adapter_name: str) -> None:
        model._load_pretrained_model = partial(_load_through_peft, handlers, adapter_name)

    try:
        with handlers.track_load(after_injection=replace_loader):
            return original(model, *args, **kwargs)
    finally:
        vars(model).pop("_load_pretrained_model", None)


def _load_through_peft(
    handlers: Handlers,
    adapter_name: str,
    model: PeftModel | PreTrainedModel,
    state_dict: Any,
    checkpoint_files: list[str],
    **_: object,
) -> tuple[Any, None]:
    from transformers.utils.loading_report import LoadStateDictInfo

    tensors = modeling_utils.load_state_dict(checkpoint_files[0]) if state_dict is None else state_dict
    handlers.load_tensors(model, adapter_name, tensors)
    no_problems: dict[str, Any] = {name: set() for name in inspect.signature(LoadStateDictInfo).parameters}
    no_problems |= {"error_msgs": [], "conversion_errors": {}}
    return LoadStateDictInfo(**no_problems), None


def _call_through_tuner(
    _: Handlers, original: Callable, model: PeftModel | PreTrainedModel, *args: object, **kwargs: object
) -> Any:
    """A PeftModel without a task calls past its tuner, which must see a mixed batch in order to split it."""
    if not _uses_loraxs(model):
        return original(model, *args, **kwargs)
    with model._enable_peft_forward_hooks(*args, **kwargs):
        kwargs = {key: value for key, value in kwargs.items() if key not in model.special_peft_forward_args}
        return getattr(model.base_model, original.__name__)(*args, **kwargs)


def _save_pretrained(
    handlers: Handlers, original: Callable, model: PeftModel | PreTrainedModel, *args: object, **kwargs: object
) -> Any:
    """PEFT saves the state dict as it is, where a file can pack its metadata. Its card lacks our import."""
    if not _uses_loraxs(model):
        with _restore_config_values(model):
            return original(model, *args, **kwargs)
    directory = args[0] if args else kwargs.get("save_directory")
    if kwargs.get("push_to_hub") and kwargs.get("private"):
        handlers.create_repository(kwargs.get("repo_id", Path(str(directory)).name), True, kwargs.get("token"))
    with enable_flag(is_writing_file):
        result = original(model, *args, **kwargs)
    if directory and isinstance(model, peft.PeftModel) and kwargs.get("is_main_process", True):
        handlers.write_card(Path(str(directory)), _get_main_config(model), None)
    return result


def _push_to_hub(handlers: Handlers, original: Callable, model: nn.Module, *args: object, **kwargs: object) -> Any:
    """`push_to_hub(private=True)` would upload to an existing public repository."""
    if _uses_loraxs(model) and kwargs.get("private"):
        handlers.create_repository(args[0] if args else kwargs["repo_id"], True, kwargs.get("token"))
    return original(model, *args, **kwargs)


def override_config_until_saved(module: nn.Module, config: object, name: str, value: float) -> None:
    """Change a field of a config that `module` holds. `save_pretrained` still writes the original value."""
    vars(module).setdefault("loraxs_config_originals", []).append((config, name, getattr(config, name)))
    setattr(config, name, value)


@contextmanager
def _restore_config_values(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            for config, name, value in vars(module).get("loraxs_config_originals", ()):
                stack.callback(setattr, config, name, getattr(config, name))
                setattr(config, name, value)
        yield


def _upload_with_card(
    handlers: Handlers, original: Callable, model: PeftModel | PreTrainedModel, *args: object, **kwargs: object
) -> Any:
    """`push_to_hub` has just replaced the saved card with a generic one."""
    if _uses_loraxs(model) and len(args) >= 2:
        handlers.write_card(Path(str(args[0])), _get_main_config(model), args[1])
    return original(model, *args, **kwargs)


def _get_main_config(model: PeftModel | PreTrainedModel) -> Any:
    return model.peft_config.get("default") or next(iter(model.peft_config.values()))


def get_checkpoint_name(model: transformers.PreTrainedModel, module_name: str) -> str:
    """Return the name that a linear layer has in the checkpoint's files, which transformers may rename on load."""
    from transformers.core_model_loading import revert_weight_conversion

    (key,) = revert_weight_conversion(model, {f"{module_name}.weight": torch.empty(0, 0)})
    return key.removesuffix(".weight")


def is_from_checkpoint(parameter: Any) -> bool:
    """transformers marks each parameter that it has read from a file. A deep copy loses all marks."""
    return getattr(parameter, "_is_hf_initialized", False)


def is_first_rank_loading() -> bool:
    """Accelerate's `cpu_ram_efficient_loading`: the other ranks get their weights only when FSDP shards the model."""
    return modeling_utils.is_fsdp_enabled()


@contextmanager
def enable_flag(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def _add_peft_type(name: str) -> PeftType:
    """`register_peft_method` accepts only members of `PeftType`, and an enum has no public way to gain one."""
    if name not in PeftType.__members__:
        member = str.__new__(PeftType, name)
        member._name_ = member._value_ = name
        member._sort_order_ = len(PeftType)  # type: ignore[attr-defined]
        member.__objclass__ = PeftType  # type: ignore[attr-defined]
        type.__setattr__(PeftType, name, member)
        PeftType._member_names_.append(name)
        PeftType._member_map_[name] = PeftType._value2member_map_[name] = member
    return PeftType[name]


LORAXS = _add_peft_type("LORAXS")


def register_method(config_class: type, model_class: type) -> bool:
    """Returns whether this call was the first."""
    if is_first := LORAXS not in PEFT_TYPE_TO_TUNER_MAPPING:
        register_peft_method(name="loraxs", config_cls=config_class, model_cls=model_class, prefix=PREFIX)
    return is_first


def wrap_method(owner: Any, name: str, around: Callable) -> bool:
    """Make the method call `around(original, ...)`. Returns False, and changes nothing, if there is no such method."""
    attribute = inspect.getattr_static(owner, name, None)
    if attribute is None:
        return False
    original = getattr(attribute, "__func__", attribute)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapper) if isinstance(attribute, classmethod) else wrapper)
    return True


class AttentionLayout(Protocol):
    """Pass one to the model as `attention_layout=`."""

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        """Take (batch, heads, tokens, size) each, and return (batch, tokens, heads, size)."""


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention_layout: AttentionLayout,
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: object,
) -> tuple[Tensor, None]:
    return attention_layout.compute_attention(cast(int, module.layer_idx), query, key, value, scaling, dropout), None


AttentionInterface.register(_IMPLEMENTATION, _compute_attention)  # with no mask function, so that no mask is built


def supports_attention_layout(model: PreTrainedModel) -> bool:
    """Return True if the model's tokens interact only through plain causal attention."""
    config = model.config
    is_plain = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    is_sdpa = config._attn_implementation in ("sdpa", _IMPLEMENTATION) and model._supports_attention_backend
    is_causal = not config.is_encoder_decoder and not getattr(config, "use_bidirectional_attention", False)
    passes_layout = config.model_type != "nemotron"  # its layers drop their keyword arguments
    return is_plain and is_sdpa and passes_layout and is_causal and model._supports_logits_to_keep()


def get_sliding_window(model: PreTrainedModel, layer_index: int) -> int | None:
    """A config may hold `sliding_window` or `layer_types` that its architecture never reads."""
    if not hasattr(inspect.getmodule(type(model)), "create_sliding_window_causal_mask"):
        return None
    layer_types = model.config.layer_types if hasattr(type(model.config), "layer_types") else None
    is_sliding = not layer_types or layer_types[layer_index] == "sliding_attention"
    return getattr(model.config, "sliding_window", None) if is_sliding else None


@contextmanager
def use_attention_layout(model: PreTrainedModel) -> Iterator[None]:
    previous = model.config._attn_implementation
    model.config._attn_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        model.config._attn_implementation = previous
