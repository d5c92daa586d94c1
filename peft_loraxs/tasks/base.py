"""`Task`: all that differs between kinds of models, behind one interface."""

import copy
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoint.vectors import ClassStatistics
from ..config import LoraXSConfig
from ..data.columns import Table
from ..data.rows import Example, ExampleStore, Row
from ..mixed_batch.architectures import has_length_dependent_rope
from ..mixed_batch.head_routing import restore_batch_order
from .batching import Batch, get_pass_cost, plan_batches, split_by_length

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
        allow_dropped_rows: Skip rows whose whole completion is past `max_length=`, which is otherwise an error.
        drop_reasoning: Remove the assistant's reasoning from conversations.
        score_everything: Put the loss on prompts and on users' turns too.
        minus_one: What the label -1 means, where the data does not show it.
    """

    max_length: int | None = None
    allow_dropped_rows: bool = False
    drop_reasoning: bool = False
    score_everything: bool = False
    minus_one: Literal["label", "unlabelled"] | None = None


class PredictionOptions(NamedTuple):
    max_new_tokens: int = 64
    chat: bool | None = None  # whether a text is sent as a user's message
    do_sample: bool = False
    input_type: str | None = None  # of an embedding: "query" or "document"


@dataclass(frozen=True)
class Task[Prediction](ABC):
    """An adapted model with its tokenizer. It is immutable, so no setting passes from one user to the next."""

    peft_task_type: ClassVar[str]
    auto_class: ClassVar[type]  # loads the base model
    purpose: ClassVar[str]  # for messages
    columns: ClassVar[list[set[str]]]  # each set of roles that it can train on
    inputs_for: ClassVar[Literal["generation", "classification"]] = "classification"  # how a file of inputs is read
    routes: ClassVar[tuple[str, ...]]  # of the server
    option_names: ClassVar[tuple[str, ...]]  # the training options that only some tasks have
    default_batch_size: ClassVar[int] = 8
    min_step_count: ClassVar[int] = 0  # by default, a few rows get smaller batches and more epochs to reach it

    model: PeftModel
    tokenizer: PreTrainedTokenizerBase
    options: EncodingOptions
    statistics: ClassStatistics | None = None  # of the loaded adapter, if its directory has any
    label_smoothing: float = 0.0
    allows_packing: bool = True  # false where Trainer splits, compiles or shards the batch itself
    allows_several_passes: bool = True  # false under DDP and FSDP, whose ranks must make the same calls
    allows_unknown_classes: bool = False
    user_count: int = 1  # in joint training, each user has an equal, adjacent share of a batch's rows

    def __post_init__(self) -> None:
        if self.options.max_length is not None and self.options.max_length < 1:
            raise ValueError(f"`max_length=` must be at least 1, not {self.options.max_length}.")

    # Each task defines these.

    @classmethod
    @abstractmethod
    def accepts_model(cls, root: PreTrainedModel) -> bool: ...

    @abstractmethod
    def encode_rows(self, rows: list[Row]) -> list[list[Example] | None]:
        """Return the examples of each row, each with its full `length`. An unlabelled row has None."""

    @abstractmethod
    def format_example(self, example: Example) -> str:
        """Return the example as the model sees it, with the scored part in ⟦ ⟧."""

    @abstractmethod
    def compute_example_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the sum of the losses of each example's targets."""

    @abstractmethod
    def score_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return one row for each example, for `compute_metrics`."""

    @abstractmethod
    def compute_metrics(self, scores: Tensor) -> Metrics: ...

    @abstractmethod
    def encode_inputs(self, rows: Sequence[Row], options: PredictionOptions) -> list[Example]:
        """Return one example for each row, without a target."""

    @abstractmethod
    def predict_batch(self, examples: list[Example], options: PredictionOptions) -> list[Prediction]:
        """The caller has activated each example's `adapter`, if they have one."""

    @abstractmethod
    def format_prediction(self, prediction: Prediction) -> dict[str, object]:
        """Return its columns in a file."""

    # A task may override these.

    @classmethod
    def accepts_config(cls, config: PreTrainedConfig) -> bool:
        return True

    @classmethod
    def can_create_adapter(cls, roles: set[str], config: PreTrainedConfig) -> bool:
        return roles in cls.columns and cls.accepts_config(config)

    @classmethod
    def get_model_class(cls, config: PreTrainedConfig) -> type:
        return cls.auto_class

    @classmethod
    def configure_adapter(cls, base: PreTrainedModel, config: LoraXSConfig, pooling: str) -> None:
        """Complete the config of a new adapter. `pooling` is the training option."""

    @classmethod
    def from_model(cls, model: PeftModel, tokenizer: PreTrainedTokenizerBase, options: EncodingOptions) -> Self:
        return cls(model, tokenizer, options)

    @property
    def has_bounded_loss(self) -> bool:
        """True if a loss far above the first batch's means divergence."""
        return True

    @property
    def pass_cost(self) -> float:
        return get_pass_cost(self.root.device)

    def has_comparable_base(self) -> bool:
        """Return True if the results without the adapter mean something."""
        return True

    def adapt_to_held_out_rows(self, rows: Iterable[Row]) -> Self:
        return self

    def record_stop_tokens(self) -> None:
        """Make the adapter a chat adapter."""

    def save_files(self, directory: Path) -> None:
        """Write what an adapter's directory needs beside the adapter."""
        self.tokenizer.save_pretrained(directory)

    def count_targets(self, batch: Batch) -> Tensor:
        """Return the number of targets of each example."""
        return torch.ones(len(batch["labels"]), device=batch["labels"].device)

    def prepare_step(self, batch: Batch) -> AbstractContextManager[None]:
        """Return a context around a training step, which includes any recomputation in its backward pass."""
        return nullcontext()

    def collate_examples(self, examples: Sequence[Example], pad_left: bool = False) -> Batch:
        examples = [example | {"attention_mask": [1] * len(example["input_ids"])} for example in examples]
        fill_values = {"input_ids": self.tokenizer.pad_token_id or 0, "labels": -100}
        batch = {}
        for key in examples[0].keys() & {"input_ids", "attention_mask", "token_type_ids", "labels"}:
            values = [example[key] for example in examples]
            if isinstance(values[0], list):
                width = max(map(len, values))
                paddings = ([fill_values.get(key, 0)] * (width - len(value)) for value in values)
                values = [pad + value if pad_left else value + pad for value, pad in zip(values, paddings, strict=True)]
            batch[key] = torch.tensor(values)
        return batch

    # Shared behaviour

    @property
    def root(self) -> PreTrainedModel:
        return self.model.get_base_model()

    @cached_property
    def context_length(self) -> int:
        config = self.root.config
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        has_offset = "roberta" in config.model_type or config.model_type in ("mpnet", "camembert")  # past the padding's
        return min(self.tokenizer.model_max_length, positions - 2 if has_offset else positions)

    @property
    def is_chat_adapter(self) -> bool:
        return bool(getattr(self.model.active_peft_config, "stop_token_ids", None))

    @property
    def max_length(self) -> int:
        return min(self.options.max_length or _DEFAULT_MAX_LENGTH, self.context_length)

    def with_options(self, **changes: Any) -> Self:
        options = copy.copy(self.options)
        vars(options).update(changes)
        return replace(self, options=options)

    def check_table(self, table: Table) -> None:
        if table.roles not in self.columns:
            raise ValueError(
                f"{table.source} has {' and '.join(table.columns)}, "
                f"which does not suit a {self.peft_task_type} adapter."
            )

    def check_length(self, length: int, location: str) -> None:
        if length > self.max_length and self.options.max_length is None:
            raise ValueError(
                f"{location} has {length:,} tokens, and the limit is {self.max_length:,}. Shorten it, or pass "
                f"`max_length={self.max_length}` to truncate it."
            )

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
                f"limit is {self.context_length:,}. Raise `max_length=`, shorten them, "
                "or pass `allow_dropped_rows=True`."
            )
        if not len(examples):
            advice = " If -1 is a real label, pass `minus_one='label'`." if counts["unlabelled"] else ""
            raise ValueError(f"{source} has no row with a target.{advice}")
        return examples

    def build_batch(self, examples: Sequence[Example], pad_left: bool = False) -> Batch:
        """Return the collated examples on the model's device."""
        return {key: tensor.to(self.root.device) for key, tensor in self.collate_examples(examples, pad_left).items()}

    @torch.no_grad()
    def map_batches[Result](
        self, function: Callable[[list[Example]], Iterable[Result]], examples: Iterable[Example], batch_size: int
    ) -> list[Result]:
        """Return the result of `function` for each example, in their order. Similar lengths share a batch."""
        if self.model.training:
            self.model.eval()
        pass_cost = 0 if has_length_dependent_rope(self.root) else self.pass_cost
        results = []
        for window in batched(examples, batch_size * _BATCHES_PER_SORT):
            outputs: dict[int, Result] = {}
            for rows in plan_batches([len(example["input_ids"]) for example in window], batch_size, pass_cost):
                outputs.update(zip(rows, function([window[row] for row in rows]), strict=True))
            results += [outputs[row] for row in range(len(window))]
        return results

    def score_examples(self, examples: Iterable[Example], batch_size: int) -> Tensor:
        return torch.stack(
            self.map_batches(lambda x: self.score_batch(self.model, self.build_batch(x)).cpu(), examples, batch_size)
        )

    def evaluate_examples(self, examples: Iterable[Example], batch_size: int) -> Metrics:
        return self.compute_metrics(self.score_examples(examples, batch_size))

    def run_without_padding(self, function: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """Return the rows that `function` computes without the labels, from one call for each group of lengths."""
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        if not self.allows_several_passes:
            return function(inputs)
        groups, parts = zip(*split_by_length(inputs), strict=True)
        return restore_batch_order(list(map(function, parts)), list(groups))

    def tokenize_texts(self, columns: list[list[str]], rows: Sequence[Row]) -> list[Example]:
        """Tokenize the texts, or the pairs of texts, of an encoder."""
        tokens = self.tokenizer(*columns, return_attention_mask=False, verbose=False)
        examples = [dict(zip(tokens, values, strict=True)) for values in zip(*tokens.values(), strict=True)]
        for example, row, *texts in zip(examples, rows, *columns, strict=True):
            example["length"] = len(example["input_ids"])
            self.check_length(example["length"], row.location)
            if example["length"] > self.max_length:
                example |= self.tokenizer(
                    *texts, truncation=True, max_length=self.max_length, return_attention_mask=False
                )
        return examples

    def _iter_examples(self, rows: Iterable[Row], counts: Counter[str]) -> Iterator[Example]:
        for batch in _batch_rows(rows):
            for examples in self.encode_rows(batch):
                length = max((example.pop("length") for example in examples or ()), default=0)
                retained = [example for example in examples or () if example.get("scored", True)]
                counts["longest"] = max(counts["longest"], length)
                counts.update(
                    rows=1,
                    unlabelled=examples is None,
                    dropped=examples is not None and not retained,
                    truncated=bool(retained) and length > self.max_length,
                )
                yield from retained


def shorten_text(text: object) -> str:
    text = str(text)
    return text if len(text) < 700 else f"{text[:300]} […] {text[-300:]}"


def _batch_rows(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Enough rows for the tokenizer to use every core, and few enough to keep memory small."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        if batch and (size > _CHARACTERS_PER_BATCH or row.values.keys() != batch[0].values.keys()):
            yield batch
            batch = []
            size = 0
        batch.append(row)
        size += 50 + sum(len(str(value)) for value in row.values.values())
    if batch:
        yield batch
