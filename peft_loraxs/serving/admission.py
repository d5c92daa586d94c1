"""What every request passes before its route: the key, the `Host` check, the limits, its adapter, and the metrics."""

import asyncio
import ipaddress
import json
import os
import time
from collections.abc import AsyncGenerator, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..inference.loading import AdapterSource, ModelOptions
from .catalog import Caller, Catalog
from .engines import ServedAdapter
from .fairness import FairSlots
from .schemas import RequestError

_BODY_TIMEOUT_SECONDS = 30


@dataclass(kw_only=True)
class ServeOptions(ModelOptions):
    """Serve a bank or one adapter through an OpenAI-compatible API.

    Args:
        adapter: A bank's file or postgresql:// URL, or one adapter's directory or Hub id.
        engine: What runs a language model. With vllm, any further flags are its engine arguments.
        host: Any address but loopback needs an API key, or a bank that has keys.
        port: The TCP port.
        api_key: The operator's key, which opens every name. By default, $LORAXS_API_KEY.
        allowed_hosts: Values of the Host header to accept without a key, besides loopback.
        batch_size: The most sequences that run at once.
        kv_cache_bytes: The most memory for the running sequences' keys and values. By default, half of what is free.
        max_requests: The most requests, running and waiting.
        max_request_bytes: The largest body of a request, except for a file.
        training_workers: Accept training jobs, and start this many workers. Without it, no route changes the bank.
        max_job_seconds: A job of those workers that runs for longer fails.
    """

    adapter: AdapterSource = field(repr=False)
    engine: Literal["transformers", "vllm"] = "transformers"
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default_factory=lambda: os.environ.get("LORAXS_API_KEY"), repr=False)
    allowed_hosts: list[str] | None = None
    batch_size: int = 64
    kv_cache_bytes: int | None = None
    max_requests: int = 256
    max_request_bytes: int = 1 << 20
    training_workers: int | None = None
    max_job_seconds: float = 3600


@dataclass
class RequestContext:
    """A POST request's state, in `scope["context"]`."""

    body: dict[str, Any]  # JSON
    adapter: ServedAdapter
    user: Hashable  # what fairness counts by
    arrival_time: float


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, catalog: Catalog, options: ServeOptions, post_paths: Collection[str]) -> None:
        self.app = app
        self.catalog = catalog
        self.options = options
        self.post_paths = post_paths
        self.queue = FairSlots(options.max_requests)
        self.metrics = catalog.metrics
        self.metrics.admitted.set_function(lambda: self.queue.used_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        has_started = False
        scope["route_path"] = scope["path"].removeprefix(scope.get("root_path", ""))

        async def count_response(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                path = scope["route_path"]
                route = path if path in (*self.post_paths, "/health", "/metrics", "/v1/models") else "other"
                self.metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        try:
            await self._handle_request(scope, receive, count_response)
        except Exception as exception:
            error = RequestError.from_exception(exception)
            self.metrics.errors.labels(error.status).inc()
            if not has_started:
                await error.to_response()(scope, receive, count_response)
        return None

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["route_path"] == "/health":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        arrival_time = time.perf_counter()
        scheme, _, key = headers.get("authorization", "").rpartition(" ")
        scope["caller"] = caller = await self.catalog.authenticate_caller(
            key if scheme.lower() in ("", "bearer") else ""
        )
        if not caller.has_key:
            self._check_host(headers.get("host", ""))
        is_prediction = scope["method"] == "POST" and scope["route_path"] in self.post_paths
        if scope["method"] == "GET" or (self.options.training_workers is not None and not is_prediction):
            return await self.app(scope, receive, send)
        if not is_prediction:
            raise RequestError(404, "There is no such route.")
        body = await read_json(headers, receive, self.options.max_request_bytes)
        adapter = await self._find_adapter(caller, body)
        # Each customer of a bank is one user. Any other request is its own.
        context = RequestContext(body, adapter, object() if adapter.revision is None else adapter.name, arrival_time)
        if not self.queue.try_acquire(context.user):
            raise RequestError(429, "The server, or this model's share of it, is full. Try again shortly.")
        scope["context"] = context
        return await self._run_while_connected(scope, receive, send, context.user)

    def _check_host(self, header: str) -> None:
        """A web page can reach loopback through a DNS name of its own, and would then need no key."""
        host = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
        allowed = {
            name.strip().lower() for item in self.options.allowed_hosts or () for name in item.strip("[]").split(",")
        }
        if not is_loopback(host) and allowed.isdisjoint((host.lower(), header.lower(), "*")):
            raise RequestError(403, "This `Host` is not allowed without an API key. List it in `allowed_hosts=`.")

    async def _find_adapter(self, caller: Caller, body: dict[str, Any]) -> ServedAdapter:
        name = body.get("model")
        revision = body.pop("revision", None)
        if not isinstance(name, str):
            raise RequestError(400, "`model` must name an adapter, or the base model.")
        if revision is not None and not (
            str(revision).isascii() and str(revision).isdigit() and len(str(revision)) < 19
        ):
            raise RequestError(400, "`revision` must be a number, such as a response's `system_fingerprint`.")
        return await self.catalog.find_adapter(caller, name, None if revision is None else int(revision))

    async def _run_while_connected(self, scope: Scope, receive: Receive, send: Send, user: Hashable) -> None:
        """When a client disconnects, its request is cancelled."""
        is_released = False

        def release_slot() -> None:
            nonlocal is_released
            if not is_released:
                is_released = True
                self.queue.release_slot(user)

        async def send_and_release(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                release_slot()  # before the client can send its next request
            await send(message)

        work = asyncio.ensure_future(self.app(scope, asyncio.Future, send_and_release))
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: is_released or work.cancel())
        try:
            await asyncio.wait([work])
        finally:
            disconnect.cancel()
            work.cancel()
            release_slot()
        if not work.cancelled():
            work.result()


async def read_body(headers: Headers, receive: Receive, limit: int, timeout: float) -> AsyncGenerator[bytes]:
    deadline = asyncio.get_running_loop().time() + timeout
    size = 0
    message: Message = {"more_body": True}
    while message.get("more_body") and max(size, int(headers.get("content-length", 0))) <= limit:
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise RequestError(408, "The request's body took too long to arrive.") from None
        if message["type"] == "http.disconnect":
            raise RequestError(400, "The request's body is incomplete.")
        size += len(message.get("body", b""))
        yield message.get("body", b"")
    if message.get("more_body") or size > limit:
        raise RequestError(413, f"A request may have {limit:,} bytes.")


async def read_json(headers: Headers, receive: Receive, limit: int) -> dict[str, Any]:
    if not headers.get("content-type", "").startswith("application/json"):  # which a web page cannot send unasked
        raise RequestError(415, "Send JSON, with the header Content-Type: application/json.")
    try:
        data = b"".join([chunk async for chunk in read_body(headers, receive, limit, _BODY_TIMEOUT_SECONDS)])
        json.dumps(body := json.loads(data), ensure_ascii=False).encode()  # fails on half of a surrogate pair
    except ValueError, RecursionError:
        raise RequestError(400, "The request's body is not valid JSON in valid Unicode.") from None
    if not isinstance(body, dict):
        raise RequestError(400, "The request's body must be a JSON object.")
    return body


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
