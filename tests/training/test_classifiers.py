"""Pooling, the head fit, updates and the gate."""

import json
import math
import random

import pytest
import torch
import transformers as hf
from peft import AutoPeftModelForSequenceClassification, PeftModel
from sentence_transformers import SentenceTransformer

from peft_loraxs import AdapterBank, export_lora, get_adapter_vector
from peft_loraxs.inference import Predictor, evaluate_adapter
from peft_loraxs.tasks.classification import compute_row_losses
from peft_loraxs.training import train_adapter, train_bank
from peft_loraxs.training.head_fit import fit_head
from peft_loraxs.training.linear_solver import solve_linear_model

from ..helpers import NO_DROPOUT, TEXT, build_tokenizer, compute_error, save_base, save_sentence_encoder
from ..serving.servers import open_client

ALPHABETS = {"low": "abcd", "high": "wxyz", "digit": "0123", "upper": "MNOP"}
TEXTS = ["abca", "zyxwzyxw", "01"]


def build_rows(classes, count, seed=0):
    generator = random.Random(seed)
    return [
        {"user": "ann", "text": "".join(generator.choices(ALPHABETS[label], k=6)), "label": label}
        for label in classes
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_sentence_encoder(tmp_path_factory.mktemp("encoder"))


def test_the_head_fit_reaches_the_optimum_of_ridge_regression():
    features, targets = torch.randn(40, 6) + 3, torch.randn(40, 1)
    head, centred = (
        fit_head(features, targets, torch.ones(40), "regression", has_bias=True),
        features - features.mean(0),
    )
    penalty = 0.25 * centred.square().sum(1).mean()
    expected = torch.linalg.solve(centred.T @ centred + penalty * torch.eye(6), centred.T @ targets)
    assert compute_error(head.weight, expected.T) < 0.01


@pytest.mark.parametrize("problem_type", ["single_label_classification", "multi_label_classification"])
@pytest.mark.parametrize("row_count", [12, 200])
def test_the_solver_ends_where_autograd_finds_no_gradient(problem_type, row_count):
    inputs, start, penalties = torch.randn(row_count, 30), torch.randn(row_count, 4), 0.1 + torch.rand(30)
    targets, weights = torch.randn(row_count, 4).softmax(1), torch.rand(row_count)
    solution = solve_linear_model(inputs, penalties, start, targets, weights[None], problem_type)[0].requires_grad_()
    losses = compute_row_losses(start + inputs @ solution.T, targets, problem_type)
    loss = (1 if "single" in problem_type else 4) * losses @ weights + (penalties * solution**2).sum() / 2
    assert torch.autograd.grad(loss, solution)[0].abs().max() < 5e-3


def test_r_starts_from_a_head_that_has_not_fitted_noise(tmp_path, encoder):
    generator = random.Random(0)
    rows = [{"text": "".join(generator.choices("abcdefghijklmnop", k=6)), "label": i % 2} for i in range(500)]
    options = {"max_steps": 1, "learning_rate": 0.0, "head_learning_rate": 1e-9, "eval_dataset": rows[100:]}
    assert train_adapter(encoder, rows[:100], tmp_path, **options).metrics["eval_loss"] < 1.05 * math.log(2)


@pytest.mark.parametrize("options", [{}, {"optim": "adamw_torch"}, {"head_learning_rate": 0.003}])
def test_the_rate_of_the_class_layer_follows_its_input_on_the_rows(tmp_path, encoder, options, monkeypatch):
    rows, rates, train = build_rows(["low", "high"], 4), {}, hf.Trainer.train

    def record_rates(trainer, **arguments):
        train(trainer, **arguments)
        rates.update({p: group["initial_lr"] for group in trainer.optimizer.param_groups for p in group["params"]})

    monkeypatch.setattr(hf.Trainer, "train", record_rates)
    model = train_adapter(encoder, rows, tmp_path, max_steps=1, pooling="model", **options).model
    inputs = build_tokenizer()([row["text"] for row in rows], return_tensors="pt")
    input_size = hf.AutoModel.from_pretrained(encoder)(**inputs).pooler_output.abs().sum(1).mean().item()
    expected = options.get("head_learning_rate", 0.3 * 2**0.5 / input_size)
    assert expected < 0.1
    layer = model.classifier.modules_to_save["default"]
    assert [rates[layer.weight], rates[layer.bias]] == pytest.approx([expected] * 2, rel=1e-3)


@pytest.mark.parametrize("labels", [["high", "low"], ["x", "y", "z"], [0.5, 2.5]])
def test_reset_head_keeps_r_and_fits_a_last_layer_for_the_new_labels(tmp_path, encoder, labels):
    source = train_adapter(encoder, build_rows(["low", "high"], 40), tmp_path / "source", max_steps=5).model
    mapping = dict(zip(ALPHABETS, labels, strict=False))
    rows = [row | {"label": mapping[row["label"]]} for row in build_rows(mapping, 8, seed=1)]
    options = {"adapter": tmp_path / "source", "reset_head": True, "max_steps": 1, "learning_rate": 0.0}
    result = train_adapter(None, rows, tmp_path / "target", eval_dataset=rows, **options)
    assert get_adapter_vector(source).any()
    assert torch.equal(get_adapter_vector(result.model), get_adapter_vector(source))
    assert result.metrics_before == {}
    metrics = evaluate_adapter(tmp_path / "target", rows)
    assert metrics.get("eval_accuracy", metrics.get("eval_pearson")) > 0.9


def test_reset_head_is_rejected_where_it_has_no_effect(tmp_path, encoder):
    with pytest.raises(ValueError, match="`reset_head=` has no effect without `adapter=`"):
        train_adapter(encoder, build_rows(["low", "high"], 2), tmp_path, reset_head=True)


def test_an_adapter_with_pooling_means_the_same_through_every_loader(tmp_path, encoder, loraxs):
    path = tmp_path / "adapter"
    model = train_adapter(encoder, build_rows(["low", "high"], 4), path, max_steps=5).model.cpu()
    inputs = build_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        states, mask = model.bert(**inputs).last_hidden_state, inputs["attention_mask"][..., None]
        means = torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1))
        expected = model.classifier.modules_to_save["default"](means)
    bases = [hf.AutoModelForSequenceClassification.from_pretrained(encoder) for _ in range(3)]
    bases[0].load_adapter(str(path))
    bank = AdapterBank.create(tmp_path / "bank", model)
    bank.import_adapter("ann", path)
    loaders = [bases[0], PeftModel.from_pretrained(bases[1], path)]
    results = [
        x.cpu()(**inputs).logits for x in (*loaders, AutoPeftModelForSequenceClassification.from_pretrained(path))
    ]
    results.append(bank.attach(bases[2])(**inputs, adapter_names=["ann"] * 3).logits)
    loraxs("export", "--adapter", path, "--format", "merged", "--output_dir", tmp_path / "merged")
    results.append(SentenceTransformer(str(tmp_path / "merged")).encode(TEXTS, convert_to_tensor=True))
    assert max(compute_error(result, expected) for result in results) < 1e-4
    with open_client(bank.path) as client:
        served = client.post("/v1/classify", json={"model": "ann", "input": TEXTS}).json()["data"]
    probabilities = torch.tensor([[item["probabilities"][name] for name in bank.labels("ann")] for item in served])
    assert compute_error(probabilities, expected.softmax(1)) < 1e-4
    for operation in (lambda: export_lora(model, tmp_path / "lora"), model.merge_and_unload):
        with pytest.raises(ValueError, match="pooling='model'"):
            operation()


