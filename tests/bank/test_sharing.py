"""One bank among threads, processes, forks and kills."""

import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import stat
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from peft_loraxs import AdapterBank, BankError

from ..helpers import build_adapted

fork, spawn = (multiprocessing.get_context(method) for method in ("fork", "spawn"))


@pytest.fixture
def bank(tmp_path):
    return AdapterBank.create(tmp_path / "bank", build_adapted())


def fill_vector(bank, value):
    return torch.full((bank.vector_size,), float(value))


def run_forked(job):
    (process := fork.Process(target=job)).start()
    process.join(60)
    return process.exitcode == 0


def write_entries(bank, log, name):
    """Pairs of entries, each pair in one call, and a line in the log once that has returned."""
    with log.open("a", buffering=1) as confirmed:
        for index in range(10_000):
            bank.update({f"{name} {index} {half}": fill_vector(bank, index) for half in "ab"})
            confirmed.write(f"{name} {index}\n")
            time.sleep(0.003)


def read_and_delete(bank, log, stop, deletes):
    draw = random.Random(0)
    while not stop.is_set():
        if lines := log.read_text().splitlines()[:-1]:
            matches = bank.get_many(f"{line} {half}" for line in [draw.choice(lines), lines[-1]] for half in "ab")
            assert f"{lines[-1]} b" in matches
            assert all(torch.equal(vector, fill_vector(bank, name.split()[1])) for name, vector in matches.items())
        if deletes:
            bank["victim"] = fill_vector(bank, -1)
            del bank["victim"]
            assert "victim" not in bank
        time.sleep(0.005)


def test_no_confirmed_write_is_lost_among_forks_spawns_and_kills(bank, tmp_path):
    draw, log, stop = random.Random(0), tmp_path / "confirmed", fork.Event()
    log.touch()

    def start_process(context, name):
        (writer := context.Process(target=write_entries, args=(bank, log, name))).start()
        while f"{name} 2\n" not in log.read_text():
            assert writer.is_alive()
            time.sleep(0.01)
        return writer

    writers = [start_process(spawn, "spawned")]
    others = [fork.Process(target=read_and_delete, args=(bank, log, stop, deletes)) for deletes in (False, True)]
    for process in others:
        process.start()
    for turn in range(8):
        writers.append(start_process(fork, f"forked{turn}"))
        bank.path.read_bytes()  # closing any handle on the file drops this process's locks on it
        AdapterBank.open(bank.path).close()
        time.sleep(draw.uniform(0, 0.1))
        if len(writers) > 3:
            os.kill(writers.pop(draw.randrange(1, 3)).pid, signal.SIGKILL)
    for writer in writers:
        assert writer.is_alive()
        writer.kill()
    stop.set()
    for process in writers + others:
        process.join(60)
    assert [process.exitcode for process in others] == [0, 0]
    entries = dict(AdapterBank.open(bank.path))
    assert {f"{line} a" for line in log.read_text().splitlines()} <= entries.keys()
    assert all(name[:-1] + half in entries for name in entries for half in "ab")
    assert all(torch.equal(vector, fill_vector(bank, name.split()[1])) for name, vector in entries.items())


def test_forking_and_closing_beside_reading_threads(bank):
    bank["a"] = fill_vector(bank, 1)

    def read_entries():
        with contextlib.suppress(BankError):
            while True:
                assert bank["a"][0] > 0

    readers = [threading.Thread(target=read_entries) for _ in range(3)]
    for reader in readers:
        reader.start()
    for value in range(2, 6):
        assert run_forked(lambda value=value: bank.update(a=fill_vector(bank, value)))
        assert bank["a"][0] == value
    assert all(reader.is_alive() for reader in readers)
    bank.close()
    for reader in readers:
        reader.join(60)
        assert not reader.is_alive()


def test_a_fork_within_a_write_is_rejected_the_bank_and_harms_nothing(bank):
    def run_child():
        with pytest.raises(BankError, match="forked in the middle"):
            len(bank)

    bank.update((name, fill_vector(bank, run_forked(run_child))) for name in "ab")
    assert [vector[0] for vector in bank.values()] == [1, 1]


