"""Many small customers: python scripts/benchmarks/benchmark_customers.py COMMAND --data DIR

chat      train_bank for customers of 8 chats, against a loop of TRL with LoRA, at equal steps
encoders  one text a request from 32 customers, against the model in Python
fairness  one customer's small request beside another's heavy ones

DIR has the directories banking77 and e2e.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import psutil
import transformers
from benchmark_serving import NAMES, SERVE_COMMAND, post_json, start_server
from measuring import Record, compare_jobs, measure_peak_mb, read_jsonl, report_result, time_job

from peft_loraxs.training import train_bank

MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure_chat(options: argparse.Namespace, directory: Path) -> None:
    """Both take 24 steps of one chat for each customer. TRL's time for each customer is that of the first few."""
    import datasets
    import trl

    descriptions = random.Random(0).sample(read_jsonl(options.data / "e2e/train.jsonl"), 8 * options.customers)
    turns = [
        [{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x["completion"]}]
        for x in descriptions
    ]
    rows = [{"customer": str(index // 8), "messages": messages} for index, messages in enumerate(turns)]
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    (_, peak_mb), seconds = time_job(
        lambda: measure_peak_mb(lambda: train_bank(base, rows, directory / "bank", "customer"))
    )

    def train_peer(customer: int) -> None:
        data = datasets.Dataset.from_list([{"prompt": x[:1], "completion": x[1:]} for x in turns[8 * customer :][:8]])
        settings = {"bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "disable_tqdm": True}
        config = trl.SFTConfig(directory, per_device_train_batch_size=1, **settings)
        lora = peft.LoraConfig(r=16, target_modules="all-linear")
        trainer = trl.SFTTrainer(base, config, train_dataset=data, processing_class=tokenizer, peft_config=lora)
        trainer.train()
        trainer.model.unload()

    peer_seconds = statistics.mean(time_job(lambda customer=customer: train_peer(customer))[1] for customer in range(3))
    report_result(None, seconds_each=seconds / options.customers, trl_seconds_each=peer_seconds, peak_mb=peak_mb)


async def send_requests(port: int, path: str, name: str, texts: list[str]) -> None:
    """A minimal client on one connection, so that it takes little of the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for text in texts:
        body = json.dumps({"model": name, "input": text} | ({"encoding_format": "base64"} if "embed" in path else {}))
        headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        assert b" 200 " in head
        await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
    writer.close()


def create_encoder_bank(options: argparse.Namespace, path: Path, is_embedding: bool) -> list[str]:
    """Return other texts."""
    sample = random.Random(0).sample(read_jsonl(options.data / "banking77/train.jsonl"), 1536)
    roles = ("query", "document") if is_embedding else ("text", "label")
    rows = [
        {"customer": NAMES[index % 32], roles[0]: row["text"], roles[1]: f"class {index // 32 % 4}"}
        for index, row in enumerate(sample[:256])
    ]
    train_bank(MINILM, rows, path, "customer", **{"max_steps": 2} if is_embedding else {})
    return [row["text"] for row in sample[256:]]


def measure_encoders(options: argparse.Namespace, directory: Path) -> None:
    """The peer is the base model in sentence-transformers: on all texts at once, and on the 32 that have arrived."""
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(MINILM)
    for path in ("/v1/classify", "/v1/embeddings"):
        texts = create_encoder_bank(options, bank := directory / Path(path).name, "embed" in path)
        with start_server([*SERVE_COMMAND, "--adapter", str(bank)], options.checkout) as port:

            async def run_clients(path: str = path, texts: list[str] = texts) -> None:
                await asyncio.gather(*(send_requests(port, path, name, texts[i::32]) for i, name in enumerate(NAMES)))

            jobs = {
                "server": lambda: asyncio.run(run_clients()),
                "all at once": lambda texts=texts: encoder.encode(texts),
                "32 at a time": lambda texts=texts: [
                    encoder.encode(texts[i : i + 32]) for i in range(0, len(texts), 32)
                ],
            }
            report_result(None, route=path, texts=len(texts), seconds=compare_jobs(jobs, 3))


def time_small_requests(port: int, path: str, heavy: list[Record], small: Record) -> Record:
    """Return the small request's seconds alone, and its longest within 10 seconds of the heavy ones' start."""
    alone = compare_jobs({"alone": lambda: post_json(port, path, small)}, 3)
    pool = ThreadPoolExecutor(len(heavy))
    futures = [pool.submit(post_json, port, path, body) for body in heavy]
    deadline, latencies = time.monotonic() + 10, []
    while time.monotonic() < deadline and not all(future.done() for future in futures):
        time.sleep(0.3)
        latencies.append(time_job(lambda: post_json(port, path, small))[1])
    for process in psutil.Process().children():
        process.kill()
    return alone | {"median": statistics.median(latencies), "longest": max(latencies)}


def measure_fairness(options: argparse.Namespace, directory: Path) -> None:
    rows = [{"customer": name, "prompt": "a", "completion": "b"} for name in NAMES[:2]]
    for name, model in (("causal", SMOL), ("seq2seq", "google/flan-t5-small")):
        train_bank(model, rows, directory / name, "customer", max_steps=2)
    create_encoder_bank(options, directory / "classifier", is_embedding=False)
    cases = {
        "42 long prompts": ("causal", [{"prompt": "word " * 2000, "max_tokens": 1}] * 42),
        "n=128 with echo": (
            "causal",
            [{"prompt": "word " * 300, "max_tokens": 1, "n": 128, "echo": True, "logprobs": 20}],
        ),
        "n=128, one at a time": ("seq2seq", [{"prompt": "Write a story.", "n": 128, "logit_bias": {"1": -100}}]),
        "20 texts of 1 MB": ("classifier", [{"input": "word " * 200_000, "truncate": True}] * 20),
    }
    for title, (bank, bodies) in cases.items():
        path, small = (
            ("/v1/classify", {"input": "Hi"})
            if bank == "classifier"
            else ("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
        )
        with start_server([*SERVE_COMMAND, "--adapter", str(directory / bank)], options.checkout) as port:
            heavy = [body | {"model": NAMES[0]} for body in bodies]
            report_result(None, case=title, seconds=time_small_requests(port, path, heavy, small | {"model": NAMES[1]}))


if __name__ == "__main__":
    commands = {"chat": measure_chat, "encoders": measure_encoders, "fairness": measure_fairness}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--customers", type=int, default=32, help="for chat")
    parser.add_argument("--checkout", type=Path, help="serve with the version in this directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        commands[arguments.command](arguments, Path(scratch))
