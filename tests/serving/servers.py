"""Servers on loopback, started as users start them."""

import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import openai
from starlette.testclient import TestClient

from peft_loraxs.serving.app import create_app

from ..helpers import ROOT, find_free_port


def open_client(adapter, **options):
    """A server in this process."""
    return TestClient(create_app(adapter, **options), base_url="http://127.0.0.1")


def wait_until_healthy(port, is_running):
    deadline = time.monotonic() + 600
    while is_running() and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return
        time.sleep(0.1)
    raise AssertionError("The server did not start.")


@contextmanager
def start_server(*arguments, python=sys.executable):
    port = find_free_port()
    command = [python, "-m", "peft_loraxs.cli", "serve", "--port", port, "--api_key", "secret", *arguments]
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, start_new_session=True) as process:
        try:
            wait_until_healthy(port, lambda: process.poll() is None)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret", max_retries=0, timeout=120)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
