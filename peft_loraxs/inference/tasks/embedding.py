"""Text embeddings for retrieval."""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from peft import PeftModel
from tokenizers import normalizers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ...data.rows import Row
from ...data.store import Example
from ...interop.sentence_encoders import EncoderSettings
from ...layers.pooling import pool_tokens
from ..padding import Batch
from .base import EncodingOptions, Metrics, Task, shorten_text

_RECALL_CUTOFFS = (1, 5, 10)
_SIMILARITY_SCALE = 20.0
_QUERIES_PER_BLOCK = 1024


class EmbeddingTask(Task):
    """An example has the query in `input_ids`, and the positive and any negative document in `documents`."""

    peft_task_type = "FEATURE_EXTRACTION"
    table_kind = "retrieval"
    default_batch_size = 32  # the other rows of a batch are each query's negatives

    def __init__(self, model: PeftModel, tokenizer: PreTrainedTokenizerBase, options: EncodingOptions) -> None:
        self.settings = EncoderSettings.from_adapter(model.get_base_model(), model.active_peft_config)
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.model_max_length = self.settings.max_seq_length or tokenizer.model_max_length
        if self.settings.do_lower_case:
            backend = tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        super().__init__(model, tokenizer, options)

    def prepare_texts(self, texts: Sequence[str], input_type: str | None) -> list[str]:
        prompt = self.settings.get_prompt(input_type)
        return [prompt + (text.strip() if self.settings.strip_text else text) for text in texts]

    def encode_texts(self, texts: Sequence[str], input_type: str | None, locations: Sequence[str]) -> list[Example]:
        return self.tokenize_inputs([self.prepare_texts(texts, input_type)], locations)

    def save_files(self, directory: Path) -> None:
        super().save_files(directory)
        settings = replace(self.settings, max_seq_length=self.context_length)
        settings.write_files(directory, self.root.config.get_text_config().hidden_size)

    def encode_rows(self, rows: list[Row]) -> list[list[Example] | None]:
        locations = [row.where for row in rows]
        columns = [
            self.encode_texts([row.values[role] for row in rows], "query" if role == "query" else "document", locations)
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

    def collate_examples(self, examples: Sequence[Example]) -> Batch:
        """All queries come first, then all positives, then any negatives. `labels` identifies each positive."""
        if "documents" not in examples[0]:
            return super().collate_examples(examples)
        columns = zip(*([example["input_ids"], *example["documents"]] for example in examples), strict=True)
        texts = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for column in columns for ids in column]
        hashes = [zlib.crc32(str(example["documents"][0]).encode()) for example in examples]
        return super().collate_examples(texts) | {"labels": torch.tensor([divmod(value, 1 << 16) for value in hashes])}

    def pool_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        return pool_tokens(model(**batch).last_hidden_state, batch["attention_mask"], self.settings.pooling or "mean")

    def compute_embeddings(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        return self.run_without_padding(lambda part: self.pool_batch(model, part), inputs)

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        columns = self.compute_embeddings(model, batch).split(row_count := len(batch["labels"]))
        with torch.autocast(columns[0].device.type, enabled=False):  # 16 bits cannot rank close similarities
            loss = MultipleNegativesRankingLoss(None, _SIMILARITY_SCALE)  # type: ignore[arg-type]
            return row_count * loss.compute_loss_from_embeddings(list(columns), batch["labels"])

    def score_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the positive's identity, the query's embedding and the positive's."""
        queries, documents = self.compute_embeddings(model, batch).split(len(batch["labels"]))[:2]
        return torch.cat([batch["labels"].to(queries), queries, documents], dim=1)

    def compute_metrics(self, scores: Tensor) -> Metrics:
        """Each query is ranked against all distinct positives of the dataset."""
        identities, targets = scores[:, :2].unique(dim=0, return_inverse=True)
        queries, positives = scores[:, 2:].chunk(2, dim=1)
        documents = positives.new_zeros(len(identities), positives.shape[1]).index_copy(0, targets, positives)
        losses, ranks = [], []
        for block, indices in zip(queries.split(_QUERIES_PER_BLOCK), targets.split(_QUERIES_PER_BLOCK), strict=True):
            similarities = _SIMILARITY_SCALE * block @ documents.T
            losses.append(nn.functional.cross_entropy(similarities, indices, reduction="none"))
            ranks.append((similarities >= similarities.gather(1, indices[:, None])).sum(1))
        recalls = {f"recall_at_{k}": float((torch.cat(ranks) <= k).double().mean()) for k in _RECALL_CUTOFFS}
        return {"loss": float(torch.cat(losses).mean()), **recalls}
