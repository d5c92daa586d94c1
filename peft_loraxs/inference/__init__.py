"""Using adapters: `Predictor`, `evaluate_adapter`, and the tasks that training shares with them."""

from ..data.labels import Classification
from .evaluation import evaluate_adapter
from .predictor import Predictor

__all__ = ["Classification", "Predictor", "evaluate_adapter"]
