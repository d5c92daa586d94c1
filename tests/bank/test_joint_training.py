import itertools

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import (
    TrainerCallback,
    TrainingArguments,
    XLNetConfig,
    XLNetForSequenceClassification,
    default_data_collator,
)

from peft_loraxs import AdapterBank, BankError, BankTrainer, create_optimizer, get_adapter_vector, set_adapter_vector
from peft_loraxs.tasks import batching

from ..helpers import (
    DEVICE,
    TOKENS,
    build_adapted,
    build_base,
    build_config,
    build_token_rows,
    build_training_args,
    compute_error,
    compute_output,
)

ORDER = ["ann", "bob", "ann", "cy", "bob", "bob", "ann", "ann", "cy", "ann", "cy", "cy"]
OPTIONS = {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant", "max_steps": 3}
OPTIONS["learning_rate"] = TrainingArguments.learning_rate  # so that BankTrainer derives one
RANKS = {"init_weights": True, "rank_pattern": {"v_proj": 2}, "lora_alpha": 8}
counter = itertools.count()


def build_examples(kind="llama"):
    rows = build_token_rows(len(ORDER))
    for index, (row, name) in enumerate(zip(rows, ORDER, strict=True)):
        row["adapter"] = name
        row["labels"] = index % 3 if kind == "roberta" else row["labels"][: 8 - index % 4] + [-100] * (index % 4)
    return rows


def train_jointly(directory, rows, kind="llama", start_from=None, resume=None, dtype=torch.float64, **options):
    model = build_adapted(kind, dtype, **RANKS)
    bank = AdapterBank.create(directory / f"{next(counter)}.bank", model, dtype)
    bank["absent"] = torch.ones(bank.vector_size)
    args = build_training_args(directory, **OPTIONS | options)
    trainer = BankTrainer(model, bank, start_from=start_from, args=args, train_dataset=rows, eval_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize("kind", ["llama", "t5", "roberta"])
def test_each_adapter_equals_one_trained_alone(tmp_path, kind):
    rows = build_examples(kind)
    start = 0.05 * torch.randn_like(get_adapter_vector(build_adapted(kind, torch.float64, **RANKS)))
    bank = train_jointly(tmp_path, rows, kind, start_from=start, max_grad_norm=0.3).bank
    for name in ("ann", "bob", "cy"):
        model = build_adapted(kind, torch.float64, **RANKS)
        for key, parameter in model.named_parameters():
            parameter.requires_grad &= "loraxs" in key or "out_proj" in key  # a head's hidden layer stays shared
        matrices = [p for p in model.parameters() if p.requires_grad]
        optimizer = create_optimizer(model)
        optimizer.param_groups[0]["lr"] /= 4
        set_adapter_vector(model, start)
        for step in range(3):
            if actual := [row for row in rows[4 * step : 4 * step + 4] if row["adapter"] == name]:
                batch = {
                    key: torch.tensor([row[key] for row in actual], device=DEVICE) for key in ("input_ids", "labels")
                }
                model(**batch).loss.backward()
                torch.nn.utils.clip_grad_norm_(matrices, 0.3)
                optimizer.step()
                optimizer.zero_grad()
        assert compute_error(bank[name] - start.cpu(), get_adapter_vector(model) - start) < 0.01
        served = compute_output(bank.attach(build_base(kind, torch.float64)), kind, adapter_names=[name] * 3)
        assert compute_error(served, compute_output(model, kind)) < 0.01
    assert bank["absent"].tolist() == [1] * bank.vector_size


def test_one_users_data_does_not_reach_the_others(tmp_path):
    changed = [row | {"labels": [-100] * 6 + [5, 5]} if row["adapter"] == "bob" else row for row in build_examples()]
    first, second = (
        train_jointly(tmp_path, rows, max_grad_norm=0.01, weight_decay=0.1).bank for rows in (build_examples(), changed)
    )
    assert (
        max(compute_error(first[name], second[name]) for name in ("ann", "cy"))
        < 1e-9
        < 0.1
        < compute_error(first["bob"], second["bob"])
    )


def test_a_user_whose_gradient_is_nan_fails_alone(tmp_path):
    clean = train_jointly(tmp_path, build_examples())
    bank = AdapterBank.create(tmp_path / "bank", build_adapted(dtype=torch.float64, **RANKS), torch.float64)
    bank["bob"] = torch.full((bank.vector_size,), 1e300, dtype=torch.float64)
    with pytest.raises(BankError, match=r"NaN or infinite gradient.*\['bob'\]"):
        BankTrainer(build_base(dtype=torch.float64), bank, args=clean.args, train_dataset=build_examples()).train()
    assert compute_error(bank["ann"], clean.bank["ann"]) < 1e-9


@pytest.mark.parametrize(
    "options",
    [{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}, {"activation_checkpointing": True}],
    ids=str,
)
def test_accumulation_and_checkpointing_change_nothing(tmp_path, options):
    plain, other = (
        train_jointly(tmp_path, build_examples()).bank,
        train_jointly(tmp_path, Dataset.from_list(build_examples()), **options).bank,
    )
    assert max(compute_error(other[name], plain[name]) for name in ORDER) < 1e-6


def test_an_interrupted_run_resumes_and_the_loss_falls(tmp_path):
    options = {
        "max_steps": 14,
        "train_sampling_strategy": "random",
        "lr_scheduler_type": "linear",
        "dtype": torch.float32,
    }
    uninterrupted = train_jointly(tmp_path, build_examples(), save_strategy="steps", save_steps=4, **options)
    resumed = train_jointly(tmp_path, build_examples(), resume=str(tmp_path / "checkpoint-4"), **options)
    assert max(compute_error(resumed.bank[name], uninterrupted.bank[name]) for name in ORDER) < 1e-5
    assert (
        resumed.evaluate()["eval_loss"]
        < train_jointly(tmp_path, build_examples(), max_steps=1).evaluate()["eval_loss"] - 0.1
    )
    with pytest.raises(ValueError, match="other users"):
        train_jointly(tmp_path, build_examples()[:2], resume=str(tmp_path / "checkpoint-4"), **options)


def test_the_learning_rate_of_the_arguments_is_used(tmp_path):
    slow, fast = (
        train_jointly(tmp_path, build_examples(), max_steps=1, learning_rate=rate).bank for rate in (0.001, 0.003)
    )
    assert compute_error(fast["ann"], 3 * slow["ann"]) < 1e-6


def test_a_missing_column_or_a_name_that_is_not_text(tmp_path):
    with pytest.raises(ValueError, match="no column 'adapter'"):
        train_jointly(tmp_path, build_token_rows())
    with pytest.raises(TypeError, match="must be text"):
        train_jointly(tmp_path, [row | {"adapter": 1} for row in build_token_rows()])


def test_only_what_was_trained_and_has_not_changed_is_written(tmp_path):
    bank = AdapterBank.create(tmp_path / "bank", build_adapted())
    old = torch.full((bank.vector_size,), 0.01)
    bank.update(deleted=old, rewritten=old, trained=old, unreached=old, start=0 * old)

    class Meddler(TrainerCallback):
        def on_step_end(self, *_, **__):
            bank.update(rewritten=2 * old, created=3 * old)
            del bank["deleted"]

    names = ["deleted", "rewritten", "trained", "created", "unreached", "never"]
    rows = [row | {"adapter": name} for row, name in zip(build_token_rows(6), names, strict=True)]
    args = build_training_args(tmp_path, **OPTIONS | {"max_steps": 1})
    trainer = BankTrainer(build_base(), bank, start_from="start", args=args, train_dataset=rows, callbacks=[Meddler()])
    with pytest.raises(BankError, match=r"3 entries.*'created', 'deleted', 'rewritten'"):
        trainer.train()
    assert sorted(bank) == ["created", "rewritten", "start", "trained", "unreached"]
    assert [float(bank[name][0] / old[0]) for name in ("unreached", "rewritten", "created")] == pytest.approx([1, 2, 3])
    assert bank["trained"].any()
    assert not torch.equal(bank["trained"], old)


def test_a_trainer_does_not_conflict_with_itself(tmp_path):
    trainer = train_jointly(tmp_path, build_examples())
    before = trainer.bank["ann"]
    trainer.train()
    assert not torch.equal(trainer.bank["ann"], before)


def test_a_read_only_bank_or_a_merged_model_is_rejected_before_training(tmp_path):
    bank = AdapterBank.create(tmp_path / "bank", model := build_adapted())
    options = {"args": build_training_args(tmp_path), "train_dataset": build_examples()}
    with pytest.raises(BankError, match="read-only"):
        BankTrainer(build_base(), AdapterBank.open(bank.path, read_only=True), **options)
    model.merge_adapter()
    with pytest.raises(ValueError, match="merged"):
        BankTrainer(model, bank, **options)


def test_users_stay_apart_where_time_comes_first(tmp_path):
    def train_users(bobs_label):
        torch.manual_seed(0)
        shape = XLNetConfig(**TOKENS, d_model=32, n_layer=2, n_head=4, d_inner=48, dropout=0, summary_last_dropout=0)
        model = get_peft_model(XLNetForSequenceClassification(shape), build_config("roberta", init_weights=True))
        bank = AdapterBank.create(tmp_path / f"{bobs_label}.bank", model)
        rows = [row | {"labels": bobs_label if row["adapter"] == "bob" else 1} for row in build_examples()]
        BankTrainer(model, bank, args=build_training_args(tmp_path, **OPTIONS), train_dataset=rows).train()
        return bank

    first, second = train_users(0), train_users(1)
    assert compute_error(first["ann"], second["ann"]) < 1e-6 < 0.1 < compute_error(first["bob"], second["bob"])


def test_each_user_learns_their_own_classes(tmp_path):
    bank = AdapterBank.create(tmp_path / "bank", build_adapted("roberta", init_weights=True, r=8))
    classes = {"ann": ["no", "yes"], "bob": ["a", "b", "c", "d"]}
    texts = build_token_rows(4)
    rows = [
        text | {"adapter": name, "labels": (3 - index) % len(actual)}
        for name, actual in classes.items()
        for index, text in enumerate(texts)
    ]
    args = build_training_args(tmp_path, max_steps=80, per_device_train_batch_size=8)
    BankTrainer(build_base("roberta"), bank, classes=classes, args=args, train_dataset=rows).train()
    ids = torch.tensor([row["input_ids"] for row in rows], device=DEVICE)
    logits = bank.attach(build_base("roberta"))(ids, adapter_names=[row["adapter"] for row in rows]).logits
    assert logits.argmax(1).tolist() == [row["labels"] for row in rows]
    assert logits[:4, 2:].isneginf().all()
    assert {name: bank.labels(name) for name in bank} == classes


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_many_short_rounds_in_few_bits_keep_up_with_exact_ones(tmp_path, dtype):
    losses, start, model = [], get_adapter_vector(build_adapted(r=8)), build_adapted(r=8)
    rows = [row | {"adapter": "ann"} for row in build_token_rows(4)]
    for kind in ("float32", dtype):
        bank = AdapterBank.create(tmp_path / kind, model, kind)
        bank["ann"] = start
        options = {"args": build_training_args(tmp_path, **OPTIONS | {"max_steps": 1}), "train_dataset": rows}
        first = BankTrainer(model, bank, **options).evaluate(rows)["eval_loss"]
        for _ in range(15):
            BankTrainer(model, bank, lr=0.002, **options).train()  # less than half a step of either grid
        losses.append(first - BankTrainer(model, bank, **options).evaluate(rows)["eval_loss"])
    assert losses[1] > 0.6 * losses[0] > 0.02


@pytest.mark.parametrize("kind", ["llama", "roberta"])
def test_taking_the_padding_out_changes_no_result(tmp_path, monkeypatch, kind):
    rows = build_examples(kind)
    for index, row in enumerate(rows):
        row["attention_mask"] = [1] * (length := 8 - 2 * (index % 4)) + [0] * (8 - length)
        if kind == "llama" and index:  # the first row keeps a label on its padding
            row["labels"] = row["input_ids"][:length] + [-100] * (8 - length)
    rows[0]["attention_mask"][-1] = 0
    start, banks = 0.05 * torch.randn_like(get_adapter_vector(build_adapted(kind, torch.float64, **RANKS))), []
    for cost, parts in ((10**6, 1), (0, 3)):
        monkeypatch.setattr(batching, "_CPU_PASS_COST", cost)
        monkeypatch.setattr(batching, "_ACCELERATOR_PASS_COST", cost)
        assert len(list(batching.split_by_length(default_data_collator(rows[1:4])))) == parts
        banks.append(train_jointly(tmp_path, rows, kind, start_from=start).bank)
    assert max(compute_error(banks[0][name] - start.cpu(), banks[1][name] - start.cpu()) for name in set(ORDER)) < 1e-3
