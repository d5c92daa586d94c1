"""The tuner."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, check_target_module_exists
from peft.utils.integrations import remove_torch_wrapper_names
from peft.utils.quantization_utils import get_quantization_kwargs
from torch import Tensor, nn

from ..checkpoint import loading, model_state, readiness, saving
from ..checkpoint.undo import rollback_on_error
from ..compat.patches import PREFIX, require_hooks
from ..compat.torch_internals import get_direct_parameters, remove_forward_pre_hook, set_float32_lock
from ..compat.weights import get_quantization_backend
from ..config import LoraXSConfig
from ..layers import LoraXSExperts, LoraXSLayer, LoraXSLinear, get_adapted_layers
from ..layers.heads import configure_heads, find_untrained_heads, reject_pooled_head, restore_identity_parameters
from ..layers.route import set_call_state
from ..mixed_batch import calls
from ..mixed_batch.head_routing import register_token_state_hook, route_heads
from ..mixed_batch.planning import VectorSource
from ..optim.rates import register_learning_rate_check
from . import combining, targets


class LoraXSModel(BaseTuner):
    """What `get_peft_model(model, LoraXSConfig(...))` puts in `base_model`."""

    prefix = PREFIX
    tuner_layer_cls = LoraXSLayer
    target_module_mapping: dict[str, list[str]] = {}
    peft_config: dict[str, LoraXSConfig]
    targeted_module_names: list[str]
    targeted_parameter_names: list[str]
    adapter_source: VectorSource | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        require_hooks()
        super().__init__(*args, **kwargs)

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: object, **kwargs: object) -> None:
        config = self.peft_config[adapter_name]
        configs = self.peft_config
        with rollback_on_error() as change:
            change.undo.append(lambda: configs.pop(adapter_name, None))
            loading.save_model_state(change, self, adapter_name, config)
            config.validate_fields()
            config.check_patterns(name for name, _ in model.named_modules())
            if not change.is_load:
                config.modules_to_save = _add_untrained_heads(model, config)
            self._experts = targets.find_expert_targets(model, config)
            super().inject_adapter(model, adapter_name, *args, **kwargs)
            _prepare_base_model(model, get_adapted_layers(model, adapter_name))
            configure_heads(model, adapter_name, config)
            register_token_state_hook(model, config)
            if not change.is_load:
                model_state.fit_new_head(model, config, adapter_name)
            if adapter_name in self.active_adapters:
                model_state.apply_settings(model, config)
            if not change.is_load:
                readiness.finalize_adapter(model, adapter_name)
            else:  # the file will say what the bases are
                change.awaiting_file.add(adapter_name)
                if change.after_injection is not None:
                    change.after_injection(adapter_name)
        register_learning_rate_check(model)

    def set_adapter(self, adapter_name: str | list[str], *args: object, **kwargs: object) -> None:
        is_switch = [adapter_name] != self.active_adapters and adapter_name != self.active_adapters
        super().set_adapter(adapter_name, *args, **kwargs)
        for name in self.active_adapters if is_switch else ():
            model_state.apply_settings(self.model, self.peft_config[name])

    def _prepare_adapter_config(self, peft_config: LoraXSConfig, model_config: dict[str, Any]) -> LoraXSConfig:
        if peft_config.target_modules is None:
            peft_config.target_modules = (
                set() if self._experts else targets.find_default_targets(self.model, peft_config)
            )
        return peft_config

    def _check_target_module_exists(self, peft_config: LoraXSConfig, key: str) -> Any:
        return key not in self._experts and check_target_module_exists(peft_config, key)

    def _inject_parameters(
        self, peft_config: LoraXSConfig, model: nn.Module, adapter_name: str, **_: object
    ) -> list[str]:
        for key, names in self._experts.items():
            parent, _dot, child = key.rpartition(".")
            self._adapt_module(LoraXSExperts, model.get_submodule(parent), child, key, names, peft_config, adapter_name)
        return [f"{key}.{name}" for key, names in self._experts.items() for name in names]

    def _create_and_replace(
        self,
        peft_config: LoraXSConfig,
        adapter_name: str,
        target: nn.Module,
        target_name: str,
        parent: nn.Module,
        current_key: str,
        parameter_name: str | None = None,
    ) -> None:
        if not isinstance(target, LoraXSLinear) and (
            isinstance(target, BaseTunerLayer) or not targets.is_linear(target)
        ):
            raise ValueError(
                f"Target module {current_key} ({type(target).__name__}) is not supported: LoRA-XS adapts nn.Linear, "
                "Conv1D and fused experts. To train it in full, put it in modules_to_save."
            )
        if targets.is_never_called(parent, target_name):
            raise ValueError(
                f"Target module {current_key} is not supported: {type(parent).__name__} uses its weight without "
                "calling it. Leave it out with exclude_modules."
            )
        self._adapt_module(LoraXSLinear, parent, target_name, current_key, ["weight"], peft_config, adapter_name)

    def _adapt_module(
        self,
        layer_class: type[LoraXSLayer],
        parent: nn.Module,
        child: str,
        key: str,
        parameter_names: Sequence[str],
        config: LoraXSConfig,
        adapter_name: str,
    ) -> None:
        layer = getattr(parent, child)
        if not isinstance(layer, LoraXSLayer):
            recipe = get_quantization_kwargs(self.model).get("get_apply_tensor_subclass")
            backend = get_quantization_backend(layer, key, parameter_names[0], recipe)
            layer = layer_class(layer, remove_torch_wrapper_names(key), backend)
            setattr(parent, child, layer)
        layer.add_adapter(adapter_name, config, parameter_names)

    def _replace_module(self, parent: nn.Module, child_name: str, new_module: nn.Module, child: nn.Module) -> None:
        setattr(parent, child_name, new_module)

    def _cast_adapter_dtype(self, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        """R is made in float32. PEFT's flag, when off, asks for the base layer's dtype."""
        for layer in get_adapted_layers(self.model, adapter_name):
            adapter = layer.adapters[adapter_name]
            dtype = getattr(layer.base_layer, adapter.parameter_names[0]).dtype
            if not autocast_adapter_dtype and dtype.is_floating_point:
                adapter.to(dtype)
            elif adapter.weight.dtype.itemsize < 4:
                adapter.float()
            set_float32_lock(adapter.weight, autocast_adapter_dtype and layer.quantization_backend is not None)

    @classmethod
    def _get_adapter_state_dict(
        cls, model: nn.Module, config: LoraXSConfig, adapter_name: str, state_dict: dict[str, Tensor], **_: object
    ) -> dict[str, Tensor]:
        return saving.prepare_tensors_to_save(model, adapter_name, state_dict)

    @classmethod
    def _remove_adapter_name_from_key(cls, key: str, adapter_name: str) -> str:
        """With `save_embedding_layers`, PEFT would write a second copy of embeddings that are in modules_to_save."""
        return super()._remove_adapter_name_from_key(
            key.replace(f".modules_to_save.{adapter_name}.", "."), adapter_name
        )

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: LoraXSConfig, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        return loading.prepare_tensors_to_load(model, adapter_name, state_dict)

    def merge_adapter(
        self, adapter_names: list[str] | None = None, safe_merge: bool = False, allow_lossy: bool = False
    ) -> None:
        self._check_merge(adapter_names, safe_merge, allow_lossy)
        super().merge_adapter(adapter_names)

    def merge_and_unload(
        self,
        progressbar: bool = False,
        safe_merge: bool = False,
        adapter_names: list[str] | None = None,
        allow_lossy: bool = False,
    ) -> nn.Module:
        for name in self.peft_config.keys() & (adapter_names or self.active_adapters):
            reject_pooled_head(self.peft_config[name], "merge_and_unload")
        self._check_merge(adapter_names, safe_merge, allow_lossy)
        for name in adapter_names or ():
            model_state.apply_settings(self.model, self.peft_config[name])
        return _release_model(
            super().merge_and_unload(progressbar, adapter_names=adapter_names), model_state.TASK_SETTINGS
        )

    def unload(self) -> nn.Module:
        return _release_model(super().unload())

    def _check_merge(self, adapter_names: list[str] | None, safe_merge: bool, allow_lossy: bool) -> None:
        """Every layer before any, so that a rejected merge changes nothing."""
        if isinstance(adapter_names, list) and (unknown := set(adapter_names) - self.peft_config.keys()):
            raise ValueError(f"Cannot merge non-existing adapter(s): {', '.join(sorted(unknown))}")
        for layer in get_adapted_layers(self.model):
            layer.allows_lossy_merge = allow_lossy
            layer.check_lossless_merge()
            if safe_merge:
                layer.check_merge(adapter_names)

    def add_weighted_adapter(
        self, adapters: Sequence[str], weights: Sequence[float], adapter_name: str, combination_type: str = "linear"
    ) -> None:
        """Add an adapter whose update is exactly the weighted sum of the others' updates."""
        if combination_type not in ("linear", "cat", "svd"):  # LoRA's three ways to approach that sum
            raise ValueError(f'combination_type must be "linear", "cat" or "svd", not {combination_type!r}.')
        combining.add_weighted_adapter(self, adapters, weights, adapter_name)

    def forward(self, *args: object, adapter_names: list[str] | None = None, **kwargs: object) -> Any:
        with self._enable_peft_forward_hooks(adapter_names=adapter_names):
            return calls.run(self.model, args, kwargs)

    def generate(self, *args: object, adapter_names: list[str] | None = None, **kwargs: object) -> Any:
        with self._enable_peft_forward_hooks(adapter_names=adapter_names), set_call_state(prepared={}):
            return calls.run(self.model.generate, args, kwargs)

    def generate_batch(self, *args: object, **kwargs: object) -> Any:
        if kwargs.pop("adapter_names", None) is not None:
            raise calls.build_paged_cache_error("generate_batch")
        return self.model.generate_batch(*args, **kwargs)

    def _enable_peft_forward_hooks(self, *_: object, adapter_names: list[str] | None = None, **__: object) -> Any:
        if adapter_names is None:
            return nullcontext()
        return calls.route_adapter_names(self.model, adapter_names, self.adapter_source)


