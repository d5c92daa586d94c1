"""Chooses the command, prints its log, and reports errors without a traceback."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..files.directories import redact_passwords
from .parsing import format_flags

# The module and the function of each command. Only the one that runs is imported.
_COMMANDS = {
    "train": ("commands.run_train", "Fine-tune one adapter, or one for each customer in a bank."),
    "evaluate": ("commands.run_evaluate", "Print an adapter's loss and metrics on a dataset."),
    "generate": ("commands.run_generate", "Complete, classify or embed a prompt or a file."),
    "predict": ("commands.run_generate", "The same, by the name that suits a classifier."),
    "serve": ("commands.run_serve", "Serve a bank or an adapter through an OpenAI-compatible API."),
    "worker": ("commands.run_worker", "Apply the training jobs that a server has accepted."),
    "bank": ("bank.run_bank", "Manage a bank's entries, revisions and keys."),
    "inspect": ("commands.run_inspect", "Show each layer's rank, strength and fit."),
    "export": ("commands.run_export", "Write a compact file, a LoRA, a GGUF or a merged model."),
    "import": ("commands.run_import", "Convert a checkpoint of the LoRA-XS authors' code."),
    "push": ("commands.run_push", "Upload an adapter to the Hub."),
}
_EXTRAS = {"psycopg": "postgres", "psycopg_pool": "postgres", "trl": "feedback", "sentence_transformers": "embeddings"}


class _FlagFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return format_flags(super().format(record))


def main(argv: Sequence[str] | None = None) -> None:
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or [""]
    if name not in _COMMANDS:
        listing = "\n".join(f"  {name:9} {summary}" for name, (_, summary) in _COMMANDS.items())
        print(f"usage: loraxs COMMAND [--flag VALUE ...] [--help]\n\n{listing}")
        sys.exit(0 if name in ("-h", "--help") else "loraxs: choose one of these commands.")
    logger = logging.getLogger("peft_loraxs")
    handler = logging.StreamHandler(sys.stderr)  # results go to stdout
    handler.setFormatter(_FlagFormatter())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        module_name, function_name = _COMMANDS[name][0].split(".")
        command = getattr(import_module(f".{module_name}", __package__), function_name)
        if argv is None:  # in its own process: each full collection would scan every imported module
            gc.freeze()
            atexit.register(gc.unfreeze)  # or triton reports its frozen objects as leaks
        command(arguments)
    except KeyboardInterrupt:
        sys.exit("loraxs: interrupted.")
    except Exception as error:
        if os.environ.get("LORAXS_DEBUG"):
            raise
        sys.exit(f"loraxs: {redact_passwords(format_flags(_describe_error(error, name)))}")
    finally:
        logger.removeHandler(handler)


def _describe_error(error: Exception, command: str) -> str:
    if isinstance(error, ModuleNotFoundError):
        extra = _EXTRAS.get(
            error.name or "",
            "serve" if command == "serve" and error.name not in ("datasets", "ijson", "scipy") else "train",
        )
        return f"{error.name} is missing. Install it, or peft_loraxs with its `{extra}` extra."
    if isinstance(error, ValueError | OSError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error} (LORAXS_DEBUG=1 shows where.)"
