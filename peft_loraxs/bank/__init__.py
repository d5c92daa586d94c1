"""Many adapters on one base model: storage, revisions, keys, and attaching them to a model."""

from .bank import AdapterBank
from .storage import BankError, BankLocation, is_bank_location

__all__ = ["AdapterBank", "BankError", "BankLocation", "is_bank_location"]
