"""Embedding adapters, against sentence-transformers."""

import base64
import json
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer

from peft_loraxs import AdapterBank, LoraXSConfig, export_merged
from peft_loraxs.data.columns import DataOptions, Table
from peft_loraxs.inference import Predictor
from peft_loraxs.training import train_adapter, train_bank

from ..helpers import build_tokenizer, compute_error, save_base, save_sentence_encoder
from ..serving.servers import open_client

TEXTS, NAMES = ["aaa", "a longer text", "bb"], ["ann", "bob", "ann"]
ROWS = [
    {"user": name, "query": 3 * "abcdef"[index], "document": 3 * "uvwxyz"[(index + shift) % 6]}
    for shift, name in enumerate(("ann", "bob"))
    for index in range(6)
]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_sentence_encoder(tmp_path_factory.mktemp("encoder"), {"query": "q: ", "document": "d: "})


def test_each_user_learns_their_own_pairs_and_every_interface_agrees(tmp_path, encoder):
    result = train_bank(encoder, ROWS, path := tmp_path / "bank", "user", eval_dataset=ROWS, max_steps=60)
    for outcome in result.outcomes.values():
        assert outcome.metrics["recall_at_1"] == 1 > outcome.metrics_before["recall_at_1"]
    expected = []
    for text, name in zip(TEXTS, NAMES, strict=True):
        AdapterBank.open(path).export_adapter(name, tmp_path / text)
        (reference := SentenceTransformer(encoder)).load_adapter(str(tmp_path / text))
        expected.append(reference.encode_query(text, convert_to_tensor=True).cpu())
    attached = AdapterBank.open(path).attach(SentenceTransformer(encoder))
    results = [attached.encode(TEXTS, prompt_name="query", adapter_names=NAMES, convert_to_tensor=True)]
    results.append(Predictor.from_pretrained(path).embed_texts(TEXTS, NAMES, "query"))
    assert max(compute_error(result, torch.stack(expected)) for result in results) < 1e-4
    with open_client(path) as client:
        body = {"model": "bob", "input": TEXTS[1], "input_type": "query", "encoding_format": "base64"}
        data = base64.b64decode(client.post("/v1/embeddings", json=body).json()["data"][0]["embedding"])
        assert client.post("/v1/embeddings", json=body | {"input": "x" * 999}).status_code == 400
    assert compute_error(torch.frombuffer(bytearray(data), dtype=torch.float32), expected[1]) < 1e-4
    before = path.read_bytes()
    with pytest.raises(ValueError, match="stored embeddings again.*ann.*allow_embedding_change"):
        train_bank(None, ROWS[:6], path, "user", max_steps=1)
    assert path.read_bytes() == before
    result = train_bank(None, ROWS[:6], path, "user", max_steps=1, allow_embedding_change=True)
    assert result.outcomes["ann"].status == "updated"


def test_a_bank_is_created_from_a_sentence_transformer(tmp_path, encoder):
    (model := SentenceTransformer(encoder)).add_adapter(LoraXSConfig(r=4))
    bank = AdapterBank.create(tmp_path / "bank", model)
    bank["ann"] = 0.3 * torch.randn(bank.vector_size)
    attached = bank.attach(model).encode(TEXTS, adapter_names=["ann"] * 3, convert_to_tensor=True)
    assert compute_error(Predictor.from_pretrained(bank).embed_texts(TEXTS, "ann"), attached) < 1e-4
    assert compute_error(model.encode(TEXTS, convert_to_tensor=True), attached) > 0.01


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def configured_encoder(tmp_path):
    directory = Path(save_sentence_encoder(tmp_path, {"query": "Q: ", "document": "D: ", "other": "O: "}))
    update_json(directory / "sentence_bert_config.json", max_seq_length=20, do_lower_case=True)
    update_json(directory / "config_sentence_transformers.json", default_prompt_name="other")
    return str(directory)


