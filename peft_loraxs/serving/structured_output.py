"""Tool calls, reasoning and JSON: grammars for a request's constraints, and parsers for the model's text."""

import json
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Protocol

import llguidance
from transformers import PreTrainedTokenizerBase

from ..data.conversations import Tool
from .engines import GrammarError
from .schemas import Json, RequestError

_REASONING_FIELDS = ("reasoning_content", "thinking")
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}  # which bounds the output
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
REASONING_START = "<think>"
_REASONING_END = "</think>"
# llguidance recurses in native code over nesting, references and lists, and a stack overflow ends the process.
_MAX_SCHEMA_DEPTH = 64
_MAX_SCHEMA_VALUES = 20_000
_MAX_SCHEMA_REFERENCE_DEPTH = 2_000  # the sum of the depths of all `$ref`s, which bounds any path through them
_MAX_SCHEMA_MEMBERS = 1_000  # of one object or array, other than an `enum`
_COMPILE_TIMEOUT_SECONDS = 3


@dataclass
class ToolCall:
    name: str
    arguments: str  # JSON
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:9])  # Mistral's templates require nine characters


@dataclass
class MessageDelta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class OutputParser(Protocol):
    def parse_text(self, text: str, is_final: bool) -> MessageDelta: ...


class PlainParser:
    def parse_text(self, text: str, is_final: bool) -> MessageDelta:
        return MessageDelta(text)


class JsonCallParser:
    """For output that a grammar has constrained to `{"name": ..., "arguments": ...}`, or else to other JSON."""

    def __init__(self, tools: list[Tool]) -> None:
        self.names = [tool["function"].get("name") for tool in tools]
        self.text = ""

    def parse_text(self, text: str, is_final: bool) -> MessageDelta:
        self.text += text
        if not is_final:
            return MessageDelta()
        with suppress(ValueError):
            value = json.loads(self.text)
            if isinstance(value, dict) and value.keys() == {"name", "arguments"} and value["name"] in self.names:
                return MessageDelta(tool_calls=[_build_tool_call(value)])
        return MessageDelta(self.text)


class ReasoningParser:
    """For output that starts within a reasoning block. The text after that block goes to `parser`."""

    def __init__(self, parser: OutputParser) -> None:
        self.parser = parser
        self.held_text = ""
        self.is_reasoning = True

    def parse_text(self, text: str, is_final: bool) -> MessageDelta:
        if not self.is_reasoning:
            return self.parser.parse_text(text.replace("\n", ""), is_final)  # the grammar has newlines only before JSON
        reasoning, marker, rest = (self.held_text + text).partition(_REASONING_END)
        if marker or is_final:
            self.is_reasoning = False
            return replace(self.parser.parse_text(rest.lstrip(), is_final), reasoning=reasoning)
        self.held_text = reasoning[-len(_REASONING_END) :]
        return MessageDelta(reasoning=reasoning[: -len(_REASONING_END)])


