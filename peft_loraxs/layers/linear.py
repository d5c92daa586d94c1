"""LoRA-XS on `nn.Linear`, its quantized forms, and GPT-2's `Conv1D`."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.utils.quantization_utils import QuantizationBackend
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers.pytorch_utils import Conv1D

from ..compat.torch_internals import (
    get_children,
    get_direct_parameters,
    get_plain_linear_parameters,
    has_hooks,
    is_any_autocast_enabled,
)
from ..compat.weights import get_linear_shape
from .layer import LoraXSLayer, Slot
from .products import Term, apply_adapted_linear, compute_update, decode_token, prepare_decoding
from .route import current


class LoraXSLinear(LoraXSLayer):
    def __init__(
        self, base_layer: nn.Module, name: str, quantization_backend: QuantizationBackend | None = None
    ) -> None:
        super().__init__(base_layer, name, quantization_backend)
        self.is_transposed = isinstance(base_layer, Conv1D)
        self.out_features, self.in_features = get_linear_shape(base_layer)

    def get_slots(self, parameter_names: Sequence[str]) -> list[Slot]:
        return [Slot("weight", None, (self.out_features, self.in_features))]

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if not (args or kwargs or is_dynamo_compiling()) and type(x) is Tensor:
            result = self._run_fused_forward(x)
            if result is not None:
                return result
        if (route := current.route) is None:
            updates = [self.get_ready_adapter(name)(x) for name in self.get_applied_adapters()]
        else:
            dropped = torch.dropout(x, route.dropout, True) if route.dropout else x
            updates = [compute_update(dropped, term) for term in route.get_terms(self.name, x)]
        result = self.base_layer(x, *args, **kwargs)
        for update in updates:
            result = result + update.to(result.dtype)
        return result

    def _run_fused_forward(self, x: Tensor) -> Tensor | None:
        """The same result in fewer steps, or None if anything but one update to a plain layer is called for."""
        route = current.route
        prepared = current.prepared
        signature = None
        if prepared is not None and x.ndim == 3 and x.shape[1] == 1:  # one new token for each sample
            signature = route, self._active_adapter, self._disable_adapters, len(self.merged_adapters), x.shape
            if (cached := prepared.get(self)) is not None and cached.signature == signature:
                return decode_token(x, cached)
        modules = get_children(self)
        parameters = get_plain_linear_parameters(modules["base_layer"])
        if route is None:
            term = self._get_single_term(get_children(modules["loraxs_R"]))
        else:
            terms = route.get_terms(self.name, x)
            term = terms[0] if len(terms) == 1 and not route.dropout else None
        if parameters is None or term is None:
            return None
        weight, bias = parameters
        if self.is_transposed:
            weight = weight.T
        if prepared is None or signature is None or torch.is_grad_enabled() or is_any_autocast_enabled():
            return apply_adapted_linear(x, weight, bias, *term)
        cached = prepared[self] = prepare_decoding(signature, x, weight, bias, term)
        return decode_token(x, cached)

    def _get_single_term(self, adapters: dict[str, Any]) -> Term | None:
        """The one active adapter, if calling it would do nothing but its products."""
        name = self._active_adapter
        if type(name) is not str:
            name = name[0] if len(name) == 1 else None
        adapter = adapters.get(name)
        if adapter is None or self._disable_adapters or self.merged_adapters or has_hooks(adapter):
            return None
        matrix = get_direct_parameters(adapter).get("weight")
        bases = adapter.state.bases
        if matrix is None or not bases or (adapter.training and adapter.dropout and adapter.dropout.p):
            return None
        return Term(bases[0], matrix, adapter.scaling)

    def supports_lora_conversion(self, adapter_name: str = "default") -> bool:
        config = self.adapters[adapter_name].config if adapter_name in self.adapters else None
        return config is None or not (config.identity_layers or (config.pooling and config.labels))

    def _get_additive_delta(self, adapter_name: str = "default") -> Tensor:
        return self.get_delta_weight(adapter_name)
