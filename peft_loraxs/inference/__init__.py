"""Using adapters: `Predictor`, `evaluate_adapter` and `evaluate_bank`."""

from ..data.labels import Classification
from .evaluation import evaluate_adapter, evaluate_bank
from .predictor import Predictor

__all__ = ["Classification", "Predictor", "evaluate_adapter", "evaluate_bank"]
