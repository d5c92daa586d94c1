"""What a customer does with a classifier over time: confidence, edited classes, reports, and a new base model."""

import csv
import json
import random

import pytest
import torch
import transformers

from peft_loraxs import AdapterBank, BankError
from peft_loraxs.checkpoint.vectors import replace_head
from peft_loraxs.inference import Predictor, evaluate_adapter, evaluate_bank
from peft_loraxs.training import calibration, merge_classes, remove_class, rename_class, train_adapter, train_bank
from peft_loraxs.training.head_fit import compute_statistics, fit_head

from ..helpers import save_base, save_sentence_encoder, write_jsonl
from ..serving.servers import open_client
from .test_classifiers import ALPHABETS, build_rows

CLASSES = list(ALPHABETS)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_sentence_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def bank(tmp_path, encoder):
    rows = build_rows(CLASSES, 8) + [row | {"user": "bob"} for row in build_rows(CLASSES[:2], 8)]
    train_bank(encoder, rows, tmp_path / "bank", "user")
    return tmp_path / "bank"


def classify_rows(bank, rows, name="ann"):
    return Predictor.from_pretrained(bank).classify_texts([row["text"] for row in rows], name)


def sample_clusters(means, count, noise):
    targets = torch.eye(len(means)).repeat(count, 1)
    return targets @ means + noise * torch.randn(len(targets), means.shape[1]), targets


@pytest.mark.parametrize("has_bias", [True, False])
def test_each_fold_gets_the_head_of_its_own_rows(has_bias):
    features, targets = sample_clusters(torch.randn(3, 8) + 2, 10, 1.0)
    weights = (torch.arange(30) % 5 != torch.arange(5)[:, None]).float()
    heads = fit_head(features, targets, weights, "single_label_classification", has_bias)
    for fold, logits in enumerate(heads.compute_logits(features)):
        alone = fit_head(features, targets, weights[fold], "single_label_classification", has_bias)
        assert (logits.softmax(1) - alone.compute_logits(features).softmax(1)).abs().mean() < 0.01


@pytest.mark.parametrize("factor", [0.25, 1, 4])
def test_the_scale_recovers_the_logits_that_drew_the_labels(factor):
    logits = 2 * torch.randn(4000, 5)
    targets = torch.eye(5)[torch.multinomial(logits.softmax(1), 1)[:, 0]]
    assert calibration.choose_scale(logits / factor, targets) == pytest.approx(factor, rel=0.1)


@pytest.mark.parametrize("rows_per_class", [2, 20])
def test_the_threshold_holds_for_new_rows_however_few_there_were(rows_per_class):
    means = 3 * torch.randn(100, 16)
    features, targets = sample_clusters(means, rows_per_class, 1.0)
    statistics = compute_statistics(features, targets)
    expected = calibration.compute_thresholds(sample_clusters(means, 20, 1.0)[0], statistics)
    assert (calibration.compute_thresholds(features, statistics, targets) / expected - 1).abs().max() < 0.15


def test_confidence_is_near_chance_on_random_labels_and_high_on_clear_ones(tmp_path, encoder, bank):
    generator = random.Random(0)
    rows = [row | {"label": generator.choice("ab")} for row in build_rows(["low"], 30)]
    train_bank(encoder, rows, tmp_path / "noise", "user")
    for path, low, high in ((tmp_path / "noise", 0.5, 0.65), (bank, 0.9, 1)):
        results = classify_rows(path, build_rows(["low"], 50, seed=1))
        assert low <= sum(max(result.probabilities.values()) for result in results) / 50 <= high


def test_one_row_for_each_class_does_not_make_the_classifier_unsure(tmp_path, encoder):
    train_bank(encoder, build_rows(CLASSES, 1), tmp_path / "bank", "user")
    results = classify_rows(tmp_path / "bank", build_rows(CLASSES, 5, seed=1))
    assert sum(max(result.probabilities.values()) for result in results) / len(results) > 0.5


def test_a_correction_keeps_the_calibration(bank):
    before = AdapterBank.open(bank)["ann"].head["statistics"]
    outcome = train_bank(None, [{"user": "ann", "text": "!?!?", "label": "lwo"}], bank, "user").outcomes["ann"]
    after = AdapterBank.open(bank)["ann"].head["statistics"]
    assert (outcome.added_classes, outcome.is_r_trained) == (["lwo"], False)
    assert after["scale"] == before["scale"] != 1
    assert after["thresholds"].tolist() == 5 * before["thresholds"][:1].tolist()


