"""A bank's size, and the time to write and read it. A million adapters need 10 GB of disk.

python scripts/benchmarks/benchmark_bank.py [--url postgresql://user@127.0.0.1/database]
"""

import argparse
import itertools
import os
import random
import tempfile
from pathlib import Path

import peft
import psycopg
import torch
import transformers
from measuring import compare_jobs, report_result, time_job

from peft_loraxs import AdapterBank, LoraXSConfig

BARE_QUERY = "SELECT name, data FROM loraxs_records WHERE bank = %b AND key = ANY(%b)"


def write_plain_file(path: Path, size: int, count: int) -> None:
    with path.open("wb") as file:
        file.writelines(itertools.repeat(os.urandom(size), count))
        file.flush()
        os.fsync(file.fileno())
    path.unlink()


def measure_bank(arguments: argparse.Namespace, directory: Path) -> None:
    base, count = transformers.AutoModelForCausalLM.from_pretrained(arguments.model), arguments.count
    model = peft.get_peft_model(base, LoraXSConfig(r=6, target_modules=["q_proj", "v_proj"]))
    location = f"{arguments.url}?bank={directory.name}" if arguments.url else directory / "bank"
    bank = AdapterBank.create(location, model, torch.float16)
    vectors = itertools.cycle(list(1e-3 * torch.randn(1000, bank.vector_size)))
    result = {"plain_file_s": time_job(lambda: write_plain_file(directory / "plain", bank.vector_bytes, count))[1]}
    result["write_s"] = time_job(lambda: bank.update((f"user-{index}", next(vectors)) for index in range(count)))[1]

    def sample_names() -> list[str]:
        return [f"user-{index}" for index in random.sample(range(count), 64)]

    jobs = {"read_64_ms": lambda: bank.get_many(sample_names()), "open_ms": lambda: AdapterBank.open(location).close()}
    if arguments.url:
        connection = psycopg.connect(arguments.url, autocommit=True)
        jobs["bare_select_ms"] = lambda: connection.execute(
            BARE_QUERY, (directory.name.encode(), [b"\1" + name.encode() for name in sample_names()]), binary=True
        ).fetchall()
        size = connection.execute("SELECT pg_total_relation_size('loraxs_records')").fetchall()[0][0]
    else:
        size = location.stat().st_size
    result |= {name: 1e3 * compare_jobs({name: job}, 300)[name] for name, job in jobs.items()}
    report_result(arguments.results, adapters=count, bytes_each=bank.vector_bytes, on_disk=size / count, **result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--url", help="an empty PostgreSQL database, which keeps the bank afterwards")
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--results", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        measure_bank(parser.parse_args(), Path(scratch))
