"""An entry depends on its own user's rows alone, and a deletion leaves nothing of them."""

import random
import string
import tempfile
from unittest.mock import Mock, patch

import pytest
import torch
import transformers as hf

from peft_loraxs import AdapterBank
from peft_loraxs.inference import Predictor, evaluate_adapter
from peft_loraxs.training import BankTrainingError, train_bank

from ..helpers import TEXT, build_tokenizer, compute_error, save_base

OPTIONS = {"r": 4, "bank_dtype": "float32", "num_train_epochs": 2, "per_device_train_batch_size": 2}
ROW_BUILDERS = {
    "completion": ("llama", lambda text, label: {"prompt": text, "completion": label}),
    "encoder-decoder": ("t5", lambda text, label: {"prompt": text, "completion": label}),
    "class": ("bert", lambda text, label: {"text": text, "label": label}),
    "preference": ("llama", lambda text, label: {"prompt": text, "chosen": label, "rejected": text}),
    "retrieval": ("bert", lambda text, label: {"query": text, "document": label + text}),
}


def build_rows(kind, name, count):
    generator = random.Random(name)
    texts = ["".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 9))) for _ in range(count)]
    return [ROW_BUILDERS[kind][1](text, f"{name}-{i % 2}") | {"user": name} for i, text in enumerate(texts)]


@pytest.mark.parametrize(("kind", "users_per_step"), [*((kind, 1) for kind in ROW_BUILDERS), ("completion", 3)])
def test_an_entry_is_the_same_whoever_else_is_in_the_file(tmp_path, kind, users_per_step):
    base, rows = save_base(ROW_BUILDERS[kind][0], tmp_path / "base"), build_rows(kind, "mia", 5)
    others = build_rows(kind, "ann", 7) + build_rows(kind, "zoe", 3)
    entries = []
    for index, dataset in enumerate([rows, [*others[:4], *rows[:2], *others[4:], *rows[2:]]]):
        train_bank(base, dataset, tmp_path / str(index), "user", users_per_step=users_per_step, **OPTIONS)
        entries.append(AdapterBank.open(tmp_path / str(index))["mia"])
    assert entries[0].any()
    assert compute_error(*entries) < 1e-3
    assert entries[0].labels == entries[1].labels
    if kind == "class":
        torch.testing.assert_close(entries[0].head["tensors"], entries[1].head["tensors"])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "mixtral"])
def test_joint_training_gives_the_entries_of_training_one_user_at_a_time(tmp_path, kind):
    rows = [
        row for name, count in {"ann": 7, "mia": 5, "zoe": 1}.items() for row in build_rows("completion", name, count)
    ]
    rows = [row | {"prompt": "a prefix that all rows share " + row["prompt"]} for row in rows]
    base = save_base(kind, tmp_path / "base")
    options = OPTIONS | {
        "weight_decay": 0.1,
        "label_smoothing_factor": 0.1 * (kind == "gpt2"),
        "gradient_accumulation_steps": 2,
    }
    train_bank(base, rows, tmp_path / "alone", "user", users_per_step=1, **options)
    with patch.object(hf.Trainer, "train", side_effect=AssertionError):
        train_bank(base, rows, tmp_path / "joint", "user", **options)
    for name, expected in AdapterBank.open(tmp_path / "alone").items():
        assert compute_error(AdapterBank.open(tmp_path / "joint")[name], expected) < 0.02


@pytest.mark.parametrize("cause", ["long rows", "no memory"])
def test_users_who_do_not_fit_one_step_train_alone(tmp_path, llama_dir, monkeypatch, cause):
    rows = build_rows("completion", "ann", 3) + build_rows("completion", "mia", 3)
    train_bank(llama_dir, rows, tmp_path / "expected", "user", users_per_step=1, **OPTIONS)
    error = torch.OutOfMemoryError if cause == "no memory" else AssertionError
    monkeypatch.setattr("peft_loraxs.training.multi_user.train_jointly", Mock(side_effect=error))
    for name in ("_CPU_STEP_TOKENS", "_ACCELERATOR_STEP_TOKENS") if cause == "long rows" else ():
        monkeypatch.setattr(f"peft_loraxs.training.user_batch.{name}", 10)
    train_bank(llama_dir, rows, tmp_path / "actual", "user", **OPTIONS)
    for name, expected in AdapterBank.open(tmp_path / "expected").items():
        assert torch.equal(AdapterBank.open(tmp_path / "actual")[name], expected)


