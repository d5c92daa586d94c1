"""Generates, classifies and embeds texts, each with its own adapter."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Literal, Self

import torch
from accelerate import PartialState
from torch import Tensor
from tqdm import tqdm

from ..bank.bank import AdapterBank
from ..checkpoint.vectors import AdapterVector
from ..data.columns import Table
from ..data.conversations import Message, parse_messages
from ..data.labels import Classification
from ..data.rows import Example, Row, normalize_column_name
from ..data.tables import write_rows
from ..mixed_batch.calls import route_adapter_names
from ..mixed_batch.planning import BASE
from ..tasks.base import EncodingOptions, PredictionOptions, Task
from ..tasks.reranking import RankedDocument, rank_results
from .loading import AdapterSource, ModelOptions

AdapterNames = Sequence[str | AdapterVector] | str | None  # a vector was read from the bank earlier
_OUTPUT_COLUMNS = {"label": "predicted_label", "labels": "predicted_labels", "score": "predicted_score"}
_ROWS_PER_WINDOW = 512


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
            raise ValueError(f"`batch_size=` must be at least 1, not {batch_size}.")
        self.task = task
        self.model = task.model.eval()
        self.tokenizer = task.tokenizer
        self.bank = bank
        self.name = name
        self.batch_size = batch_size

    @classmethod
    def from_pretrained(cls, adapter: AdapterSource, **options: object) -> Self:
        """`adapter` is a directory, a Hub id or a bank. `options` are the fields of `PredictorOptions`."""
        settings = PredictorOptions(**options)  # type: ignore[arg-type]
        loaded = settings.load_adapter(adapter, settings.name, PartialState().device, is_name_required=False)
        return cls(settings.load_task(loaded, settings), loaded.bank, settings.name, settings.batch_size)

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
        return self.predict_rows(
            self._build_rows("generation", texts), adapter_names, PredictionOptions(max_new_tokens, chat)
        )

    def classify_texts(
        self, texts: Sequence[str], adapter_names: AdapterNames = None, text_pairs: Sequence[str] | None = None
    ) -> list[Classification]:
        return self.predict_rows(
            self._build_rows("classification", texts, text_pairs), adapter_names, PredictionOptions()
        )

    def rank_documents(
        self, query: str, documents: Sequence[str], adapter_name: str | None = None
    ) -> list[RankedDocument]:
        """Return the `index` and the `relevance_score` of each document, best first."""
        if isinstance(documents, str):
            raise TypeError("`documents` must be a list of texts, not one string.")
        return rank_results(self.classify_texts([query] * len(documents), adapter_name, documents))

    def embed_texts(
        self,
        texts: Sequence[str],
        adapter_names: AdapterNames = None,
        input_type: Literal["query", "document"] | None = None,
    ) -> Tensor:
        """Return unit-length embeddings (texts, size). `input_type` adds the model's prompt for that kind of text."""
        rows = self._build_rows("retrieval", texts)
        embeddings = self.predict_rows(rows, adapter_names, PredictionOptions(input_type=input_type))
        return torch.stack(embeddings) if embeddings else torch.empty(0, self.task.root.config.hidden_size)

    def predict_rows(self, rows: Sequence[Row], adapter_names: AdapterNames, options: PredictionOptions) -> list:
        return self.predict_examples(self.task.encode_inputs(rows, options) if rows else [], adapter_names, options)

    def predict_examples(
        self, examples: Sequence[Example], adapter_names: AdapterNames, options: PredictionOptions
    ) -> list:
        """The one path of every prediction, from Python, a file or the server."""
        adapters = self._resolve_adapters(adapter_names, len(examples))
        if adapters is None:
            return self.task.map_batches(
                lambda batch: self.task.predict_batch(batch, options), examples, self.batch_size
            )

        def predict_batch(batch: list[Example]) -> list:
            with self.route_adapters([example["adapter"] for example in batch]):
                return self.task.predict_batch(batch, options)

        routed = [example | {"adapter": adapter} for example, adapter in zip(examples, adapters, strict=True)]
        return self.task.map_batches(predict_batch, routed, self.batch_size)

    def predict_fields(
        self, rows: Sequence[Row], options: PredictionOptions, use_base: bool = False
    ) -> list[dict[str, object]]:
        """Return the columns of each row's prediction."""
        if "text_pair" in rows[0].values and not any("text_pair" in roles for roles in self.task.columns):
            raise ValueError("`text_pair=` is for classifiers.")
        names = [row.values["adapter"] for row in rows] if "adapter" in rows[0].values else None
        if use_base and self.bank is None:
            with self.model.disable_adapter():  # any PEFT adapter can be disabled, but not all can take adapter_names
                base = Predictor(replace(self.task, statistics=None), batch_size=self.batch_size)
                predictions = base.predict_rows(rows, None, options)
        else:
            predictions = self.predict_rows(rows, BASE if use_base else names, options)
        return list(map(self.task.format_prediction, predictions))

    def predict_file(
        self, table: Table, path: Path, options: PredictionOptions, compare_with_base: bool = False
    ) -> int:
        """Write the table's rows with their predictions to a new file, and return their number."""
        if "adapter" in table.columns and (self.bank is None or self.name is not None):
            raise ValueError("`adapter_column=` needs a bank as `adapter=`, and no `name=`.")
        columns: dict[str, None] = {}
        row_count = 0
        for row in table:  # so that a bad row is found before any prediction
            if row.error:
                raise ValueError(row.error)
            columns.update(dict.fromkeys(row.as_typed or ()))
            row_count += 1
        used_names = set(map(normalize_column_name, columns))

        def iter_output_rows() -> Iterator[dict[str, object]]:
            for rows in batched(table, max(_ROWS_PER_WINDOW, self.batch_size)):
                baselines = self.predict_fields(rows, options, use_base=True) if compare_with_base else [{}] * len(rows)
                for row, prediction, baseline in zip(rows, self.predict_fields(rows, options), baselines, strict=True):
                    fields = {_OUTPUT_COLUMNS.get(key, key): value for key, value in prediction.items()}
                    fields |= {f"base_{key}": value for key, value in baseline.items()}
                    yield (row.as_typed or {}) | {_find_unused_name(key, used_names): x for key, x in fields.items()}

        write_rows(path, columns, tqdm(iter_output_rows(), total=row_count, unit="row"))
        return row_count

    def route_adapters(self, adapters: Sequence[str | AdapterVector]) -> AbstractContextManager[None]:
        """Send each sample of the model calls inside through its adapter."""
        return route_adapter_names(self.task.root, adapters, self.model.base_model.adapter_source)

    def _resolve_adapters(self, adapter_names: AdapterNames, count: int) -> list[str | AdapterVector] | None:
        """Read each name once, so that a concurrent write cannot change a running call."""
        requested = self.name if adapter_names is None else adapter_names
        if requested is None and self.bank is not None:
            raise ValueError("A bank has many adapters: pass adapter_names, or `name=`.")
        if requested is None:
            return None
        adapters: list[str | AdapterVector] = [requested] * count if isinstance(requested, str) else list(requested)
        if len(adapters) != count:
            raise ValueError(f"adapter_names has {len(adapters)} names for {count} texts.")
        names = {name for name in adapters if isinstance(name, str)} - {BASE}
        if self.bank is None or not names:
            return adapters
        vectors = self.bank.get_many(names)
        if unknown := sorted(names - vectors.keys()):
            raise ValueError(f"{self.bank.path} has no entry named {unknown[0]!r}.")
        return [vectors.get(adapter, adapter) if isinstance(adapter, str) else adapter for adapter in adapters]

    def _build_rows(
        self, purpose: str, texts: Sequence[str | list[Message]], text_pairs: Sequence[str] | None = None
    ) -> list[Row]:
        if self.task.purpose != purpose:
            raise ValueError(f"This adapter is for {self.task.purpose}, not for {purpose}.")
        return build_text_rows(texts, text_pairs)


def build_text_rows(texts: Sequence[str | list[Message]], text_pairs: Sequence[str] | None) -> list[Row]:
    if isinstance(texts, str):
        raise TypeError("`texts` must be a list of texts, not one string.")
    if text_pairs is not None and len(text_pairs) != len(texts):
        raise ValueError(f"There are {len(texts)} texts and {len(text_pairs)} text pairs.")
    rows = []
    for index, text in enumerate(texts):
        values: dict[str, object] = {"text": text} if isinstance(text, str) else {"messages": parse_messages(text)}
        rows.append(Row(f"Text {index}", values | ({"text_pair": text_pairs[index]} if text_pairs else {})))
    return rows


def _find_unused_name(name: str, used_names: set[str]) -> str:
    return name if name not in used_names else _find_unused_name(f"model_{name}", used_names)
