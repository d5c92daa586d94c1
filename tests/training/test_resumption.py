"""A run on a bank that is interrupted, repeated, or overlaps a deletion."""

import hashlib
import logging
import os

import pytest

from peft_loraxs import AdapterBank
from peft_loraxs.training import BankTrainingError, train_adapter, train_bank

from ..helpers import find_free_port, run_python

ROWS = [{"user": name, "prompt": "a", "completion": name} for name in ("ann", "bob", "cy")]
INVALID_ROW = {"user": "dee", "prompt": "a" * 999, "completion": "b"}


@pytest.fixture
def bank(llama_dir, location):
    train_bank(llama_dir, ROWS, location, "user", r=4, max_steps=1)
    with AdapterBank.open(location) as opened:
        yield opened


def train_users(bank, rows, **options):
    try:
        result = train_bank(None, rows, bank, "user", **{"max_steps": 1, "users_per_commit": 1} | options)
    except BankTrainingError as error:
        result = error.result
    return {name: outcome.status for name, outcome in result.outcomes.items()}


def list_progress_records(bank):
    return list(bank.store.iter_keys("progress"))


@pytest.mark.parametrize("name", ["ann", "bob", "cy"])
def test_a_user_deleted_during_a_run_is_created_only_by_a_new_run(bank, name, caplog):
    def delete_user(record):
        if record.getMessage().startswith("1 of 4 users") and name in bank:
            del bank[name]
        return True

    caplog.set_level(logging.INFO, "peft_loraxs")
    caplog.handler.addFilter(delete_user)
    train_users(bank, [*ROWS, INVALID_ROW])
    caplog.handler.removeFilter(delete_user)
    assert name not in bank
    statuses = train_users(bank, [*ROWS, INVALID_ROW | {"prompt": "a"}])
    assert statuses == dict.fromkeys(("ann", "bob", "cy"), "skipped") | {"dee": "created"}
    assert name not in bank
    assert list_progress_records(bank) == []
    assert train_users(bank, ROWS)[name] == "created"


def test_a_deletion_leaves_a_record_only_until_its_run_is_finished(bank):
    del bank["ann"]
    assert list_progress_records(bank) == []
    train_users(bank, [*ROWS[1:], INVALID_ROW])
    del bank["bob"]
    assert hashlib.sha256(b"bob").digest() in list_progress_records(bank)
    train_users(bank, [ROWS[2], INVALID_ROW | {"prompt": "a"}])
    assert list_progress_records(bank) == []


@pytest.mark.parametrize("change", ["rollback", "option", "rows"])
def test_a_stale_marker_skips_no_user(bank, change):
    train_users(bank, [ROWS[0], INVALID_ROW])
    assert train_users(bank, [ROWS[0], INVALID_ROW])["ann"] == "skipped"
    if change == "rollback":
        bank.restore_revision("ann")
    row = ROWS[0] | ({"completion": "new"} if change == "rows" else {})
    assert train_users(bank, [row, INVALID_ROW], score_everything=change == "option")["ann"] == "updated"


def test_allow_regression_writes_a_user_whom_an_unfinished_run_rejected(bank):
    train_users(bank, ROWS[:1], max_steps=20)
    rows, options = [ROWS[0] | {"completion": "zzz"}, INVALID_ROW], {"eval_dataset": ROWS[:1], "max_steps": 20}
    assert train_users(bank, rows, **options)["ann"] == "rejected"
    assert train_users(bank, rows, allow_regression=True, **options)["ann"] == "updated"


@pytest.mark.parametrize("change", [{"beta": 0.5}, {"base_dropout": True}, {"neftune_noise_alpha": 1.0}])
def test_a_checkpoint_does_not_resume_with_other_settings(tmp_path, llama_dir, change):
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    train_adapter(llama_dir, rows, tmp_path, max_steps=1)
    with pytest.raises(ValueError, match=f"trained with other {next(iter(change))}"):
        train_adapter(llama_dir, rows, tmp_path, max_steps=2, resume_from_checkpoint=True, **change)
    assert train_adapter(
        llama_dir, rows, tmp_path, max_steps=2, resume_from_checkpoint=True, logging_steps=1
    ).is_written


TWO_CALLS = """
import os, sys
from peft_loraxs.training import BankTrainingError, train_bank
rows = [{"user": f"user{index}", "prompt": "a", "completion": "b"} for index in range(8)]
environment = {key: os.environ.get(key) for key in ("RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")}
assert len(train_bank(sys.argv[1], rows, sys.argv[2], "user", r=4, max_steps=1).outcomes) == 4
assert environment == {key: os.environ.get(key) for key in environment}
rows = rows[:4] + [rows[4] | {"prompt": "a" * 999}]  # CRC-32 gives user4 to the other rank
train_bank(sys.argv[1], rows, sys.argv[3], "user", r=4, max_steps=150)
"""


def test_ranks_split_each_call_and_one_ranks_failure_stops_no_other(tmp_path, llama_dir):
    (tmp_path / "script.py").write_text(TWO_CALLS)
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"]
    launcher += ["--master_port", find_free_port(), tmp_path / "script.py"]
    with pytest.raises(AssertionError, match="1 of 1 users failed"):
        run_python(
            *launcher, llama_dir, tmp_path / "first", tmp_path / "second", env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
    assert len(AdapterBank.open(tmp_path / "first")) == 8
    assert sorted(AdapterBank.open(tmp_path / "second")) == [f"user{index}" for index in range(4)]
