"""Rerankers, against sentence-transformers' CrossEncoder."""

import random

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from peft_loraxs import export_merged
from peft_loraxs.inference import Predictor
from peft_loraxs.training import train_adapter, train_bank

from ..helpers import NO_DROPOUT, TEXT, build_tokenizer, save_sentence_encoder
from ..serving.servers import open_client

DOCUMENTS = ["wxyz", "abcd", "zzyx", "dcab", "awbx"]


def build_rows(user, relevant, other):
    generator = random.Random(0)
    return [
        {"user": user, "query": "q", "document": "".join(generator.choices(letters, k=4)), "label": label}
        for _ in range(12)
        for letters, label in ((relevant, 1), (other, 0))
    ]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reranker")
    config = transformers.BertConfig(**TEXT, **NO_DROPOUT, num_labels=1)
    transformers.BertForSequenceClassification(config).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


def test_python_and_http_rank_as_a_cross_encoder_does(tmp_path, reranker):
    model = train_adapter(reranker, build_rows("ann", "abcd", "wxyz"), tmp_path / "ann", max_steps=5).model
    export_merged(model, tmp_path / "merged", build_tokenizer())
    expected = CrossEncoder(str(tmp_path / "merged"), activation_fn=torch.nn.Sigmoid(), device="cpu").rank(
        "q", DOCUMENTS
    )
    ranked = Predictor.from_pretrained(tmp_path / "ann").rank_documents("q", DOCUMENTS)
    assert [x.index for x in ranked] == [x["corpus_id"] for x in expected]
    assert [x.relevance_score for x in ranked] == pytest.approx([float(x["score"]) for x in expected], abs=1e-5)
    with open_client(tmp_path / "ann") as client:
        request = {"model": "ann", "query": "q", "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], "top_n": 2}
        results = client.post("/v1/rerank", json=request).json()["results"]
        pair = {"model": "ann", "input": "q", "text_pair": DOCUMENTS[ranked[0].index]}
        (classified,) = client.post("/v1/classify", json=pair).json()["data"]
        for invalid in ({"documents": []}, {"top_n": 0}, {"query": "q" * 100_000, "documents": ["a"] * 1000}):
            assert client.post("/v1/rerank", json=request | invalid).status_code == 400
    assert results == [pytest.approx(x._asdict(), abs=1e-5) for x in ranked[:2]]
    assert classified["probabilities"]["1"] == pytest.approx(ranked[0].relevance_score, abs=1e-5)


def test_each_user_of_a_plain_encoder_gets_their_own_order(tmp_path):
    rows = build_rows("ann", "abcd", "wxyz") + build_rows("bob", "wxyz", "abcd")
    train_bank(save_sentence_encoder(tmp_path), rows, tmp_path / "bank", "user")
    assert train_bank(None, rows[:2], tmp_path / "bank", "user").outcomes["ann"].status == "updated"
    with open_client(tmp_path / "bank") as client:
        for name, expected in (("ann", {1, 3}), ("bob", {0, 2})):
            request = {"model": name, "query": "q", "documents": DOCUMENTS, "top_n": 2}
            assert {x["index"] for x in client.post("/v1/rerank", json=request).json()["results"]} == expected


def test_graded_labels_are_not_trained_as_classes(tmp_path, reranker):
    rows = [{"query": "q", "document": text, "label": grade} for grade, text in enumerate(DOCUMENTS)]
    with pytest.raises(ValueError, match=r"row 3.*from 0 to 1"):
        train_adapter(reranker, rows, tmp_path)
