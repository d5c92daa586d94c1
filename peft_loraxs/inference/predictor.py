"""Generates, classifies and embeds texts, each with its own adapter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Literal, Self

import torch
from peft import PeftModel
from torch import Tensor, nn

from ..bank import AdapterBank
from ..checkpoint.vector_type import AdapterVector
from ..data.conversations import Message, parse_messages
from ..data.labels import Classification, Labels
from ..data.rows import Row
from ..data.store import Example
from ..layers.route import Route
from ..mixed_batch import calls
from ..mixed_batch.architectures import has_length_dependent_rope
from ..mixed_batch.planning import BASE
from .loading import AdapterSource, ModelOptions, move_to_device
from .padding import group_by_length
from .tasks import ClassificationTask, EmbeddingTask, EncodingOptions, GenerationTask, Task, create_task
from .tasks.language import locate_errors

Adapter = str | AdapterVector  # a name, or a vector that was read from the bank earlier
AdapterNames = Sequence[Adapter] | str | None


@dataclass(kw_only=True)
class PredictorOptions(ModelOptions, EncodingOptions):
    """How to predict.

    Args:
        name: The entry of a bank.
        batch_size: Texts in a batch.
    """

    name: str | None = None
    batch_size: int = 16


class Predictor:
    """In each method, `adapter_names` is one name of the bank for each text, or one for all.

    `"__base__"` means no adapter. Without `adapter_names`, the loaded adapter is used.
    """

    def __init__(
        self, task: Task, bank: AdapterBank | None = None, name: str | None = None, batch_size: int = 16
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"--batch_size must be at least 1, not {batch_size}.")
        self.task, self.model, self.tokenizer = task, task.model.eval(), task.tokenizer
        self.bank, self.name, self.batch_size = bank, name, batch_size

    @classmethod
    def from_pretrained(cls, adapter: AdapterSource, **options: object) -> Self:
        """`adapter` is a directory, a Hub id or a bank. `options` are the fields of `PredictorOptions`."""
        settings = PredictorOptions(**options)  # type: ignore[arg-type]
        model, directory, bank = settings.load_adapter(adapter, settings.name)
        task = create_task(move_to_device(model), settings.load_tokenizer(model, directory), settings)
        return cls(task, bank, settings.name, settings.batch_size)

    def generate_texts(
        self,
        texts: Sequence[str | list[Message]],
        adapter_names: AdapterNames = None,
        max_new_tokens: int = 64,
        chat: bool | None = None,
    ) -> list[str]:
        """Return the greedy completion of each text or conversation.

        With `chat`, a text is sent as a user's message. That is the default for an adapter trained on conversations.
        """
        rows = [
            Row(where, {"text": text} if isinstance(text, str) else {"messages": parse_messages(text)})
            for where, text in zip(_locate_texts(texts), texts, strict=True)
        ]
        return self.generate_rows(rows, adapter_names, max_new_tokens, chat)

    def classify_texts(
        self, texts: Sequence[str], adapter_names: AdapterNames = None, text_pairs: Sequence[str] | None = None
    ) -> list[Classification]:
        locations = _locate_texts(texts)
        columns = [[text.strip() for text in column] for column in (texts, text_pairs) if column is not None]
        if len(columns[-1]) != len(texts):
            raise ValueError(f"There are {len(texts)} texts and {len(columns[-1])} text pairs.")
        examples = self._require_task(ClassificationTask).tokenize_inputs(columns, locations) if texts else []
        return self.classify_examples(examples, adapter_names)

    def embed_texts(
        self,
        texts: Sequence[str],
        adapter_names: AdapterNames = None,
        input_type: Literal["query", "document"] | None = None,
    ) -> Tensor:
        """Return unit-length embeddings (texts, size). `input_type` adds the model's prompt for that kind of text."""
        task, locations = self._require_task(EmbeddingTask), _locate_texts(texts)
        if input_type not in (None, "query", "document"):
            raise ValueError(f'input_type must be "query", "document" or None, not {input_type!r}.')
        return self.embed_examples(task.encode_texts(texts, input_type, locations) if texts else [], adapter_names)

    # The same on rows of a dataset, or on tokens

    def generate_rows(
        self,
        rows: Sequence[Row],
        adapter_names: AdapterNames,
        max_new_tokens: int,
        chat: bool | None,
        do_sample: bool = False,
    ) -> list[str]:
        task = self._require_task(GenerationTask)
        if max_new_tokens < 1:
            raise ValueError(f"--max_new_tokens must be at least 1, not {max_new_tokens}.")
        room, examples = task.context_length - max_new_tokens * task.is_causal, []
        limit = min(room, task.options.max_length or room)
        prompts = [get_prompt(row, task.is_chat_adapter if chat is None else chat) for row in rows]
        for row, prompt in zip(rows, prompts, strict=True):
            with locate_errors(row.where):
                token_ids = task.encode_prompt(prompt, row.values.get("tools"))
                if not 0 < len(token_ids) <= limit:
                    raise ValueError(
                        f"has {len(token_ids):,} tokens. Beside --max_new_tokens it may have 1 to {limit:,}."
                    )
            examples.append({"input_ids": token_ids})
        stops = task.get_stop_token_ids(is_chat=any(not isinstance(prompt, str) for prompt in prompts))
        settings = {
            "max_new_tokens": max_new_tokens,
            "eos_token_id": stops,
            "pad_token_id": self.tokenizer.pad_token_id,
        }
        settings |= {"do_sample": do_sample} | ({"temperature": 1.0, "top_k": 0, "top_p": 1.0} if do_sample else {})

        def generate_batch(batch: list[Example], adapters: list[Adapter] | None) -> list[str]:
            inputs = self._pad_examples(batch, "left" if task.is_causal else "right")
            with self.route_adapters(adapters):
                tokens = self.model.generate(**inputs, **settings)
            completions = tokens[:, inputs["input_ids"].shape[1] if task.is_causal else 1 :].tolist()
            ends = [next((i for i, token in enumerate(ids) if token in stops), len(ids)) for ids in completions]
            return [
                str(self.tokenizer.decode(ids[:end], skip_special_tokens=True))
                for ids, end in zip(completions, ends, strict=True)
            ]

        return self._map_batches(generate_batch, examples, self._resolve_adapters(adapter_names, len(examples)))

    def classify_examples(self, examples: Sequence[Example], adapter_names: AdapterNames) -> list[Classification]:
        adapters = self._resolve_adapters(adapter_names, len(examples))
        labels = list(map(self._get_labels, adapters)) if adapters else [self._get_labels(None)] * len(examples)
        return list(map(Classification.from_logits, self.compute_logits(examples, adapters), labels))

    def compute_logits(self, examples: Sequence[Example], adapters: list[Adapter] | None = None) -> list[Tensor]:
        def compute_batch(batch: list[Example], adapters: list[Adapter] | None) -> list[Tensor]:
            with self.route_adapters(adapters):
                return list(self.model(**self._pad_examples(batch, "right")).logits.float().cpu())

        return self._map_batches(compute_batch, examples, adapters)

    def embed_examples(self, examples: Sequence[Example], adapter_names: AdapterNames) -> Tensor:
        task = self._require_task(EmbeddingTask)

        def embed_batch(batch: list[Example], adapters: list[Adapter] | None) -> list[Tensor]:
            with self.route_adapters(adapters):
                return list(task.pool_batch(self.model, self._pad_examples(batch, "right")).float().cpu())

        embeddings = self._map_batches(embed_batch, examples, self._resolve_adapters(adapter_names, len(examples)))
        return torch.stack(embeddings) if embeddings else torch.empty(0, task.root.config.hidden_size)

    @contextmanager
    def route_adapters(self, adapters: Sequence[Adapter] | None) -> Iterator[None]:
        """Send each sample of the model calls inside through its adapter."""
        if adapters is None:
            yield
            return
        names, source = snapshot_vectors(self.model, adapters)
        with calls.route_adapter_names(self.task.root, names, source):
            yield

    def _resolve_adapters(self, adapter_names: AdapterNames, count: int) -> list[Adapter] | None:
        """Read each name once, so that a concurrent write cannot change a running call."""
        if (adapter_names := self.name if adapter_names is None else adapter_names) is None:
            if self.bank is not None:
                raise ValueError("A bank has many adapters: pass adapter_names, or --name.")
            return None
        adapters: list[Adapter] = [adapter_names] * count if isinstance(adapter_names, str) else list(adapter_names)
        if len(adapters) != count:
            raise ValueError(f"adapter_names has {len(adapters)} names for {count} texts.")
        if self.bank is None:
            return adapters
        names = {name for name in adapters if isinstance(name, str)} - {BASE}
        vectors = self.bank.get_many(names) if names else {}
        if unknown := sorted(names - vectors.keys()):
            raise ValueError(f"{self.bank.path} has no entry named {unknown[0]!r}.")
        return [vectors.get(adapter, adapter) if isinstance(adapter, str) else adapter for adapter in adapters]

    def _get_labels(self, adapter: Adapter | None) -> Labels:
        if isinstance(adapter, str) and adapter == BASE:
            if (labels := self._require_task(ClassificationTask).get_base_labels()) is None:
                raise ValueError("The base model has no trained head, so it cannot classify without an adapter.")
            return labels
        if isinstance(adapter, AdapterVector) and adapter.head and adapter.head["labels"]:
            return Labels.from_names(adapter.head["labels"], adapter.head["problem_type"])
        return self._require_task(ClassificationTask).labels

    @torch.no_grad()
    def _map_batches[Result](
        self,
        function: Callable[[list[Example], list[Adapter] | None], list[Result]],
        examples: Sequence[Example],
        adapters: list[Adapter] | None,
    ) -> list[Result]:
        results: dict[int, Result] = {}
        for indices in self._plan_batches([len(example["input_ids"]) for example in examples]):
            outputs = function(
                [examples[index] for index in indices], adapters and [adapters[index] for index in indices]
            )
            results.update(zip(indices, outputs, strict=True))
        return [results[index] for index in range(len(examples))]

    def _plan_batches(self, lengths: list[int]) -> Iterator[Sequence[int]]:
        """Similar lengths share a batch. An encoder's batch is split further where that saves enough padding."""
        for indices in batched(sorted(range(len(lengths)), key=lengths.__getitem__), self.batch_size):
            if has_length_dependent_rope(self.task.root):
                yield from (list(group) for _, group in groupby(indices, lengths.__getitem__))
            elif isinstance(self.task, GenerationTask):  # each new token would take one more pass for each part
                yield indices
            else:
                groups = group_by_length([lengths[index] for index in indices], self.model.device)
                yield from ([indices[row] for row in rows] for rows in groups)

    def _pad_examples(self, examples: list[Example], side: str) -> dict[str, Tensor]:
        inputs = [{key: value for key, value in example.items() if key != "length"} for example in examples]
        batch = self.tokenizer.pad(inputs, return_tensors="pt", padding_side=side, return_attention_mask=True)
        return dict(batch.to(self.model.device))

    def _require_task[Kind: Task](self, kind: type[Kind]) -> Kind:
        if not isinstance(self.task, kind):
            raise ValueError(f"This adapter is for {self.task.table_kind}, not for {kind.table_kind}.")
        return self.task