def _add_untrained_heads(model: nn.Module, config: LoraXSConfig) -> list[str] | None:
    """A head that the base checkpoint lacks is random at every load, so the adapter must train and save it."""
    named = config.modules_to_save or []
    new = [name for name in find_untrained_heads(model) if not any(f".{other}." in f".{name}." for other in named)]
    outermost = [name for name in new if not any(name.startswith(f"{other}.") for other in new)]
    return [*named, *outermost] if new else config.modules_to_save


def _prepare_base_model(model: nn.Module, layers: list[LoraXSLayer]) -> None:
    if not model_state.has_state(model):
        model.register_forward_pre_hook(readiness.prepare_forward)
        model_state.get_model_state(model)
    route_heads(model)
    saving.detect_resized_vocabulary(model, layers)
    owners = Counter(
        id(parameter) for module in model.modules() for parameter in get_direct_parameters(module).values()
    )
    for layer in layers:
        weight = get_direct_parameters(layer.base_layer).get("weight")
        layer.shares_weight = weight is not None and (owners[id(weight)] > 1 or hasattr(weight, "loraxs_is_shared"))
    # In evaluation, torch's own encoder hands its layers' weights to a fused kernel, which would skip the adapter.
    for name, module in model.named_modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            model_state.override_setting(model, name, "activation_relu_or_gelu", 0)
        elif isinstance(module, nn.TransformerEncoder):
            model_state.override_setting(model, name, "use_nested_tensor", False)


def _release_model(model: nn.Module, keep: tuple[tuple[str, str], ...] = ()) -> nn.Module:
    remove_forward_pre_hook(model, readiness.prepare_forward)
    model_state.remove_state(model, keep)
    restore_identity_parameters(model)
    return model
