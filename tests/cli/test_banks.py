"""From a file of customers to a bank, and its upkeep."""

import json
import os
from unittest.mock import patch

import pytest
import torch

from peft_loraxs import AdapterBank
from peft_loraxs.training.update import Objective

from ..helpers import ROOT, compute_error, run_python, save_base, write_jsonl

WORDS = {"ann": "xx", "bob": "yyy", "../7": "z"}
CLASSES = {"ann": {"aaaa": "yes", "zzzz": "no"}, "bob": {"aaaa": "red", "zzzz": "green", "1234": "no"}}


def build_flags(tmp_path, kind, rows):
    model, data = save_base(kind, tmp_path / "base"), write_jsonl(tmp_path / "data.jsonl", rows)
    return (
        "train",
        "--model_name_or_path",
        model,
        "--dataset",
        data,
        "--adapter_column",
        "Customer",
        "--bank",
        tmp_path / "bank",
    )


def build_chats(words=WORDS):
    return [{"customer": name, "instruction": "say", "output": word} for name, word in words.items()] * 4


def test_each_customer_gets_their_own_answer(loraxs, tmp_path):
    extra = "--max_steps", 60, "--r", 32, "--learning_rate", 0.02, "--eval_dataset", tmp_path / "data.jsonl"
    lines = loraxs(*build_flags(tmp_path, "llama", build_chats()), *extra).splitlines()
    reports = {
        report["adapter"]: report for line in lines if line.startswith('{"adapter"') and (report := json.loads(line))
    }
    for name, word in WORDS.items():
        actual = "--adapter", tmp_path / "bank", "--name", name
        assert loraxs("generate", *actual, "--prompt", "say") == f"{word}\n"
        alone = json.loads(
            loraxs("evaluate", *actual, "--dataset", write_jsonl(tmp_path / "one.jsonl", build_chats({name: word})))
        )
        assert alone["eval_loss"] == pytest.approx(reports[name]["loss"], rel=1e-3)
        assert reports[name]["loss"] < reports[name]["loss_before"]
    assert "14 layers" in loraxs("inspect", *actual, "--summary")


@pytest.mark.parametrize("is_multiple", [False, True])
def test_each_customer_has_their_own_classes_and_can_gain_one(loraxs, tmp_path, is_multiple):
    def build_rows(classes):
        wrap = (lambda label: [label]) if is_multiple else str
        return [
            {"customer": name, "text": x, "label": wrap(y)}
            for name, actual in classes.items()
            for x, y in actual.items()
        ]

    def predict_label(name, text):
        completion = json.loads(loraxs("predict", "--bank", tmp_path / "bank", "--name", name, "--prompt", text))
        return completion["labels"][0] if is_multiple else completion["label"]

    loraxs(
        *build_flags(tmp_path, "bert", build_rows(CLASSES) * 4),
        "--max_steps",
        60,
        "--eval_dataset",
        tmp_path / "data.jsonl",
    )
    bank = AdapterBank.open(tmp_path / "bank")
    assert {name: bank.labels(name) for name in bank} == {"ann": ["no", "yes"], "bob": ["green", "no", "red"]}
    assert {name: {text: predict_label(name, text) for text in actual} for name, actual in CLASSES.items()} == CLASSES
    bob = bank["bob"]
    loraxs(*build_flags(tmp_path, "bert", build_rows({"ann": {"aaaa": "YES", "5555": "maybe"}}) * 4), "--max_steps", 60)
    assert bank.labels("ann") == ["no", "yes", "maybe"]
    assert [predict_label("ann", text) for text in ("aaaa", "5555")] == ["yes", "maybe"]
    assert torch.equal(bank["bob"], bob)


@pytest.mark.parametrize(
    ("kind", "row"),
    [("t5", {"prompt": "a", "completion": "b"}), ("gpt2", {"text": "abc"}), ("bert", {"text": "a", "label": 0.5})],
)
def test_other_tasks_and_a_budget(loraxs, tmp_path, kind, row):
    arguments = (
        *build_flags(tmp_path, kind, [row | {"customer": name} for name in (1, 2)]),
        "--max_steps",
        2,
        "--max_bytes",
        900,
    )
    for _ in range(2):
        loraxs(*arguments)
    shown = json.loads(loraxs("bank", "show", tmp_path / "bank"))
    assert (shown["entries"], shown["dtype"]) == (2, "int4")
    assert 600 < shown["bytes_each"] <= 900


def test_a_killed_run_resumes_where_it_stopped(loraxs, tmp_path):
    arguments, seeds = (*build_flags(tmp_path, "llama", build_chats()), "--users_per_commit", 1), []
    train_examples = Objective.train_examples

    def interrupt_third_user(objective):
        seeds.append(objective.settings.seed)
        if len(seeds) == 3:
            raise KeyboardInterrupt
        train_examples(objective)

    with patch.object(Objective, "train_examples", interrupt_third_user):
        with pytest.raises(SystemExit, match="interrupted"):
            loraxs(*arguments)
        assert loraxs("bank", "list", tmp_path / "bank") == "../7\nann\n"
        loraxs(*arguments)
    assert seeds[3:] == [seeds[2]]
    with pytest.raises(SystemExit, match="made with r 16"):
        loraxs(*arguments, "--r", 4)


def test_two_ranks_split_the_users(tmp_path):
    words = {f"user{index}": "x" for index in range(8)}
    launch = "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"
    arguments = (
        *build_flags(tmp_path, "llama", build_chats(words)),
        "--max_steps",
        2,
        "--eval_dataset",
        tmp_path / "data.jsonl",
    )
    printed = run_python(
        *launch, "-m", "peft_loraxs.cli", *arguments, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert sorted(AdapterBank.open(tmp_path / "bank")) == sorted(words)
    assert printed.count('{"users": 4,') == 2


def test_bank_actions_export_import_join_and_delete(loraxs, tmp_path):
    loraxs(*build_flags(tmp_path, "llama", build_chats()), "--max_steps", 2)
    bank, copy = tmp_path / "bank", tmp_path / "copy"
    loraxs("bank", "backup", bank, copy)
    loraxs("bank", "export", bank, "ann", tmp_path / "ann")
    loraxs("bank", "import", copy, "two\nlines", tmp_path / "ann")
    for action, message in ((["join", bank, copy], "already"), (["delete", copy, "ann", "nobody"], "no entry.*nobody")):
        with pytest.raises(SystemExit, match=message):
            loraxs("bank", *action)
    loraxs("bank", "delete", copy, *WORDS)
    loraxs("bank", "join", bank, copy)
    assert loraxs("bank", "list", bank) == '../7\nann\nbob\n"two\\nlines"\n'
    assert compute_error(AdapterBank.open(bank)["two\nlines"], AdapterBank.open(bank)["ann"]) == 0
    with pytest.raises(SystemExit, match="exists"):
        loraxs("bank", "backup", bank, copy)
