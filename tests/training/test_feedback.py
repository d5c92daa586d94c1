"""DPO and KTO."""

import math

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import Trainer, TrainerState

from peft_loraxs import AdapterBank, get_adapter_vector
from peft_loraxs.inference import evaluate_adapter
from peft_loraxs.training import train_adapter, train_bank

from ..helpers import build_tokenizer, write_jsonl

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
        assert result.outcomes[name].metrics["loss"] < result.outcomes[name].metrics_before["loss"]


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_an_untrained_users_metrics_are_those_of_their_adapter(tmp_path, llama_dir, method):
    rows = build_rows(method, PROMPTS)
    train_bank(llama_dir, rows, tmp_path / "bank", "user")
    held_out = build_rows(method, HELD_OUT_PROMPTS)
    outcome = train_bank(None, rows[:1], tmp_path / "bank", "user", eval_dataset=held_out).outcomes["bob"]
    chosen, rejected = (
        torch.tensor(
            [
                evaluate_adapter(tmp_path / "bank", [{"prompt": x, "completion": text}], "bob")["eval_loss"]
                for x in HELD_OUT_PROMPTS
            ]
        )
        for text in PREFERENCES["bob"]
    )
    wins = chosen < rejected if method == "dpo" else chosen[:, None] < rejected
    expected = {
        "loss": chosen.mean().item(),
        "rejected_loss": rejected.mean().item(),
        "accuracy": wins.float().mean().item(),
    }
    assert outcome.status == "unchanged"
    assert outcome.metrics == pytest.approx(expected, abs=1e-4)


def test_the_gate_rejects_an_update_that_ranks_correctly_but_makes_the_chosen_reply_less_likely(tmp_path, llama_dir):
    rows = [{"user": "ann", "prompt": x, "completion": text} for x in PROMPTS for text in ("xxx", "yyy")]
    train_bank(llama_dir, rows, tmp_path / "bank", "user")
    pairs = [{"user": "ann", "prompt": x, "chosen": "zzz", "rejected": "yyy"} for x in PROMPTS]
    held_out = [{"user": "ann", "prompt": x, "chosen": "xxx", "rejected": "yyy"} for x in HELD_OUT_PROMPTS]
    outcome = train_bank(None, pairs, tmp_path / "bank", "user", eval_dataset=held_out).outcomes["ann"]
    assert outcome.metrics["accuracy"] == 1
    assert outcome.metrics["loss"] > outcome.metrics_before["loss"]
    assert outcome.status == "rejected"


def test_openais_preference_format_trains_as_its_plain_form(tmp_path, llama_dir):
    prompt = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    chosen, rejected = ([{"role": "assistant", "content": text}] for text in ("xxx", "yyy"))
    request = {"messages": prompt, "tools": [], "parallel_tool_calls": True}
    rows = {
        "openai": {"input": request, "preferred_output": chosen, "non_preferred_output": rejected},
        "plain": {"prompt": prompt, "chosen": chosen, "rejected": rejected},
    }
    models = [
        train_adapter(llama_dir, write_jsonl(tmp_path / f"{name}.jsonl", [row]), tmp_path / name, max_steps=3).model
        for name, row in rows.items()
    ]
    assert get_adapter_vector(models[0]).any()
    assert torch.equal(*map(get_adapter_vector, models))


def test_the_reference_is_the_adapter_before_the_run(tmp_path, llama_dir):
    rows = build_rows("dpo", PROMPTS)[:8]
    train_adapter(llama_dir, rows, tmp_path / "first", max_steps=15)
    options = {"max_steps": 1, "logging_steps": 1, "save_steps": 1}
    train_adapter(None, rows, tmp_path / "second", adapter=tmp_path / "first", **options)
    state = TrainerState.load_from_json(tmp_path / "second/checkpoint-1/trainer_state.json")
    chosen_rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    chosen_loss = evaluate_adapter(tmp_path / "first", chosen_rows)["eval_loss"]
    assert state.log_history[0]["loss"] == pytest.approx(math.log(2) + chosen_loss, abs=1e-3)


def test_rows_that_are_all_thumbs_down_become_less_likely(tmp_path, llama_dir):
    rows = [{"user": "ann", "prompt": prompt, "completion": "xxx", "label": False} for prompt in PROMPTS]
    train_bank(llama_dir, rows, tmp_path / "bank", "user", max_steps=10)
    assert compute_loss(tmp_path / "bank", "xxx", "ann") > 0
    before = AdapterBank.open(tmp_path / "bank")["ann"]
    train_bank(None, rows[:1], tmp_path / "bank", "user")
    assert not torch.equal(AdapterBank.open(tmp_path / "bank")["ann"], before)


@pytest.mark.parametrize("rating", [{"rejected": "no"}, {"label": True}])
def test_training_tokens_are_those_of_the_servers_prompt(tmp_path, llama_dir, monkeypatch, rating):
    tokenizer = build_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<unk>{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    datasets = []
    monkeypatch.setattr(Trainer, "train", lambda trainer, **_: datasets.append(trainer.train_dataset))
    role = "chosen" if "rejected" in rating else "completion"
    row = {"instruction": "b", "history": [["a", "x"]], role: "yes"} | rating
    train_adapter(llama_dir, [row] * 2, tmp_path, tokenizer=tokenizer)
    assert tokenizer.decode(datasets[0][0]["prompt_ids"]) == "user:a<unk>assistant:x<unk>user:b<unk>assistant:"
    assert tokenizer.decode(datasets[0][0][f"{role}_ids"]) == "yes<unk>"


def test_a_trainer_sends_no_telemetry_and_leaves_the_model_unwrapped(tmp_path, llama_dir, monkeypatch):
    reports = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *args, **_: reports.append(args))
    model = train_adapter(llama_dir, build_rows("dpo", PROMPTS), tmp_path, max_steps=1).model
    assert reports == []
    assert "forward" not in vars(model.get_base_model())


def test_preferences_start_from_a_supervised_pooled_adapter(tmp_path, llama_dir):
    pooled_rows = [{"prompt": prompt, "completion": "zzz"} for prompt in PROMPTS]
    train_bank(llama_dir, build_rows("dpo", PROMPTS), tmp_path / "bank", "user", pooled_dataset=pooled_rows, beta=0.2)
    assert compute_loss(tmp_path / "bank", "zzz", "ann") < -0.1