def test_a_file_holds_r_and_one_last_layer(tmp_path):
    hf.RobertaModel(hf.RobertaConfig(**TEXT, **NO_DROPOUT)).save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    rows = build_rows(["low", "high"], 4)
    result = train_adapter(tmp_path / "base", rows, tmp_path / "adapter", max_steps=5, eval_dataset=rows)
    assert b"classifier.dense" not in (tmp_path / "adapter/adapter_model.safetensors").read_bytes()
    assert evaluate_adapter(tmp_path / "adapter", rows) == pytest.approx(result.metrics, abs=1e-5)


def test_a_reranker_keeps_its_pretrained_head(tmp_path):
    base = hf.BertForSequenceClassification(hf.BertConfig(**TEXT, **NO_DROPOUT, num_labels=1)).eval()
    base.save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    rows = [{"text": "ab", "text_pair": text, "label": index % 2} for index, text in enumerate(TEXTS)]
    rates = {"learning_rate": 1e-9, "head_learning_rate": 1e-9}
    model = train_adapter(tmp_path / "base", rows, tmp_path / "adapter", max_steps=1, **rates).model.cpu()
    inputs = build_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    assert compute_error(model(**inputs).logits, base(**inputs).logits) < 1e-4


@pytest.mark.parametrize("target", ["directory", "bank"])
def test_one_correction_or_only_a_new_class_keeps_the_earlier_classes(tmp_path, encoder, target):
    paths = [tmp_path / "bank"] if target == "bank" else [None]

    def train_and_classify(rows, held_out):
        if target == "bank":
            train_bank(encoder, rows, paths[0], "user")
        else:
            train_adapter(encoder, rows, path := tmp_path / f"day{len(paths)}", adapter=paths[-1])
            paths.append(path)
        predictor = Predictor.from_pretrained(paths[-1], name="ann" if target == "bank" else None)
        results = predictor.classify_texts([row["text"] for row in held_out])
        return sum(x.label == row["label"] for x, row in zip(results, held_out, strict=True)) / len(held_out)

    classes = ["low", "high", "digit"]
    first = train_and_classify(build_rows(classes, 8), held_out := build_rows(classes, 30, seed=1))
    assert first > 0.9
    for day in range(3):
        assert train_and_classify(build_rows(["low"], 1, seed=day + 2), held_out) >= first - 0.03
    assert train_and_classify(build_rows(["upper"], 10), build_rows(ALPHABETS, 30, seed=1)) > 0.85


