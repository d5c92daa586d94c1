"""The protocol through real clients. The engine replays scripted text, since a tiny model calls no tools."""

import asyncio
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import agents
import openai
import pytest
import trl
import uvicorn
from langchain_openai import ChatOpenAI
from peft import get_peft_model

from peft_loraxs.serving.app import create_app
from peft_loraxs.serving.engines import EngineOutput, Token
from peft_loraxs.serving.engines.transformers_engine import TransformersEngine

from ..helpers import build_base, build_config, build_tokenizer, find_free_port, load_base
from .servers import wait_until_healthy

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]
REQUEST = {"model": "tuned", "messages": [{"role": "user", "content": "Weather?"}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory, tokenizer, base = tmp_path_factory.mktemp("clients"), build_tokenizer(), build_base()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    tokenizer.model_max_length = base.config.max_position_embeddings = 4096
    for part in (base, tokenizer):
        part.save_pretrained(directory / "base")
    get_peft_model(load_base(directory / "base"), build_config()).save_pretrained(directory / "tuned")
    port, replies, prompts = find_free_port(), [], []

    async def replay_text(_, request):
        prompts.append(tokenizer.decode(request.prompt))
        for token in tokenizer(replies.pop(0) + tokenizer.eos_token).input_ids:
            yield EngineOutput([Token(token)])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransformersEngine, "generate_tokens", replay_text)
        process = uvicorn.Server(uvicorn.Config(create_app(directory / "tuned"), port=port, log_level="error"))
        (thread := threading.Thread(target=process.run)).start()
        wait_until_healthy(port, thread.is_alive)
        connection = {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": "unused", "max_retries": 0}
        yield SimpleNamespace(
            client=openai.OpenAI(**connection), connection=connection, replies=replies, prompts=prompts
        )
        process.should_exit = True
        thread.join()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_tool_calls_and_reasoning_have_their_own_fields(server, is_streamed):
    server.replies[:] = [f"<think>\nI need data.\n</think>\n\n{CALL}\n{CALL.replace('Oslo', 'Rome')}"]
    if is_streamed:
        with server.client.chat.completions.stream(**REQUEST, tools=TOOLS) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = server.client.chat.completions.create(**REQUEST, tools=TOOLS).choices
    assert [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls] == ["Oslo", "Rome"]
    assert (choice.finish_reason, choice.message.reasoning_content.strip()) == ("tool_calls", "I need data.")
    assert not (choice.message.content or "").strip()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_agents_sdk_finishes_a_tool_loop(server, is_streamed):
    @agents.function_tool
    def get_weather(city: str) -> str:
        return f"Snow in {city}"

    async def run_agent():
        model = agents.OpenAIResponsesModel("tuned", openai.AsyncOpenAI(**server.connection))
        agent = agents.Agent("helper", instructions="Be brief.", model=model, tools=[get_weather])
        if not is_streamed:
            return await agents.Runner.run(agent, "Weather?")
        result = agents.Runner.run_streamed(agent, "Weather?")
        assert [event async for event in result.stream_events()]
        return result

    agents.set_tracing_disabled(True)
    server.replies[:] = [CALL, "It snows."]
    assert asyncio.run(run_agent()).final_output == "It snows."
    assert "Snow in Oslo" in server.prompts[-1]


def test_langchain_reads_tool_calls_and_streams(server):
    server.replies[:] = [CALL, "Hello."]
    model = ChatOpenAI(model="tuned", **server.connection)
    assert model.bind_tools(TOOLS).invoke("Weather?").tool_calls[0]["args"] == {"city": "Oslo"}
    assert "".join(chunk.content for chunk in model.stream("Hi")) == "Hello."


def test_errors_and_fields_without_effect(server):
    server.replies[:] = ["ok"]
    assert server.client.chat.completions.create(**REQUEST, user="x", store=False).choices[0].message.content == "ok"
    assert server.client.models.retrieve("tuned").id == "tuned"
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.chat.completions.create(**REQUEST, max_tokens=5000)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="`n`"):
        server.client.chat.completions.create(**REQUEST, n=500.0)
    with pytest.raises(openai.PermissionDeniedError, match="allowed_hosts"):
        server.client.models.list(extra_headers={"Host": "other.example"})
