"""What every task has: it encodes rows, and computes the loss and the metrics of a model on them."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import ClassVar, Literal

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ...data.columns import TableKind
from ...data.rows import Row
from ...data.store import Example, ExampleStore
from ...mixed_batch.head_routing import restore_batch_order
from ..padding import Batch, split_by_length

logger = logging.getLogger(__name__)
Metrics = dict[str, float]

_DEFAULT_MAX_LENGTH = 8192
_CHARACTERS_PER_BATCH = 200_000
_BATCHES_PER_SORT = 32


@dataclass(kw_only=True)
class EncodingOptions:
    """How rows become tokens.

    Args:
        max_length: Truncate longer inputs to this many tokens. Without it, an input past the model's limit is an error.
        allow_dropped_rows: Skip rows whose whole completion is past --max_length, which is otherwise an error.
        drop_reasoning: Remove the assistant's reasoning from conversations.
        score_everything: Put the loss on prompts and on users' turns too.
        minus_one: What the label -1 means, where the data does not show it.
    """

    max_length: int | None = None
    allow_dropped_rows: bool = False
    drop_reasoning: bool = False
    score_everything: bool = False
    minus_one: Literal["label", "unlabelled"] | None = None


class Task:
    peft_task_type: ClassVar[str]
    table_kind: ClassVar[TableKind]  # the rows that it can encode
    default_batch_size: ClassVar[int] = 8

    def __init__(self, model: PeftModel, tokenizer: PreTrainedTokenizerBase, options: EncodingOptions) -> None:
        if options.max_length is not None and options.max_length < 1:
            raise ValueError(f"--max_length must be at least 1, not {options.max_length}.")
        self.model, self.root, self.tokenizer, self.options = model, model.get_base_model(), tokenizer, options
        config = self.root.config
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        has_offset = "roberta" in config.model_type or config.model_type in ("mpnet", "camembert")  # past the padding's
        self.context_length = min(tokenizer.model_max_length, positions - 2 * has_offset)
        self.max_length = min(options.max_length or _DEFAULT_MAX_LENGTH, self.context_length)
        self.label_smoothing = 0.0
        self.allows_packing = True  # false where Trainer splits, compiles or shards the batch itself
        self.allows_several_passes = True  # false under DDP and FSDP, whose ranks must make the same calls

    # Each task defines these.

    def encode_rows(self, rows: list[Row]) -> list[list[Example] | None]:
        """Return the examples of each row, each with its full `length`. An unlabelled row has None."""
        raise NotImplementedError

    def format_example(self, example: Example) -> str:
        """Return the example as the model sees it, with the scored part in ⟦ ⟧."""
        raise NotImplementedError

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the sum of the losses of the batch's targets."""
        raise NotImplementedError

    def score_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return one row for each example, for `compute_metrics`."""
        raise NotImplementedError

    def compute_metrics(self, scores: Tensor) -> Metrics:
        raise NotImplementedError

    # Shared behaviour

    @property
    def has_bounded_loss(self) -> bool:
        """True if a loss far above the first batch's means divergence."""
        return True

    def save_files(self, directory: Path) -> None:
        """Write what an adapter's directory needs beside the adapter."""
        self.tokenizer.save_pretrained(directory)

    def count_targets(self, batch: Batch) -> Tensor:
        return torch.tensor(len(batch["labels"]))

    def prepare_step(self, batch: Batch) -> AbstractContextManager[None]:
        """Return a context around a training step, which includes any recomputation in its backward pass."""
        return nullcontext()

    def collate_examples(self, examples: Sequence[Example]) -> Batch:
        fill_values = {"input_ids": self.tokenizer.pad_token_id or 0, "labels": -100}
        batch = {}
        for key, first in examples[0].items():
            values = [example[key] for example in examples]
            if isinstance(first, list):
                width, fill = max(map(len, values)), [fill_values.get(key, 0)]
                values = [value + fill * (width - len(value)) for value in values]
            batch[key] = torch.tensor(values)
        return batch

    def build_examples(self, rows: Iterable[Row], source: str, log_level: int = logging.INFO) -> ExampleStore:
        counts = Counter[str]()
        examples = ExampleStore(self._iter_examples(rows, counts))
        summary = f"{counts['rows']:,} rows, the longest of {counts['longest']:,} tokens"
        summary += "".join(f", {counts[key]:,} {key}" for key in ("truncated", "dropped", "unlabelled") if counts[key])
        logger.log(log_level, f"{source}: {summary}")
        if counts["dropped"] and not self.options.allow_dropped_rows:
            raise ValueError(
                f"{source}: {counts['dropped']:,} of {counts['rows']:,} rows lose their entire completion at a "
                f"max_length of {self.max_length:,}. The longest has {counts['longest']:,} tokens, and the model's "
                f"limit is {self.context_length:,}. Raise --max_length, shorten them, or pass --allow_dropped_rows."
            )
        if not len(examples):
            advice = " If -1 is a real label, pass --minus_one label." * bool(counts["unlabelled"])
            raise ValueError(f"{source} has no row with a target.{advice}")
        return examples

    def check_length(self, length: int, where: str) -> None:
        if length > self.max_length and self.options.max_length is None:
            raise ValueError(
                f"{where} has {length:,} tokens, and the limit is {self.max_length:,}. Shorten it, or pass "
                f"--max_length {self.max_length} to truncate it."
            )

    @torch.no_grad()
    def map_batches(self, function: Callable[[Batch], Tensor], examples: Iterable[Example], batch_size: int) -> Tensor:
        """Return the rows that `function` computes, in the order of `examples`. Similar lengths share a batch."""
        self.model.eval()
        results = []
        for window in batched(examples, batch_size * _BATCHES_PER_SORT):
            groups = [
                list(x)
                for x in batched(sorted(range(len(window)), key=lambda i: len(window[i]["input_ids"])), batch_size)
            ]
            batches = (self.collate_examples([window[index] for index in group]) for group in groups)
            parts = [function({key: x.to(self.root.device) for key, x in batch.items()}) for batch in batches]
            results.append(restore_batch_order(parts, groups).cpu())
        return torch.cat(results)

    def score_examples(self, examples: Iterable[Example], batch_size: int) -> Tensor:
        return self.map_batches(lambda batch: self.score_batch(self.model, batch), examples, batch_size)

    def run_without_padding(self, function: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """Return the rows that `function` computes, from one call for each group of similar lengths."""
        if not self.allows_several_passes:
            return function(batch)
        groups, sub_batches = zip(*split_by_length(batch), strict=True)
        return restore_batch_order(list(map(function, sub_batches)), list(groups))

    def tokenize_inputs(self, columns: list[list[str]], locations: Sequence[str]) -> list[Example]:
        """Tokenize the texts, or the pairs of texts, of an encoder."""
        tokens = self.tokenizer(*columns, return_attention_mask=False, verbose=False)
        examples = [dict(zip(tokens, values, strict=True)) for values in zip(*tokens.values(), strict=True)]
        for index, example in enumerate(examples):
            example["length"] = len(example["input_ids"])
            self.check_length(example["length"], locations[index])
            if example["length"] > self.max_length:
                texts = (column[index] for column in columns)
                example |= self.tokenizer(
                    *texts, truncation=True, max_length=self.max_length, return_attention_mask=False
                )
        return examples

    def _iter_examples(self, rows: Iterable[Row], counts: Counter[str]) -> Iterator[Example]:
        for batch in _batch_rows(rows):
            for examples in self.encode_rows(batch):
                length = max((example.pop("length") for example in examples or ()), default=0)
                retained = [example for example in examples or () if example.get("scored", True)]
                counts["rows"] += 1
                counts["longest"] = max(counts["longest"], length)
                if examples is None or not retained or length > self.max_length:
                    counts["unlabelled" if examples is None else "truncated" if retained else "dropped"] += 1
                yield from retained


def shorten_text(text: str) -> str:
    return text if len(text) < 700 else f"{text[:300]} […] {text[-300:]}"


def _batch_rows(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Enough rows for the tokenizer to use every core, and few enough to keep memory small."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        if batch and (size > _CHARACTERS_PER_BATCH or row.values.keys() != batch[0].values.keys()):
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += 50 + sum(len(str(value)) for value in row.values.values())
    if batch:
        yield batch
