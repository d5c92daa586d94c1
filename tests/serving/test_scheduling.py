"""The order in which users are served, and the KV cache's memory. Work is counted in passes, never in seconds."""

import asyncio
import random
from types import SimpleNamespace

import pytest
import torch
from peft import get_peft_model

from peft_loraxs import AdapterBank
from peft_loraxs.compat.patches import use_attention_layout
from peft_loraxs.inference import Predictor
from peft_loraxs.serving.batcher import FairBatcher
from peft_loraxs.serving.catalog import Caller, Catalog
from peft_loraxs.serving.engines import Sampling, SequenceRequest, ServedAdapter
from peft_loraxs.serving.engines.kv_cache import KVCache
from peft_loraxs.serving.engines.transformers_engine import TransformersEngine
from peft_loraxs.serving.schemas import RequestError

from ..helpers import build_config, load_base
from .servers import open_client


@pytest.fixture
def bank(tmp_path, llama_dir):
    bank = AdapterBank.create(tmp_path / "bank", get_peft_model(load_base(llama_dir), build_config()))
    bank.update({name: 0.3 * torch.randn(bank.vector_size) for name in ("ann", "bob")})
    return bank


def run_requests(engine, bank, requests, **sampling):
    """Each request is (name, prompt length, token count). Return their results, and their indices as they finish."""
    order = []

    async def collect_tokens(index, name, prompt_length, count):
        settings = {"sampling": Sampling(**{"temperature": 0} | sampling), "stop_token_ids": [], "top_logprobs": 2}
        prompt = [5 + position % 90 for position in range(prompt_length)]
        request = SequenceRequest(
            adapter=ServedAdapter(name, bank[name], 1), prompt=prompt, max_tokens=count, user=name, **settings
        )
        result = [output.tokens[0].logprob async for output in engine.generate_tokens(request)]
        order.append(index)
        return result

    async def run_all():
        results = asyncio.gather(*(collect_tokens(i, *x) for i, x in enumerate(requests)), return_exceptions=True)
        await asyncio.sleep(0)  # all requests are queued before the first step
        await engine.start()
        await results
        await engine.stop()
        return results.result()

    return asyncio.run(run_all()), order


@pytest.mark.parametrize("is_continuous", [True, False])
def test_a_user_does_not_wait_for_all_prompts_of_another(bank, is_continuous):
    engine = TransformersEngine(Predictor.from_pretrained(bank))
    engine.is_continuous, engine._chunk_tokens = is_continuous, 16
    bank.update(dict.fromkeys("wxyz", bank["ann"]))
    _, order = run_requests(engine, bank, [(name, 64, 1) for name in "wxyz" * 4] + [("bob", 40, 1)])
    assert order.index(16) <= 4


def test_requests_wait_for_the_budget_and_get_the_same_tokens(bank):
    predictor, requests = Predictor.from_pretrained(bank), [("ann", 20, 60)] * 5 + [("bob", 30, 60)] * 2
    expected, _ = run_requests(TransformersEngine(predictor), bank, requests)
    batch_sizes = []
    predictor.task.root.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output.logits)))
    token_bytes = 2 * 2 * 2 * 8 * 4
    actual, order = run_requests(TransformersEngine(predictor, 700 * token_bytes), bank, requests)
    assert max(batch_sizes) == 3
    assert order.index(5) <= 2
    assert torch.allclose(torch.tensor(actual), torch.tensor(expected), atol=1e-4)


def test_requests_that_can_never_fit_are_refused(bank, monkeypatch):
    with open_client(bank, kv_cache_bytes=256 * 200) as client:
        for status, fields in [(200, {"max_tokens": 50}), (400, {"max_tokens": 100})]:
            assert client.post("/v1/completions", json={"model": "ann", "prompt": "a"} | fields).status_code == status
    monkeypatch.setattr("peft_loraxs.serving.generation._MAX_LOGPROBS", 100_000)
    with open_client(bank) as client:
        body = {"model": "ann", "prompt": "a" * 100, "echo": True, "logprobs": 20, "n": 128}
        assert "log-probabilities" in client.post("/v1/completions", json=body).json()["error"]["message"]


def test_a_lack_of_memory_fails_only_the_longest_sequence(bank):
    predictor, requests = Predictor.from_pretrained(bank), [("ann", 30, 6), ("bob", 5, 6)]
    expected, _ = run_requests(TransformersEngine(predictor), bank, requests)

    def fail_for_two(_, inputs, output):
        if len(output.logits) == 2 and len(passes) > 2:
            raise torch.OutOfMemoryError
        passes.append(None)

    passes = []
    predictor.task.root.register_forward_hook(fail_for_two)
    (failure, actual), _ = run_requests(TransformersEngine(predictor), bank, requests)
    assert isinstance(failure, torch.OutOfMemoryError)
    assert actual == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_cache_stays_near_its_live_tokens_and_within_its_reservations(llama_dir, seed):
    model, generator = load_base(llama_dir, device_map=None), random.Random(seed)
    with use_attention_layout(model), torch.no_grad():
        cache = KVCache(model)
    for step in range(400):
        if step % 8 == 0:
            cache.insert_sequence(step, cache.allocate_buffer(generator.randrange(200, 2000)))
        positions, _ = cache.prepare_decoding()
        used_bytes = sum(pool.slots.nbytes for pool in cache.pools)
        assert used_bytes <= sum(map(cache.estimate_bytes, positions.values()))
        assert used_bytes < 1.5 * cache.token_bytes * sum(positions.values())
        cache.finish_decoding()
        cache.remove_sequences([key for key in positions if len(positions) > 1 and generator.random() < 0.004])


def test_a_users_texts_do_not_wait_for_all_of_anothers():
    passes = []

    def predict_examples(examples, adapters, _):
        passes.append(adapters)
        return [example["input_ids"][0] for example in examples]

    task = SimpleNamespace(root=SimpleNamespace(device=torch.device("cpu")))
    batcher = FairBatcher(SimpleNamespace(task=task, batch_size=64, predict_examples=predict_examples))

    async def run_both():
        heavy = [{"input_ids": [index] * (512 - index)} for index in range(20)]
        return await asyncio.gather(
            batcher.predict_examples(heavy, "ann", "ann"), batcher.predict_examples([{"input_ids": [7]}], "bob", "bob")
        )

    assert asyncio.run(run_both()) == [list(range(20)), [7]]
    assert passes[0] == ["ann", "ann", "bob"]


def test_a_damaged_entry_fails_no_other_request_of_its_read(bank):
    with bank.store.begin_write() as transaction:
        record = transaction.read_records([("adapters", b"bob")])["adapters", b"bob"]
        transaction.writer.put_records("adapters", [(b"bob", record._replace(checksum=0))])
    catalog = Catalog("base", bank)

    async def find_both():
        lookups = (catalog.find_adapter(Caller(True), name) for name in ("ann", "bob"))
        return await asyncio.gather(*lookups, return_exceptions=True)

    adapter, error = asyncio.run(find_both())
    assert torch.equal(adapter.vector, bank["ann"])
    assert isinstance(error, RequestError)
