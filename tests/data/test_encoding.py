"""What is scored, with chat templates of the kinds that real models have."""

import json
import logging
from pathlib import Path

import jinja2
import pytest
import trl

from peft_loraxs.data.columns import DataOptions, Table
from peft_loraxs.tasks.base import EncodingOptions
from peft_loraxs.tasks.language import CausalTask

from ..helpers import build_adapted, build_tokenizer, write_jsonl

GENERATION = "{% if add_generation_prompt %}assistant:{% endif %}"
TEMPLATES = {
    "turn token": "{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>\n{% endfor %}" + GENERATION,
    "no token": "{% for m in messages %}{{ m.role }}:{{ m.content }}\n\n{% endfor %}" + GENERATION,
    "final eos": "{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt else eos_token }}",
    "rewrites history": "{% for m in messages %}{{ m.role }}:{{ '[]' if loop.last and m.role == 'assistant' }}"
    "{{ m.content }}</s>{% endfor %}" + GENERATION,
    "drops system": "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}</s>{% endfor %}",
    "refuses": "{{ raise_exception('Roles must alternate') }}",
    "none": None,
}
TURNS = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate("QAWB")]
CALL = {"id": "1", "type": "function", "function": {"name": "dim", "arguments": '{"level": 0.5}'}}
TOOL = {"name": "dim", "description": "Lights.", "parameters": {"type": "object", "properties": {}}}


def format_example(tmp_path, rows, template="turn token", **options):
    tokenizer, model = build_tokenizer(), build_adapted()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    tokenizer.chat_template = TEMPLATES[template]
    task = CausalTask(model, tokenizer, EncodingOptions(**options))
    table = Table(DataOptions(), str(write_jsonl(tmp_path / "data.jsonl", rows)))
    return [task.format_example(example) for example in task.build_examples(table, "data")]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("turn token", ["user:Q<turn>\nassistant:⟦A<turn>⟧\nuser:W<turn>\nassistant:⟦B<turn></s>⟧"]),
        ("final eos", ["user:Q<turn>assistant:⟦A<turn>⟧user:W<turn>assistant:⟦B<turn></s>⟧"]),
        ("no token", ["user:Q\n\nassistant:⟦A</s>⟧", "user:Q\n\nassistant:A\n\nuser:W\n\nassistant:⟦B</s>⟧"]),
        (
            "rewrites history",
            ["user:Q</s>assistant:⟦[]A</s>⟧", "user:Q</s>assistant:A</s>user:W</s>assistant:⟦[]B</s>⟧"],
        ),
        ("none", ["user:\nQ\nassistant:\n⟦A</s>⟧\nuser:\nW\nassistant:\n⟦B</s>⟧"]),
    ],
)
def test_the_assistants_turns_and_their_ends_are_scored(tmp_path, template, expected):
    assert format_example(tmp_path, [{"messages": TURNS}], template) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "input": "I", "output": "A", "system": "S"},
        {"conversations": [{"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": "A"}], "system": "S"},
        {
            "messages": [
                {"role": "developer", "content": "S"},
                {"role": "user", "content": [{"type": "text", "text": "Q\n\n"}, {"type": "text", "text": "I"}]},
                {"role": "assistant", "content": "A"},
                {"role": "user", "content": "never answered"},
            ]
        },
    ],
    ids=["alpaca", "sharegpt", "openai"],
)
def test_each_format_gives_the_same_example(tmp_path, row):
    assert format_example(tmp_path, [row]) == ["system:S<turn>\nuser:Q\n\nI<turn>\nassistant:⟦A<turn></s>⟧"]


