"""What is particular to PostgreSQL: crashes, roles, passwords, and copies between the stores."""

import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest
import torch
from peft import get_peft_model

from peft_loraxs import AdapterBank, BankError
from peft_loraxs.cli.main import main
from peft_loraxs.training import train_adapter

from ..helpers import ROOT, build_adapted, build_config, find_free_port, load_base, write_jsonl
from ..postgres_server import PASSWORD
from ..serving.servers import open_client

REQUEST = {"model": "ann", "prompt": "a", "max_tokens": 1}


@pytest.fixture
def url(postgres, llama_dir):
    with AdapterBank.create(
        url := postgres.build_bank_url(), get_peft_model(load_base(llama_dir), build_config())
    ) as x:
        x["ann"] = torch.full((x.vector_size,), 0.1)
    return url


def test_a_server_fails_while_the_database_is_down_and_recovers_with_every_confirmed_write(postgres, url, caplog):
    with open_client(url) as client, AdapterBank.open(url) as bank:
        assert client.post("/v1/completions", json=REQUEST).status_code == 200
        bank["last"] = torch.ones(bank.vector_size)
        postgres.kill()
        try:
            assert client.post("/v1/completions", json=REQUEST).status_code == 503
            assert client.get("/health").status_code == 503
        finally:
            postgres.start()
        assert client.post("/v1/completions", json=REQUEST | {"model": "last"}).status_code == 200
        assert client.get("/health").status_code == 200
        del bank["last"]
        assert client.post("/v1/completions", json=REQUEST | {"model": "last"}).status_code == 404
    assert "could not be used" in caplog.text
    assert PASSWORD not in caplog.text


def test_a_read_only_role_can_serve_and_cannot_write(postgres, url):
    with psycopg.connect(postgres.url) as connection:
        connection.execute("CREATE ROLE reader LOGIN PASSWORD 'x'; GRANT SELECT ON loraxs_records TO reader")
    url = url.replace(f"admin:{PASSWORD}", "reader:x")
    with open_client(url) as client:
        assert client.post("/v1/completions", json=REQUEST).status_code == 200
    with pytest.raises(BankError, match="permission denied"):
        del AdapterBank.open(url)["ann"]


def test_a_password_reaches_no_message_and_no_file(url, loraxs, tmp_path, capsys):
    bad_urls = [url.replace("admin", "nobody"), url.replace("/postgres?", "/absent?"), f"{url}&no_such_option=1"]
    bad_urls += [url.replace(PASSWORD, f"{PASSWORD}@/%zz"), url.replace("postgresql://", "postgresql+psycopg://")]
    for bad_url in bad_urls:
        for command in (("bank", "list", bad_url), ("generate", "--bank", bad_url, "--prompt", "a")):
            with pytest.raises(SystemExit) as caught:
                loraxs(*command)
            assert PASSWORD not in f"{caught.value}{capsys.readouterr()}"
    loraxs("export", "--bank", url, "--name", "ann", "--output_dir", tmp_path / "lora")
    loraxs("bank", "export", url, "ann", tmp_path / "adapter")
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.glob("*/*"))
    assert PASSWORD not in repr(AdapterBank.open(url)) + loraxs("bank", "show", url)


def test_banks_of_one_database_are_separate_and_copy_in_both_directions(postgres, url, tmp_path):
    original = AdapterBank.open(url)
    original["ann"] = 2 * original["ann"]
    key = original.create_key("ann")
    other = AdapterBank.create(postgres.build_bank_url(), build_adapted())
    assert (len(other), other.check_key(key)[:2]) == (0, (False, None))
    original.backup(tmp_path / "file")
    AdapterBank.open(tmp_path / "file").backup(copy_url := postgres.build_bank_url())
    copy = AdapterBank.open(copy_url)
    assert copy.list_revisions("ann") == original.list_revisions("ann")
    assert torch.equal(copy.get_revision("ann", 1), original.get_revision("ann", 1))
    assert copy.check_key(key).name == "ann"


