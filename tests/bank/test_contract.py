"""What a bank guarantees on every store: names, transactions, revisions, keys and backups."""

import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from peft_loraxs import AdapterBank, BankError, get_adapter_vector

from ..helpers import build_adapted
from .test_bank import WRITER, build_trained_classifier


@pytest.fixture
def bank(location):
    with AdapterBank.create(location, build_adapted()) as bank:
        yield bank


def build_vector(bank, value):
    return torch.full((bank.vector_size,), float(value))


def test_any_text_is_a_name(bank, location):
    incompressible = random.Random(0).randbytes(30_000).hex()
    names = ["", "A", "a", "a ", "x\0y", "x", "'; DROP TABLE adapters; --", "%s", "é/😀", "\ud800"]
    names += [incompressible, incompressible + "0", incompressible[:1000], incompressible[:1001]]
    bank.update({name: build_vector(bank, index) for index, name in enumerate(names)})
    reopened = pickle.loads(pickle.dumps(AdapterBank.open(location)))
    assert sorted(reopened) == sorted(names)
    assert [reopened[name][0] for name in names] == list(range(len(names)))
    bank.update((str(index), build_vector(bank, 0)) for index in range(2500))
    assert len(list(reopened)) == len(reopened) == len(names) + 2500
    bank.clear()
    assert not reopened


def test_random_operations_agree_with_a_dict_of_lists(bank):
    """Each revision is (number, value, parent). Few values, and 0 among them, so that revisions share vectors."""
    generator, expected, numbers = random.Random(0), {}, []
    bank.set_max_revisions(4)
    for _ in range(200):
        name, action = generator.choice("abc"), generator.choice(["write"] * 5 + ["restore", "rollback", "delete"])
        history = expected.get(name, [])
        if action == "delete" and history:
            del bank[name], expected[name]
            continue
        if action == "restore" and history:
            number, value, parent = generator.choice(history)
            bank.restore_revision(name, number)
        elif action == "rollback" and history:
            if not (parents := [revision for revision in history if revision[0] == history[-1][2]]):
                with pytest.raises(ValueError, match="no earlier revision"):
                    bank.restore_revision(name)
                continue
            _, value, parent = parents[0]
            bank.restore_revision(name)
        else:
            value, parent = generator.randrange(4), history[-1][0] if history else None
            bank[name] = build_vector(bank, value)
        numbers.append(bank.list_revisions(name)[-1].number)
        expected[name] = [*history, (numbers[-1], value, parent)][-4:]
        actual = {
            x: [(r.number, bank.get_revision(x, r.number)[0], r.parent) for r in bank.list_revisions(x)] for x in bank
        }
        assert actual == expected
        vector_count = sum(len({value for _, value, _ in revisions} - {0}) for revisions in expected.values())
        assert count_stored_bytes(bank) == vector_count * bank.vector_bytes
        assert sum(r.size_bytes for x in bank for r in bank.list_revisions(x)) == vector_count * bank.vector_bytes
    assert numbers == sorted(set(numbers))


def count_stored_bytes(bank):
    keys = [(table, key) for table in ("adapters", "history") for key in bank.store.iter_keys(table)]
    return sum(len(record.data) for record in bank.store.read_records(keys).values())


def test_a_new_bank_can_undo_updates_one_after_another(bank):
    for value in range(25):
        bank["a"] = build_vector(bank, value)
    assert len(bank.list_revisions("a")) == 20
    for value in (23, 22, 21):
        bank.restore_revision("a")
        assert bank["a"][0] == value


def test_a_failed_write_changes_nothing(bank):
    bank["a"] = build_vector(bank, 1)
    items = [(name, build_vector(bank, 2)) for name in ("a", *map(str, range(1200)))]
    with pytest.raises(ValueError, match="NaN"):
        bank.update([*items, ("bad", build_vector(bank, "nan"))])
    with pytest.raises(KeyError):
        bank.delete_many(["a", "absent"])
    assert (list(bank), bank["a"][0], len(bank.list_revisions("a"))) == (["a"], 1, 1)


