"""`/v1/classify`, `/v1/rerank` and `/v1/embeddings`: the texts of concurrent requests share batches."""

import base64
import copy
import math
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from starlette.responses import JSONResponse, Response
from torch import Tensor

from ..basis.arithmetic import to_bytes
from ..data.labels import Classification
from ..data.rows import Example, Row
from ..inference.predictor import Predictor, build_text_rows
from ..tasks.base import PredictionOptions, Task
from ..tasks.reranking import RerankingTask, rank_results
from .admission import RequestContext
from .batcher import FairBatcher
from .catalog import ServerMetrics
from .completions import describe_adapter
from .engines import NonFiniteOutputError
from .fairness import FairExecutor
from .schemas import ClassificationRequest, EmbeddingRequest, Json, RequestError, RerankRequest, to_list

_INLINE_CHARACTERS = 8000  # more are tokenized on a thread, so that they delay no other request
_MAX_QUERY_CHARACTERS = 2_000_000  # the query is tokenized once for each document


class EncoderService:
    def __init__(self, predictor: Predictor, metrics: ServerMetrics) -> None:
        self.predictor = predictor
        self.task = predictor.task.with_options(max_length=predictor.task.max_length)  # a request may allow truncation
        self.metrics = metrics
        self.batcher = FairBatcher(predictor)
        self._executor = FairExecutor(1)
        # Truncation changes a tokenizer's state, so the executor's thread has its own.
        self._executor_task = replace(self.task, tokenizer=copy.deepcopy(self.task.tokenizer))
        metrics.queued.set_function(self.batcher.count_waiting)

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
        if sum(len(text) for row in rows for text in row.values.values()) <= _INLINE_CHARACTERS:
            examples = self._tokenize_rows(self.task, rows, options, truncate)
        else:
            tokenize = partial(self._tokenize_rows, self._executor_task, rows, options, truncate)
            examples = await self._executor.run_function(context.user, tokenize)
        results = await self.batcher.predict_examples(examples, context.adapter.get_name_or_vector(), context.user)
        token_count = sum(len(example["input_ids"]) for example in examples)
        self.metrics.tokens.labels("prompt").inc(token_count)
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        return results, usage

    def _tokenize_rows(self, task: Task, rows: list[Row], options: PredictionOptions, truncate: bool) -> list[Example]:
        examples = task.encode_inputs(rows, options)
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
