"""Renames, merges and removes the classes of a bank's entry, without its rows or the base model."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from ..bank import AdapterBank, BankError, BankLocation
from ..checkpoint.vectors import ClassStatistics, Head, replace_classes, replace_head
from ..data.labels import SINGLE, Labels
from .head_fit import LinearHead, estimate_statistics

_SAMPLE_COUNT = 2000
_LOGIT_NOISE = 0.15  # of the margin that a class mean has. It stands for the spread of a class's texts.


def rename_class(bank: BankLocation | AdapterBank, name: str, old_class: str, new_class: str) -> int:
    """Rename a class of the entry `name`, and return the entry's new revision."""

    def rename(head: Head, labels: Labels) -> Head:
        index = _require_index(labels, old_class)
        if not new_class.strip():
            raise ValueError("The new name of a class cannot be empty.")
        if labels.find_index(new_class.strip()) not in (None, index):
            raise ValueError(f"There is already a class {new_class!r}. To combine the two, merge them.")
        return {**head, "labels": [*labels.names[:index], new_class.strip(), *labels.names[index + 1 :]]}

    return _edit_head(bank, name, rename)


def remove_class(bank: BankLocation | AdapterBank, name: str, class_name: str) -> int:
    """Remove a class of the entry `name`, and return the entry's new revision."""
    return _edit_head(
        bank, name, lambda head, labels: _drop_classes(head, labels, {_require_index(labels, class_name)})
    )


def merge_classes(bank: BankLocation | AdapterBank, name: str, target: str, sources: Sequence[str] | str) -> int:
    """Let the class `target` of the entry `name` absorb the classes `sources`, and return the entry's new revision."""

    def merge(head: Head, labels: Labels) -> Head:
        target_index = _require_index(labels, target)
        dropped = {_require_index(labels, source) for source in ([sources] if isinstance(sources, str) else sources)}
        if not dropped or target_index in dropped:
            raise ValueError(f"The classes to merge into {target!r} must be other classes, not {sources!r}.")
        _drop_classes(head, labels, dropped)  # raises if too few classes would remain
        return _drop_classes(_merge_rows(head, labels, [target_index, *sorted(dropped)]), labels, dropped)

    return _edit_head(bank, name, merge)


def _edit_head(location: BankLocation | AdapterBank, name: str, edit: Callable[[Head, Labels], Head]) -> int:
    with nullcontext(location) if isinstance(location, AdapterBank) else AdapterBank.open(location) as bank:
        vectors, versions = bank.get_versioned([name])
        if name not in vectors:
            raise ValueError(f"{bank.path} has no entry named {name!r}.")
        head = vectors[name].head
        labels = Labels.from_names(head["labels"], head["problem_type"]) if head and head["labels"] else None
        if head is None or labels is None or labels.classes is None or labels.is_relevance:
            raise ValueError(f"The entry {name!r} has no classes.")
        if bank.update_unchanged({name: replace_head(vectors[name], edit(head, labels))}, versions):
            raise BankError(f"The entry {name!r} was changed or deleted meanwhile, and keeps that change.")
        return versions[name] or 0


def _require_index(labels: Labels, class_name: str) -> int:
    if (index := labels.find_index(class_name)) is None:
        raise ValueError(f"There is no class {class_name!r}, only {labels.names!s:.500}.")
    return index


def _find_class_layer(head: Head) -> str:
    """Without the model, the layer is known only by its number of rows."""
    keys = [key for key, x in head["tensors"].items() if x.ndim == 2 and len(x) == len(head["labels"] or ())]
    if len(keys) != 1:
        raise ValueError(f"The head needs exactly one layer with a row for each class, and has {keys}.")
    return keys[0].rpartition(".")[0]


def _drop_classes(head: Head, labels: Labels, dropped: set[int]) -> Head:
    indices = [index for index in range(len(labels.names)) if index not in dropped]
    if len(indices) < (minimum := 2 if labels.problem_type == SINGLE else 1):
        raise ValueError(f"{len(indices)} class(es) would remain, and this classifier needs at least {minimum}.")
    return replace_classes(head, [labels.names[index] for index in indices], _find_class_layer(head), indices)


def _merge_rows(head: Head, labels: Labels, merged: list[int]) -> Head:
    """Give the class `merged[0]` the row that best approximates the sum of all merged classes' probabilities.

    That sum has the logit `logsumexp`, which is not linear. It is fitted by least squares around the class means.
    """
    name = _find_class_layer(head)
    tensors = {key: x.to(torch.float32, copy=True) for key, x in head["tensors"].items() if key.startswith(f"{name}.")}
    layer = LinearHead(tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))
    statistics = head.get("statistics")
    counts = torch.ones(len(labels.names))
    means = (statistics or estimate_statistics(layer, counts, 0 * layer.weight[:1], labels.problem_type))["means"]
    logits = layer.compute_logits(means.float())
    baseline = torch.zeros(len(counts))  # softmax ignores a shift, so its logits are relative to the other classes'
    if labels.problem_type == SINGLE:
        baseline = counts.index_fill(0, torch.tensor(merged), 0) / (len(counts) - len(merged))
    samples = (logits[:, merged] - (logits @ baseline)[:, None]).repeat(1 + _SAMPLE_COUNT // len(counts), 1)
    margin = (logits.diagonal() - logits.mean(1)).mean()
    samples += _LOGIT_NOISE * margin * torch.randn(samples.shape, generator=torch.Generator().manual_seed(0))
    constants = torch.full((len(samples), 1), float(layer.bias is not None))
    solution = torch.linalg.pinv(torch.cat([samples, constants], 1)) @ samples.logsumexp(1)
    mixture = (baseline * (1 - solution[:-1].sum())).index_copy(0, torch.tensor(merged), solution[:-1])
    layer.weight[merged[0]] = mixture @ layer.weight
    if layer.bias is not None:
        layer.bias[merged[0]] = mixture @ layer.bias + solution[-1]
    return {**head, "tensors": head["tensors"] | tensors, "statistics": statistics and _merge_means(statistics, merged)}


def _merge_means(statistics: ClassStatistics, merged: list[int]) -> ClassStatistics:
    def replace_row(rows: Tensor, row: Tensor) -> Tensor:
        return rows.to(row.dtype).index_copy(0, torch.tensor(merged[:1]), row[None])

    counts = statistics["counts"][merged]
    means = statistics["means"][merged].float()
    shares = counts / counts.sum().clamp_min(1)
    result = statistics.copy()
    result["counts"] = replace_row(statistics["counts"], counts.sum().int())
    result["means"] = replace_row(statistics["means"], shares @ means)
    if "thresholds" in statistics:  # the merged class is wider by the distances between its parts
        widened = statistics["thresholds"][merged] + (means - shares @ means).square().sum(1)
        result["thresholds"] = replace_row(statistics["thresholds"], shares @ widened)
    return result
