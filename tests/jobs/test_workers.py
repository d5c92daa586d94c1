"""Order, fairness, and what happens when something changes or is killed during a job."""

import random
import re
import time

import psutil
import pytest

from peft_loraxs import AdapterBank
from peft_loraxs.jobs import JobOptions, JobQueue, leases, worker
from peft_loraxs.training import create_bank, rename_class

from ..helpers import build_adapted
from ..serving.servers import start_server
from .test_api import ROWS, post_json, send_rows, sign_up


def count_rows(bank, name):
    return int(bank[name].head["statistics"]["counts"].sum())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def interrupt_update(monkeypatch, action):
    """Run `action` once, between a job's training and its write."""
    original, actions = worker.update_adapter, [action]

    def update_and_interrupt(*arguments):
        result = original(*arguments)
        if actions:
            actions.pop()()
        return result

    monkeypatch.setattr(worker, "update_adapter", update_and_interrupt)


def test_users_take_turns_and_each_users_jobs_keep_their_order(service):
    for name in ("ann", "bob"):
        sign_up(service, name)
    jobs = [service.queue.create_job(name, training_rows=ROWS[:1]) for name in ["ann"] * 4 + ["bob"] * 2]
    service.queue.cancel_job(jobs.pop(1).id)
    service.run_jobs()
    assert [service.queue.get_job(job.id).result["revision"] for job in jobs] == [3, 5, 7, 4, 6]


def test_a_second_worker_skips_a_user_whose_job_is_running(service):
    jobs = [
        service.queue.create_job(model, training_rows=ROWS, suffix=name)
        for model, name in ((service.base, "ann"), ("ann", None), (service.base, "bob"))
    ]
    manager = leases.LeaseManager(service.bank, 60)
    assert [manager.claim_job().job.id for _ in range(2)] == [jobs[0].id, jobs[2].id]
    assert manager.claim_job() is None


def test_a_stalled_worker_cannot_apply_the_job_that_another_has_taken_over(service, monkeypatch):
    sign_up(service, "ann")
    service.queue.create_job("ann", training_rows=ROWS[:1])
    stalled = worker.Worker(worker.WorkerOptions(adapter=service.location, lease_seconds=1000))
    interrupt_update(monkeypatch, lambda: wait_until(service.worker.leases.claim_job))
    stalled.run_next_job()
    assert count_rows(service.bank, "ann") == len(ROWS)
    wait_until(service.worker.run_next_job)
    assert count_rows(service.bank, "ann") == len(ROWS) + 1


def test_heartbeats_keep_a_long_job_with_its_worker(service):
    service.queue.create_job(service.base, training_rows=ROWS, suffix="ann")
    holder, other = leases.LeaseManager(service.bank, 0.2), leases.LeaseManager(service.bank, 1.5)
    with holder.send_heartbeats(holder.claim_job()):
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            assert other.claim_job() is None
            time.sleep(0.05)
    assert wait_until(other.claim_job).attempt == 2


def test_a_job_that_kills_its_workers_fails_and_the_next_one_runs(service):
    sign_up(service, "ann")
    jobs = [service.queue.create_job("ann", training_rows=ROWS[:1]) for _ in range(2)]
    for _ in range(leases.MAX_ATTEMPTS):
        assert wait_until(service.worker.leases.claim_job).job.id == jobs[0].id
    wait_until(service.worker.run_next_job)
    assert [service.queue.get_job(job.id).status for job in jobs] == ["failed", "succeeded"]


@pytest.mark.parametrize("change", ["cancellation", "deletion", "rename"])
def test_a_change_during_a_job_is_kept(service, monkeypatch, change):
    sign_up(service, "ann")
    job = service.queue.create_job("ann", training_rows=ROWS[:1])
    actions = {
        "cancellation": lambda: service.client.fine_tuning.jobs.cancel(job.id),
        "deletion": lambda: service.client.models.delete("ann"),
        "rename": lambda: rename_class(service.bank, "ann", "high", "last"),
    }
    interrupt_update(monkeypatch, actions[change])
    service.run_jobs()
    expected = {"cancellation": [(["high", "low"], 8)], "deletion": [], "rename": [(["last", "low"], 9)]}
    assert [(service.bank.labels(name), count_rows(service.bank, name)) for name in service.bank] == expected[change]


def test_a_job_past_its_time_limit_stops_and_leaves_the_worker_usable(service):
    options = JobOptions(num_train_epochs=50, per_device_train_batch_size=1)
    job = service.queue.create_job(service.base, training_rows=ROWS * 100, suffix="ann", options=options)
    service.worker.options.max_job_seconds = 1
    service.run_jobs()
    assert service.queue.get_job(job.id).error["code"] == "time_limit"
    service.worker.options.max_job_seconds = 60
    assert service.queue.get_job(sign_up(service, "ann").id).status == "succeeded"


def test_a_database_that_is_killed_during_a_job_loses_nothing(postgres, encoder, monkeypatch):
    create_bank(encoder, url := postgres.build_bank_url(), "classification")
    queue = JobQueue(AdapterBank.open(url))
    queue.create_job(encoder, training_rows=ROWS, suffix="ann")
    runner = worker.Worker(worker.WorkerOptions(adapter=url, lease_seconds=0.2))
    interrupt_update(monkeypatch, postgres.kill)
    with pytest.raises(OSError, match="could not be used"):
        runner.run_next_job()
    postgres.start()
    wait_until(runner.run_next_job)
    assert count_rows(queue.bank, "ann") == len(ROWS)


def test_the_server_restarts_a_killed_worker_and_leaves_none_behind(tmp_path, encoder):
    create_bank(encoder, tmp_path / "bank", "classification")

    def list_workers():
        return [x for x in psutil.Process().children(recursive=True) if "peft_loraxs.jobs.processes" in x.cmdline()]

    with start_server("--adapter", tmp_path / "bank", "--training_workers", 1) as client:
        wait_until(list_workers)[0].kill()
        job = send_rows(client, encoder, ROWS, suffix="ann")
        wait_until(lambda: client.fine_tuning.jobs.retrieve(job.id).status == "succeeded")
        assert post_json(client, "/classify", model="ann", input="abcd")["data"][0]["label"] == "low"
        (process,) = list_workers()
        process.parent().kill()
        wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


def test_no_page_keeps_a_copy_of_a_finished_jobs_rows(tmp_path, monkeypatch):
    """SQLite leaves copies of rows in the pages that it rebuilds."""
    monkeypatch.setattr("peft_loraxs.bank.storage.sqlite._choose_page_size", lambda _: 65536)
    bank, generator = AdapterBank.create(tmp_path / "bank", build_adapted()), random.Random(2)
    queue, waiting = JobQueue(bank, base_name="base"), []
    for index in range(1200):
        rows = [{"text": f"<secret {index}>" * generator.randrange(1, 65536 // 40)}]
        waiting.append((index, queue.create_job("base", training_rows=rows, suffix=str(index))))
        while waiting and generator.random() < (0.35 if index % 400 < 250 else 0.7):
            queue.cancel_job(waiting.pop(generator.randrange(len(waiting)))[1].id)
    content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert set(map(int, re.findall(rb"<secret (\d+)>", content))) == {index for index, _ in waiting}
