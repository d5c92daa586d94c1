"""The optimizer, its learning rates, and what else R needs to train well."""

from .optimizer import create_optimizer, disable_base_dropout

__all__ = ["create_optimizer", "disable_base_dropout"]
