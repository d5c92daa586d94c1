"""`loraxs serve`."""

import signal
import sys

from ..serving.app import serve_adapters
from ..serving.options import ServeOptions
from .parsing import RedactingParser, add_plain_flags


def run_serve(arguments: list[str]) -> None:
    epilog = "With --engine vllm, any further flags are vLLM's engine arguments."
    parser = RedactingParser("loraxs serve", epilog=epilog, allow_abbrev=False)
    add_plain_flags(parser, ServeOptions)
    options, vllm_arguments = parser.parse_known_args(arguments)
    # uvicorn raises SIGTERM again after draining. The default handler would then skip Python's cleanup.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    serve_adapters(vllm_arguments=vllm_arguments, **vars(options))
