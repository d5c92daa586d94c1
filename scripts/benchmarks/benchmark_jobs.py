"""Training over HTTP: python scripts/benchmarks/benchmark_jobs.py COMMAND --data DIR [--url postgresql://...]

latency  the time from the request for a correction until it is served, in an empty bank and in a large one
kills    500 jobs on two workers that are killed at random

DIR has the directory banking77. Without --url, the bank is an SQLite file.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
import uuid
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import openai
from benchmark_serving import SERVE_COMMAND, start_server
from measuring import Record, read_jsonl, report_result, time_job

from peft_loraxs import AdapterBank
from peft_loraxs.bank.job_records import JobRecords
from peft_loraxs.jobs import JobQueue, worker
from peft_loraxs.jobs.leases import LeaseManager
from peft_loraxs.jobs.queue import read_totals
from peft_loraxs.training import create_bank

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CORRECTION_COUNT = 21


def time_update_adapter(location: str, rows: Iterator[Record]) -> float:
    """Return the median seconds that `update_adapter` itself takes for a correction."""
    runner, original, seconds = worker.Worker(worker.WorkerOptions(adapter=location)), worker.update_adapter, []

    def time_update(*arguments: object) -> object:
        result, elapsed = time_job(lambda: original(*arguments))
        seconds.append(elapsed)
        return result

    worker.update_adapter = time_update
    for _ in range(CORRECTION_COUNT):
        JobQueue(runner.bank).create_job("ann", training_rows=[next(rows)])
        runner.run_next_job()
    worker.update_adapter = original
    return statistics.median(seconds)


def time_corrections(location: str, rows: Iterator[Record]) -> Record:
    with start_server([*SERVE_COMMAND, "--adapter", location, "--training_workers", "1", "--api_key", "key"]) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key")

        def send_correction() -> tuple[float, float]:
            start, row = time.perf_counter(), next(rows)
            job = client.fine_tuning.jobs.create(model="ann", training_file=None, extra_body={"training_rows": [row]})
            while (job := client.fine_tuning.jobs.retrieve(job.id)).finished_at is None:
                time.sleep(0.02)
            written = time.perf_counter()
            response = client.post("/classify", body={"model": "ann", "input": row["text"]}, cast_to=object)
            assert response["system_fingerprint"] == str(job.revision)
            return written - start, time.perf_counter() - start

        written, served = zip(*[send_correction() for _ in range(CORRECTION_COUNT + 1)][1:], strict=True)
    return {"written_s": statistics.median(written), "served_s": statistics.median(served)}


def fill_bank(bank: AdapterBank, row: Record) -> None:
    """Add 100,000 copies of an entry, and 10,000 jobs that are finished without training."""
    entry, queue, leases = bank["ann"], JobQueue(bank), LeaseManager(bank, 60)
    bank.update((f"user{index}", entry) for index in range(100_000))
    for index in range(10_000):
        queue.create_job(f"user{index}" if index % 10 else "ann", training_rows=[row])
        job = leases.claim_job().job
        with bank.store.begin_write() as transaction:
            JobRecords(transaction).finish_job(job, "succeeded", "")


def measure_latency(location: str, rows: list[Record]) -> None:
    bank, corrections = AdapterBank.open(location), cycle(rows[30:])
    JobQueue(bank).create_job(MINILM, training_rows=rows[:30], suffix="ann")
    worker.Worker(worker.WorkerOptions(adapter=location)).run_next_job()
    for is_large in (False, True):
        if is_large:
            fill_bank(bank, rows[0])
        update_seconds = time_update_adapter(location, corrections)
        report_result(
            None, entries=len(bank), update_adapter_s=update_seconds, **time_corrections(location, corrections)
        )


def measure_kills(location: str, rows: list[Record]) -> None:
    """Each job adds one row to its entry's counts, so a job that is lost or applied twice shows there."""
    bank, generator = AdapterBank.open(location), random.Random(0)
    queue, names = JobQueue(bank), [f"user{index}" for index in range(10)]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([worker.__name__])  # so that a worker starts in a second

    def start_worker() -> multiprocessing.Process:
        process = context.Process(target=worker.run_worker, args=(location,), kwargs={"lease_seconds": 2}, daemon=True)
        process.start()
        return process

    jobs = [queue.create_job(MINILM, training_rows=rows[:30], suffix=name) for name in names]
    jobs += [queue.create_job(generator.choice(names), training_rows=[generator.choice(rows)]) for _ in range(490)]
    workers, kill_count = [start_worker(), start_worker()], 0
    while read_totals(bank).unfinished:
        time.sleep(generator.uniform(0.5, 4))
        workers.pop(generator.randrange(2)).kill()
        workers.append(start_worker())
        kill_count += 1
    jobs = [queue.get_job(job.id) for job in jobs]
    revisions = [[job.result.get("revision", 0) for job in jobs if job.name == name] for name in names]
    report_result(
        None,
        kills=kill_count,
        restarted_jobs=sum(len(job.events) > 3 for job in jobs),
        succeeded=sum(job.status == "succeeded" for job in jobs),
        revisions_written=bank.settings.last_revision,
        rows_sent=30 * len(names) + 490,
        rows_applied=sum(int(bank[name].head["statistics"]["counts"].sum()) for name in names),
        is_in_order=all(numbers == sorted(numbers) for numbers in revisions),
    )
    for process in workers:
        process.kill()


if __name__ == "__main__":
    commands = {"latency": measure_latency, "kills": measure_kills}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--url", help="a PostgreSQL database, without `bank`")
    options = parser.parse_args()
    texts = [row for row in read_jsonl(options.data / "banking77/train.jsonl") if row["label"] < 4]
    sample = [{"text": row["text"], "label": row["category"]} for row in random.Random(0).sample(texts, 200)]
    with tempfile.TemporaryDirectory() as scratch:
        bank_location = f"{options.url}?bank={uuid.uuid4().hex}" if options.url else f"{scratch}/users.bank"
        create_bank(MINILM, bank_location, "classification")
        commands[options.command](bank_location, sample)
