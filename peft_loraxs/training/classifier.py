"""Trains a classifier: its last layer on frozen features first, and then R where that helps."""

import logging
import math
import random
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from ..checkpoint.vectors import AdapterVector, ClassStatistics, get_adapter_vector, replace_head, set_adapter_vector
from ..data.labels import SCORES, SINGLE
from ..data.rows import Example, ExampleStore, Row
from ..inference.predictor import build_text_rows
from ..tasks.base import PredictionOptions, Task
from ..tasks.classification import ClassificationTask, expand_targets
from . import calibration, head_fit
from .features import FEATURE_BATCH_SIZE, ClassLayer, SharedFeatures
from .head_fit import LinearHead, select_classes
from .update import Objective, Start, UpdateSettings

logger = logging.getLogger(__name__)

_MIN_STEPS = 400
_MAX_EPOCHS = 20
_MAX_FITTED_ROWS = 20_000  # for a head that may be final
_MAX_WARM_START_ROWS = 1_000  # for one that Trainer will train further
_MIN_VALIDATION_ERRORS = 8  # with fewer, no gain from R could be told from chance
_MAX_ROWS_FOR_NAMES = 10  # for each class. Beyond it, class names as extra rows add nothing.
_SIGNIFICANT_Z = 2.3  # one-sided, at 1%


