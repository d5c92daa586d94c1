"""Completion tokens a second from `loraxs serve`, with 32 clients that each name another user of a bank.

python scripts/benchmarks/benchmark_serving.py [--transformers_serve] [--checkout DIR] [--url URL] [server flags]

Prompts have 20 to --longest_prompt tokens, and are sampled with top_p. The same server also runs them on the base
model. Every server stays loaded, and they take turns in each round.
"""

import argparse
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from measuring import Record, compare_jobs, report_result, time_job

from peft_loraxs import AdapterBank, LoraXSConfig

CLIENT_COUNT, TOKEN_COUNT = 32, 32
NAMES = [f"user{index}" for index in range(CLIENT_COUNT)]
WORDS = ["red", "house", "river", "small", "light", "tree", "paper", "north", "stone", "green", "music", "water"]
SERVE_COMMAND = [sys.executable, "-m", "peft_loraxs.cli", "serve"]
CREATE_OLDER_BANK = """
import sys, peft, torch, transformers
from peft_loraxs import AdapterBank, LoraXSConfig
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
bank = AdapterBank.create(sys.argv[2], peft.get_peft_model(base, LoraXSConfig(task_type="CAUSAL_LM")), "float16")
bank.update({name: 1e-4 * torch.randn(bank.vector_size) for name in sys.argv[3:]})
"""


@contextmanager
def start_server(command: list[str], directory: Path | None = None) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, "--port", str(port)], cwd=directory, stdout=sys.stderr) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            yield port
        finally:
            process.terminate()


def post_json(port: int, path: str, body: Record) -> Record:
    url, headers = f"http://127.0.0.1:{port}{path}", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        return json.load(response)


def request_completion(port: int, name: str, prompt_length: int) -> int:
    """Return the number of tokens. The prompt is random, so that no prefix is cached."""
    prompt = f"Write a long story with these words: {' '.join(random.choices(WORDS, k=prompt_length))}"
    body = {"model": name, "messages": [{"role": "user", "content": prompt}], "max_tokens": TOKEN_COUNT}
    response = post_json(port, "/v1/chat/completions", body | {"temperature": 0.8, "top_p": 0.9})
    return response["usage"]["completion_tokens"]


def measure_throughput(ports: list[int], names: list[str], longest_prompt: int) -> float:
    lengths = [round(20 * (longest_prompt / 20) ** (index * 11 % 32 / 31)) for index in range(CLIENT_COUNT)]
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        token_count, seconds = time_job(lambda: sum(pool.map(request_completion, ports * CLIENT_COUNT, names, lengths)))
    return token_count / seconds


def measure_long_prompt(port: int) -> dict[str, float]:
    """Return the seconds that short requests take alone, and beside a prompt of 4,000 tokens."""
    run_short = partial(measure_throughput, [port], NAMES, 20)
    with ThreadPoolExecutor(1) as pool:
        alone = compare_jobs({"alone": run_short}, 3)
        pool.submit(request_completion, port, NAMES[0], 4000)
        time.sleep(0.2)
        return alone | {"beside a long prompt": time_job(run_short)[1]}


@contextmanager
def write_continuously(bank: AdapterBank) -> Iterator[None]:
    is_done = threading.Event()

    def write_entries() -> None:
        while not is_done.wait(0.1):
            bank[random.choice(NAMES)] = 1e-4 * torch.randn(bank.vector_size)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write_entries)
        yield
        is_done.set()
        writer.result()


def run_benchmark(options: argparse.Namespace, flags: list[str], directory: Path, stack: ExitStack) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    model = peft.get_peft_model(base, LoraXSConfig(task_type="CAUSAL_LM"))
    flags, targets = ["--batch_size", str(CLIENT_COUNT), "--dtype", options.dtype, *flags], {}
    locations = {"loraxs": str(directory / "bank")}
    if options.url:
        locations["loraxs on PostgreSQL"] = f"{options.url}?bank={uuid.uuid4().hex}"
    for title, location in locations.items():
        bank = AdapterBank.create(location, model, "float16")
        bank.update({name: 1e-4 * torch.randn(bank.vector_size) for name in NAMES})
        command = [*SERVE_COMMAND, "--adapter", location, *flags]
        targets[title] = [stack.enter_context(start_server(command)) for _ in range(2 if options.url else 1)], NAMES
        if options.url:
            stack.enter_context(write_continuously(bank))
    base_names = [options.model] * CLIENT_COUNT
    if not options.url:
        targets["loraxs, base model"] = targets["loraxs"][0], base_names
    if options.transformers_serve:
        command = ["transformers", "serve", options.model, "--continuous-batching", "--host", "127.0.0.1"]
        command += ["--dtype", options.dtype, "--cb-max-memory-percent", "0.2"]
        targets["transformers serve"] = [stack.enter_context(start_server(command))], base_names
    if options.checkout:
        path = str(directory / "older")
        subprocess.run([sys.executable, "-c", CREATE_OLDER_BANK, options.model, path, *NAMES], cwd=options.checkout)
        server = start_server([*SERVE_COMMAND, "--adapter", path, *flags], options.checkout)
        targets["other checkout"] = [stack.enter_context(server)], NAMES
    for ports, names in targets.values():
        measure_throughput(ports, names, 20)
    rounds = [
        {title: measure_throughput(*target, options.longest_prompt) for title, target in targets.items()}
        for _ in range(options.rounds)
    ]
    report_result(
        options.results, tokens_per_s={title: statistics.median(x[title] for x in rounds) for title in targets}
    )
    if options.long_prompt:
        report_result(options.results, seconds=measure_long_prompt(targets["loraxs"][0][0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--longest_prompt", type=int, default=2000)
    parser.add_argument("--long_prompt", action="store_true", help="also time short requests beside a long one")
    parser.add_argument("--transformers_serve", action="store_true", help="also time that, on the base model")
    parser.add_argument("--checkout", type=Path, help="also time the server of another version, in this directory")
    parser.add_argument("--url", help="compare this PostgreSQL database with SQLite: two replicas beside a writer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as exit_stack:
        run_benchmark(*parser.parse_known_args(), Path(scratch), exit_stack)
