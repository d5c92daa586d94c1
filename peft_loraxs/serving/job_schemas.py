"""The bodies of the routes that change a bank."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ..jobs import JobOptions
from .schemas import Request

_OPTION_NAMES = {"n_epochs": "num_train_epochs", "batch_size": "per_device_train_batch_size"}
Auto = Literal["auto"]


class Hyperparameters(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    n_epochs: int | Auto = "auto"
    batch_size: int | Auto = "auto"
    learning_rate_multiplier: float | Auto = "auto"
    beta: float | Auto = "auto"


class Method(BaseModel):
    """The columns decide how the rows are trained, so only the hyperparameters have an effect."""

    model_config = ConfigDict(extra="forbid")
    type: Literal["supervised", "dpo"] = "supervised"
    supervised: dict[Literal["hyperparameters"], Hyperparameters] = {}
    dpo: dict[Literal["hyperparameters"], Hyperparameters] = {}


class JobRequest(Request):
    training_file: str | None = None
    training_rows: list[dict[str, Any]] | None = None
    validation_file: str | None = None
    suffix: str | None = None
    metadata: (
        Annotated[
            dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
        ]
        | None
    ) = None
    hyperparameters: Hyperparameters = Hyperparameters()
    method: Method = Method()
    seed: int | None = None
    max_length: int | None = None
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    reset_head: bool | None = None
    allow_regression: bool | None = None
    allow_embedding_change: bool | None = None
    allow_similar_names: bool | None = None

    def to_options(self) -> JobOptions:
        values = self.model_dump(include=set(JobOptions.__dataclass_fields__))
        for group in (self.hyperparameters, *self.method.supervised.values(), *self.method.dpo.values()):
            values |= {_OPTION_NAMES.get(name, name): value for name, value in group if value != "auto"}
        return JobOptions(**values)


class EntryRequest(Request):
    """Each route of the operator takes some of these."""

    revision: int | None = None
    can_train: bool = False
    key_id: str | None = None
    class_name: str | None = None
    new_name: str | None = None
    target: str | None = None
    sources: list[str] | None = None
