"""Using adapters: `Predictor` and `evaluate_adapter`."""

from ..data.labels import Classification
from .evaluation import evaluate_adapter
from .predictor import Predictor

__all__ = ["Classification", "Predictor", "evaluate_adapter"]