def test_the_gate_rejects_a_harmful_update_unless_allowed(tmp_path, encoder, loraxs):
    rows, bank = build_rows(["low", "high"], 6), tmp_path / "bank"
    train_bank(encoder, rows + [row | {"user": "bob"} for row in rows], bank, "user")
    wrong = [row | {"label": "low" if row["label"] == "high" else "high"} for row in rows * 2]
    wrong += [row | {"user": "bob"} for row in wrong]
    result = train_bank(None, wrong, bank, "user", eval_dataset=rows)
    ann, bob = result.outcomes["ann"], result.outcomes["bob"]
    assert (ann.status, ann.revision, bob.status, bob.metrics) == ("rejected", 1, "updated", None)
    assert ann.metrics["loss"] > 2 * ann.metrics_before["loss"]
    assert len(AdapterBank.open(bank).list_revisions("ann")) == 1
    for name, content in (("wrong", wrong), ("held_out", rows)):
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    flags = "--dataset", tmp_path / "wrong.json", "--eval_dataset", tmp_path / "held_out.json", "--allow_regression"
    report = list(map(json.loads, loraxs("train", "--bank", bank, "--adapter_column", "user", *flags).splitlines()))
    assert (report[0]["status"], report[1]["note"]) == ("updated", "no held-out rows")


def test_the_gate_leaves_a_directory_unwritten(tmp_path, encoder):
    rows = build_rows(["low", "high"], 6)
    train_adapter(encoder, rows, tmp_path / "first")
    wrong = [row | {"label": "low" if row["label"] == "high" else "high"} for row in rows * 2]
    result = train_adapter(None, wrong, tmp_path / "second", adapter=tmp_path / "first", eval_dataset=rows)
    assert not result.is_written
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize("is_learnable", [True, False])
def test_r_is_kept_only_if_it_beats_the_frozen_features(tmp_path, is_learnable, monkeypatch):
    """The order of two letters barely shows in mean features. Random labels show nowhere."""
    generator, trainers = random.Random(0), []
    train = hf.Trainer.train
    monkeypatch.setattr(hf.Trainer, "train", lambda self, **kwargs: trainers.append(self) or train(self, **kwargs))

    def build_row():
        text = "".join(generator.sample("abcdefgh", 8))
        return {
            "text": text,
            "label": int(text.index("a") < text.index("b") if is_learnable else generator.random() < 0.5),
        }

    rows, held_out = [build_row() for _ in range(500)], [build_row() for _ in range(200)]
    base = save_base("bert", tmp_path / "base")
    result = train_adapter(base, rows, tmp_path / "adapter", eval_dataset=held_out, pooling="mean")
    assert len(trainers) == 1
    assert bool(get_adapter_vector(result.model).any()) == is_learnable
    assert (result.metrics["eval_accuracy"] > 0.85) == is_learnable
