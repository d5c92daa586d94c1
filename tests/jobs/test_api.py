"""The fine-tuning API through the `openai` package, on both stores."""

import json
import logging
import time

import openai
import pytest
import torch

from peft_loraxs import AdapterBank
from peft_loraxs.jobs import queue
from peft_loraxs.training import train_bank

from ..helpers import compute_error, save_base
from ..serving.servers import open_client
from ..training.test_classifiers import build_rows
from .conftest import open_service

ROWS = build_rows(["low", "high"], 4)
SECRET = "the-secret-text"


def upload_rows(client, rows, **options):
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    return client.files.create(file=("rows.jsonl", content), purpose="fine-tune", **options).id


def send_rows(client, model, rows, headers=None, **fields):
    body = {"training_rows": rows} | fields
    return client.fine_tuning.jobs.create(model=model, training_file=None, extra_body=body, extra_headers=headers)


def sign_up(service, name):
    job = send_rows(service.client, service.base, ROWS, suffix=name)
    service.run_jobs()
    return job


def post_json(client, path, **body):
    return client.post(path, body=body, cast_to=object)


def read_stored_bytes(service):
    """SQLite's files, or PostgreSQL's live rows."""
    if not isinstance(service.bank.path, str):
        return b"".join(path.read_bytes() for path in service.bank.path.parent.glob("bank*"))
    records = service.bank.store.read_records([("jobs", key) for key in service.bank.store.iter_keys("jobs")])
    return b"".join(key + record.data for (_, key), record in records.items())


def test_a_customer_is_created_corrected_and_deleted(service):
    client, jobs = service.client, service.client.fine_tuning.jobs
    file = client.files.wait_for_processing(upload_rows(client, ROWS))
    assert json.loads(client.files.content(file.id).text.splitlines()[0]) == ROWS[0]
    job = jobs.create(model=service.base, training_file=file.id, suffix="ann/1", metadata={"ticket": "7"})
    assert (job.status, job.fine_tuned_model) == ("queued", None)
    correction = send_rows(client, "ann/1", [{"text": "0123", "label": "digit"}])
    client.files.delete(file.id)
    service.run_jobs()
    job = jobs.retrieve(job.id)
    assert (job.status, job.fine_tuned_model, job.metadata) == ("succeeded", "ann/1", {"ticket": "7"})
    assert jobs.retrieve(correction.id).added_classes == ["digit"]
    assert [x.message.split()[0] for x in jobs.list_events(job.id, limit=1)] == ["Revision", "Attempt", "The"]
    assert [x.id for x in jobs.list(limit=1)] == [correction.id, job.id]
    data = post_json(client, "/classify", model="ann/1", input=["abcd", "0123"])["data"]
    assert [item["label"] for item in data] == ["low", "digit"]
    assert client.models.delete("ann/1").deleted
    assert (list(service.bank), list(jobs.list()), list(client.files.list())) == ([], [], [])


