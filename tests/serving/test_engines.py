"""Both engines through the real OpenAI client, against each adapter alone in PEFT.

The vLLM cases run if LORAXS_VLLM_PYTHON names the interpreter of an environment that has vLLM and this package.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch
import transformers as hf
from peft import get_peft_model

from peft_loraxs import AdapterBank, set_adapter_vector

from ..helpers import TOKENS, build_config, build_tokenizer, run_python
from .servers import start_server

VLLM = os.environ.get("LORAXS_VLLM_PYTHON")
SMALL = ["--engine", "vllm", "--dtype", "float32", "--max-model-len", 4096]
ENGINES = {
    "transformers": [],
    "vllm": [*SMALL, "--enforce-eager"],
    "vllm by default": SMALL,  # compiled and in CUDA graphs on a GPU; on a CPU vLLM runs adapters eagerly
    "vllm on two ranks": [*SMALL, "--enforce-eager", "--tensor-parallel-size", 2],
}
NAMES = ["ann", "bob", "../../etc/passwd", "default", "zoë 1"]
PROMPT = [5 + index % 90 for index in range(300)]  # several of vLLM's cache blocks
ENDLESS = {"max_tokens": 3000, "temperature": 0, "logit_bias": {"2": -100}}
CHAT, CLOSED = [{"role": "user", "content": "hi"}], {"additionalProperties": False}


@pytest.fixture(scope="module", params=ENGINES)
def served(request, tmp_path_factory):
    is_vllm = request.param != "transformers"
    if is_vllm and not VLLM:
        pytest.skip("LORAXS_VLLM_PYTHON is not set")
    torch.manual_seed(0)
    directory, words = tmp_path_factory.mktemp("served"), build_tokenizer()
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape = hf.LlamaConfig(
        **TOKENS | {"vocab_size": len(words)}, **sizes, num_key_value_heads=2, max_position_embeddings=4096
    )
    shape.initializer_range, words.model_max_length = 0.1, 4096
    hf.LlamaForCausalLM(shape).save_pretrained(directory / "base")
    words.save_pretrained(directory / "base")
    targets = build_config(lora_alpha=6, rank_pattern={"v_proj": 3}, exclude_modules=["k_proj"])
    model = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(directory / "base"), targets).eval()
    bank = AdapterBank.create(directory / "bank", model)
    bank.update({name: 0.3 * torch.randn(bank.vector_size) for name in NAMES})
    limits = "--max_requests", 12, "--batch_size", 4, "--max_request_bytes", 50_000
    with start_server(
        "--adapter", bank.path, *limits, *ENGINES[request.param], python=VLLM if is_vllm else sys.executable
    ) as client:
        yield SimpleNamespace(client=client, bank=bank, model=model, words=words, base=str(directory / "base"))


@torch.no_grad()
def compute_reference(served, vector, prompt, count):
    """The log-probabilities of greedy decoding, and its tokens."""
    set_adapter_vector(served.model, torch.zeros(served.bank.vector_size) if vector is None else vector)
    logprobs, tokens = [], []
    while len(tokens) < count and tokens[-1:] != [2]:
        best = served.model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(0).max(0)
        logprobs, tokens = [*logprobs, best.values.item()], [*tokens, best.indices.item()]
    return pytest.approx(logprobs, abs=2e-3), tokens


def request_logprobs(served, name, prompt=PROMPT, count=6):
    response = served.client.completions.create(model=name, prompt=prompt, max_tokens=count, temperature=0, logprobs=1)
    assert response.model == name
    return response.choices[0].logprobs.token_logprobs


def test_concurrent_users_each_get_their_own_adapter(served):
    requests = [
        (name, PROMPT[: 300 - 37 * (index % 4)], 3 + index % 5) for index, name in enumerate([*NAMES, served.base] * 3)
    ]
    with ThreadPoolExecutor(7) as pool:
        results = list(pool.map(lambda request: request_logprobs(served, *request), requests))
    for (name, prompt, count), result in zip(requests, results, strict=True):
        assert result == compute_reference(served, served.bank.get(name), prompt, count)[0]


def test_a_write_or_a_deletion_by_another_process_holds_for_the_next_request_only(served):
    served.bank.update(changed=served.bank["ann"], deleted=served.bank["bob"])
    before = {name: request_logprobs(served, name) for name in ("changed", "deleted")}
    assert before["changed"] == compute_reference(served, served.bank["ann"], PROMPT, 6)[0]
    ask = {"model": "changed", "prompt": PROMPT, "logprobs": 1, "stream": True} | ENDLESS | {"max_tokens": 600}
    running = served.client.completions.create(**ask)
    chunks = [next(running)]
    served.bank["changed"] = served.bank["bob"]
    assert request_logprobs(served, "changed") == pytest.approx(before["deleted"], abs=2e-3)
    streamed = [x for chunk in [*chunks, *running] for x in chunk.choices[0].logprobs.token_logprobs]
    unstreamed = served.client.completions.create(**ask | {"model": "ann", "stream": False})
    assert streamed == pytest.approx(unstreamed.choices[0].logprobs.token_logprobs, abs=5e-3)
    run_python("-m", "peft_loraxs.cli", "bank", "delete", served.bank.path, "deleted")
    with pytest.raises(openai.NotFoundError):
        request_logprobs(served, "deleted")


@pytest.mark.parametrize("stream", [False, True])
def test_chat_and_stop_strings(served, stream):
    _, tokens = compute_reference(served, served.bank["bob"], served.words("user:\nhi\nassistant:\n").input_ids, 12)
    text = served.words.decode(tokens, skip_special_tokens=True)
    ask = {"model": "bob", "messages": [{"role": "user", "content": "hi"}], "temperature": 0, "max_tokens": 12}
    for stop, expected in ((None, text), (text[5:8], text[: text.index(text[5:8])])):
        response = served.client.chat.completions.create(**ask, stream=stream, stop=stop)
        parts = (
            [chunk.choices[0].delta.content or "" for chunk in response]
            if stream
            else [response.choices[0].message.content]
        )
        assert "".join(parts) == expected


def test_a_prompts_log_probabilities_and_seeded_sampling(served):
    set_adapter_vector(served.model, served.bank["ann"])
    expected = served.model(torch.tensor([PROMPT[:9]])).logits[0, :-1].log_softmax(1)[range(8), PROMPT[1:9]].tolist()
    echo = served.client.completions.create(model="ann", prompt=PROMPT[:9], max_tokens=1, echo=True, logprobs=0)
    assert echo.choices[0].logprobs.token_logprobs[1:9] == pytest.approx(expected, abs=2e-3)
    texts = [
        served.client.completions.create(model="ann", prompt="a", seed=seed, top_p=0.9).choices[0].text
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def get_status(call):
    with pytest.raises(openai.APIStatusError) as caught:
        call()
    return caught.value.status_code


def test_invalid_requests_get_a_4xx_status(served):
    client, ask = served.client, served.client.completions.create
    assert [model.id for model in client.models.list()] == [served.base]
    for name in ("nobody", "", "__base__", "ANN", str(served.bank.path)):
        assert get_status(lambda name=name: ask(model=name, prompt="a")) == 404
    for route in ("/load_lora_adapter", "/unload_lora_adapter", "/tokenize"):
        assert get_status(lambda route=route: client.post(route, body={"model": "ann"}, cast_to=object)) == 404
    assert get_status(lambda: client.with_options(api_key="wrong").models.list()) == 401
    assert get_status(lambda: ask(model="ann", prompt="a" * 60_000)) == 413
    assert get_status(lambda: ask(model="ann", prompt="a" * 5000)) == 400
    assert get_status(lambda: ask(model="ann", prompt="a", n=1000)) == 400
    assert get_status(lambda: ask(model="ann", prompt=[10**6])) == 400


def test_one_user_cannot_fill_the_queue_and_disconnecting_frees_it(served):
    options = {"model": "ann", "prompt": "a", "stream": True, "n": 4} | ENDLESS | {"temperature": 1}
    streams = [served.client.completions.create(**options) for _ in range(8)]
    assert get_status(lambda: served.client.completions.create(**options)) == 429
    assert request_logprobs(served, "bob") == compute_reference(served, served.bank["bob"], PROMPT, 6)[0]
    for stream in streams:
        stream.close()
    time.sleep(0.5)
    # This would wait for 96,000 tokens if the abandoned requests still ran.
    assert served.client.with_options(timeout=30).completions.create(model="ann", prompt="a", max_tokens=1).choices


def test_a_json_schema_is_enforced(served):
    schema = {"type": "object", "properties": {"size": {"enum": ["S", "L"]}}, "required": ["size"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema | CLOSED}}
    response = served.client.chat.completions.create(model="ann", messages=CHAT, response_format=response_format, n=3)
    assert all(json.loads(choice.message.content) in ({"size": "S"}, {"size": "L"}) for choice in response.choices)
    assert {choice.finish_reason for choice in response.choices} == {"stop"}


def test_a_non_finite_adapter_fails_alone(served):
    served.bank["overflow"] = torch.full((served.bank.vector_size,), 3e38)
    options = {"model": "bob", "prompt": PROMPT[:8], "logprobs": 0} | ENDLESS | {"max_tokens": 400}
    with served.client.completions.create(stream=True, **options) as stream:
        chunks = [next(stream)]  # so that bob is in the running batch from now on
        assert get_status(lambda: request_logprobs(served, "overflow", PROMPT[:8])) == 500
        chunks += stream
    actual = [value for chunk in chunks for value in chunk.choices[0].logprobs.token_logprobs]
    assert actual == pytest.approx(
        served.client.completions.create(**options).choices[0].logprobs.token_logprobs, abs=2e-3
    )
    assert request_logprobs(served, "ann") == compute_reference(served, served.bank["ann"], PROMPT, 6)[0]


def test_a_revision_can_be_pinned(served):
    served.bank["pinned"] = served.bank["ann"]
    options = {"model": "pinned", "prompt": PROMPT, "max_tokens": 6, "temperature": 0, "logprobs": 1}
    first = served.client.completions.create(**options)
    served.bank["pinned"] = served.bank["bob"]
    current, pinned = (
        served.client.completions.create(**options, extra_body={"revision": revision})
        for revision in (None, first.system_fingerprint)
    )
    numbers = [str(revision.number) for revision in served.bank.list_revisions("pinned")]
    assert [pinned.system_fingerprint, current.system_fingerprint] == numbers
    for response, name in ((pinned, "ann"), (current, "bob")):
        assert response.choices[0].logprobs.token_logprobs == compute_reference(served, served.bank[name], PROMPT, 6)[0]
    assert get_status(lambda: served.client.completions.create(**options, extra_body={"revision": 10**9})) == 404


def test_a_customers_key_opens_one_name_until_it_is_revoked(served):
    key = served.bank.create_key("ann")
    client = served.client.with_options(api_key=key)
    assert client.completions.create(model="ann", prompt="a", max_tokens=1).choices
    assert [model.id for model in client.models.list()] == ["ann"]
    bodies = []
    for name in ("bob", "nobody", served.base):
        with pytest.raises(openai.NotFoundError) as caught:
            client.completions.create(model=name, prompt="a")
        bodies.append(caught.value.body)
    assert bodies[0] == bodies[1] == bodies[2]
    metrics_url = str(client.base_url).replace("/v1/", "/metrics")
    assert get_status(lambda: client.get(metrics_url, cast_to=str)) == 403
    metrics = served.client.get(metrics_url, cast_to=str)
    assert 'loraxs_requests_total{route="/v1/completions",status="404"}' in metrics
    assert "bob" not in metrics
    served.bank.revoke_key(served.bank.list_keys()[0].key_id)
    assert get_status(client.models.list) == 401
