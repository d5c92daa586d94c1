"""DPO and KTO."""

import math

import pytest
import torch
from transformers import TrainerState

from peft_loraxs import AdapterBank
from peft_loraxs.inference import evaluate_adapter
from peft_loraxs.training import train_adapter, train_bank

PROMPTS, HELD_OUT_PROMPTS = [f"q{index}:" for index in range(8)], ["q8:", "q9:"]
PREFERENCES = {"ann": ("xxx", "yyy"), "bob": ("yyy", "xxx")}


def build_rows(method, prompts):
    pairs = [(name, prompt, *pair) for name, pair in PREFERENCES.items() for prompt in prompts]
    if method == "dpo":
        return [{"user": name, "prompt": prompt, "chosen": a, "rejected": b} for name, prompt, a, b in pairs]
    return [
        {"user": name, "prompt": prompt, "completion": text, "label": text == a}
        for name, prompt, a, b in pairs
        for text in (a, b)
    ]


def compute_loss(adapter, completion, name=None):
    rows = [{"prompt": prompt, "completion": completion} for prompt in HELD_OUT_PROMPTS]
    metrics = evaluate_adapter(adapter, rows, name, compare_with_base=True)
    return metrics["eval_loss"] - metrics["base_loss"]


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_users_with_opposite_preferences_each_move_their_own_way(tmp_path, llama_dir, method):
    rows, held_out = build_rows(method, PROMPTS), build_rows(method, HELD_OUT_PROMPTS)
    result = train_bank(llama_dir, rows, tmp_path / "bank", "user", eval_dataset=held_out, max_steps=15)
    for name, (chosen, rejected) in PREFERENCES.items():
        assert compute_loss(tmp_path / "bank", chosen, name) < 0 < compute_loss(tmp_path / "bank", rejected, name)
        assert result.outcomes[name].metrics["accuracy"] == 1


def test_the_reference_is_the_adapter_before_the_run(tmp_path, llama_dir):
    rows = build_rows("dpo", PROMPTS)[:8]
    train_adapter(llama_dir, rows, tmp_path / "first", max_steps=15)
    options = {"max_steps": 1, "logging_steps": 1, "save_steps": 1}
    train_adapter(None, rows, tmp_path / "second", adapter=tmp_path / "first", **options)
    state = TrainerState.load_from_json(tmp_path / "second/checkpoint-1/trainer_state.json")
    assert state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-3)


def test_rows_that_are_all_thumbs_down_become_less_likely(tmp_path, llama_dir):
    rows = [{"user": "ann", "prompt": prompt, "completion": "xxx", "label": False} for prompt in PROMPTS]
    train_bank(llama_dir, rows, tmp_path / "bank", "user", max_steps=10)
    assert compute_loss(tmp_path / "bank", "xxx", "ann") > 0
    before = AdapterBank.open(tmp_path / "bank")["ann"]
    train_bank(None, rows[:1], tmp_path / "bank", "user")
    assert not torch.equal(AdapterBank.open(tmp_path / "bank")["ann"], before)
