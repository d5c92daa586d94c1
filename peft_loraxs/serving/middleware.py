"""What every request passes before its route: the key, the `Host` check, the limits, and the lookup of its adapter."""

import asyncio
import ipaddress
import json
import time
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .catalog import Caller, Catalog
from .engines.base import ServedAdapter
from .errors import RequestError
from .fairness import FairSlots
from .options import ServeOptions

_BODY_TIMEOUT_SECONDS = 30


@dataclass
class RequestContext:
    """A POST request's state, in `scope["context"]`."""

    body: dict[str, Any]  # JSON
    adapter: ServedAdapter
    owner: Hashable  # what fairness counts by
    arrival_time: float


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, catalog: Catalog, options: ServeOptions, post_paths: Collection[str]) -> None:
        self.app, self.catalog, self.options, self.post_paths = app, catalog, options, post_paths
        self.queue, self.metrics = FairSlots(options.max_requests), catalog.metrics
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
                has_started, path = True, scope["route_path"]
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
        headers, arrival_time = Headers(scope=scope), time.perf_counter()
        scheme, _, key = headers.get("authorization", "").rpartition(" ")
        scope["caller"] = caller = await self.catalog.authenticate_caller(
            key if scheme.lower() in ("", "bearer") else ""
        )
        if not caller.has_key:
            self._check_host(headers.get("host", ""))
        if scope["method"] == "GET":
            return await self.app(scope, receive, send)
        if scope["method"] != "POST" or scope["route_path"] not in self.post_paths:
            raise RequestError(404, "There is no such route.")
        body = await self._read_body(headers, receive)
        adapter = await self._find_adapter(caller, body)
        # Each customer of a bank is one owner. Any other request is its own.
        context = RequestContext(body, adapter, object() if adapter.revision is None else adapter.name, arrival_time)
        if not self.queue.try_acquire(context.owner):
            raise RequestError(429, "The server, or this model's share of it, is full. Try again shortly.")
        scope["context"] = context
        return await self._run_while_connected(scope, receive, send, context.owner)

    def _check_host(self, header: str) -> None:
        """A web page can reach loopback through a DNS name of its own, and would then need no key."""
        host = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
        allowed = {
            name.strip().lower() for item in self.options.allowed_hosts or () for name in item.strip("[]").split(",")
        }
        if not is_loopback(host) and allowed.isdisjoint((host.lower(), header.lower(), "*")):
            raise RequestError(403, "This `Host` is not allowed without an API key. List it in --allowed_hosts.")

    async def _read_body(self, headers: Headers, receive: Receive) -> dict[str, Any]:
        if not headers.get("content-type", "").startswith("application/json"):  # which a web page cannot send unasked
            raise RequestError(415, "Send JSON, with the header Content-Type: application/json.")
        data, limit = bytearray(), self.options.max_request_bytes
        message: Message = {"more_body": True}
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                while message.get("more_body") and max(len(data), int(headers.get("content-length", 0))) <= limit:
                    message = await receive()
                    data += message.get("body", b"")
            if message.get("more_body") or len(data) > limit:
                raise RequestError(413, f"A request may have {limit:,} bytes.")
            json.dumps(body := json.loads(data), ensure_ascii=False).encode()  # fails on half of a surrogate pair
        except TimeoutError:
            raise RequestError(408, "The request's body took too long to arrive.") from None
        except ValueError, RecursionError:
            raise RequestError(400, "The request's body is not valid JSON in valid Unicode.") from None
        if not isinstance(body, dict):
            raise RequestError(400, "The request's body must be a JSON object.")
        return body

    async def _find_adapter(self, caller: Caller, body: dict[str, Any]) -> ServedAdapter:
        name, revision = body.get("model"), body.pop("revision", None)
        if not isinstance(name, str):
            raise RequestError(400, "`model` must name an adapter, or the base model.")
        if revision is not None and not (
            str(revision).isascii() and str(revision).isdigit() and len(str(revision)) < 19
        ):
            raise RequestError(400, "`revision` must be a number, such as a response's `system_fingerprint`.")
        return await self.catalog.find_adapter(caller, name, None if revision is None else int(revision))

    async def _run_while_connected(self, scope: Scope, receive: Receive, send: Send, owner: Hashable) -> None:
        """When a client disconnects, its request is cancelled."""
        is_released = False

        def release_slot() -> None:
            nonlocal is_released
            if not is_released:
                is_released = True
                self.queue.release_slot(owner)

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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
