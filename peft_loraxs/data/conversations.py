"""Conversations in OpenAI's, ShareGPT's and Alpaca's spellings, as the messages that chat templates take."""

import json
import re
import unicodedata
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from .rows import is_blank, normalize_column_name

MAX_TURNS = 2_000
Message = dict[str, Any]  # JSON, as chat templates take it
Tool = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def parse_json(value: object, what: str) -> Any:
    """A table's cell, or OpenAI's `arguments`, holds JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError, RecursionError:
        raise ValueError(f"has {what} that is not valid JSON: {value!r:.80}") from None


def is_conversation(value: object) -> bool:
    """Tell messages, also as JSON in a table's cell, from a text."""
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"', value):
        with suppress(ValueError, RecursionError):
            turns = json.loads(value)
            return all(isinstance(x, dict) and str(x.get("role", x.get("from"))).lower() in _ROLES for x in turns)
    return isinstance(value, list)


def parse_messages(value: object) -> list[Message]:
    turns = parse_json(value, "a conversation")
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("needs its conversation to be a list of objects with a `role` and a `content`.")
    if len(turns) > MAX_TURNS:
        raise ValueError(f"has {len(turns):,} turns, and may have {MAX_TURNS:,}.")
    return [
        _parse_message({normalize_column_name(key): item for key, item in turn.items() if item is not None})
        for turn in turns
    ]


def to_messages(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def add_system_message(messages: list[Message], system: object) -> list[Message]:
    return (
        messages
        if is_blank(system) or messages[0]["role"] == "system"
        else [{"role": "system", "content": str(system)}, *messages]
    )


def build_alpaca_messages(instruction: str, context: object, history: object) -> list[Message]:
    """Up to the response."""
    pairs = [] if is_blank(history) else parse_json(history, "a history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("needs its `history` to be a list of [instruction, answer] pairs.")
    texts = [
        *(text for pair in pairs for text in pair),
        instruction if is_blank(context) else f"{instruction}\n\n{context}",
    ]
    return [{"role": ("user", "assistant")[index % 2], "content": str(text)} for index, text in enumerate(texts)]


def parse_tools(value: object) -> list[Tool] | None:
    tools = None if is_blank(value) else parse_json(value, "a list of tools")
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("needs its `tools` to be a list of objects.")
    if any(not isinstance(tool.get("function", tool), dict) for tool in tools or ()):
        raise ValueError("needs each `function` in its `tools` to be an object.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] if tools else None


def _parse_message(turn: Message) -> Message:
    speaker = unicodedata.normalize("NFKC", str(turn.pop("role", None) or turn.pop("from", ""))).strip().lower()
    if not speaker or not turn.keys() & {"content", "value", "tool_calls", "function_call", "refusal"}:
        raise ValueError("needs its conversation to be a list of objects with a `role` and a `content`.")
    # Some templates have roles of their own, but a misspelt "assistant" would go unscored.
    if speaker not in _ROLES and (suggestions := get_close_matches(speaker[:30], _ROLES, n=1, cutoff=0.75)):
        raise ValueError(f"has the role {speaker!r}. Did you mean {suggestions[0]!r}?")
    content = turn.pop("content", turn.pop("value", turn.pop("refusal", "")))
    if speaker == "function_call":  # ShareGPT's call is the turn's text
        turn["function_call"] = parse_json(content, "a function call")
        content = ""
    calls = parse_json(turn.pop("tool_calls", None), "tool calls") or turn.pop("function_call", [])
    if calls := [_parse_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]:
        turn["tool_calls"] = calls
    return {"role": _ROLES.get(speaker, speaker), "content": parse_content(content)} | turn


def parse_content(content: object) -> str:
    if isinstance(content, dict):
        return json.dumps(content, ensure_ascii=False)
    if not isinstance(content, list):
        return str(content)
    for part in content:
        if not isinstance(part, str) and not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise ValueError(f"has a message with a part of type {kind!r}, and only text can be used.")
    return "".join(part if isinstance(part, str) else part["text"] for part in content)


def _parse_tool_call(call: object) -> dict[str, Any]:
    """Templates write the arguments as JSON themselves, so text would be quoted twice."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("has a tool call without a function's `name`.")
    arguments = parse_json(function.get("arguments") or {}, "a tool call's `arguments`")
    identity = {"id": call["id"]} if isinstance(call, dict) and "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
