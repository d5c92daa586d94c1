"""`/v1/classify` and `/v1/embeddings`, through `Predictor`."""

import asyncio
import base64
import math
import threading
from collections.abc import Sequence

from starlette.responses import JSONResponse, Response
from torch import Tensor

from ..basis.tensor_bytes import to_bytes
from ..data.labels import Classification
from ..data.store import Example
from ..inference.predictor import Predictor
from ..inference.tasks import EmbeddingTask
from ..mixed_batch.planning import BASE
from .completions import describe_adapter
from .engines.base import NonFiniteOutputError
from .engines.encoder_worker import EncoderWorker
from .errors import RequestError
from .fairness import FairSlots
from .metrics import ServerMetrics
from .middleware import RequestContext
from .schemas import ClassificationRequest, EmbeddingRequest


class EncoderService:
    def __init__(self, predictor: Predictor, metrics: ServerMetrics) -> None:
        self.task, self.metrics, self.slots = predictor.task, metrics, FairSlots(predictor.batch_size)
        self.classifier = EncoderWorker[Classification](predictor.classify_examples)
        self.embedder = EncoderWorker[Tensor](
            lambda examples, adapters: list(predictor.embed_examples(examples, adapters))
        )
        self.task.options.max_length = self.task.max_length  # each request decides whether truncation is allowed
        self._tokenizer_lock = threading.Lock()  # truncation changes the tokenizer's state
        metrics.queued.set_function(self.slots.count_waiters)

    async def classify_texts(self, request: ClassificationRequest, context: RequestContext) -> Response:
        if context.adapter.vector is None:
            raise RequestError(400, "`model` must name an adapter, since each has its own classes.")
        columns = [_strip_texts(texts) for texts in (request.input, request.text_pair) if texts is not None]
        if len(set(map(len, columns))) > 1:
            raise RequestError(400, "`text_pair` must have as many texts as `input`.")
        examples = await asyncio.to_thread(self._tokenize_texts, columns, request.truncate)
        results = await self._predict_examples(self.classifier, examples, context)
        if not all(
            math.isfinite(value) for x in results for value in (x.score or 0, *(x.probabilities or {}).values())
        ):
            raise NonFiniteOutputError
        return self._build_response([result.to_dict(with_probabilities=True) for result in results], examples, context)

    async def embed_texts(self, request: EmbeddingRequest, context: RequestContext) -> Response:
        assert isinstance(self.task, EmbeddingTask)
        if request.dimensions not in (None, size := self.task.root.config.hidden_size):
            raise RequestError(400, f"`dimensions`: this model's embeddings have {size}.")
        texts = self.task.prepare_texts(
            [request.input] if isinstance(request.input, str) else request.input, request.input_type
        )
        examples = await asyncio.to_thread(self._tokenize_texts, [texts], request.truncate)
        embeddings = await self._predict_examples(self.embedder, examples, context)
        if not all(embedding.isfinite().all() for embedding in embeddings):
            raise NonFiniteOutputError
        is_base64 = request.encoding_format == "base64"
        values = [base64.b64encode(to_bytes(x)).decode() if is_base64 else x.tolist() for x in embeddings]
        return self._build_response([{"object": "embedding", "embedding": x} for x in values], examples, context)

    def _tokenize_texts(self, columns: list[list[str]], allows_truncation: bool) -> list[Example]:
        with self._tokenizer_lock:
            examples = self.task.tokenize_inputs(columns, [""] * len(columns[0]))
        for index, example in enumerate(examples):
            if not example["input_ids"]:
                raise RequestError(400, f"Input {index} is empty.")
            if example["length"] > self.task.max_length and not allows_truncation:
                message = f"Input {index} has {example['length']:,} tokens, and the model's maximum context length is"
                raise RequestError(
                    400,
                    f'{message} {self.task.max_length:,}. Shorten it, or send "truncate": true.',
                    "context_length_exceeded",
                )
        return examples

    async def _predict_examples[Result](
        self, worker: EncoderWorker[Result], examples: list[Example], context: RequestContext
    ) -> list[Result]:
        async def predict_example(example: Example) -> Result:
            async with self.slots.hold_slot(context.owner):
                return await worker.predict_example(
                    example, BASE if context.adapter.vector is None else context.adapter.vector
                )

        # Slots are granted in order of arrival, so texts of similar length share a batch.
        order = sorted(range(len(examples)), key=lambda index: len(examples[index]["input_ids"]))
        results = dict(zip(order, await asyncio.gather(*(predict_example(examples[i]) for i in order)), strict=True))
        return [results[index] for index in range(len(examples))]

    def _build_response(
        self, items: Sequence[dict[str, object]], examples: list[Example], context: RequestContext
    ) -> Response:
        token_count = sum(len(example["input_ids"]) for example in examples)
        self.metrics.tokens.labels("prompt").inc(token_count)
        data = [{"index": index} | item for index, item in enumerate(items)]
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        return JSONResponse({"object": "list", "data": data, "usage": usage} | describe_adapter(context.adapter))


def _strip_texts(texts: str | list[str]) -> list[str]:
    """As in training."""
    return [text.strip() for text in ([texts] if isinstance(texts, str) else texts)]