class TemplateParser:
    """transformers' parser for the model's own markers. Text that it cannot parse is returned as content."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: Json, prompt: list[int], tools: list[Tool]
    ) -> None:
        fields = {name: spec for name, spec in template["fields"].items() if tools or name != "tool_calls"}
        self.parser = tokenizer.get_response_parser(template | {"fields": fields}, prefix=prompt, tools=[*tools])
        self.unparsed = ""
        self.has_failed = False
        self.has_reasoning = False

    def parse_text(self, text: str, is_final: bool) -> MessageDelta:
        delta = MessageDelta()
        self.unparsed = self.unparsed + text
        try:
            for event in () if self.has_failed else self._iter_events(text, is_final):
                if event["type"] == "region_close" and event["field"] == "tool_calls":
                    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    delta.tool_calls += [_build_tool_call(call.get("function", call)) for call in calls]
                elif event["type"] == "region_chunk" and event["field"] == "content":
                    delta.content += event["text"]
                elif event["type"] == "region_chunk" and event["field"] in _REASONING_FIELDS:
                    delta.reasoning += event["text"] if self.has_reasoning else event["text"].lstrip()
                    self.has_reasoning |= bool(delta.reasoning)
                else:
                    continue
                self.unparsed = ""
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            self.has_failed = True
        if self.has_failed:
            delta.content = delta.content + self.unparsed
            self.unparsed = ""
        return delta

    def _iter_events(self, text: str, is_final: bool) -> Iterator[Json]:
        yield from self.parser.feed(text)
        yield from self.parser.finalize()[1] if is_final else ()


def find_response_template(tokenizer: PreTrainedTokenizerBase) -> Json | None:
    """Return the tokenizer's own, or else TRL's for its chat template."""
    if getattr(tokenizer, "response_template", None) is None:
        with suppress(ImportError, ValueError):
            from trl.chat_template_utils import add_response_schema

            add_response_schema(tokenizer)
    return getattr(tokenizer, "response_template", None)


def select_tools(tools: list[Tool], tool_choice: str | Json) -> tuple[list[Tool], bool]:
    """Return the tools that the model may call, and whether it must call one."""
    if isinstance(tool_choice, str):
        selected = [] if tool_choice == "none" else tools
        is_required = tool_choice == "required"
    else:
        function = tool_choice.get("function", tool_choice)
        name = function.get("name") if isinstance(function, dict) else None
        selected = [tool for tool in tools if tool["function"].get("name") == name]
        is_required = True
    if is_required and not selected:
        raise RequestError(400, "`tool_choice` must be auto, none, required, or name a function in `tools`.")
    return selected, is_required


def build_grammar(response_format: Json, tools: list[Tool], is_call_required: bool, prefix: str = "") -> str | None:
    """Return a Lark grammar, or None if the output is unconstrained. `prefix` may come before the JSON."""
    kind = response_format.get("type", "text")
    alternatives = []
    if kind not in ("text", "json_object", "json_schema"):
        raise RequestError(400, "`response_format` must have the type text, json_object or json_schema.")
    if kind == "text" and not is_call_required:
        return None
    _check_schema_limits([response_format, *tools])
    if not is_call_required:
        specification = response_format.get("json_schema", response_format)
        schema = (
            {"type": "object"}
            if kind == "json_object"
            else isinstance(specification, dict) and specification.get("schema")
        )
        alternatives.append(_format_schema(schema))
    for function in (tool["function"] for tool in tools):
        opening = json.dumps(f'{{"name": {json.dumps(function.get("name"))}, "arguments": ')
        alternatives.append(f'{opening} {_format_schema(function.get("parameters") or _NO_PARAMETERS)} "}}"')
    grammar = f"start: prefix value\nprefix: {prefix}\nvalue: "
    grammar += " | ".join(f"option_{index}" for index in range(len(alternatives)))
    grammar += "".join(f"\noption_{index}: {text}" for index, text in enumerate(alternatives))
    if grammar.count('"pattern') > 1:
        _check_compile_time(grammar)
    if error := llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_lark(grammar)):
        raise RequestError(400, f"The JSON schema cannot be enforced: {error[:300]}")
    return grammar


def build_reasoning_prefix(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the rule for any text up to the end of a reasoning block. llguidance matches an added token by its id."""
    if (token_id := tokenizer.get_added_vocab().get(_REASONING_END)) is not None:
        return rf"/(.|\n)*/ <[{token_id}]> /\n{{0,2}}/"
    return f'reasoning /\\n{{0,2}}/\nreasoning[lazy]: /(.|\\n)*/ "{_REASONING_END}"'


def check_json_completion(text: str, has_reasoning: bool) -> None:
    """After an error, llguidance allows only a stop token, which every engine would report as a normal end."""
    try:
        json.loads(text.partition(_REASONING_END)[2] if has_reasoning else text, parse_int=str)
    except ValueError:
        raise GrammarError from None


@lru_cache(maxsize=64)
def _check_compile_time(grammar: str) -> None:
    """The intersection of regexes can take exponential time and memory, and only a process can be interrupted."""
    code = "import sys; from llguidance import LLMatcher; LLMatcher.validate_grammar(sys.stdin.read())"
    try:
        subprocess.run(
            [sys.executable, "-P", "-c", code],
            input=grammar,
            text=True,
            capture_output=True,
            timeout=_COMPILE_TIMEOUT_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError:
        raise RequestError(
            400, f"The JSON schema's patterns take over {_COMPILE_TIMEOUT_SECONDS} seconds to compile."
        ) from None


def _check_schema_limits(schemas: list[Json]) -> None:
    pending: list[tuple[object, object, int]] = [(None, schemas, 0)]
    value_count = reference_depth = 0
    while pending:
        key, value, depth = pending.pop()
        members = (
            value.items() if isinstance(value, dict) else list(enumerate(value)) if isinstance(value, list) else []
        )
        value_count += len(members)
        reference_depth += depth if key == "$ref" else 0
        for description, actual, limit in (
            ("levels of nesting", depth, _MAX_SCHEMA_DEPTH),
            ("JSON values", value_count, _MAX_SCHEMA_VALUES),
            ("members of one object or array", 0 if key == "enum" else len(members), _MAX_SCHEMA_MEMBERS),
            ("levels in the sum of the depths of all `$ref`s", reference_depth, _MAX_SCHEMA_REFERENCE_DEPTH),
        ):
            if actual > limit:
                raise RequestError(400, f"A request's JSON schemas may have at most {limit:,} {description}.")
        pending += [(name, member, depth + 1) for name, member in members]


def _format_schema(schema: object) -> str:
    if not isinstance(schema, dict):
        raise RequestError(400, "A JSON schema must be an object.")
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


def _build_tool_call(function: Json) -> ToolCall:
    arguments = function.get("arguments", {})
    return ToolCall(
        function["name"], arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    )
