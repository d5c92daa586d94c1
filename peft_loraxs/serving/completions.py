"""`/v1/completions` and `/v1/chat/completions`: the progress of a request as OpenAI's objects."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from itertools import accumulate

from starlette.responses import Response, StreamingResponse

from .admission import RequestContext
from .engines import ServedAdapter, Token
from .generation import GenerationService, Progress, collect_progress
from .schemas import ChatRequest, CompletionRequest, Json, RequestError

_LONG_FORMATTING_SECONDS = 0.002


async def create_completion(
    service: GenerationService, request: CompletionRequest | ChatRequest, context: RequestContext
) -> Response:
    generation = await service.prepare_generation(request, context)
    formatter = _ChoiceFormatter(service, request, len(generation.choices))
    is_chat = isinstance(request, ChatRequest)
    header = describe_adapter(context.adapter) | {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "chat.completion" + ".chunk" * request.stream if is_chat else "text_completion",
        "created": int(time.time()),
    }

    def get_usage() -> Json:
        prompt = generation.prompt_token_count
        completion = generation.completion_token_count
        return {
            "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        }

    async def stream_events() -> AsyncIterator[str]:
        try:
            async with aclosing(service.stream_progress(generation, context)) as stream:
                async for x in stream:
                    if x.content or x.reasoning or x.tool_calls or x.finish_reason or formatter.has_logprobs:
                        async with _share_interpreter():
                            event = format_event(header | {"choices": [formatter.format_choice(x)]})
                        yield event
            if request.stream_options.get("include_usage"):
                yield format_event(header | {"choices": []} | get_usage())
        except RequestError as error:
            service.metrics.errors.labels(error.status).inc()
            yield format_event({"error": error.to_dict()})
        yield "data: [DONE]\n\n"

    if request.stream:
        return StreamingResponse(stream_events(), media_type="text/event-stream")
    results = await collect_progress(service.stream_progress(generation, context), len(generation.choices))
    choices = []
    for result in results:
        async with _share_interpreter():
            choices.append(json.dumps(formatter.format_choice(result), ensure_ascii=False, allow_nan=False))
    fields = json.dumps(header | get_usage(), ensure_ascii=False).removesuffix("}")
    return Response(f'{fields}, "choices": [{", ".join(choices)}]}}', media_type="application/json")


@asynccontextmanager
async def _share_interpreter() -> AsyncIterator[None]:
    """Formatting holds the GIL, which the engine needs for every operation. So a long one is followed by a pause."""
    start = time.thread_time()
    yield
    if (seconds := time.thread_time() - start) > _LONG_FORMATTING_SECONDS:
        await asyncio.sleep(seconds)


def describe_adapter(adapter: ServedAdapter) -> Json:
    return {"model": adapter.name, "system_fingerprint": None if adapter.revision is None else str(adapter.revision)}


def format_event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


class _ChoiceFormatter:
    def __init__(self, service: GenerationService, request: CompletionRequest | ChatRequest, choice_count: int) -> None:
        self.vocabulary = service.vocabulary
        self.request = request
        self.has_logprobs = request.logprobs if isinstance(request, ChatRequest) else request.logprobs is not None
        self.offsets = [0] * choice_count
        self.call_counts = [0] * choice_count
        self.started = set[int]()

    def format_choice(self, progress: Progress) -> Json:
        logprobs = self._format_logprobs(progress) if self.has_logprobs else None
        choice = {"index": progress.index, "logprobs": logprobs, "finish_reason": progress.finish_reason}
        if isinstance(self.request, CompletionRequest):
            return choice | {"text": progress.content}
        message: Json = {} if progress.index in self.started else {"role": "assistant"}
        self.started.add(progress.index)
        message["content"] = None if progress.tool_calls and not progress.content.strip() else progress.content
        if progress.reasoning:  # clients read one name or the other
            text = progress.reasoning if self.request.stream else progress.reasoning.strip()
            message |= {"reasoning_content": text, "reasoning": text}
        for call in progress.tool_calls:
            entry: Json = {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            message.setdefault("tool_calls", []).append(
                entry | ({"index": self.call_counts[progress.index]} if self.request.stream else {})
            )
            self.call_counts[progress.index] += 1
        return choice | {"delta" if self.request.stream else "message": message}

    def _format_logprobs(self, progress: Progress) -> Json:
        entries = [
            self._format_token(token)
            | {"top_logprobs": [self._format_token(Token(*x)) for x in (token.top_logprobs or {}).items()]}
            for token in progress.tokens
        ]
        if isinstance(self.request, ChatRequest):
            return {"content": entries}
        *offsets, self.offsets[progress.index] = accumulate(
            (len(x["token"]) for x in entries), initial=self.offsets[progress.index]
        )
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {x["token"]: x["logprob"] for x in reversed(entry["top_logprobs"])} or None for entry in entries
            ],
            "text_offset": offsets,
        }

    def _format_token(self, token: Token) -> Json:
        data = self.vocabulary.get_token_bytes(token.id)
        return {"token": data.decode(errors="replace"), "logprob": token.logprob, "bytes": list(data)}