@dataclass
class VectorSnapshot:
    """An adapter source with fixed vectors, which no later write to the bank can change."""

    vectors: Mapping[str, Tensor]
    add_rows: Callable[[Route, nn.Module, Mapping[int, AdapterVector]], None]

    def fetch_vectors(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        return self.vectors


def snapshot_vectors(model: PeftModel, adapters: Sequence[Adapter]) -> tuple[list[str], VectorSnapshot | None]:
    """Return the names and the source for a mixed batch of names and vectors."""
    names = [adapter if isinstance(adapter, str) else f"vector {id(adapter)}" for adapter in adapters]
    vectors = {name: x for name, x in zip(names, adapters, strict=True) if not isinstance(x, str)}
    return names, VectorSnapshot(vectors, model.base_model.adapter_source.add_rows) if vectors else None


def get_prompt(row: Row, as_chat: bool) -> str | list[Message]:
    """Return the row as plain text, or as a conversation that awaits the assistant."""
    if (messages := row.values.get("messages")) is not None:
        return messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages
    text = row.values["prompt" if "prompt" in row.values else "text"]
    return [{"role": "user", "content": text}] if as_chat else text


def _locate_texts(texts: Sequence[object]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("`texts` must be a list of texts, not one string.")
    return [f"Text {index}" for index in range(len(texts))]