@pytest.mark.parametrize(
    ("task", "kind", "rows"),
    [
        ("classification", "bert", ROWS),
        ("embedding", "bert", [{"query": x, "document": x * 2} for x in "abcd"]),
        ("reranking", "bert", [{"query": "q", "document": x, "label": x < "c"} for x in "abcd"]),
        ("seq2seq", "t5", [{"prompt": "a", "completion": "b"}]),
        ("language", "llama", [{"prompt": "a", "completion": x, "label": x == "b"} for x in "bc"]),
        ("chat", "llama", [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2),
        ("chat", "llama", [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]),
    ],
)
def test_a_job_gives_the_entry_of_train_bank(tmp_path, task, kind, rows):
    with open_service(str(save_base(kind, tmp_path / "base")), tmp_path / "bank", task) as service:
        service.bank.backup(tmp_path / "expected")
        method = {"type": "supervised", "supervised": {"hyperparameters": {"n_epochs": 2, "batch_size": "auto"}}}
        job = send_rows(service.client, service.base, rows, suffix="ann", method=method, seed=7)
        service.run_jobs()
        assert service.queue.get_job(job.id).error is None
        named_rows = [row | {"user": "ann"} for row in rows]
        train_bank(None, named_rows, tmp_path / "expected", "user", num_train_epochs=2, seed=7)
        assert service.bank["ann"].any()
        assert compute_error(service.bank["ann"], AdapterBank.open(tmp_path / "expected")["ann"]) < 0.01


def test_one_users_conversations_do_not_change_how_the_next_is_trained(tmp_path, llama_dir):
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2
    vectors = []
    for jobs in ({"ann": pairs}, {"bob": [chat], "ann": pairs}):
        with open_service(str(llama_dir), tmp_path / str(len(jobs)), "language") as service:
            for name, rows in jobs.items():
                send_rows(service.client, service.base, rows, suffix=name)
            service.run_jobs()
            vectors.append(service.bank["ann"])
    assert torch.equal(*vectors)


def test_a_failed_job_names_the_row_and_keeps_no_text(service, caplog):
    caplog.set_level(logging.INFO)
    sign_up(service, "ann")
    rows = [ROWS[0] | {SECRET: SECRET}, {"text": "a", "label": [0.2, SECRET]}]
    job = send_rows(service.client, "ann", rows)
    assert SECRET.encode() in read_stored_bytes(service)
    service.run_jobs()
    job = service.client.fine_tuning.jobs.retrieve(job.id)
    assert (job.status, job.error.code) == ("failed", "invalid_training_data")
    assert "line 2" in job.error.message
    assert SECRET not in caplog.text
    assert SECRET.encode() not in read_stored_bytes(service)
    assert len(service.bank.list_revisions("ann")) == 1
    assert "loraxs_failed_jobs 1.0" in service.http.get("/metrics", headers={"Authorization": "operator"}).text


def test_the_validation_file_is_the_gate(service):
    sign_up(service, "ann")
    content = b"Title\n\nText;Label\n" + "".join(f"{row['text']};{row['label']}\n" for row in ROWS).encode()
    held_out = service.client.files.create(file=("../a.CSV", content), purpose="fine-tune").id
    flipped = [row | {"label": "low" if row["label"] == "high" else "high"} for row in ROWS[:7]]
    job = send_rows(service.client, "ann", flipped, validation_file=held_out)
    service.run_jobs()
    job = service.client.fine_tuning.jobs.retrieve(job.id)
    assert (job.status, job.error.code) == ("failed", "rejected_by_gate")
    assert job.metrics["loss"] > job.metrics_before["loss"]
    assert len(service.bank.list_revisions("ann")) == 1


def test_a_retry_is_the_same_job_and_a_repeat_is_another(service):
    sign_up(service, "ann")

    def send_correction(text, **headers):
        return send_rows(service.client, "ann", [{"text": text, "label": "low"}], headers).id

    retry = {"x-stainless-retry-count": "1"}
    first = send_correction("a")
    service.run_jobs()
    assert send_correction("a", **retry) == first
    assert len({first, send_correction("a"), send_correction("b", **retry), send_correction("b")}) == 4
    assert len({send_correction("c", **{"Idempotency-Key": key}) for key in "xyx"}) == 2
    arrival_time = time.time()
    jobs = [
        service.queue.create_job("ann", training_rows=ROWS, delivery=queue.Delivery(is_retry, None, arrival_time))
        for is_retry in (True, False)
    ]
    assert jobs[0].id == jobs[1].id


def test_a_key_reaches_only_what_it_may(service):
    ann_job, bob_job = sign_up(service, "ann"), sign_up(service, "bob")
    reader, ann, other_ann, bob = (
        service.connect_client(post_json(service.client, "/bank/keys/create", model=name, can_train=can_train)["key"])
        for name, can_train in (("ann", False), ("ann", True), ("ann", True), ("bob", True))
    )
    own_file, operators_file = upload_rows(ann, ROWS), upload_rows(service.client, ROWS)
    own_job = ann.fine_tuning.jobs.create(model="ann", training_file=own_file)
    service.client.fine_tuning.jobs.create(model="ann", training_file=operators_file)
    assert [x.id for x in ann.files.list()] == [own_file]
    assert [x.id for x in ann.fine_tuning.jobs.list()][1:] == [own_job.id, ann_job.id]
    assert [x.id for x in bob.fine_tuning.jobs.list()] == [bob_job.id]
    for status, call in [
        (401, lambda: service.connect_client("wrong").files.list()),
        (403, lambda: upload_rows(reader, ROWS)),
        (403, lambda: send_rows(reader, "ann", ROWS)),
        (403, lambda: reader.fine_tuning.jobs.list()),
        (403, lambda: ann.models.delete("ann")),
        (403, lambda: post_json(ann, "/bank/keys/create", model="ann")),
        (404, lambda: send_rows(ann, "bob", ROWS)),
        (404, lambda: send_rows(ann, service.base, ROWS, suffix="new")),
        (404, lambda: ann.files.content(operators_file)),
        (404, lambda: other_ann.files.content(own_file)),
        (404, lambda: bob.files.delete(own_file)),
        (404, lambda: bob.fine_tuning.jobs.create(model="bob", training_file=own_file)),
        (404, lambda: bob.fine_tuning.jobs.cancel(own_job.id)),
        (404, lambda: bob.fine_tuning.jobs.list_events(own_job.id)),
        (400, lambda: service.client.fine_tuning.jobs.create(model="bob", training_file=operators_file)),
    ]:
        with pytest.raises(openai.APIStatusError) as error:
            call()
        assert error.value.status_code == status


def test_a_deleted_users_key_cannot_train_the_recreated_name(service):
    sign_up(service, "ann")
    authenticated = queue.JobQueue(service.bank, service.bank.create_key("ann", can_train=True))
    del service.bank["ann"]
    sign_up(service, "ann")
    with pytest.raises(queue.AccessError):
        authenticated.create_job("ann", training_rows=ROWS)


@pytest.mark.parametrize("interface", ["http", "command"])
def test_a_deletion_erases_a_queued_signup_and_its_files(service, tmp_path, interface, loraxs):
    name, client = "ann@example.com", service.client
    file = upload_rows(client, [row | {"text": SECRET} for row in ROWS])
    job = client.fine_tuning.jobs.create(model=service.base, training_file=file, suffix=name)
    service.bank.backup(tmp_path / "copy")
    assert SECRET.encode() not in (tmp_path / "copy").read_bytes()
    client.models.delete(name) if interface == "http" else loraxs("bank", "delete", service.location, name)
    service.run_jobs()
    assert (client.fine_tuning.jobs.retrieve(job.id).status, list(service.bank)) == ("cancelled", [])
    assert not any(text.encode() in read_stored_bytes(service) for text in (SECRET, name))
    assert queue.read_totals(service.bank).unfinished == 0


def test_a_file_expires(service, monkeypatch):
    short = upload_rows(service.client, [{"text": SECRET}], expires_after={"anchor": "created_at", "seconds": 3600})
    default = upload_rows(service.client, ROWS)
    now = time.time()
    for hours, remaining in ((0, [default, short]), (2, [default]), (7 * 24 + 1, [])):
        monkeypatch.setattr(queue, "time", type("Clock", (), {"time": lambda hours=hours: now + 3600 * hours}))
        assert [file.id for file in service.client.files.list()] == remaining
        queue.erase_expired_records(service.bank)
        assert (SECRET.encode() in read_stored_bytes(service)) == (hours == 0)
    assert list(service.bank.store.iter_keys("jobs")) == [b"Totals/"]


def test_invalid_requests_and_those_past_a_limit_queue_nothing(service, monkeypatch):
    sign_up(service, "ann")
    client = service.client
    monkeypatch.setattr(queue, "MAX_USER_BYTES", 10_000)
    monkeypatch.setattr(queue, "MAX_WORK_BYTES", 20_000)
    for status, call in [
        (400, lambda: send_rows(client, service.base, ROWS)),
        (400, lambda: send_rows(client, service.base, ROWS, suffix="ann")),
        (400, lambda: send_rows(client, service.base, ROWS, suffix=service.base)),
        (400, lambda: send_rows(client, service.base, ROWS, suffix="__base__")),
        (404, lambda: send_rows(client, "absent", ROWS)),
        (404, lambda: client.fine_tuning.jobs.create(model="ann", training_file="/etc/hostname")),
        (400, lambda: send_rows(client, "ann", [])),
        (400, lambda: send_rows(client, "ann", ROWS, pooled_dataset="rows.csv")),
        (400, lambda: send_rows(client, "ann", ROWS, hyperparameters={"n_epochs": 10**6})),
        (400, lambda: send_rows(client, "ann", ROWS * 5, hyperparameters={"n_epochs": 50})),
        (400, lambda: send_rows(client, "ann", ROWS * 200)),
        (429, lambda: send_rows(client, "ann", ROWS * 30)),
        (413, lambda: client.files.create(file=b"a" * (33 << 20), purpose="fine-tune")),
        (400, lambda: client.files.create(file=b"a", purpose="batch")),
    ]:
        with pytest.raises(openai.APIStatusError) as error:
            call()
        assert error.value.status_code == status
    assert not service.worker.run_next_job()


def test_the_operator_manages_one_entry(service):
    send_rows(service.client, service.base, build_rows(["low", "high", "digit", "upper"], 3), suffix="ann")
    sign_up(service, "bob")

    def call_route(path, **fields):
        return post_json(service.client, f"/bank/{path}", **{"model": "ann"} | fields)

    first = call_route("show")
    call_route("classes/rename", class_name="low", new_name="first")
    call_route("classes/merge", target="high", sources=["upper"])
    call_route("classes/remove", class_name="digit")
    assert service.bank.labels("ann") == ["high", "first"]
    call_route("rollback", revision=first["revision"])
    assert (service.bank.labels("ann"), len(call_route("history")["data"])) == (first["classes"], 5)
    key = call_route("keys/create")["key"]
    (listed,) = call_route("keys/list")["data"]
    with pytest.raises(openai.NotFoundError):
        call_route("keys/revoke", model="bob", key_id=listed["key_id"])
    call_route("keys/revoke", key_id=listed["key_id"])
    assert service.bank.check_key(key).name is None
    with pytest.raises(openai.BadRequestError, match="revision"):
        call_route("rollback")


def test_without_the_flag_no_route_writes_and_with_it_a_key_is_required(tmp_path, encoder, loraxs, monkeypatch):
    monkeypatch.delenv("LORAXS_API_KEY", raising=False)
    flags = "--model_name_or_path", encoder, "--task", "classification", "--r", 4, "--max_revisions", 5
    loraxs("bank", "create", tmp_path / "bank", *flags)
    bank = AdapterBank.open(tmp_path / "bank")
    assert (len(bank), bank.config.r, bank.config.pooling, bank.settings.max_revisions) == (0, 4, "mean", 5)
    with open_client(tmp_path / "bank") as http:
        requests = [("POST", "/v1/files"), ("GET", "/v1/fine_tuning/jobs"), ("DELETE", "/v1/models/ann")]
        assert [http.request(*request).status_code for request in requests] == [404] * 3
    with pytest.raises(ValueError, match="api_key"):
        open_client(tmp_path / "bank", training_workers=0)
