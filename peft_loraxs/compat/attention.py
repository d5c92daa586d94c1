"""An attention implementation for transformers that lets the caller decide which tokens attend to which."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, cast

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

_IMPLEMENTATION = "loraxs_layout"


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
    previous, model.config._attn_implementation = model.config._attn_implementation, _IMPLEMENTATION
    try:
        yield
    finally:
        model.config._attn_implementation = previous
