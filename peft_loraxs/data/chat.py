"""A conversation as the model sees it, and which of its characters the assistant wrote.

Most chat templates do not mark the assistant's text. So each of its turns is found by rendering the conversation
twice: as the model is prompted for that turn, and with the turn in it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, cast

import jinja2
from transformers import PreTrainedTokenizerBase

from .conversations import Message, Tool

PLAIN_TEMPLATE = (
    "{% for tool in tools or [] %}tool: {{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_MARKER = "7351902846"  # text that no template writes by itself
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
_QUESTION = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": "!"}


class ChatExample(NamedTuple):
    """A template that rewrites earlier turns needs one example for each of the assistant's turns."""

    text: str
    scored_ranges: list[tuple[int, int]]


class ChatFormat:
    """Its errors complete a sentence that starts with the location of a row."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_token_ids: list[int], drop_reasoning: bool = False
    ) -> None:
        """A tokenizer with no chat template gets a plain one. `stop_token_ids` are the base model's."""
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        self.tokenizer = tokenizer
        self.drop_reasoning = drop_reasoning
        self._base_stops = stop_token_ids or [tokenizer.eos_token_id]
        self._special_tokens = [str(token) for token in tokenizer.added_tokens_decoder.values() if str(token).strip()]
        self._typed_roles: set[str] = set()
        self._detect_typed_roles()

    def render_prompt(self, messages: list[Message], tools: list[Tool] | None = None) -> str:
        """Return the generation prompt. A message or a tool that the template omits is an error."""
        messages = list(map(self._normalize_reasoning, messages))
        prompt = self._render_text(messages, tools, add_generation_prompt=True)
        if tools and (
            not all(str(tool["function"].get("name", "")) in prompt for tool in tools)
            or prompt == self._render_text(messages, None, add_generation_prompt=True)
        ):
            raise ValueError("has `tools`, which this model's chat template does not render.")
        for index, message in enumerate(messages):
            if message["content"].strip() not in prompt and not self._is_rendered(messages, tools, index):
                location = f"a {message['role']!r} message, `messages[{index}]`"
                raise ValueError(f"has {location}, that this model's chat template does not render.")
        return prompt

    def build_examples(self, messages: list[Message], tools: list[Tool] | None) -> list[ChatExample]:
        examples: list[ChatExample] = []
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant" and message.get("weight") != 0:
                text, start = self.render_turn(messages[: index + 1], tools)
                earlier = examples.pop().scored_ranges if examples and text.startswith(examples[-1].text) else []
                examples.append(ChatExample(text, [*earlier, (start, len(text))]))
        if not examples:
            raise ValueError("has no assistant's turn to learn from.")
        return list(map(self._append_base_stop, examples))

    def render_turn(self, messages: list[Message], tools: list[Tool] | None) -> tuple[str, int]:
        """Return the text up to the end of the last message, and the index at which the assistant starts to write."""
        prompt = self.render_prompt(messages[:-1], tools)
        *history, turn = map(self._normalize_reasoning, messages)
        names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
        if not turn["content"].strip() and not names:
            raise ValueError(f"has an empty completion in `messages[{len(history)}]`.")
        text = self._render_text([*history, turn], tools)
        if not text.startswith(prompt):
            text = self._restore_history(prompt, history, turn, tools) or text
        start = len(prompt) if text.startswith(prompt) else _count_common_characters(prompt, text)
        reasoning, content = _split_reasoning(turn)
        lacks_reasoning = _remove_whitespace(reasoning) not in _remove_whitespace(text[start:]) and not names
        if lacks_reasoning and prompt.rstrip().endswith("<think>"):  # the template removes it from finished turns
            text = f"{prompt}{reasoning}\n</think>\n\n{content}"
            start = len(prompt)
        completion = _remove_whitespace(text[start:])
        if not all(name in completion for name in names):
            raise ValueError("has a tool call, which this model's chat template does not render.")
        if _remove_whitespace(reasoning) not in completion:
            raise ValueError(
                "has reasoning that this model's chat template does not render. `drop_reasoning=True` removes it."
            )
        if _remove_whitespace(content)[-20:] not in completion:
            raise ValueError(
                f"has text in `messages[{len(history)}]` that the chat template does not render as a completion."
            )
        if (end := text.rfind(self.end_of_turn, start)) >= 0:
            return text[: end + len(self.end_of_turn)], start
        text = text.rstrip()
        return text if text.endswith(tuple(self._special_tokens)) and names else text + self.end_of_turn, start

    @cached_property
    def end_of_turn(self) -> str:
        """The special token that follows a completion, or the base model's stop token if the template has none."""
        suffix = self._render_text([_QUESTION, _REPLY | {"content": _MARKER}], None).rpartition(_MARKER)[2].lstrip()
        return max(
            (token for token in self._special_tokens if suffix.startswith(token)), key=len, default=self._base_stop
        )

    @property
    def stop_token_ids(self) -> list[int]:
        return [cast(int, self.tokenizer.convert_tokens_to_ids(self.end_of_turn))]

    @cached_property
    def _base_stop(self) -> str:
        if self._base_stops[0] is None:
            raise ValueError("The model has no end-of-text token, so it could never learn to stop.")
        eos = self.tokenizer.eos_token_id
        return str(self.tokenizer.convert_ids_to_tokens(eos if eos in self._base_stops else self._base_stops[0]))

    @cached_property
    def _has_reasoning_field(self) -> bool:
        with suppress(ValueError):
            return _MARKER in self._render_text([_QUESTION, _REPLY | dict.fromkeys(_REASONING_KEYS, _MARKER)], None)
        return False

    def _normalize_reasoning(self, message: Message) -> Message:
        """Put an assistant's reasoning, from a field or an inline block, where this template reads it."""
        if message["role"] != "assistant" or not (parts := _split_reasoning(message))[0]:
            return message
        reasoning, content = parts
        rest = {key: value for key, value in message.items() if key not in _REASONING_KEYS}
        if self.drop_reasoning:
            return rest | {"content": content}
        if self._has_reasoning_field:
            return rest | {"content": content} | dict.fromkeys(_REASONING_KEYS, reasoning)
        return message

    def _restore_history(
        self, prompt: str, history: list[Message], turn: Message, tools: list[Tool] | None
    ) -> str | None:
        """Join the prompt's history to the turn. Mistral, for one, renders the system message only in a prompt."""
        marked = [*history[:-1], history[-1] | {"content": _MARKER}]
        prompt_parts = self._render_text(marked, tools, add_generation_prompt=True).rpartition(_MARKER)
        text_parts = self._render_text([*marked, turn], tools).rpartition(_MARKER)
        if not (prompt_parts[1] and text_parts[1] and prompt.endswith(prompt_parts[2])):
            return None
        return prompt.removesuffix(prompt_parts[2]) + text_parts[2]

    def _append_base_stop(self, example: ChatExample) -> ChatExample:
        """An export runs with the base model's stop tokens. If the turn ends with another, the model learns both."""
        if example.text.endswith(tuple(self.tokenizer.convert_ids_to_tokens(self._base_stops))):
            return example
        text = example.text + self._base_stop
        *earlier, last = example.scored_ranges
        return ChatExample(text, [*earlier, (last[0], len(text))])

    def _detect_typed_roles(self) -> None:
        """Some templates read only a list of typed parts, for all roles or for some."""
        dialogue = [{"role": "system", "content": "."}, _QUESTION, _REPLY, _QUESTION]
        for role, messages, index in (
            ("user", dialogue[1:2], 0),
            ("assistant", dialogue[1:], 1),
            ("system", dialogue, 0),
        ):
            if not self._is_rendered(messages, None, index):
                self._typed_roles.add(role)
                if not self._is_rendered(messages, None, index):
                    self._typed_roles.remove(role)

    def _is_rendered(self, messages: Sequence[Message], tools: list[Tool] | None, index: int) -> bool:
        marked = [*messages[:index], messages[index] | {"content": _MARKER}, *messages[index + 1 :]]
        with suppress(ValueError):
            return _MARKER in self._render_text(marked, tools, add_generation_prompt=True)
        return False

    def _render_text(
        self, messages: list[Message], tools: list[Tool] | None, add_generation_prompt: bool = False
    ) -> str:
        messages = [
            x | {"content": [{"type": "text", "text": x["content"]}]} if x["role"] in self._typed_roles else x
            for x in messages
        ]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=cast(list, tools), tokenize=False, add_generation_prompt=add_generation_prompt
            )
            return cast(str, text)
        except (jinja2.TemplateError, TypeError, LookupError, RecursionError) as error:
            raise ValueError(f"has a conversation that this model's chat template rejects: {error}") from None


def _split_reasoning(message: Message) -> tuple[str, str]:
    """Return the message's reasoning and its remaining content."""
    if match := _THINK_BLOCK.fullmatch(message["content"]):
        return match[1].strip(), match[2]
    return next((str(message[key]).strip() for key in _REASONING_KEYS if message.get(key)), ""), message["content"]


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _count_common_characters(first: str, second: str) -> int:
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))
