"""`/v1/responses`, without stored state: each request is translated to a chat."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing

from starlette.responses import JSONResponse, Response, StreamingResponse

from ..data.conversations import parse_content
from .admission import RequestContext
from .completions import describe_adapter, format_event
from .generation import Generation, GenerationService, Progress
from .schemas import ChatRequest, Json, RequestError, ResponsesRequest

# For each kind of item with text: the type of its part, which also names its events.
_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}


async def create_response(service: GenerationService, request: ResponsesRequest, context: RequestContext) -> Response:
    generation = await service.prepare_generation(_translate_request(request), context)
    builder = _ResponseBuilder(request, context, generation)

    async def iter_events() -> AsyncIterator[Json]:
        yield {"type": "response.created", "response": builder.response}
        async with aclosing(service.stream_progress(generation, context)) as stream:
            async for progress in stream:
                for event in builder.add_progress(progress):
                    yield event

    async def stream_events() -> AsyncIterator[str]:
        number = 0
        try:
            async with aclosing(iter_events()) as events:  # type: ignore[type-var]
                async for event in events:
                    yield f"event: {event['type']}\n{format_event(event | {'sequence_number': number})}"
                    number += 1
        except RequestError as error:
            service.metrics.errors.labels(error.status).inc()
            yield f"event: error\n{format_event(error.to_dict() | {'type': 'error', 'sequence_number': number})}"
            failed = builder.response | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
            event = {"type": "response.failed", "response": failed, "sequence_number": number + 1}
            yield f"event: response.failed\n{format_event(event)}"

    if request.stream:
        return StreamingResponse(stream_events(), media_type="text/event-stream")
    async for _ in iter_events():
        pass
    return JSONResponse(builder.response)


def _translate_request(request: ResponsesRequest) -> ChatRequest:
    if any(tool.get("type") != "function" for tool in request.tools):
        raise RequestError(400, "`tools`: only the type function is supported.")
    messages: list[Json] = [{"role": "system", "content": request.instructions}] if request.instructions else []
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    for item in items:
        kind = item.get("type", "message")
        if kind in ("function_call", "reasoning") or item.get("role") == "assistant":  # parts of one assistant's turn
            if not messages or messages[-1].get("role") != "assistant":
                messages.append({"role": "assistant", "content": ""})
            if kind == "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                messages[-1].setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
            else:
                key = "reasoning_content" if kind == "reasoning" else "content"
                messages[-1][key] = messages[-1].get(key, "") + _join_text(item.get("content") or "")
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        else:
            raise RequestError(
                400, f"`input`: an item of type {str(kind)[:50]!r} is not supported. Nothing is stored here."
            )
    functions = [
        {key: tool[key] for key in ("name", "description", "parameters") if key in tool} for tool in request.tools
    ]
    shared = request.model_dump(
        include={"model", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "logit_bias", "seed"}
    )
    translated = {"messages": messages, "tools": functions, "response_format": request.text.get("format")}
    return ChatRequest.from_body(shared | translated | {"max_tokens": request.max_output_tokens})


def _join_text(content: object) -> str:
    try:
        return parse_content(content)
    except ValueError as error:
        raise RequestError(400, f"The request {error}") from None


class _ResponseBuilder:
    """Builds `response`, and yields the event of each change to it."""

    def __init__(self, request: ResponsesRequest, context: RequestContext, generation: Generation) -> None:
        self.generation = generation
        self.items = list[Json]()
        self.is_item_open = False
        self.response = request.model_dump(include={"instructions", "tools", "tool_choice", "parallel_tool_calls"})
        self.response |= {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        self.response |= describe_adapter(context.adapter) | {"status": "in_progress", "output": self.items}

    def add_progress(self, progress: Progress) -> Iterator[Json]:
        yield from self._add_text("reasoning", progress.reasoning)
        yield from self._add_text("message", progress.content)
        for call in progress.tool_calls:
            yield from self._open_item(
                {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
            )
            self.items[-1]["arguments"] = call.arguments
            yield self._build_event("function_call_arguments.delta", delta=call.arguments)
            yield self._build_event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        if progress.finish_reason:
            yield from self._close_item()
            prompt = self.generation.prompt_token_count
            completion = self.generation.completion_token_count
            usage: Json = {"input_tokens": prompt, "output_tokens": completion, "total_tokens": prompt + completion}
            usage |= {
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            }
            self.response |= {"status": "completed", "usage": usage}
            if progress.finish_reason == "length":
                self.response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            yield {"type": f"response.{self.response['status']}", "response": self.response}

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        is_continued = self.is_item_open and self.items[-1]["type"] == kind
        if not (text if is_continued else text.strip()):
            return
        if not is_continued:
            details: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open_item({"type": kind, "content": [], **details})
            self.items[-1]["content"].append(part := {"type": _PART_TYPES[kind], "text": "", "annotations": []})
            yield self._build_event("content_part.added", content_index=0, part=part)
        self.items[-1]["content"][0]["text"] += text
        yield self._build_event(f"{_PART_TYPES[kind]}.delta", content_index=0, delta=text, logprobs=[])

    def _open_item(self, item: Json) -> Iterator[Json]:
        yield from self._close_item()
        self.items.append(item | {"id": f"item_{uuid.uuid4().hex}", "status": "in_progress"})
        self.is_item_open = True
        yield self._build_event("output_item.added", item=self.items[-1])

    def _close_item(self) -> Iterator[Json]:
        if self.is_item_open:
            self.is_item_open = False
            self.items[-1]["status"] = "completed"
            for part in self.items[-1].get("content", ()):
                yield self._build_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
                yield self._build_event("content_part.done", content_index=0, part=part)
            yield self._build_event("output_item.done", item=self.items[-1])

    def _build_event(self, name: str, /, **fields: object) -> Json:
        return {
            "type": f"response.{name}",
            "item_id": self.items[-1]["id"],
            "output_index": len(self.items) - 1,
            **fields,
        }