def test_shared_features_serve_only_the_entries_that_have_the_same_r(tmp_path):
    rows = [{"user": name, "text": f"{x * 3}{name}", "label": x} for name in ("ann", "bob") for x in "abab"]
    train_bank(save_base("bert", tmp_path / "base"), rows, tmp_path / "shared", "user")
    train_bank(None, rows[:4], tmp_path / "shared", "user", max_steps=5)
    AdapterBank.open(tmp_path / "shared").backup(tmp_path / "alone")
    train_bank(None, rows, tmp_path / "shared", "user")
    with patch("peft_loraxs.training.multi_user._MAX_SHARED_ROWS", 0):
        train_bank(None, rows, tmp_path / "alone", "user")
    for name, expected in AdapterBank.open(tmp_path / "alone").items():
        actual = AdapterBank.open(tmp_path / "shared")[name]
        torch.testing.assert_close(actual.head["statistics"], expected.head["statistics"], atol=2e-3, rtol=2e-3)


def test_another_users_labels_change_neither_spelling_nor_minus_one(tmp_path):
    labels = {"ann": ["YES", "NO"], "bob": ["yes", "no"], "cy": [-1, 1], "dee": [0, 1, -1]}
    rows = [{"user": name, "text": f"t{x}", "label": x} for name, values in labels.items() for x in values]
    train_bank(save_base("bert", tmp_path / "base"), rows[:6], tmp_path / "bank", "user", minus_one="label")
    bank = AdapterBank.open(tmp_path / "bank")
    assert [bank.labels(name) for name in ("ann", "bob", "cy")] == [["NO", "YES"], ["no", "yes"], ["-1", "1"]]


