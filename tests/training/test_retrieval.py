"""Embedding adapters, against sentence-transformers."""

import base64

import pytest
import torch
from sentence_transformers import SentenceTransformer

from peft_loraxs import AdapterBank, LoraXSConfig
from peft_loraxs.inference import Predictor
from peft_loraxs.training import train_bank

from ..helpers import compute_error, save_sentence_encoder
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


def test_each_user_learns_their_own_pairs_and_every_interface_agrees(tmp_path, encoder, caplog):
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
    train_bank(None, ROWS[:6], path, "user", max_steps=1)
    assert "stored embeddings again" in caplog.text


def test_a_bank_is_created_from_a_sentence_transformer(tmp_path, encoder):
    (model := SentenceTransformer(encoder)).add_adapter(LoraXSConfig(r=4))
    bank = AdapterBank.create(tmp_path / "bank", model)
    bank["ann"] = 0.3 * torch.randn(bank.vector_size)
    attached = bank.attach(model).encode(TEXTS, adapter_names=["ann"] * 3, convert_to_tensor=True)
    assert compute_error(Predictor.from_pretrained(bank).embed_texts(TEXTS, "ann"), attached) < 1e-4
    assert compute_error(model.encode(TEXTS, convert_to_tensor=True), attached) > 0.01