@pytest.mark.parametrize("input_type", [None, "query", "document"])
def test_every_interface_applies_the_encoders_settings(tmp_path, configured_encoder, input_type):
    texts, adapter = [" OSLO ", "A Text That Is Longer Than The Limit"], tmp_path / "adapter"
    export_merged(train_adapter(configured_encoder, ROWS, adapter, max_steps=3).model, tmp_path / "merged")
    reference = SentenceTransformer(configured_encoder)
    reference.load_adapter(str(adapter))
    options = {"prompt_name": input_type, "convert_to_tensor": True}
    expected = reference.encode(texts, **options).cpu()
    Path(configured_encoder, "modules.json").unlink()  # the adapter has recorded the settings
    results = [SentenceTransformer(str(path)).encode(texts, **options) for path in (adapter, tmp_path / "merged")]
    results.append(Predictor.from_pretrained(adapter, max_length=99).embed_texts(texts, input_type=input_type))
    with open_client(adapter) as client:
        body = {"model": "adapter", "input": texts, "input_type": input_type}
        assert client.post("/v1/embeddings", json=body).json()["error"]["code"] == "context_length_exceeded"
        data = client.post("/v1/embeddings", json=body | {"truncate": True}).json()["data"]
        assert "token ids" in client.post("/v1/embeddings", json=body | {"input": [[5, 6]]}).text
    results.append(torch.tensor([item["embedding"] for item in data]))
    assert max(compute_error(result, expected) for result in results) < 1e-4


def test_a_format_4_adapter_keeps_its_embeddings_when_saved_again(tmp_path, configured_encoder):
    text = "A Text That Is Longer Than The Limit"
    model = train_adapter(configured_encoder, ROWS, tmp_path / "new", max_steps=3).model
    model.save_pretrained(tmp_path / "old")
    update_json(tmp_path / "old/adapter_config.json", format_version=4, encoder_settings=None)
    states = model(**build_tokenizer()(text, return_tensors="pt").to(model.device)).last_hidden_state
    expected = torch.nn.functional.normalize(states.mean(1))
    train_adapter(None, ROWS, tmp_path / "updated", adapter=tmp_path / "old", max_steps=1, learning_rate=0)
    for name in ("old", "updated"):
        assert compute_error(Predictor.from_pretrained(tmp_path / name).embed_texts([f" {text} "]), expected) < 1e-5
    bank = AdapterBank.create(tmp_path / "bank", model)
    with pytest.raises(ValueError, match="encoder_settings"):
        bank.import_adapter("ann", tmp_path / "old")


def test_a_merged_classifier_applies_no_chat_template(tmp_path):
    base, tokenizer = save_base("llama", tmp_path / "base"), build_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}[{{ message.role }}]{% endfor %}"
    tokenizer.save_pretrained(base)
    rows = [{"text": 3 * letter, "label": letter} for letter in "ab"]
    export_merged(train_adapter(base, rows, tmp_path / "adapter", pooling="mean").model, tmp_path / "merged")
    logits = SentenceTransformer(str(tmp_path / "merged")).encode(["aaa", "bbb"], convert_to_tensor=True)
    results = Predictor.from_pretrained(tmp_path / "adapter").classify_texts(["aaa", "bbb"])
    assert [result.label for result in results] == ["a", "b"]
    assert compute_error(logits.softmax(1), torch.tensor([list(x.probabilities.values()) for x in results])) < 1e-4


def test_the_loss_is_that_of_sentence_transformers(tmp_path, encoder):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    rows = [{"query": x["query"], "document": x["document"], "negative": x["query"] + "?"} for x in ROWS[:6]]
    train_adapter(encoder, rows, tmp_path / "adapter", max_steps=1)
    task = Predictor.from_pretrained(tmp_path / "adapter").task
    batch = task.build_batch(list(task.build_examples(Table(DataOptions(), rows), "The rows")))
    reference = SentenceTransformer(str(tmp_path / "adapter"))
    prompts = {"query": "query", "document": "document", "negative": "document"}
    columns = [
        reference.encode([x[role] for x in rows], prompt_name=prompts[role], convert_to_tensor=True) for role in prompts
    ]
    expected = MultipleNegativesRankingLoss(reference).compute_loss_from_embeddings(columns, None)
    assert task.compute_example_losses(task.model, batch).mean().item() == pytest.approx(expected.item(), rel=1e-4)
