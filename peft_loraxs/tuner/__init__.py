"""The tuner: the class that PEFT drives, the choice of layers, and sums of adapters."""

from .model import LoraXSModel

__all__ = ["LoraXSModel"]