@pytest.mark.parametrize("target", ["bank", "directory"])
def test_every_interface_flags_the_texts_of_other_classes(tmp_path, encoder, target, loraxs):
    rows, path = build_rows(CLASSES[:2], 20), tmp_path / "ann"
    train_bank(encoder, rows, path, "user") if target == "bank" else train_adapter(encoder, rows, path)
    name = {"name": "ann"} if target == "bank" else {}
    held_out = build_rows(CLASSES, 20, seed=1)
    texts = [row["text"] for row in held_out]
    flags = [result.is_out_of_scope for result in Predictor.from_pretrained(path, **name).classify_texts(texts)]
    assert sum(flags[:40]) <= 8 < 32 <= sum(flags[40:])
    with open_client(path) as client:
        data = client.post("/v1/classify", json={"model": "ann", "input": texts}).json()["data"]
    assert [item["is_out_of_scope"] for item in data] == flags
    files = "--dataset", write_jsonl(tmp_path / "in.jsonl", held_out), "--output_file", tmp_path / "out.json"
    loraxs("predict", "--adapter", path, *files, *("--name", "ann") * bool(name))
    assert [row["is_out_of_scope"] for row in json.loads((tmp_path / "out.json").read_text())] == flags


def test_pipeline_gives_the_calibrated_probabilities(tmp_path, encoder):
    train_adapter(encoder, build_rows(CLASSES, 3), tmp_path)
    (result,) = Predictor.from_pretrained(tmp_path).classify_texts(["abMN01"])
    scores = transformers.pipeline("text-classification", str(tmp_path), top_k=None, device="cpu")("abMN01")[0]
    assert {score["label"]: score["score"] for score in scores} == pytest.approx(result.probabilities, abs=1e-4)


def test_an_entry_without_calibration_flags_nothing_even_after_a_correction(bank):
    entries = AdapterBank.open(bank)
    head = entries["ann"].head
    statistics = {key: head["statistics"][key] for key in ("counts", "means")}
    entries["old"] = replace_head(entries["ann"], head | {"statistics": statistics})
    results = Predictor.from_pretrained(bank).classify_texts(["abcd"] * 2, ["old", "ann"])
    assert results[0].probabilities == pytest.approx(results[1].probabilities)
    train_bank(None, [{"user": "old", "text": "abcd", "label": "low"}], bank, "user")
    assert results[0].is_out_of_scope is classify_rows(bank, [{"text": "abcd"}], "old")[0].is_out_of_scope is None


def test_rare_labels_get_an_offset_that_finds_them():
    targets = (torch.rand(2000, 2) < torch.tensor([0.5, 0.02])).float()
    logits = 2 * targets - 1 + 0.3 * torch.randn(2000, 2) + targets.mean(0).logit()
    assert not (logits[:, 1] > 0).any()
    offsets = calibration.choose_offsets(logits, targets, targets.mean(0))
    assert ((logits + offsets > 0) == targets).float().mean() > 0.99


def test_a_renamed_class_keeps_its_probability_and_the_entry_its_key(bank, loraxs):
    entries, rows = AdapterBank.open(bank), build_rows(["low"], 1)
    key, (before,) = entries.create_key("ann"), classify_rows(bank, rows)
    loraxs("bank", "class", "rename", bank, "ann", "LOW", "first")
    assert classify_rows(bank, rows)[0].probabilities["first"] == before.probabilities["low"]
    assert entries.check_key(key).name == "ann"
    entries.restore_revision("ann")
    assert classify_rows(bank, rows) == [before]


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_a_merged_class_takes_the_texts_of_its_parts(tmp_path, encoder, loraxs, is_multi_label):
    rows = [row | {"label": [row["label"]]} if is_multi_label else row for row in build_rows(CLASSES, 8)]
    train_bank(encoder, rows, tmp_path / "bank", "user")
    loraxs("bank", "class", "merge", tmp_path / "bank", "ann", "high", "digit")
    held_out = build_rows(CLASSES, 10, seed=1)
    results = classify_rows(tmp_path / "bank", held_out)
    expected = [row["label"].replace("digit", "high") for row in held_out]
    assert [result.label for result in results] == expected
    assert sum(result.is_out_of_scope for result in results) <= 10
    assert sum(result.probabilities[label] > 0.5 for result, label in zip(results, expected, strict=True)) >= 38


def test_the_texts_of_a_removed_class_are_out_of_scope(bank, loraxs):
    loraxs("bank", "class", "remove", bank, "ann", "digit")
    assert sum(result.is_out_of_scope for result in classify_rows(bank, build_rows(["digit"], 10, seed=1))) >= 8
    assert evaluate_adapter(bank, build_rows(["low", "high", "upper"], 5, seed=1), "ann")["eval_accuracy"] == 1