def test_tool_calls_weights_and_the_flag_that_scores_everything(tmp_path):
    turns = [TURNS[0], TURNS[1] | {"weight": 0}, TURNS[2], {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    (text,) = format_example(tmp_path, [{"messages": turns, "tools": [{"name": "dim"}]}], "none")
    assert text.startswith('tool: {"type": "function", "function": {"name": "dim"}}')
    assert text.partition("⟦")[2] == '{"name": "dim", "arguments": {"level": 0.5}}</s>⟧'
    assert format_example(tmp_path, [{"prompt": "Q", "completion": "A"}], score_everything=True) == ["⟦QA</s>⟧"]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": [TURNS[0], {"role": "assistant", "tool_calls": [CALL]}]}, "turn token", "a tool call"),
        ({"messages": TURNS, "tools": [{"name": "dim"}]}, "turn token", "`tools`"),
        ({"messages": [{"role": "system", "content": "S"}, *TURNS]}, "drops system", "'system' message"),
        ({"messages": TURNS}, "refuses", "Roles must alternate"),
        ({"messages": TURNS[:1]}, "turn token", "no assistant's turn"),
        ({"messages": [TURNS[0], {"role": "assistant", "content": ""}]}, "turn token", "empty completion"),
        ({"messages": [TURNS[0], TURNS[1] | {"role": "asistant"}, *TURNS]}, "turn token", "Did you mean 'assistant'"),
    ],
    ids=range(7),
)
def test_what_cannot_be_rendered_is_rejected(tmp_path, row, template, message):
    with pytest.raises(ValueError, match=f"line 1, has.*{message}"):
        format_example(tmp_path, [row], template)


def test_rows_are_truncated_or_dropped_only_on_request(tmp_path, caplog):
    short, truncated, dropped = ({"prompt": "x" * size, "completion": "abcd"} for size in (2, 8, 20))
    with caplog.at_level(logging.INFO, "peft_loraxs"):
        examples = format_example(tmp_path, [short] * 8 + [truncated, dropped], max_length=10, allow_dropped_rows=True)
    assert examples[8:] == ["xxxxxxxx⟦ab⟧"]
    assert "10 rows, the longest of 25 tokens, 1 truncated, 1 dropped" in caplog.text
    with pytest.raises(ValueError, match="1 of 501 rows lose their entire completion.*`allow_dropped_rows="):
        format_example(tmp_path, [short] * 500 + [dropped], max_length=10)
    with pytest.raises(ValueError, match="line 1, has 302 tokens.*`max_length="):
        format_example(tmp_path, [{"prompt": "x", "completion": "y" * 300}])


def test_a_long_text_is_split_and_loses_no_token(tmp_path):
    assert format_example(tmp_path, [{"text": "abcdefgh"}], max_length=4) == ["⟦abcd⟧", "⟦defg⟧", "⟦gh</s>⟧"]


@pytest.mark.parametrize("path", sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja")), ids=lambda x: x.stem)
def test_each_template_of_trl_scores_the_assistant_alone_or_names_what_it_cannot_render(path):
    tokenizer = build_tokenizer()
    tokenizer.chat_template, tokenizer.model_max_length = path.read_text(), 10_000
    model = build_adapted()
    model.config.max_position_embeddings = 10_000
    task = CausalTask(model, tokenizer, EncodingOptions())

    def decode_scored(messages, **columns):
        examples = task.build_examples(Table(DataOptions(), [{"messages": messages, **columns}]), "data")
        return "".join(tokenizer.decode([x for x in example["labels"] if x != -100]) for example in examples)

    texts = ["first question", "first reply", "second question", "second reply"]
    turns = [turn | {"content": [{"type": "text", "text": text}]} for turn, text in zip(TURNS, texts, strict=True)]
    scored = decode_scored(turns)
    assert [scored.count(text) for text in texts] == [0, 1, 0, 1]
    variants = {
        "pondering": ([TURNS[0], TURNS[1] | {"reasoning_content": "pondering"}], {}),
        "musing": ([TURNS[0], TURNS[1] | {"content": "<think>\nmusing\n</think>\n\nA"}], {}),
        "0.5": ([TURNS[0], {"role": "assistant", "tool_calls": [CALL]}], {"tools": [TOOL]}),
    }
    for expected, (messages, columns) in variants.items():
        try:
            result = decode_scored(messages, **columns)
        except ValueError as error:
            assert "template" in str(error)
            assert not is_rendered(tokenizer, messages, columns.get("tools"), expected)
        else:
            assert result.count(expected) == 1


def is_rendered(tokenizer, messages, tools, text):
    """The reference is the template itself, on the messages as transformers documents them."""
    if tools:
        function = {"name": CALL["function"]["name"], "arguments": json.loads(CALL["function"]["arguments"])}
        messages = [messages[0], {"role": "assistant", "content": "", "tool_calls": [CALL | {"function": function}]}]
    try:
        rendered = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        return text in rendered and (not tools or rendered.count(function["name"]) > 1)
    except jinja2.TemplateError, TypeError:
        return False
