"""The optimizer, its learning rates, and what else R needs to train well."""

from .dropout import disable_base_dropout
from .optimizer import create_optimizer

__all__ = ["create_optimizer", "disable_base_dropout"]