def test_an_invalid_edit_changes_nothing(bank):
    for edit, arguments, message in [
        (rename_class, ("ann", "low", " HIGH"), "already a class"),
        (rename_class, ("ann", "low", " "), "empty"),
        (rename_class, ("zoe", "low", "a"), "no entry named 'zoe'"),
        (remove_class, ("ann", "lwo"), "no class 'lwo'"),
        (remove_class, ("bob", "low"), "at least 2"),
        (merge_classes, ("bob", "low", ["high"]), "at least 2"),
        (merge_classes, ("ann", "low", ["high", "low"]), "other classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            edit(bank, *arguments)
    assert [len(AdapterBank.open(bank).list_revisions(name)) for name in ("ann", "bob")] == [1, 1]


def test_an_edit_does_not_undo_a_concurrent_deletion(bank, monkeypatch):
    entries = AdapterBank.open(bank)
    read = entries.get_versioned
    monkeypatch.setattr(entries, "get_versioned", lambda names: (read(names), entries.delete_many(names))[0])
    with pytest.raises(BankError, match="deleted meanwhile"):
        remove_class(entries, "ann", "low")
    assert list(entries) == ["bob"]


def test_reset_head_replaces_one_customers_classes(bank):
    rows = [row | {"label": row["label"][::-1]} for row in build_rows(["digit", "upper"], 4)]
    outcome = train_bank(None, rows, bank, "user", reset_head=True).outcomes["ann"]
    assert (outcome.status, outcome.added_classes) == ("updated", ["reppu", "tigid"])
    assert [AdapterBank.open(bank).labels(name) for name in ("ann", "bob")] == [["reppu", "tigid"], ["high", "low"]]
    assert [result.label for result in classify_rows(bank, rows)] == [row["label"] for row in rows]


def test_the_whole_bank_is_evaluated_as_each_entry_alone(tmp_path, bank, loraxs):
    rows = {"ann": build_rows(CLASSES, 3, seed=1), "bob": build_rows(CLASSES[:2], 2, seed=2)}
    path = write_jsonl(tmp_path / "rows.jsonl", [row | {"user": name} for name in rows for row in rows[name]])
    expected = {name: evaluate_adapter(bank, rows[name], name) for name in rows}
    assert evaluate_bank(bank, path, "user") == expected
    lines = loraxs("evaluate", "--adapter", bank, "--dataset", path, "--adapter_column", "user").splitlines()
    assert json.loads(lines[-1])["mean_eval_loss"] == pytest.approx(sum(x["eval_loss"] for x in expected.values()) / 2)
    with pytest.raises(ValueError, match="no entry named 'zoe'"):
        evaluate_bank(bank, [rows["bob"][0] | {"user": "zoe"}], "user")


def test_each_row_of_a_file_is_routed_to_its_own_entry(tmp_path, bank, loraxs):
    train_bank(None, [row | {"user": "cat", "label": [row["label"]]} for row in build_rows(CLASSES, 4)], bank, "user")
    (tmp_path / "in.csv").write_text("User,text\nann,012301\nbob,abcdab\ncat,MNOPMN\n")
    files = "--dataset", tmp_path / "in.csv", "--output_file", tmp_path / "out.csv"
    loraxs("predict", "--adapter", bank, "--adapter_column", "user", *files)
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [row["predicted_label"] + row["predicted_labels"] for row in rows] == ["digit", "low", '["upper"]']


def test_a_move_to_another_base_model_keeps_each_key(tmp_path, bank, loraxs):
    """The steps of docs/operations.md."""
    keys = {name: AdapterBank.open(bank).create_key(name) for name in ("ann", "bob")}
    other_base, rows = save_base("llama", tmp_path / "other"), build_rows(CLASSES, 4)
    with pytest.raises(ValueError, match=r"base model .*encoder.*new bank.*key copy"):
        train_bank(other_base, rows, bank, "user")
    train_bank(other_base, rows, tmp_path / "new", "user")
    for _ in range(2):
        assert loraxs("bank", "key", "copy", bank, tmp_path / "new") == "Copied 1 keys\n"
    with open_client(tmp_path / "new") as client:
        statuses = [
            client.post("/v1/classify", json={"model": "ann", "input": "ab"}, headers=headers).status_code
            for headers in [*({"Authorization": f"Bearer {key}"} for key in keys.values()), {}]
        ]
    assert statuses == [200, 401, 401]
    del AdapterBank.open(tmp_path / "new")["ann"]
    assert AdapterBank.open(tmp_path / "new").list_keys() == []
