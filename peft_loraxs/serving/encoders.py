"""`/v1/classify`, `/v1/rerank` and `/v1/embeddings`: the texts of concurrent requests share batches."""

import asyncio
import base64
import math
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import cast

from starlette.responses import JSONResponse, Response
from torch import Tensor

from ..basis.arithmetic import to_bytes
from ..checkpoint.vectors import AdapterVector
from ..data.labels import Classification
from ..data.rows import Example, Row
from ..inference.predictor import Predictor, build_text_rows
from ..tasks.base import PredictionOptions
from ..tasks.reranking import RerankingTask, rank_results
from .admission import RequestContext, ServerMetrics
from .completions import describe_adapter
from .engines import NonFiniteOutputError
from .fairness import FairSlots
from .schemas import ClassificationRequest, EmbeddingRequest, Json, RequestError, RerankRequest, to_list

_MAX_QUERY_CHARACTERS = 2_000_000  # the query is tokenized once for each document


class EncoderService:
    def __init__(self, predictor: Predictor, metrics: ServerMetrics) -> None:
        self.predictor = predictor
        self.task = predictor.task.with_options(max_length=predictor.task.max_length)  # a request may allow truncation
        self.metrics = metrics
        self.slots = FairSlots(predictor.batch_size)
        self._tokenizer_lock = threading.Lock()  # truncation changes the tokenizer's state
        self._executor = ThreadPoolExecutor(1)
        self._pending: list[tuple[Example, str | AdapterVector, asyncio.Future]] = []
        self._worker: asyncio.Task[None] | None = None
        metrics.queued.set_function(self.slots.count_waiters)

    async def classify_texts(self, context: RequestContext) -> Response:
        request = ClassificationRequest.from_body(context.body)
        if context.adapter.vector is None:
            raise RequestError(400, "`model` must name an adapter, since each has its own classes.")
        texts = to_list(request.input)
        text_pairs = None if request.text_pair is None else to_list(request.text_pair)
        if text_pairs is not None and len(text_pairs) != len(texts):
            raise RequestError(400, "`text_pair` must have as many texts as `input`.")
        rows = build_text_rows(texts, text_pairs)
        return await self._create_response(context, rows, PredictionOptions(), request.truncate, _format_classification)

    async def rank_documents(self, context: RequestContext) -> Response:
        request = RerankRequest.from_body(context.body)
        if context.adapter.vector is None and cast(RerankingTask, self.task).get_base_labels() is None:
            raise RequestError(400, "`model` must name an adapter, since the base model is not a reranker.")
        if len(request.query) * len(request.documents) > _MAX_QUERY_CHARACTERS:
            raise RequestError(
                400, f"The length of `query` times the number of `documents` may be {_MAX_QUERY_CHARACTERS:,}."
            )
        texts = [x if isinstance(x, str) else x.get("text", "") for x in request.documents]
        rows = build_text_rows([request.query] * len(texts), texts)
        predictions, usage = await self._predict_rows(context, rows, PredictionOptions(), request.truncate)
        if any("score" not in _format_classification(prediction) for prediction in predictions):
            raise RequestError(400, "This adapter has several classes, so it cannot rank documents.")
        results = [
            ranked._asdict() | ({"document": {"text": texts[ranked.index]}} if request.return_documents else {})
            for ranked in rank_results(predictions)[: request.top_n]
        ]
        return JSONResponse(
            {"id": uuid.uuid4().hex, "results": results, "usage": usage} | describe_adapter(context.adapter)
        )

    async def embed_texts(self, context: RequestContext) -> Response:
        request = EmbeddingRequest.from_body(context.body)
        if request.dimensions not in (None, self.task.root.config.hidden_size):
            raise RequestError(400, f"`dimensions`: this model's embeddings have {self.task.root.config.hidden_size}.")
        rows = build_text_rows(to_list(request.input), None)
        format_result = partial(_format_embedding, is_base64=request.encoding_format == "base64")
        return await self._create_response(
            context, rows, PredictionOptions(input_type=request.input_type), request.truncate, format_result
        )

    async def _create_response(
        self,
        context: RequestContext,
        rows: list[Row],
        options: PredictionOptions,
        truncate: bool,
        format_result: Callable,
    ) -> Response:
        results, usage = await self._predict_rows(context, rows, options, truncate)
        data = [{"index": index} | format_result(result) for index, result in enumerate(results)]
        return JSONResponse({"object": "list", "data": data, "usage": usage} | describe_adapter(context.adapter))

    async def _predict_rows(
        self, context: RequestContext, rows: list[Row], options: PredictionOptions, truncate: bool
    ) -> tuple[list, Json]:
        """Return the prediction of each row, and the request's `usage`."""
        examples = await asyncio.to_thread(self._tokenize_rows, rows, options, truncate)
        # Slots are granted in order of arrival, so texts of similar length share a batch.
        order = sorted(range(len(examples)), key=lambda index: len(examples[index]["input_ids"]))
        results = await asyncio.gather(*(self._predict_example(examples[index], context) for index in order))
        token_count = sum(len(example["input_ids"]) for example in examples)
        self.metrics.tokens.labels("prompt").inc(token_count)
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        return [result for _, result in sorted(zip(order, results, strict=True))], usage

    def _tokenize_rows(self, rows: list[Row], options: PredictionOptions, truncate: bool) -> list[Example]:
        with self._tokenizer_lock:
            examples = self.task.encode_inputs(rows, options)
        for index, example in enumerate(examples):
            if not example["input_ids"]:
                raise RequestError(400, f"Input {index} is empty.")
            if example["length"] > self.task.max_length and not truncate:
                raise RequestError(
                    400,
                    f"Input {index} has {example['length']:,} tokens, and the model's maximum context length is "
                    f'{self.task.max_length:,}. Shorten it, or send "truncate": true.',
                    "context_length_exceeded",
                )
        return examples

    async def _predict_example(self, example: Example, context: RequestContext) -> object:
        async with self.slots.hold_slot(context.user):
            future = asyncio.get_running_loop().create_future()
            self._pending.append((example, context.adapter.get_name_or_vector(), future))
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._drain_pending())
            return await future

    async def _drain_pending(self) -> None:
        while batch := [item for item in self._pending if not item[2].cancelled()]:
            self._pending = []
            examples, adapters, futures = zip(*batch, strict=True)
            work = asyncio.wrap_future(
                self._executor.submit(self.predictor.predict_examples, examples, adapters, PredictionOptions())
            )
            await asyncio.wait([work])
            for index, future in enumerate(futures):
                if future.cancelled():
                    continue
                if error := work.exception():
                    future.set_exception(error)
                else:
                    future.set_result(work.result()[index])


def _format_classification(result: Classification) -> Json:
    if not all(map(math.isfinite, (result.score or 0, *(result.probabilities or {}).values()))):
        raise NonFiniteOutputError
    return result.to_dict(with_probabilities=True)


def _format_embedding(embedding: Tensor, is_base64: bool) -> Json:
    if not embedding.isfinite().all():
        raise NonFiniteOutputError
    return {
        "object": "embedding",
        "embedding": base64.b64encode(to_bytes(embedding)).decode() if is_base64 else embedding.tolist(),
    }
