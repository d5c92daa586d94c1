"""Reading and changing weights wherever they are: quantized, offloaded or sharded."""

import copy
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from peft.tuners.tuners_utils import _get_in_out_features
from peft.utils.integrations import gather_params_ctx
from peft.utils.quantization_utils import QuantizationBackend, TorchaoBackend, resolve_quantization_backend
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .patches import is_first_rank_loading

_DENSE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def get_quantization_backend(module: nn.Module, name: str, parameter_name: str, torchao_recipe: object) -> Any:
    """PEFT's backend for a quantized layer, None for a dense one, and an error for a format that we cannot read."""
    weight = getattr(module, parameter_name, None)
    if type(weight) is nn.Parameter and weight.dtype in _DENSE_DTYPES:
        return None
    backend = resolve_quantization_backend(module, get_apply_tensor_subclass=torchao_recipe or _skip_quantization)
    if backend is not None and (backend.supports_merge or isinstance(backend, TorchaoBackend)):
        return backend
    if backend is None and isinstance(weight, Tensor) and weight.dtype in _DENSE_DTYPES:
        return None
    form = backend.backend_name if backend else f"{type(module).__name__}, {getattr(weight, 'dtype', 'packed')}"
    raise ValueError(
        f"LoRA-XS needs the SVD of {name}, but cannot read its quantized weight ({form}). "
        "Load the model unquantized, or with bitsandbytes or torchao."
    )


def get_quantized_bits(backend: Any, weight: Tensor) -> int:
    """How coarsely a weight is rounded: 8 or 4, and 0 for a dense one."""
    if backend is None:
        return 0
    return 8 if "8bit" in backend.backend_name or type(weight).__name__.startswith(("Int8", "Float8")) else 4


def _skip_quantization() -> None:
    """The recipe of a model that was quantized by hand, which torchao does not record."""


def get_full_shape(parameter: Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def get_linear_shape(layer: nn.Module) -> tuple[int, int]:
    """(out, in), however the layer stores its weight."""
    in_features, out_features = _get_in_out_features(layer)
    return out_features, in_features


def is_readable(module: nn.Module, parameter_name: str) -> bool:
    parameter = getattr(module, parameter_name)
    if is_first_rank_loading() and os.environ.get("LOCAL_RANK", "0") != "0" and not is_sharded(parameter):
        return False  # it may hold zeros until FSDP sends the first rank's values
    return not parameter.is_meta or has_offloaded_params(module)


@contextmanager
def materialize_parameter(module: nn.Module, parameter_name: str, write: bool = False) -> Iterator[Tensor]:
    """The parameter, fetched if it is offloaded and gathered if ZeRO-3 has split it."""
    parameter = getattr(module, parameter_name)
    context: AbstractContextManager[None]
    if hasattr(parameter, "ds_id"):
        context = gather_params_ctx(parameter, modifier_rank=0 if write else None)
    else:
        context = align_module_device(module) if parameter.is_meta else nullcontext()
    with context:
        yield getattr(module, parameter_name)


def read_parameter(module: nn.Module, parameter_name: str = "weight", backend: Any = None) -> Tensor:
    """The entire dense weight. Where it is sharded, every rank must call this."""
    with materialize_parameter(module, parameter_name) as parameter:
        if getattr(getattr(parameter, "quant_state", None), "packing_format_for_cpu", False):
            return _read_repacked_4bit(parameter)
        if backend is not None:
            return backend.get_base_weight(module).detach()
        return to_full_tensor(parameter).clone() if hasattr(parameter, "ds_id") else to_full_tensor(parameter)


def _read_repacked_4bit(parameter: Any) -> Tensor:
    """On some CPUs bitsandbytes reorders a weight at its first evaluation, and then dequantizes it wrongly."""
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse, dequantize_4bit

    state = copy.copy(parameter.quant_state)
    state.original_nested = False
    state.absmax = state.absmax.T.flatten().float()
    return dequantize_4bit(*_convert_weight_packed_for_cpu_inverse(parameter.data, state))


def to_full_tensor(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def distribute_like(reference: Tensor, values: Tensor) -> Tensor:
    """This rank's part of values that every rank holds."""
    values = values.to(reference.device, reference.dtype)
    if isinstance(reference, DTensor):
        return distribute_tensor(values, reference.device_mesh, reference.placements, src_data_rank=None)
    return values


def get_device(module: nn.Module, parameter_name: str) -> torch.device:
    """Where the parameter is when its module runs."""
    device = getattr(module, parameter_name).device
    if device.type == "meta" and has_offloaded_params(module):
        return torch.device(module._hf_hook.execution_device)  # type: ignore[union-attr, arg-type]
    return device


def is_sharded(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) or hasattr(parameter, "ds_id")


def check_writable(module: nn.Module, parameter_name: str) -> None:
    if getattr(module, parameter_name).is_meta:
        raise ValueError("This adapter is offloaded or not yet loaded, so a change to it would be lost.")


def write_parameter(module: nn.Module, parameter_name: str, values: Tensor) -> None:
    check_writable(module, parameter_name)
    with torch.no_grad(), materialize_parameter(module, parameter_name, write=True) as parameter:
        parameter.copy_(distribute_like(parameter, values))


def is_requantized(backend: QuantizationBackend | None) -> bool:
    """Return True if a write to the weight quantizes it again. A weight with no torchao recipe becomes dense."""
    return backend is not None and getattr(backend, "get_apply_tensor_subclass", None) is not _skip_quantization


def write_quantized(layer: Any, values: Tensor) -> None:
    backend = layer.quantization_backend
    module = layer.get_base_layer()
    if not is_requantized(backend):
        module.weight = nn.Parameter(values, requires_grad=False)
        layer.quantization_backend = None
        return
    is_torchao = isinstance(backend, TorchaoBackend)
    backend.set_base_weight(layer, nn.Parameter(values, requires_grad=False) if is_torchao else values)