def test_a_replaced_file_is_served_if_it_is_alike_and_else_rejected(bank, tmp_path):
    bank.backup(tmp_path / "alike")
    AdapterBank.open(tmp_path / "alike")["new"] = fill_vector(bank, 2)
    bank["old"] = fill_vector(bank, 1)
    (tmp_path / "alike").replace(bank.path)
    assert list(bank) == ["new"]

    def iter_items():
        Path(shutil.copy(bank.path, tmp_path / "copy")).replace(bank.path)
        yield "lost", fill_vector(bank, 3)

    with pytest.raises(BankError, match="replaced during this write"):
        bank.update(iter_items())
    assert list(bank) == ["new"]
    AdapterBank.create(tmp_path / "other", build_adapted(lora_alpha=9)).path.replace(bank.path)
    with pytest.raises(BankError, match="replaced by a bank with another"):
        bank["new"] = fill_vector(bank, 1)


def test_a_second_name_for_the_file_is_rejected_for_writing(bank, tmp_path):
    (tmp_path / "link").hardlink_to(bank.path)
    with pytest.raises(BankError, match="hard link"):
        bank["a"] = fill_vector(bank, 1)


def test_a_reader_in_a_read_only_directory_follows_the_owners_writes():
    with tempfile.TemporaryDirectory() as directory:
        bank = AdapterBank.create(Path(directory, "bank"), build_adapted())
        bank["a"] = fill_vector(bank, 0)
        is_root = os.getuid() == 0
        Path(directory).chmod(0o755 if is_root else stat.S_IRUSR | stat.S_IXUSR)

        def read_entries():
            if is_root:  # root may write anywhere, so it plays the owner
                os.setuid(65534)
            served, seen = AdapterBank.open(bank.path, read_only=True), -1
            while seen < 50 * is_root:
                vector = served["a"]
                assert vector.min() == vector.max() >= seen
                seen = vector[0]

        (reader := fork.Process(target=read_entries)).start()
        for value in range(1, 51 * is_root):
            bank["a"] = fill_vector(bank, value)
            time.sleep(0.005)
        reader.join(90)
        assert reader.exitcode == 0


@pytest.mark.parametrize("rank", [2, 8])
def test_no_version_of_a_deleted_vector_stays_on_disk(tmp_path, rank):
    bank, draw = AdapterBank.create(tmp_path / "bank", build_adapted(r=rank)), random.Random(0)
    versions = [{f"user{index}": torch.randn(bank.vector_size) for index in range(600)} for _ in range(2)]
    for vectors in versions:
        bank.update(vectors)
    gone = draw.sample(sorted(versions[0]), 560)
    for start in range(0, len(gone), 40):
        bank.delete_many(gone[start : start + 40])
    disk = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert not [name for name in gone for vectors in versions if vectors[name][20:24].numpy().tobytes() in disk]
    assert len(bank) == 40


@pytest.mark.parametrize("origin", ["backup", "backup of format 4", "updates"])
@pytest.mark.parametrize("dtype", ["float32", "int4"])
def test_no_deleted_name_or_vector_stays_in_the_file(tmp_path, origin, dtype):
    generator = random.Random(0)
    bank = AdapterBank.create(tmp_path / "original", build_adapted(), dtype)
    names = [f"user-{generator.getrandbits(64):016x}@example.com" for _ in range(1500)]
    for _ in range(3):
        bank.update({name: torch.randn(bank.vector_size) for name in names})
    path = bank.path if origin == "updates" else tmp_path / "copy"
    if origin != "updates":
        bank.backup(path)
    if origin == "backup of format 4":  # which was filled without secure_delete
        with closing(sqlite3.connect(path, autocommit=True)) as database:
            database.executescript(
                "PRAGMA secure_delete = OFF; CREATE TABLE stale AS SELECT * FROM adapters; DROP TABLE stale;"
                "PRAGMA user_version = 4"
            )
    deleted = generator.sample(names, 500)
    records = bank.store.read_records([("adapters", name.encode()) for name in deleted])
    for page in itertools.batched(deleted, 50):
        AdapterBank.open(path).delete_many(page)
    content = b"".join(file.read_bytes() for file in tmp_path.glob(f"{path.name}*"))
    assert [name for name in deleted if name.encode() in content] == []
    assert not any(record.data[-24:] in content for record in records.values())
