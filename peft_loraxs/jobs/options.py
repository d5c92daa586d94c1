"""The few options that a job may set. None is a path, a URL or a Hub id."""

from dataclasses import dataclass
from typing import Literal

_MAXIMA = {
    "num_train_epochs": 50,
    "per_device_train_batch_size": 256,
    "learning_rate_multiplier": 10,
    "beta": 2,
    "max_length": 8192,
}


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Each is as in `train_bank`, and None is its default. `learning_rate_multiplier` multiplies the derived rate."""

    num_train_epochs: int | None = None
    per_device_train_batch_size: int | None = None
    learning_rate_multiplier: float | None = None
    beta: float | None = None
    max_length: int | None = None
    seed: int | None = None
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    reset_head: bool | None = None
    allow_regression: bool | None = None
    allow_embedding_change: bool | None = None
    allow_similar_names: bool | None = None

    def __post_init__(self) -> None:
        for name, maximum in _MAXIMA.items():
            if (value := getattr(self, name)) is not None and not 0 < value <= maximum:
                raise ValueError(f"`{name}` must be above 0 and at most {maximum}, not {value}.")
        if not 0 <= (self.seed or 0) < 1 << 32:
            raise ValueError(f"`seed` must be from 0 to 2³² − 1, not {self.seed}.")