class ClassifierObjective(Objective):
    task: ClassificationTask
    statistics: ClassStatistics | None = None  # of the rows that the head has seen
    prior_counts: Tensor | None = None  # an estimate of those rows for each class, or None if the head is untrained
    start_head: LinearHead  # without its calibration
    scale = 1.0  # the factor by which calibration multiplies the last layer
    features: Tensor  # of a shuffled sample of the rows, whose first ones are for validation
    targets: Tensor
    _frozen_vector: AdapterVector  # the adapter before R was trained on trial
    _name_features: Tensor | None = None  # of the class names, with the current R

    def __init__(self, task: ClassificationTask, start: Start, settings: UpdateSettings) -> None:
        super().__init__(task, start, settings)
        self.class_layer = ClassLayer(task)
        if task.labels.classes is None:
            self.task = task.with_options(minus_one=task.options.minus_one or "label")

    @property
    def always_trains_r(self) -> bool:
        return self.options.has_fixed_length or self.settings.args.world_size > 1

    @classmethod
    def share_work(cls, task: Task, new_start: Start, users: Iterable[tuple[Start, list[Row]]]) -> SharedFeatures:
        """While R is zero, or is the pooled one, users have the same features. Those of a text depend on no other."""
        shared = SharedFeatures(cast(ClassificationTask, task), cast(AdapterVector, new_start.vector))
        examples = []
        for start, rows in users:
            with suppress(ValueError):  # the user's own update reports it
                if rows and shared.is_valid_for(start.vector):
                    examples += task.encode_inputs(rows, PredictionOptions())
                    names = {str(row.values["label"]) for row in rows} if len(rows) > 1 else set()
                    examples += _encode_class_names(task, names if 1 < len(names) < len(rows) else ())
        with suppress(RuntimeError):  # such as a lack of memory: each user then computes their own
            shared.add_examples(example for example in examples if example["input_ids"])
        return shared

    def _compute_frozen_features(self, examples: list[Example]) -> Tensor:
        """Call this only while the model has the start's R."""
        shared = self.settings.shared_work
        if isinstance(shared, SharedFeatures) and shared.is_valid_for(self.start.vector) and shared.has_all(examples):
            return shared.get_features(examples)
        return self.class_layer.compute_features(examples)

    def encode_training_rows(self, rows: Iterable[Row]) -> ExampleStore:
        vector = self.start.vector if self.start.vector is not None else self.get_vector()
        has_pretrained_head = self.task.get_base_labels() is not None
        selection = select_classes(
            vector, self.class_layer.name, rows, self.start.origin, has_pretrained_head, self.options
        )
        set_adapter_vector(self.task.model, replace_head(vector, selection.head))
        self.statistics = selection.head.get("statistics")
        self.scale = float(self.statistics.get("scale", 1)) if self.statistics else 1.0
        self.prior_counts = selection.prior_counts
        self.task = self.task.with_options(minus_one=self.options.minus_one or selection.minus_one)
        logger.log(self.log_level, f"labels: {str(self.task.labels.classes or 'scores')[:500]}")
        return super().encode_training_rows(rows)

    def get_vector(self) -> AdapterVector:
        vector = super().get_vector()
        return replace_head(vector, vector.head and {**vector.head, "statistics": self.statistics})

    def list_added_classes(self) -> list[str]:
        labels = self.task.labels
        earlier = set(self.start.vector.labels or ()) if self.start.vector is not None else set()
        return [] if labels.is_relevance else [name for name in labels.classes or () if name not in earlier]

    def count_epochs(self, steps_per_epoch: int) -> int:
        """R needs a few hundred steps, however few rows there are."""
        return min(_MAX_EPOCHS, max(3, math.ceil(_MIN_STEPS / steps_per_epoch)))

    def train_examples(self) -> None:
        if self.options.is_sharded or self.options.head_learning_rate == 0:
            self.statistics = None
            self.run_trainer(self.examples)
            return
        labels = self.task.labels
        order = random.Random(self.settings.seed).sample(range(len(self.examples)), len(self.examples))
        limit = _MAX_WARM_START_ROWS + 10 * len(labels.names) if self.always_trains_r else _MAX_FITTED_ROWS
        sample = [self.examples[index] for index in order[:limit]]
        self.targets = expand_targets(torch.tensor([example["labels"] for example in sample]), len(labels.names))
        self.features = self._compute_frozen_features(sample)
        self.head_input_size = float(self.features.abs().sum(1).mean())
        self.start_head = self.class_layer.read_head().scale_logits(1 / self.scale)
        if self.statistics is None and self.prior_counts is not None:
            self.statistics = head_fit.estimate_statistics(
                self.start_head, self.prior_counts, self.features, labels.problem_type
            )
        is_r_trained = self._train_head_and_r(order)
        features = self.features
        if is_r_trained:
            features = self.class_layer.compute_features(sample)
            self._name_features = None
            self.settings = replace(self.settings, shared_work=None)
        statistics = self._compute_statistics(features)
        statistics["scale"] = torch.tensor([self.scale])
        if (thresholds := self._compute_thresholds(statistics, features, is_r_trained)) is not None:
            statistics["thresholds"] = thresholds
        self.statistics = statistics

    @property
    def has_representative_rows(self) -> bool:
        """False for an update of a few rows. Those are mostly corrections, so they cannot calibrate."""
        if self.start.origin != "update" or self.statistics is None:
            return True
        return bool(self.targets.any(0).all()) and len(self.examples) >= int(self.statistics["counts"].sum())

    def _train_head_and_r(self, order: list[int]) -> bool:
        """Return True if R has changed."""
        counts = head_fit.compute_statistics(self.features, self.targets)["counts"]
        if self.start.origin == "update" and self.statistics is not None and not counts.all():  # R would unlearn those
            logger.log(
                self.log_level, "The rows lack some of the adapter's classes, so only its last layer is updated."
            )
            self.class_layer.write_head(self._fit_head(0).scale_logits(self.scale))
            return False
        split = _count_validation_rows(len(self.features))
        penalty_factor = self._choose_penalty_factor(split)
        if self.always_trains_r:
            if self.start.origin != "new" or self.statistics is None:  # a pretrained head is a good start as it is
                self.class_layer.write_head(self._fit_head(0, penalty_factor))
                self.scale = 1.0
            self.run_trainer(self.examples)
            return True
        logits, gains = self._train_without_validation_rows(order, split, penalty_factor) or (None, None)
        if logits is not None and gains is not None and gains.mean() > gains.std() / split**0.5:
            self._write_calibrated_head(self.class_layer.read_head(), logits, self.targets[:split])
            return True
        logger.log(
            self.log_level,
            "Only the last layer is fitted: R shows no gain on these rows. `num_train_epochs=` trains it anyway.",
        )
        if gains is not None:
            set_adapter_vector(self.task.model, self._frozen_vector)
        head = self._fit_head(0, penalty_factor)
        if self.targets.shape[1] > 1 and self.has_representative_rows:
            fit = partial(self._fit_head, 0, penalty_factor)
            self._write_calibrated_head(head, *calibration.cross_validate(fit, self.features, self.targets))
        else:
            self.class_layer.write_head(head.scale_logits(self.scale))
        return False

    def _write_calibrated_head(self, head: LinearHead, held_out_logits: Tensor, targets: Tensor) -> None:
        """Calibration is part of the last layer, so that every loader and export gives the same probabilities."""
        if self.task.labels.problem_type == SINGLE:
            self.scale = calibration.choose_scale(held_out_logits, targets)
            head = head.scale_logits(self.scale)
        elif targets.shape[1] > 1:
            offsets = calibration.choose_offsets(held_out_logits, targets, self.targets.mean(0))
            head = head.shift_logits(offsets, self.features.mean(0))
        self.class_layer.write_head(head)

    def _train_without_validation_rows(
        self, order: list[int], split: int, penalty_factor: float
    ) -> tuple[Tensor, Tensor] | None:
        """Return each validation row's logits and gain over the frozen features, or None if no gain could be shown."""
        if split < _MIN_VALIDATION_ERRORS:
            return None
        head = self._fit_head(split, penalty_factor)
        errors = self._compute_errors(head.compute_logits(self.features[:split]))
        if errors.count_nonzero() < _MIN_VALIDATION_ERRORS:
            return None
        self._frozen_vector = get_adapter_vector(self.task.model)
        self.class_layer.write_head(head)
        self.run_trainer(Subset(self.examples, order[split:]))
        scores = self.task.score_examples((self.examples[index] for index in order[:split]), FEATURE_BATCH_SIZE)
        logits = scores.float().chunk(2, dim=1)[0]
        return logits, errors - self._compute_errors(logits)

    def _compute_errors(self, logits: Tensor) -> Tensor:
        targets = self.targets[: len(logits)]
        if self.task.labels.problem_type == SCORES:
            return (logits - targets).square().mean(1)
        if self.task.labels.problem_type == SINGLE:
            return (logits.argmax(1) != targets.argmax(1)).float()
        return ((logits > 0) != (targets > 0.5)).float().mean(1)

    def _choose_penalty_factor(self, split: int) -> float:
        """An overfitted head has large weights in directions of noise, and R would be trained toward those."""
        if self.statistics is not None or split < _MIN_VALIDATION_ERRORS:
            return 1
        fit = partial(self._fit_head, split)
        return head_fit.choose_penalty_factor(
            fit, self.features[:split], self.targets[:split], self.task.labels.problem_type
        )

    def _fit_head(self, first_row: int, penalty_factor: float = 1, weights: Tensor | None = None) -> LinearHead:
        features = self.features[first_row:]
        targets = self.targets[first_row:]
        weights = torch.ones(len(features)) if weights is None else weights
        problem_type = self.task.labels.problem_type
        if self.statistics is not None:
            return head_fit.update_head(self.start_head, self.statistics, features, targets, weights, problem_type)
        features, targets = self._append_class_names(features, targets)
        weights = nn.functional.pad(weights, (0, len(features) - weights.shape[-1]), value=1)
        has_bias = self.start_head.bias is not None
        return head_fit.fit_head(features, targets, weights, problem_type, has_bias, penalty_factor)

    def _compute_thresholds(self, statistics: ClassStatistics, features: Tensor, is_r_trained: bool) -> Tensor | None:
        """Return those of `is_out_of_scope`. A small update keeps the earlier ones, if there are any."""
        if self.statistics is not None and not (is_r_trained or self.has_representative_rows):
            earlier = self.statistics.get("thresholds")
            return None if earlier is None else earlier.where(earlier > 0, earlier.max())
        if self.statistics is None:  # the class names are part of the means, so they count as rows
            statistics = head_fit.compute_statistics(*self._append_class_names(features, self.targets))
        if is_r_trained and not self.always_trains_r:  # R has drawn its training rows toward their means
            thresholds = calibration.compute_thresholds(features[: _count_validation_rows(len(features))], statistics)
        else:
            thresholds = calibration.compute_thresholds(features, statistics, self.targets)
        if is_r_trained and self.always_trains_r:  # with no validation rows, the frozen features bound them
            frozen = head_fit.compute_statistics(self.features, self.targets)
            thresholds = thresholds.maximum(calibration.compute_thresholds(self.features, frozen, self.targets))
        return thresholds if len(thresholds) > 1 and thresholds.isfinite().all() else None

    def _compute_statistics(self, features: Tensor) -> ClassStatistics:
        """`features` are those of the sample after training."""
        statistics = head_fit.compute_statistics(features, self.targets)
        statistics["counts"] = (statistics["counts"] * (len(self.examples) / len(features))).round().int()
        if self.statistics is None:  # with the names, or else updates would lose what those have added
            statistics["means"] = head_fit.compute_statistics(*self._append_class_names(features, self.targets))[
                "means"
            ]
        else:
            moved_means = self.statistics["means"] + (features - self.features).mean(0)
            statistics = head_fit.merge_statistics(
                {"counts": self.statistics["counts"], "means": moved_means}, statistics
            )
        return statistics

    def _append_class_names(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Add each class's name as a row, if the names alone classify the user's rows better than chance."""
        if self.task.labels.problem_type != SINGLE or len(targets) > _MAX_ROWS_FOR_NAMES * targets.shape[1]:
            return features, targets
        if self._name_features is None:
            examples = _encode_class_names(self.task, self.task.labels.names)
            if not all(example["input_ids"] for example in examples):
                return features, targets
            self._name_features = self._compute_frozen_features(examples)
        names = self._name_features
        similarities = (features - features.mean(0)) @ nn.functional.normalize(names - names.mean(0)).T
        correct_count = float((similarities.argmax(1) == targets.argmax(1)).sum())
        chance = 1 / len(names)
        if correct_count - chance * len(targets) <= _SIGNIFICANT_Z * math.sqrt(len(targets) * chance * (1 - chance)):
            return features, targets
        return torch.cat([features, names]), torch.cat([targets, torch.eye(len(names))])


def _encode_class_names(task: Task, names: Iterable[str]) -> list[Example]:
    rows = build_text_rows([re.sub(r"[_\-]+", " ", name) for name in names], None)
    return task.with_options(max_length=task.max_length).encode_inputs(rows, PredictionOptions()) if rows else []


def _count_validation_rows(row_count: int) -> int:
    return min(1000, max(row_count // 10, min(100, row_count // 5)))