def test_two_launcher_nodes_share_the_users_and_a_rerun_trains_only_those_left(postgres, llama_dir, tmp_path):
    url, names = postgres.build_bank_url(), [f"user{index}" for index in range(16)]
    data = write_jsonl(tmp_path / "data.jsonl", [{"user": name, "prompt": "a", "completion": name} for name in names])
    train = ["-m", "peft_loraxs.cli", "train", "--model_name_or_path", llama_dir, "--dataset", data, "--bank", url]
    train += ["--adapter_column", "user", "--users_per_commit", 1, "--max_steps", 20]

    def start_nodes():
        launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master_addr=127.0.0.1"]
        launch += ["--local_addr=127.0.0.1", f"--master_port={find_free_port()}"]
        options = {"cwd": ROOT, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
        return [subprocess.Popen([*launch, f"--node_rank={rank}", *map(str, train)], **options) for rank in (0, 1)]

    def count_entries():
        try:
            with AdapterBank.open(url) as bank:
                return len(bank)
        except FileNotFoundError:
            return 0

    nodes = start_nodes()
    while count_entries() < 3 and nodes[1].poll() is None:
        time.sleep(0.05)
    for worker in psutil.Process(nodes[1].pid).children():
        worker.kill()
    assert not psutil.wait_procs(psutil.Process(nodes[0].pid).children(), timeout=200)[1]
    nodes[0].kill()  # its launcher would wait for the other node
    assert all(node.wait(60) for node in nodes)
    assert 3 <= count_entries() < len(names)
    assert [node.wait(200) for node in start_nodes()] == [0, 0]
    bank = AdapterBank.open(url)
    assert {name: len(bank.list_revisions(name)) for name in bank} == dict.fromkeys(names, 1)


def test_a_failover_url_skips_a_host_that_does_not_answer(postgres, url):
    with socket.create_server(("127.0.0.1", 0)) as silent_host:
        address = f"@127.0.0.1:{silent_host.getsockname()[1]},"
        with AdapterBank.open(url.replace("@", address) + "&target_session_attrs=read-write") as bank:
            assert "ann" in bank


def test_a_read_does_not_wait_for_queued_writers(url):
    with AdapterBank.open(url) as bank, ThreadPoolExecutor(12) as executor:
        vector = bank["ann"]
        with bank.store.begin_write():
            writes = [executor.submit(bank.__setitem__, f"user{index}", vector) for index in range(12)]
            time.sleep(1)
            assert torch.equal(bank["ann"], vector)
        assert [write.exception() for write in writes] == [None] * 12


def test_the_database_ends_a_writer_that_has_vanished(url):
    query = "SELECT setting::int FROM pg_settings WHERE name = %s"
    with AdapterBank.open(url) as bank, bank.store.begin_write() as transaction:
        for name, limit in {"tcp_keepalives_idle": 10, "idle_in_transaction_session_timeout": 300_000}.items():
            assert 0 < transaction.writer.connection.execute(query, (name,)).fetchone()[0] <= limit


@pytest.mark.skipif(not shutil.which("pgbouncer"), reason="PgBouncer is not installed")
def test_replicas_share_a_pooler_in_transaction_mode(postgres, url):
    port = find_free_port()
    (postgres.directory / "users.txt").write_text(f'"admin" "{PASSWORD}"\n')
    (postgres.directory / "pooler.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = users.txt\npool_mode = transaction\n"
    )
    with subprocess.Popen(["pgbouncer", "pooler.ini"], **postgres.process_options) as process:
        try:
            time.sleep(1)
            for index in range(2):
                with AdapterBank.open(url.replace(f":{postgres.port}/", f":{port}/")) as bank:
                    bank[f"user{index}"] = bank["ann"]
                    assert all(f"user{index}" in bank for _ in range(20))
        finally:
            process.terminate()


@pytest.mark.parametrize(
    "flag", ["teacher", "adapter", "dataset", "model_name_or_path", "tokenizer", "output_dir", "run_name"]
)
def test_a_url_in_another_argument_shows_its_password_nowhere(tmp_path, llama_dir, url, flag, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = {"model_name_or_path": llama_dir, "dataset": [{"text": "a"}], "output_dir": "adapter"}
    with pytest.raises(ValueError, match="contains a password") as caught:
        train_adapter(**arguments | {flag: url})
    assert PASSWORD not in str(caught.value) + caplog.text
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", ["bank URL", "bank list x URL", "serve --adapter x URL", "inspect URL"])
def test_a_usage_error_shows_no_password(url, command, capsys):
    with pytest.raises(SystemExit) as caught:
        main(command.replace("URL", url).split())
    assert PASSWORD not in str(caught.value) + capsys.readouterr().err
