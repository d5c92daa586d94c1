"""The adapted layers: what one holds, what it computes, and how it gets its bases."""

from .adapter import LayerAdapter
from .experts import LoraXSExperts
from .layer import LoraXSLayer, get_adapted_layers, get_ordered_layers, get_sort_key
from .linear import LoraXSLinear

__all__ = [
    "LayerAdapter",
    "LoraXSExperts",
    "LoraXSLayer",
    "LoraXSLinear",
    "get_adapted_layers",
    "get_sort_key",
    "get_ordered_layers",
]
