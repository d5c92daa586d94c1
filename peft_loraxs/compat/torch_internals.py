"""Every use of a private name or a global hook of torch."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers.pytorch_utils import Conv1D

__all__ = ["BatchNorm"]

EXTRA_STATE_KEY = "_extra_state"  # where a state dict holds what a module's `get_extra_state` returns
_PLAIN_FORWARDS = (nn.Linear.forward, Conv1D.forward)
_GLOBAL_HOOKS = (
    torch_module._global_forward_hooks,
    torch_module._global_forward_pre_hooks,
    torch_module._global_backward_hooks,
    torch_module._global_backward_pre_hooks,
)

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast
disable_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
Callback = Callable[[nn.Module, Optimizer], None]
_callbacks = weakref.WeakKeyDictionary[nn.Module, Callback]()
_stepped_optimizers = weakref.WeakSet[Optimizer]()


def get_children(module: nn.Module) -> dict[str, Any]:
    """Several times faster than attribute access, which matters once for every layer and token."""
    return module._modules


def get_direct_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def copy_with_parameters(module: nn.Module, replacements: dict[str, Tensor]) -> nn.Module:
    """A shallow copy with other parameters, by dotted name. Unlike `functional_call`, this is safe among threads."""
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module))
    vars(duplicate).pop("forward", None)  # accelerate's hook is bound to the original
    for store in ("_parameters", "_buffers"):
        vars(duplicate)[store] = {key: replacements.get(key, value) for key, value in vars(module)[store].items()}
    vars(duplicate).update({key: value for key, value in replacements.items() if key in vars(module)})
    duplicate._modules = {
        name: None if child is None else copy_with_parameters(child, _strip_prefix(name, replacements))
        for name, child in module._modules.items()
    }
    return duplicate


def _strip_prefix(name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}


def has_hooks(module: nn.Module) -> bool:
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state  # accelerate's hooks replace it
    )


def remove_forward_pre_hook(module: nn.Module, hook: object) -> None:
    """By the function, since the handle that torch returns does not follow a copy of the module."""
    for key in [key for key, other in module._forward_pre_hooks.items() if other is hook]:
        del module._forward_pre_hooks[key]


def has_forward_hook(module: nn.Module, kind: type) -> bool:
    return any(isinstance(hook, kind) for hook in module._forward_hooks.values())


def get_plain_linear_parameters(layer: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias, if calling the layer would do nothing but a frozen, dense product."""
    parameters = layer._parameters
    weight = parameters.get("weight")
    bias = parameters.get("bias")
    if type(weight) is not nn.Parameter or "bias" not in parameters or type(layer).forward not in _PLAIN_FORWARDS:
        return None
    if has_hooks(layer) or any(_GLOBAL_HOOKS):
        return None
    if torch.is_grad_enabled():
        is_transformed = torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling()
        if (
            weight.requires_grad
            or (bias is not None and bias.requires_grad)
            or is_transformed
            or torch.jit.is_tracing()
        ):
            return None
    return weight, bias


def get_active_ddp_group() -> Any:
    """The process group of the `DistributedDataParallel` whose forward pass is running, or None."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    return None if wrapper is None else wrapper.process_group


def get_default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def scale_each(targets: Sequence[Tensor], factors: Sequence[Any]) -> None:
    torch._foreach_mul_(list(targets), list(factors))


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def add_each(targets: Sequence[Tensor], changes: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(changes))


class Float32Parameter(nn.Parameter):
    """Stays in float32 when `.data` is assigned a 16-bit cast of it.

    TRL does that to the adapter of every quantized model, and bf16 then rounds small steps of R away.
    """

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.dtype.itemsize < self.dtype.itemsize and (value.shape, value.device) == (self.shape, self.device):
            value = self.data if torch.equal(self.data.to(value.dtype), value) else value.float()
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


def set_float32_lock(parameter: Tensor, keep: bool = True) -> None:
    if type(parameter) in (nn.Parameter, Float32Parameter):
        parameter.__class__ = Float32Parameter if keep and parameter.dtype == torch.float32 else nn.Parameter


@contextmanager
def _allow_casts(module: nn.Module) -> Iterator[None]:
    retained = [parameter for parameter in module.parameters() if isinstance(parameter, Float32Parameter)]
    for parameter in retained:
        set_float32_lock(parameter, False)
    yield
    for parameter in retained:
        set_float32_lock(parameter)


class MovableModule(nn.Module):
    """A module that hears of `.to()`, and whose extra state can be read by its key, as Accelerate's FSDP2 code does."""

    def on_device_change(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        with _allow_casts(self):  # an explicit cast of the model is the user's own decision
            super()._apply(fn, recurse)
        self.on_device_change()
        return self

    @property
    def _extra_state(self) -> Any:
        return self.get_extra_state()


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return True if the device has bf16 instructions. Emulated bf16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_native = torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return device.type == "cpu" and is_native


def register_first_step_callback(model: nn.Module, callback: Callback) -> None:
    """Call `callback` after the first step of any optimizer, for as long as `model` exists."""
    _install_hook()
    _callbacks[model] = callback


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_run_callbacks)


def _run_callbacks(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or optimizer in _stepped_optimizers:
        return
    _stepped_optimizers.add(optimizer)
    for model, callback in list(_callbacks.items()):
        callback(model, optimizer)