def test_a_deletion_leaves_no_name_class_or_text(tmp_path, monkeypatch):
    base, directory = save_base("bert", tmp_path / "base"), tmp_path / "store"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    rows = build_rows("class", "secret-user", 4) + build_rows("class", "zoe", 4)
    for _ in range(2):
        train_bank(base, [row | {"text": "private" + row["text"]} for row in rows], directory / "bank", "user")
    bank = AdapterBank.open(directory / "bank")
    bank.create_key("secret-user")
    assert b"secret-user-1" in bank.path.read_bytes()
    assert b"private" not in bank.path.read_bytes()
    del bank["secret-user"]
    assert not any(b"secret" in path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_only_named_data_is_pooled(tmp_path, llama_dir):
    rows, pooled = build_rows("completion", "ann", 4), [{"prompt": "shared", "completion": "knowledge"}] * 4
    train_bank(llama_dir, rows, tmp_path / "private", "user", **OPTIONS)
    train_bank(llama_dir, rows, tmp_path / "shared", "user", pooled_dataset=pooled, **OPTIONS)
    losses = {name: evaluate_adapter(tmp_path / name, pooled, "ann")["eval_loss"] for name in ("private", "shared")}
    assert losses["shared"] < losses["private"] - 0.1
    train_bank(
        llama_dir, build_rows("completion", "zoe", 3), tmp_path / "other", "user", pooled_dataset=pooled, **OPTIONS
    )
    private, shared = (AdapterBank.open(tmp_path / name) for name in ("private", "shared"))
    assert private.pooled is None
    assert compute_error(shared.pooled, AdapterBank.open(tmp_path / "other").pooled) < 1e-5
    shared.pooled = torch.full((shared.vector_size,), 0.1)
    train_bank(None, build_rows("completion", "bob", 4), shared, "user", learning_rate=1e-9)
    assert compute_error(shared["bob"], shared.pooled) < 1e-5
    shared.remove_pooled()
    assert shared.pooled is None


def test_similar_names_stop_the_run_unless_allowed_and_are_never_merged(tmp_path, llama_dir):
    names = ["Ann", "ann ", "é", "e\u0301", "7", "7.0", "bob"]
    rows = [{"user": name, "prompt": "a", "completion": "b"} for name in names]
    with pytest.raises(ValueError, match="'Ann', 'ann '.*allow_similar_names"):
        train_bank(llama_dir, rows, tmp_path / "bank", "user", max_steps=1)
    assert not (tmp_path / "bank").exists()
    result = train_bank(llama_dir, rows, tmp_path / "bank", "user", max_steps=1, allow_similar_names=True)
    assert sorted(map(sorted, result.similar_names)) == sorted(sorted(names[i : i + 2]) for i in (0, 2, 4))
    assert sorted(AdapterBank.open(tmp_path / "bank")) == sorted(names)
    assert train_bank(None, rows[:2], tmp_path / "bank", "user", max_steps=1).outcomes["Ann"].status == "updated"
    with pytest.raises(ValueError, match="'B OB', 'bob'"):
        train_bank(None, [rows[0] | {"user": "B OB"}], tmp_path / "bank", "user")


@pytest.mark.parametrize("users_per_step", [1, 4])
def test_one_users_failure_blocks_no_other_and_the_rerun_takes_only_them(tmp_path, llama_dir, users_per_step):
    train_bank(llama_dir, build_rows("completion", "nan", 2), path := tmp_path / "bank", "user", **OPTIONS)
    bank = AdapterBank.open(path)
    bank["nan"] = torch.full((bank.vector_size,), 3e38)
    rows = [row for name in ("ann", "nan", "zoe") for row in build_rows("completion", name, 2)]
    long_row, options = {"user": "long", "prompt": "a", "completion": "b" * 999}, {"users_per_step": users_per_step}
    with pytest.raises(BankTrainingError, match="2 of 4 users failed") as caught:
        train_bank(None, [*rows, long_row], bank, "user", **options)
    assert [name for name, x in caught.value.result.outcomes.items() if x.error] == ["long", "nan"]
    bank["nan"] = torch.zeros(bank.vector_size)
    result = train_bank(None, [*rows, long_row | {"completion": "b"}], bank, "user", **options)
    statuses = {name: outcome.status for name, outcome in result.outcomes.items()}
    assert statuses == {"ann": "skipped", "zoe": "skipped", "long": "created", "nan": "updated"}


def build_batch_dependent_model(feature):
    if feature == "router loss":
        return hf.MixtralForCausalLM(
            hf.MixtralConfig(**TEXT, num_key_value_heads=2, output_router_logits=True, router_aux_loss_coef=5.0)
        )
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    lengths = {"max_position_embeddings": 256, "original_max_position_embeddings": 32}
    return hf.Phi3ForCausalLM(hf.Phi3Config(**TEXT, **lengths, rope_parameters=rope))


@pytest.mark.parametrize("feature", ["longrope", "router loss"])
def test_another_users_row_changes_neither_an_entry_nor_a_completion(tmp_path, feature):
    build_batch_dependent_model(feature).save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    entries = []
    for length in (5, 60):
        rows = [*build_rows("completion", "mia", 4), {"user": "bob", "prompt": "a", "completion": "b" * length}]
        train_bank(tmp_path / "base", rows, tmp_path / str(length), "user", users_per_step=2, **OPTIONS)
        entries.append(AdapterBank.open(tmp_path / str(length))["mia"])
    assert compute_error(*entries) < 1e-3
    predictor = Predictor.from_pretrained(tmp_path / "60")
    texts = ["a text of under 32 tokens", "x" * 60]
    for names in (["mia", "bob"], "mia"):
        assert predictor.generate_texts(texts, names, 6)[:1] == predictor.generate_texts(texts[:1], "mia", 6)
