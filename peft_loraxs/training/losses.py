"""The loss of each example of a batch, where a model would return only their mean."""

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn import functional

from ..basis import get_working_dtype
from ..inference.padding import Batch
from ..inference.tasks.language import has_router_loss, shift_labels


def compute_example_losses(model: PeftModel, inputs: Batch, is_multi_label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each example's summed loss, its number of labels, and the logits."""
    if "labels" not in inputs:
        raise ValueError("Joint training needs `labels` in each batch.")
    inputs, is_generative = dict(inputs), model.can_generate()
    is_causal = is_generative and not model.config.is_encoder_decoder
    needs_labels = is_generative and (has_router_loss(model) or not is_causal)  # a decoder reads them
    labels = inputs["labels"] if needs_labels else inputs.pop("labels")
    output = model(**inputs, **{"use_cache": False} if is_generative else {})
    logits = output.logits
    if labels.is_floating_point():
        return (
            _compute_score_losses(logits, labels, is_multi_label),
            torch.ones(len(labels), device=logits.device),
            logits,
        )
    if is_causal:
        labels = shift_labels(labels)
    is_scored = labels != -100
    scores = logits[is_scored].to(get_working_dtype(logits.dtype))
    losses = scores.new_zeros(labels.shape).masked_scatter(
        is_scored, functional.cross_entropy(scores, labels[is_scored], reduction="none")
    )
    if needs_labels and has_router_loss(model):
        losses = losses + is_scored * (output.loss - losses.sum() / is_scored.sum())
    return losses.view(len(labels), -1).sum(1), is_scored.view(len(labels), -1).sum(1), logits


def _compute_score_losses(logits: Tensor, labels: Tensor, is_multi_label: Tensor) -> Tensor:
    """A user with fewer outputs than the widest has -inf in the other columns."""
    is_output = ~logits.isneginf()
    scores = logits.to(get_working_dtype(logits.dtype)).where(is_output, 0)
    labels = labels.reshape(len(labels), -1).to(scores)
    labels = functional.pad(labels, (0, scores.shape[1] - labels.shape[1]))
    cross_entropies = functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")
    losses = cross_entropies.where(is_multi_label[:, None], (scores - labels).square())
    return (losses * is_output).sum(1) / is_output.sum(1)
