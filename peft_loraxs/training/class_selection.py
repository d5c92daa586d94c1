"""Decides a classifier's classes from its own rows, and which rows of its starting head it keeps."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..checkpoint.vector_type import AdapterVector, Head
from ..checkpoint.vectors import replace_classes
from ..data.labels import MULTIPLE, RELEVANCE, SINGLE, Labels
from ..data.rows import Row
from .options import TrainOptions

# How many rows of each class a starting head counts as, where that is unknown or they are not the user's own.
_PRIOR_COUNTS = {"new": 100, "update": 10, "pooled": 5}


class ClassSelection(NamedTuple):
    head: Head
    prior_counts: Tensor | None  # None if no row of the head is trained
    minus_one: str | None


def select_classes(
    vector: AdapterVector,
    class_layer: str,
    rows: Iterable[Row],
    start: Literal["new", "pooled", "update"],
    has_pretrained_head: bool,
    options: TrainOptions,
) -> ClassSelection:
    assert vector.head is not None
    head, weight = vector.head, vector.head["tensors"][f"{class_layer}.weight"]
    current = Labels.from_names(head["labels"] or [f"LABEL_{i}" for i in range(len(weight))], head["problem_type"])
    if start == "update":
        labels = _extend_labels(current, rows, options)
        indices = [index if index < len(weight) else None for index in range(len(labels.names))]
    else:
        has_names = not current.names[0].startswith("LABEL_")
        is_trained = bool(weight.any()) and (start == "pooled" or has_pretrained_head or has_names)
        labels, indices = _match_labels(current if is_trained else None, rows, start == "pooled", options)
    names = {index: name for name, index in zip(labels.names, indices, strict=True)}
    renamed: Head = {**head, "labels": [names.get(index, f"\0{index}") for index in range(len(weight))]}
    head = {**replace_classes(renamed, labels.names, class_layer), "problem_type": labels.problem_type}
    counts = torch.tensor([0 if index is None else _PRIOR_COUNTS[start] for index in indices], dtype=torch.int32)
    if (statistics := head.get("statistics")) and start == "pooled":
        head["statistics"] = {"counts": statistics["counts"].minimum(counts), "means": statistics["means"]}
    if not counts.any() or not weight.any():
        return ClassSelection({**head, "statistics": None}, None, labels.minus_one)
    return ClassSelection(head, counts, labels.minus_one)


def _extend_labels(current: Labels, rows: Iterable[Row], options: TrainOptions) -> Labels:
    """Return the adapter's classes in their order, followed by the new ones."""
    if current.is_relevance:
        return current
    problem_type = options.problem_type or (None if current.problem_type == SINGLE else current.problem_type)
    minus_one = options.minus_one or ("label" if current.find_index("-1") is not None else None)
    observed = Labels.from_rows(rows, problem_type, minus_one, min_classes=1, known_classes=current.names)
    if observed.problem_type != current.problem_type:
        raise ValueError(f"The adapter is for {current.problem_type}, and these rows are for {observed.problem_type}.")
    return Labels(current.extend_classes(observed.classes or []).classes, current.problem_type, observed.minus_one)


def _match_labels(
    trained: Labels | None, rows: Iterable[Row], is_pooled: bool, options: TrainOptions
) -> tuple[Labels, list[int | None]]:
    """Return the rows' classes, and the index that each has in the trained head."""
    labels = Labels.from_rows(rows, options.problem_type, options.minus_one, min_classes=1)
    if trained is not None and len(trained.names) == 1:
        if labels.problem_type == SINGLE and set(labels.names) <= {"0", "1"} and not options.problem_type:
            return Labels(RELEVANCE, MULTIPLE), [0]
        if labels.classes is None:
            return labels, [0]
    if labels.problem_type == SINGLE and len(labels.names) < 2:
        raise ValueError(f"The rows have 1 distinct label, {labels.names[0]!r}. A new classifier needs at least 2.")
    if trained is None or labels.classes is None or (is_pooled and trained.problem_type != labels.problem_type):
        return labels, [None] * len(labels.names)
    indices = list(map(trained.find_index, labels.classes))
    if is_pooled:
        return labels, indices
    if None in indices or len(indices) != len(trained.names):
        return labels, [None] * len(indices)
    # A base model that has these classes keeps its order, and its spelling unless it has only numbers.
    by_index = dict(zip(indices, labels.classes, strict=True))
    names = [by_index[index] if name.startswith("LABEL_") else name for index, name in enumerate(trained.names)]
    return Labels(names, labels.problem_type, labels.minus_one), list(range(len(names)))
