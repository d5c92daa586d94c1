"""The options of `serve_adapters`, which are also the flags of `loraxs serve`."""

import os
from dataclasses import dataclass, field
from typing import Literal

from ..inference.loading import AdapterSource, ModelOptions


@dataclass(kw_only=True)
class ServeOptions(ModelOptions):
    """Serve a bank or one adapter through an OpenAI-compatible API.

    Args:
        adapter: A bank's file or postgresql:// URL, or one adapter's directory or Hub id.
        engine: What runs a language model.
        host: Any address but loopback needs an API key, or a bank that has keys.
        port: The TCP port.
        api_key: The operator's key, which opens every name. By default, $LORAXS_API_KEY.
        allowed_hosts: Values of the Host header to accept without a key, besides loopback.
        batch_size: The most sequences that run at once.
        max_requests: The most requests, running and waiting.
        max_request_bytes: The largest body of a request.
    """

    adapter: AdapterSource = field(repr=False)
    engine: Literal["transformers", "vllm"] = "transformers"
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default_factory=lambda: os.environ.get("LORAXS_API_KEY"), repr=False)
    allowed_hosts: list[str] | None = None
    batch_size: int = 64
    max_requests: int = 256
    max_request_bytes: int = 1 << 20
