"""A server whose bank changes while it runs, and one that is mounted under a path."""

import asyncio
import json

import httpx
import pytest
import torch
from peft import get_peft_model
from starlette.testclient import TestClient

from peft_loraxs import AdapterBank
from peft_loraxs.serving.app import create_app
from peft_loraxs.training import train_bank

from ..helpers import build_config, load_base
from .servers import open_client

REQUEST = {"model": "ann", "prompt": "hi", "max_tokens": 3, "temperature": 0, "logprobs": 0}


@pytest.fixture
def bank(tmp_path, llama_dir):
    options = {"modules_to_save": ["lm_head"], "pooled_dataset": [{"text": "shared"}], "max_steps": 2}
    train_bank(llama_dir, [{"user": "ann", "text": "abc"}], tmp_path / "bank", "user", **options)
    return AdapterBank.open(tmp_path / "bank")


def test_a_deleted_users_key_does_not_open_the_recreated_name(bank):
    headers = {"Authorization": f"Bearer {bank.create_key('ann')}", "Content-Type": "application/json"}

    async def stream_body():
        bank["ann"] = bank.pop("ann")
        yield json.dumps(REQUEST).encode()

    async def send_request():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(bank.path)), timeout=10) as client:
            return await client.post("http://127.0.0.1/v1/completions", content=stream_body(), headers=headers)

    assert asyncio.run(asyncio.wait_for(send_request(), 30)).status_code == 404


def test_results_are_the_same_after_another_process_removes_the_pooled_adapter(bank):
    with open_client(bank.path) as client:
        expected = client.post("/v1/completions", json=REQUEST).json()["choices"]
        bank.remove_pooled()
        assert client.post("/v1/completions", json=REQUEST).json()["choices"] == expected


def test_routes_are_relative_to_the_root_path(bank):
    with TestClient(create_app(bank.path), base_url="http://127.0.0.1", root_path="/llm") as client:
        assert client.post("/llm/v1/completions", json=REQUEST).status_code == 200
        assert client.get("/llm/v1/models").status_code == 200


def test_a_failed_responses_stream_ends_with_response_failed(tmp_path, llama_dir):
    bank = AdapterBank.create(tmp_path / "bank", get_peft_model(load_base(llama_dir), build_config()))
    bank["ann"] = torch.full((bank.vector_size,), 3e38)
    with open_client(bank.path) as client:
        text = client.post("/v1/responses", json={"model": "ann", "input": "hi", "stream": True}).text
    assert [line for line in text.splitlines() if line.startswith("event:")][-1] == "event: response.failed"
