"""Text embeddings for retrieval."""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch
from peft import PeftModel
from tokenizers import normalizers
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel, PreTrainedTokenizerBase

from ..config import LoraXSConfig
from ..data.rows import Example, Row
from ..interop.sentence_encoders import EncoderSettings
from ..layers.heads import pool_tokens
from .base import EncodingOptions, Metrics, PredictionOptions, Task, shorten_text
from .batching import Batch

_RECALL_CUTOFFS = (1, 5, 10)
_SIMILARITY_SCALE = 20.0
_QUERIES_PER_BLOCK = 1024


class EmbeddingTask(Task[Tensor]):
    """An example has the query in `input_ids`, and the positive and any negative document in `documents`."""

    peft_task_type = "FEATURE_EXTRACTION"
    auto_class = AutoModel
    purpose = "retrieval"
    columns = [{"query", "document"}, {"query", "document", "negative"}]
    routes = ("/v1/embeddings",)
    option_names = ("pooling", "allow_embedding_change")
    default_batch_size = 32  # the other rows of a batch are each query's negatives

    @classmethod
    def accepts_model(cls, root: PreTrainedModel) -> bool:
        return root.base_model is root and root.main_input_name == "input_ids"

    @classmethod
    def configure_adapter(cls, base: PreTrainedModel, config: LoraXSConfig, pooling: str) -> None:
        settings = EncoderSettings.from_adapter(base, config)
        config.pooling = "mean" if pooling == "mean" else settings.pooling
        config.encoder_settings = settings.to_record()

    @classmethod
    def from_model(cls, model: PeftModel, tokenizer: PreTrainedTokenizerBase, options: EncodingOptions) -> Self:
        task = cls(model, copy.deepcopy(tokenizer), options)
        task.tokenizer.model_max_length = task.settings.max_seq_length or tokenizer.model_max_length
        if task.settings.do_lower_case:
            backend = task.tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        return task

    @cached_property
    def settings(self) -> EncoderSettings:
        return EncoderSettings.from_adapter(self.root, self.model.active_peft_config)

    def encode_inputs(self, rows: Sequence[Row], options: PredictionOptions, role: str = "text") -> list[Example]:
        if options.input_type not in (None, "query", "document"):
            raise ValueError(f'input_type must be "query", "document" or None, not {options.input_type!r}.')
        prompt = self.settings.get_prompt(options.input_type)
        texts = [row.values[role].strip() if self.settings.strip_text else row.values[role] for row in rows]
        return self.tokenize_texts([[prompt + text for text in texts]], rows)

    def predict_batch(self, examples: list[Example], options: PredictionOptions) -> list[Tensor]:
        return list(self._pool_batch(self.model, self.build_batch(examples)).float().cpu())

    def format_prediction(self, prediction: Tensor) -> dict[str, object]:
        return {"embedding": prediction.tolist()}

    def save_files(self, directory: Path) -> None:
        super().save_files(directory)
        settings = replace(self.settings, max_seq_length=self.context_length)
        settings.write_files(directory, self.root.config.get_text_config().hidden_size)

    def encode_rows(self, rows: list[Row]) -> list[list[Example] | None]:
        columns = [
            self.encode_inputs(rows, PredictionOptions(input_type="query" if role == "query" else "document"), role)
            for role in ("query", "document", "negative")
            if role in rows[0].values
        ]
        return [
            [
                {
                    "input_ids": texts[0]["input_ids"],
                    "documents": [x["input_ids"] for x in texts[1:]],
                    "length": max(x["length"] for x in texts),
                }
            ]
            for texts in zip(*columns, strict=True)
        ]

    def format_example(self, example: Example) -> str:
        query, document = map(shorten_text, self.tokenizer.decode([example["input_ids"], example["documents"][0]]))
        return f"{query} ⟦{document}⟧"

    def collate_examples(self, examples: Sequence[Example], pad_left: bool = False) -> Batch:
        """All queries come first, then all positives, then any negatives. `labels` identifies each positive."""
        if "documents" not in examples[0]:
            return super().collate_examples(examples)
        columns = zip(*([example["input_ids"], *example["documents"]] for example in examples), strict=True)
        texts = [{"input_ids": ids} for column in columns for ids in column]
        hashes = [zlib.crc32(str(example["documents"][0]).encode()) for example in examples]
        return super().collate_examples(texts) | {"labels": torch.tensor([divmod(value, 1 << 16) for value in hashes])}

    def _pool_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        return pool_tokens(model(**batch).last_hidden_state, batch["attention_mask"], self.settings.pooling or "mean")

    def _compute_embeddings(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
        """Return those of the queries, the positives and any negatives."""
        return self.run_without_padding(partial(self._pool_batch, model), batch).split(len(batch["labels"]))

    def compute_example_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        """sentence-transformers' MultipleNegativesRankingLoss, before its mean."""
        queries, *documents = self._compute_embeddings(model, batch)
        with torch.autocast(queries.device.type, enabled=False):  # 16 bits cannot rank close similarities
            return -(_SIMILARITY_SCALE * queries @ torch.cat(documents).T).log_softmax(1).diagonal()

    def score_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the positive's identity, the query's embedding and the positive's."""
        queries, documents = self._compute_embeddings(model, batch)[:2]
        return torch.cat([batch["labels"].to(queries), queries, documents], dim=1)

    def compute_metrics(self, scores: Tensor) -> Metrics:
        """Each query is ranked against all distinct positives of the dataset."""
        identities, targets = scores[:, :2].unique(dim=0, return_inverse=True)
        queries, positives = scores[:, 2:].chunk(2, dim=1)
        documents = positives.new_zeros(len(identities), positives.shape[1]).index_copy(0, targets, positives)
        losses = []
        ranks = []
        for block, indices in zip(queries.split(_QUERIES_PER_BLOCK), targets.split(_QUERIES_PER_BLOCK), strict=True):
            similarities = _SIMILARITY_SCALE * block @ documents.T
            losses.append(nn.functional.cross_entropy(similarities, indices, reduction="none"))
            ranks.append((similarities >= similarities.gather(1, indices[:, None])).sum(1))
        recalls = {f"recall_at_{k}": float((torch.cat(ranks) <= k).double().mean()) for k in _RECALL_CUTOFFS}
        return {"loss": float(torch.cat(losses).mean()), **recalls}
