import warnings

import pytest
import torch
from peft import PeftModel
from transformers import Trainer

from peft_loraxs import get_adapter_vector

from ..helpers import (
    DEVICE,
    build_adapted,
    build_base,
    build_token_rows,
    build_training_args,
    compute_deltas,
    compute_error,
)


def build_trainer(directory, **options):
    model = build_adapted(init_weights=True, modules_to_save=["norm"], lora_dropout=0.1)
    return Trainer(
        model,
        build_training_args(directory, **options),
        train_dataset=build_token_rows(),
        eval_dataset=build_token_rows(seed=4),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"optim": "adamw_torch"},
        {"learning_rate": 2e-4},
        {"bf16": True, "use_cpu": DEVICE == "cpu"},
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, options):
    uninterrupted = build_trainer(
        tmp_path, save_strategy="steps", save_steps=3, warmup_steps=2, max_steps=12, **options
    )
    uninterrupted.train()
    resumed = build_trainer(tmp_path, warmup_steps=2, max_steps=12, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert get_adapter_vector(uninterrupted.model).any()
    for ours, theirs in zip(resumed.model.parameters(), uninterrupted.model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-5)


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    steps = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "epoch", "greater_is_better": False}
    trainer = build_trainer(tmp_path, **steps, **best)
    trainer.compute_metrics = lambda _: {"epoch": trainer.state.global_step}
    trainer.train()
    first, last = (
        compute_deltas(PeftModel.from_pretrained(build_base(), tmp_path / f"checkpoint-{step}")) for step in (2, 6)
    )
    assert compute_error(compute_deltas(trainer.model), first) < 1e-6 < 0.1 < compute_error(last, first)


@pytest.mark.parametrize(("rate", "count"), [(5e-5, 1), (0.05, 0)])
def test_a_rate_far_too_low_is_reported_once(tmp_path, rate, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build_trainer(tmp_path, learning_rate=rate, warmup_steps=3, optim="adamw_torch").train()
    messages = [str(warning.message) for warning in caught if "far too low" in str(warning.message)]
    assert len(messages) == count
    assert all("learning_rate=0." in message for message in messages)
