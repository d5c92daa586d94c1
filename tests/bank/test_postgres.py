"""What is particular to PostgreSQL: crashes, roles, passwords, and copies between the stores."""

import os
import subprocess
import sys
import time

import psutil
import psycopg
import pytest
import torch
from peft import get_peft_model

from peft_loraxs import AdapterBank, BankError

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
    assert (len(other), other.check_key(key)) == (0, (False, None))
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
