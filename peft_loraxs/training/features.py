"""A classifier's features: the input of its last layer, for one user's rows or for many users' at once."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..checkpoint.vectors import AdapterVector
from ..data.rows import Example
from ..files import check_finite
from ..layers.heads import get_class_layer, get_class_layer_name
from ..mixed_batch.calls import route_adapter_names
from ..tasks.classification import ClassificationTask
from .head_fit import LinearHead

FEATURE_BATCH_SIZE = 32
_SHARED_BATCH_SIZE = 64


class ClassLayer:
    def __init__(self, task: ClassificationTask) -> None:
        if (found := get_class_layer(task.root, "default")) is None:
            raise ValueError("The adapter has no classifier in its modules_to_save.")
        self.task = task
        self.name, self.module = found

    def compute_features(self, examples: Iterable[Example]) -> Tensor:
        """Return the input of the layer for each example."""
        features = torch.stack(
            self.task.map_batches(lambda batch: self.task.compute_outputs(batch)[0], examples, FEATURE_BATCH_SIZE)
        )
        check_finite({"The model's output": features})
        return features

    def read_head(self) -> LinearHead:
        def copy_to_cpu(parameter: Tensor) -> Tensor:
            return parameter.detach().to("cpu", torch.float32, copy=True)

        bias = self.module.bias
        return LinearHead(copy_to_cpu(self.module.weight), None if bias is None else copy_to_cpu(bias))

    @torch.no_grad()
    def write_head(self, head: LinearHead) -> None:
        self.module.weight.copy_(head.weight)
        if head.bias is not None:
            self.module.bias.copy_(head.bias)


class SharedFeatures:
    """The features that one vector gives, by their tokens."""

    def __init__(self, task: ClassificationTask, vector: AdapterVector) -> None:
        self.task = task
        self.vector = vector
        self._class_layer = f"{get_class_layer_name(task.root)}."
        self._features: dict[tuple, Tensor] = {}

    def is_valid_for(self, vector: AdapterVector | None) -> bool:
        """The vectors may differ only in their last layer."""
        if vector is None or vector.head is None or self.vector.head is None:
            return False
        own = self.vector.head["tensors"]
        others = [(x, own[key]) for key, x in vector.head["tensors"].items() if not key.startswith(self._class_layer)]
        return all(torch.equal(first, second.to(first)) for first, second in [(vector, self.vector), *others])

    def add_examples(self, examples: Iterable[Example]) -> None:
        def compute_batch(batch: list[Example]) -> Tensor:
            with route_adapter_names(
                self.task.root, [self.vector] * len(batch), self.task.model.base_model.adapter_source
            ):
                return self.task.compute_outputs(batch)[0]

        distinct = {_get_tokens(example): example for example in examples}
        features = self.task.map_batches(compute_batch, distinct.values(), _SHARED_BATCH_SIZE)
        self._features.update(zip(distinct, features, strict=True))

    def has_all(self, examples: Iterable[Example]) -> bool:
        return all(_get_tokens(example) in self._features for example in examples)

    def get_features(self, examples: Iterable[Example]) -> Tensor:
        features = torch.stack([self._features[_get_tokens(example)] for example in examples])
        check_finite({"The model's output": features})
        return features


def _get_tokens(example: Example) -> tuple:
    return tuple(example["input_ids"]), tuple(example.get("token_type_ids", ()))
