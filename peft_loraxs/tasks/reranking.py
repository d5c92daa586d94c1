"""Rerankers: classifiers with one output, which score a document for a query."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..config import LoraXSConfig
from ..data.labels import MULTIPLE, RELEVANCE, Classification
from ..data.rows import Example, Row
from .base import PredictionOptions
from .classification import ClassificationTask

_PAIR_ROLES = {"query": "text", "document": "text_pair"}


class RankedDocument(NamedTuple):
    index: int  # type: ignore[assignment]  # among the given documents
    relevance_score: float  # the sigmoid of the logit


class RerankingTask(ClassificationTask):
    columns = [*ClassificationTask.columns, {"query", "document", "label"}]
    routes = (*ClassificationTask.routes, "/v1/rerank")

    @classmethod
    def accepts_model(cls, root: PreTrainedModel) -> bool:
        return super().accepts_model(root) and root.config.num_labels == 1

    @classmethod
    def can_create_adapter(cls, roles: set[str], config: PreTrainedConfig) -> bool:
        return roles == cls.columns[-1]

    @classmethod
    def configure_adapter(cls, base: PreTrainedModel, config: LoraXSConfig, pooling: str) -> None:
        super().configure_adapter(base, config, pooling)
        config.labels = RELEVANCE
        config.problem_type = MULTIPLE

    def encode_inputs(self, rows: Sequence[Row], options: PredictionOptions) -> list[Example]:
        pairs = [Row(row.location, {_PAIR_ROLES.get(key, key): x for key, x in row.values.items()}) for row in rows]
        return super().encode_inputs(pairs, options)


def rank_results(results: Sequence[Classification]) -> list[RankedDocument]:
    """Return the best document first. The order is that of the logits, since their sigmoids can round to 1."""
    if any(result.score is None for result in results):
        raise ValueError("This adapter has several classes, so it cannot rank documents.")
    logits = torch.tensor([result.score for result in results], dtype=torch.float64)
    order = logits.argsort(descending=True, stable=True)
    return list(map(RankedDocument, order.tolist(), logits[order].sigmoid().tolist()))
