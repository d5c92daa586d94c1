"""LoRA-XS on the fused experts of a mixture of experts: one R for each expert of each targeted weight."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import align_module_device
from peft.utils.quantization_utils import QuantizationBackend
from torch import nn

from ..compat.torch_internals import copy_with_parameters, get_direct_parameters
from ..compat.weights import get_full_shape
from .layer import LoraXSLayer, Slot
from .route import current


def get_fused_weight_names(name: str, module: nn.Module) -> list[str]:
    """The (experts, ·, ·) parameters of a module that holds fused experts."""
    if "expert" not in (name.rpartition(".")[2] + type(module).__name__).lower():
        return []
    return [key for key, parameter in module.named_parameters(recurse=False) if len(get_full_shape(parameter)) == 3]


class LoraXSExperts(LoraXSLayer):
    """Experts have many kernels and no linear layer to wrap, so this layer hands them `W + ΔW`."""

    def __init__(
        self, base_layer: nn.Module, name: str, quantization_backend: QuantizationBackend | None = None
    ) -> None:
        super().__init__(base_layer, name, quantization_backend)
        self.is_transposed = getattr(base_layer, "is_transposed", False)

    def get_slots(self, parameter_names: Sequence[str]) -> list[Slot]:
        slots = []
        for name in parameter_names:
            count, rows, columns = get_full_shape(getattr(self.base_layer, name))
            slots += [Slot(name, i, (columns, rows) if self.is_transposed else (rows, columns)) for i in range(count)]
        return slots

    def forward(self, *args: object, **kwargs: object) -> Any:
        if (route := current.route) is not None and route.error_message:
            raise ValueError(route.error_message)
        names = self.get_applied_adapters() if route is None else self.adapters.keys() & {route.experts_adapter}
        adapters = [self.get_ready_adapter(name) for name in names]
        if not adapters:
            return self.base_layer(*args, **kwargs)
        with align_module_device(self.base_layer):
            # A replica of nn.DataParallel holds its weights as plain attributes.
            keys = {
                *get_direct_parameters(self.base_layer),
                *(key for each in adapters for key in each.parameter_names),
            }
            adapted = {key: getattr(self.base_layer, key) for key in keys}
        for adapter in adapters:
            count = adapter.matrix_count // len(adapter.parameter_names)
            for index, (name, matrices) in enumerate(zip(adapter.parameter_names, adapter().split(count), strict=True)):
                weight = adapted[name]
                bases = adapter.bases[index * count : (index + 1) * count]
                factors = (basis.cast_factors(weight.device, weight.dtype) for basis in bases)
                right, left = (torch.stack(parts) for parts in zip(*factors, strict=True))
                down = matrices.to(weight) @ right
                adapted[name] = weight.baddbmm(down.mT, left) if self.is_transposed else weight.baddbmm(left.mT, down)
        return copy_with_parameters(self.base_layer, adapted)(*args, **kwargs)
