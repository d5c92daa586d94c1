"""Training: `train_adapter` for one adapter, and `train_bank` for one adapter for each user."""

from .bank_setup import create_bank
from .bank_trainer import BankTrainer
from .class_editing import merge_classes, remove_class, rename_class
from .multi_user import BankResult, BankTrainingError, UserOutcome, train_bank
from .options import TrainOptions
from .single import TrainingResult, train_adapter
from .trainer import AdapterTrainer, DivergenceError

__all__ = [
    "AdapterTrainer",
    "BankResult",
    "BankTrainer",
    "BankTrainingError",
    "DivergenceError",
    "TrainOptions",
    "TrainingResult",
    "UserOutcome",
    "create_bank",
    "merge_classes",
    "remove_class",
    "rename_class",
    "train_adapter",
    "train_bank",
]
