"""JSON schemas: their limits, their failures, and models whose output does not start with the JSON."""

import json
import string

import pytest
import tokenizers
import transformers as hf
from peft import get_peft_model

from ..helpers import build_base, build_config, build_tokenizer
from .servers import open_client

TEMPLATE = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ messages[0].content }}"


def save_adapter(directory, tokenizer, kind="llama"):
    build_base(kind).save_pretrained(directory / "base")
    tokenizer.save_pretrained(directory / "base")
    base = type(build_base(kind)).from_pretrained(directory / "base")
    get_peft_model(base, build_config(kind)).save_pretrained(directory / "adapter")
    return directory / "adapter"


def post_chat(client, schema=None, **fields):
    body = {"model": "adapter", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 200, "seed": 0}
    if schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return client.post("/v1/chat/completions", json=body | fields)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = TEMPLATE
    with open_client(save_adapter(tmp_path_factory.mktemp("grammars"), tokenizer)) as opened:
        yield opened


def build_reference_chain(length):
    links = {f"d{index}": {"anyOf": [{"$ref": f"#/$defs/d{index + 1}"}]} for index in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": 7}}}


OVERSIZED_SCHEMAS = {
    "depths of all": build_reference_chain(900),
    "members": build_reference_chain(3000),
    "nesting": json.loads(100 * '{"items": ' + "{}" + 100 * "}"),
    "JSON values": {"enum": list(range(30_000))},
    "seconds to compile": {"allOf": [{"type": "string", "pattern": f"a{index}"} for index in range(64)]},
}


@pytest.mark.parametrize("message", OVERSIZED_SCHEMAS)
def test_a_schema_beyond_a_limit_is_a_400(client, message):
    schema = OVERSIZED_SCHEMAS[message]
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for response in (post_chat(client, schema), post_chat(client, tools=tools, tool_choice="required")):
        assert response.status_code == 400
        assert message in response.text


@pytest.mark.parametrize(
    "schema", [build_reference_chain(200), {"const": 7, "title": "pattern", "description": "pattern"}]
)
def test_a_schema_within_the_limits_is_enforced(client, schema):
    assert post_chat(client, schema).json()["choices"][0]["message"]["content"] == "7"


def test_a_value_that_no_token_can_spell_is_an_error(client):
    assert post_chat(client, {"enum": ["é", "ü"]}).json()["error"]["code"] == "grammar_failed"
    assert '"stop"' not in post_chat(client, {"enum": ["é", "ü"]}, stream=True).text


def test_a_function_without_parameters_gets_no_arguments(client):
    response = post_chat(client, tools=[{"type": "function", "function": {"name": "f"}}], tool_choice="required", n=4)
    assert [x["message"]["tool_calls"][0]["function"]["arguments"] for x in response.json()["choices"]] == ["{}"] * 4


def test_an_encoder_decoder_with_sentencepiece_and_padded_logits(tmp_path):
    pieces = ["<pad>", "<s>", "</s>", "<unk>", "▁", "▁true", *string.ascii_lowercase]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 3))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = tokenizers.decoders.Metaspace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")
    with open_client(save_adapter(tmp_path, tokenizer, "t5")) as client:
        response = post_chat(client, {"type": "boolean"}, logit_bias={"5": 100}).json()
    assert response["choices"][0]["message"]["content"] == "true"
    assert response["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("is_special", [False, True])
def test_a_grammar_starts_after_an_open_reasoning_block(tmp_path, is_special):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = TEMPLATE + "<think>\n"
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=is_special)
    bias = {tokenizer.convert_tokens_to_ids("x"): 100, tokenizer.convert_tokens_to_ids("</think>"): 97}
    with open_client(save_adapter(tmp_path, tokenizer)) as client:
        (choice,) = post_chat(client, {"const": [1]}, logit_bias=bias).json()["choices"]
    assert set(choice["message"]["reasoning_content"]) == {"x"}
    assert (choice["message"]["content"], choice["finish_reason"]) == ("[1]", "stop")