def test_a_rollback_restores_the_head_and_the_classes(location):
    bank = AdapterBank.create(location, build_adapted("roberta"), "int4")
    bank["a"] = get_adapter_vector(build_trained_classifier(list("vwxyz")))
    first = bank["a"]
    bank["a"] = get_adapter_vector(build_trained_classifier(["no", "yes"]))
    assert bank.restore_revision("a") == 3
    assert torch.equal(bank["a"], first)
    assert bank.labels("a") == list("vwxyz")
    torch.testing.assert_close(bank["a"].head["tensors"], first.head["tensors"], rtol=0, atol=0)
    assert bank.list_revisions("a")[-1].size_bytes > bank.vector_bytes + 5 * 32
    with pytest.raises(ValueError, match="no revision 9"):
        bank.restore_revision("a", 9)
    bank.set_max_revisions(1)
    bank["a"] = first
    assert [revision.number for revision in bank.list_revisions("a")] == [4]


def test_keys(bank, location, tmp_path):
    bank.update(ann=build_vector(bank, 1), bob=build_vector(bank, 2))
    assert bank.check_key("")[:2] == (False, None)
    keys, replica = [bank.create_key(name) for name in ("ann", "ann", "bob")], AdapterBank.open(location)
    assert [replica.check_key(key).name for key in keys] == ["ann", "ann", "bob"]
    assert replica.check_key(keys[0][:-64] + keys[2][-64:])[:2] == (True, None)
    bank.backup(tmp_path / "copy")
    assert AdapterBank.open(tmp_path / "copy").check_key(keys[0]).name == "ann"
    assert keys[0][-64:].encode() not in (tmp_path / "copy").read_bytes()
    joined = AdapterBank.create(tmp_path / "joined", build_adapted())
    joined.update(bank)
    assert joined.list_keys() == []
    bank.revoke_key(keys[0].split("_")[1])
    del bank["bob"]
    bank["bob"] = build_vector(bank, 3)
    assert [replica.check_key(key)[:2] for key in keys] == [(True, None), (True, "ann"), (True, None)]
    with pytest.raises(KeyError):
        bank.create_key("nobody")


def test_concurrent_writers_lose_no_update_and_a_backup_is_of_one_moment(bank, location, tmp_path):
    names = [str(index) for index in range(150)]  # more than one page of a backup
    bank.update(dict.fromkeys(names, build_vector(bank, 0)))

    def increment_all(_):
        with AdapterBank.open(location) as writer:
            while True:
                vectors, versions = writer.get_versioned(names)
                if not writer.update_unchanged({name: x + 1 for name, x in vectors.items()}, versions):
                    return

    with ThreadPoolExecutor(3) as pool:
        writes = pool.map(increment_all, range(12))
        for index in range(4):
            bank.backup(path := tmp_path / f"copy{index}")
            assert len({float(x[0]) for x in AdapterBank.open(path).get_many(names).values()}) == 1
        list(writes)
    assert {float(x[0]) for x in bank.get_many(names).values()} == {12}


def test_a_confirmed_write_survives_a_killed_client(bank, location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER, location, str(2**40)], **pipes) as writer:
        assert writer.stdout.readline() == "half way\n"
        assert list(bank) == ["confirmed"]
        writer.kill()
    bank["next"] = build_vector(bank, 1)
    assert sorted(bank) == ["confirmed", "next"]


def test_existing_absent_and_read_only_banks(bank, location):
    with pytest.raises(FileExistsError):
        AdapterBank.create(location, build_adapted())
    with pytest.raises(FileNotFoundError):
        AdapterBank.open(f"{location}-absent")
    with pytest.raises(BankError, match="read-only"):
        AdapterBank.open(location, read_only=True)["a"] = build_vector(bank, 0)


def test_the_commands_for_revisions_and_keys(bank, location, loraxs):
    for value in (1, 2):
        bank["ann"] = build_vector(bank, value)
    assert loraxs("bank", "rollback", location, "ann") == "Restored as revision 3\n"
    assert bank["ann"][0] == 1
    assert loraxs("bank", "history", location, "ann").count('"time": "20') == 3
    key = loraxs("bank", "key", "create", location, "ann").strip()
    assert key.split("_")[1] in loraxs("bank", "key", "list", location)
    loraxs("bank", "key", "revoke", location, key.split("_")[1])
    assert bank.check_key(key).name is None
