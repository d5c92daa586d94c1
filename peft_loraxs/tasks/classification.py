"""Sequence classification and regression."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from ..basis import get_working_dtype
from ..checkpoint.model_state import get_original_setting
from ..checkpoint.vectors import AdapterVector, ClassStatistics
from ..config import LoraXSConfig
from ..data.labels import MAX_CLASSES, MULTIPLE, SCORES, SINGLE, Classification, Labels
from ..data.rows import Example, Row
from ..interop.hub import write_labels
from ..interop.sentence_encoders import EncoderSettings
from ..layers.heads import (
    find_untrained_heads,
    find_untrained_hidden_layers,
    get_class_layer_name,
    register_feature_hooks,
)
from ..layers.route import current
from ..mixed_batch.planning import BASE
from .base import Metrics, PredictionOptions, Task, shorten_text
from .batching import Batch

logger = logging.getLogger(__name__)


class ClassificationTask(Task[Classification]):
    peft_task_type = "SEQ_CLS"
    auto_class = AutoModelForSequenceClassification
    purpose = "classification"
    columns = [{"text", "label"}, {"text", "text_pair", "label"}]
    routes: ClassVar[tuple[str, ...]] = ("/v1/classify", "/classify")
    option_names = ("problem_type", "minus_one", "reset_head", "pooling")

    @classmethod
    def accepts_model(cls, root: PreTrainedModel) -> bool:
        return type(root).__name__.endswith("ForSequenceClassification")

    @classmethod
    def configure_adapter(cls, base: PreTrainedModel, config: LoraXSConfig, pooling: str) -> None:
        has_new_head = get_class_layer_name(base) in find_untrained_heads(base)
        if has_new_head:
            config.identity_layers = find_untrained_hidden_layers(base) or None
        can_pool = has_new_head and not base.config.is_encoder_decoder
        if pooling == "mean" and not can_pool:
            raise ValueError("`pooling='mean'` needs an encoder or a decoder that has no trained classification head.")
        if pooling != "model" and can_pool:
            config.pooling = "mean" if pooling == "mean" else EncoderSettings.from_pretrained(base.name_or_path).pooling

    @property
    def labels(self) -> Labels:
        """The classes of the model's active adapter."""
        return Labels.from_config(self.root.config, self.options.minus_one)

    @property
    def has_bounded_loss(self) -> bool:
        return self.labels.problem_type != SCORES

    def get_base_labels(self) -> Labels | None:
        """Return the classes of the base checkpoint, or None if it is not a classifier."""
        if not any("Classification" in name for name in self.root.config.architectures or []):
            return None
        names = get_original_setting(self.root, "config", "id2label")
        problem_type = get_original_setting(self.root, "config", "problem_type")
        return Labels.from_names([str(names[index]) for index in sorted(names)], problem_type)

    def has_comparable_base(self) -> bool:
        """A head that the base model lacks is random."""
        base = self.get_base_labels()
        indices = list(map(base.find_index, self.labels.names)) if base else []
        if base and len(base.names) == len(indices) and (len(indices) == 1 or indices == list(range(len(indices)))):
            return True
        logger.warning("The base model has no head for these classes, so there is nothing to compare with.")
        return False

    def adapt_to_held_out_rows(self, rows: Iterable[Row]) -> Self:
        if self.labels.classes is None and self.options.minus_one is None:
            return self.with_options(minus_one=Labels.from_rows(rows, SCORES).minus_one)
        return self

    def save_files(self, directory: Path) -> None:
        super().save_files(directory)
        write_labels(directory, self.labels.classes)

    def encode_rows(self, rows: list[Row]) -> list[list[Example] | None]:
        labels = self.labels
        # `scores` are a teacher's.
        targets = [row.values.get("scores") or labels.encode_label(row, self.allows_unknown_classes) for row in rows]
        pairs = zip(self.encode_inputs(rows, PredictionOptions()), targets, strict=True)
        return [None if target is None else [example | {"labels": target}] for example, target in pairs]

    def encode_inputs(self, rows: Sequence[Row], options: PredictionOptions) -> list[Example]:
        roles = [role for role in ("text", "text_pair") if role in rows[0].values]
        return self.tokenize_texts([[row.values[role].strip() for row in rows] for role in roles], rows)

    def predict_batch(self, examples: list[Example], options: PredictionOptions) -> list[Classification]:
        labels, statistics = zip(*(self._describe_adapter(example.get("adapter")) for example in examples), strict=True)
        if any(statistics):
            features, logits = self.compute_outputs(examples)
        else:  # such as a LoRA, whose class layer may not be a plain one
            features = logits = self.model(**self.build_batch(examples)).logits.float().cpu()
        flags = map(_is_out_of_scope, features, statistics)
        return [
            replace(x, is_out_of_scope=flag)
            for x, flag in zip(map(Classification.from_logits, logits, labels), flags, strict=True)
        ]

    def compute_outputs(self, examples: list[Example]) -> tuple[Tensor, Tensor]:
        """Return the features and the logits, on the CPU."""
        width = self._feature_width
        batch = self.build_batch(examples) | {"labels": None}
        current.returns_features = True
        try:
            outputs = self.model(**batch).logits.float().cpu()
        finally:
            current.returns_features = False
        return outputs[:, :width], outputs[:, width:]

    @cached_property
    def _feature_width(self) -> int:
        return register_feature_hooks(self.root)

    def format_prediction(self, prediction: Classification) -> dict[str, object]:
        return prediction.to_dict()

    def _describe_adapter(self, adapter: str | AdapterVector | None) -> tuple[Labels, ClassStatistics | None]:
        if isinstance(adapter, AdapterVector) and adapter.head and adapter.head["labels"]:
            return Labels.from_names(adapter.head["labels"], adapter.head["problem_type"]), adapter.head.get(
                "statistics"
            )
        if not (isinstance(adapter, str) and adapter == BASE):
            return self.labels, self.statistics
        if (labels := self.get_base_labels()) is None:
            raise ValueError("The base model has no trained head, so it cannot classify without an adapter.")
        return labels, None

    def format_example(self, example: Example) -> str:
        target = example["labels"]
        classes = self.labels.classes
        label = classes[target] if classes and isinstance(target, int) else target
        return f"{shorten_text(self.tokenizer.decode(example['input_ids']))} ⟦{shorten_text(label)}⟧"

    def compute_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = self.run_without_padding(lambda part: model(**part).logits, batch)
        return logits.to(get_working_dtype(logits.dtype))

    def compute_example_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = self.compute_logits(model, batch)
        return compute_row_losses(logits, batch["labels"], self.labels.problem_type, self.label_smoothing)

    def score_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the logits, followed by the targets in the same width."""
        logits = self.compute_logits(model, batch)
        targets = batch["labels"]
        return torch.cat([logits, expand_targets(targets, logits.shape[1]).to(logits)], dim=1)

    def compute_metrics(self, scores: Tensor) -> Metrics:
        logits, targets = scores.double().chunk(2, dim=1)
        problem_type = self.labels.problem_type
        losses = compute_row_losses(logits, targets, problem_type)
        if problem_type == SCORES:
            return {"loss": float(losses.mean()), "pearson": _compute_correlation(logits, targets)}
        if problem_type == MULTIPLE:
            predicted = logits > 0
            expected = targets > 0.5
            f1 = 2 * (predicted & expected).sum() / (predicted.sum() + expected.sum()).clamp_min(1)
            return {
                "loss": float(losses.mean()),
                "accuracy": float((predicted == expected).all(1).double().mean()),
                "f1": float(f1),
            }
        is_known = targets.any(1)
        predicted = logits.argmax(1)
        expected = targets.argmax(1)
        metrics = {
            "loss": float(losses.where(is_known, math.log(MAX_CLASSES)).mean()),
            "accuracy": float(((predicted == expected) & is_known).double().mean()),
        }
        return metrics | (
            {"matthews_correlation": _compute_correlation(predicted, expected)} if logits.shape[1] == 2 else {}
        )


def _is_out_of_scope(features: Tensor, statistics: ClassStatistics | None) -> bool | None:
    if statistics is None or "thresholds" not in statistics:
        return None
    distances = (features - statistics["means"]).square().sum(1)
    return not ((distances <= statistics["thresholds"]) & (statistics["counts"] > 0)).any()


def expand_targets(targets: Tensor, width: int) -> Tensor:
    """Return float targets (rows, width). A class index becomes a one-hot row, and an unknown class zeros."""
    if targets.is_floating_point():
        return targets.reshape(len(targets), width)
    return (targets[:, None] == torch.arange(width, device=targets.device)).float()


def compute_row_losses(logits: Tensor, targets: Tensor, problem_type: str, label_smoothing: float = 0.0) -> Tensor:
    targets = expand_targets(targets, logits.shape[1]).to(logits)
    if problem_type == SINGLE:
        return functional.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
    loss = functional.binary_cross_entropy_with_logits if problem_type == MULTIPLE else functional.mse_loss
    return loss(logits, targets, reduction="none").mean(1)


def _compute_correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's, which for two classes is Matthews'."""
    pairs = torch.stack([first.flatten(), second.flatten()]).double()
    return float(pairs.corrcoef()[0, 1].nan_to_num()) if len(first) > 1 else 0.0
