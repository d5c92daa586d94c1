"""Encoder-decoders."""

from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig

from ..data.conversations import Message, Tool
from ..data.rows import Example, Row
from .base import shorten_text
from .generation import GenerationTask


class Seq2SeqTask(GenerationTask):
    peft_task_type = "SEQ_2_SEQ_LM"
    auto_class = AutoModelForSeq2SeqLM
    is_causal = False

    @classmethod
    def accepts_config(cls, config: PreTrainedConfig) -> bool:
        return config.is_encoder_decoder

    def encode_prompt(self, prompt: str | list[Message], tools: list[Tool] | None = None) -> list[int]:
        if tools:
            raise ValueError("has `tools`, which an encoder-decoder cannot use.")
        return self.tokenizer(_join_messages(prompt), verbose=False).input_ids

    def encode_rows(self, rows: list[Row]) -> list[list[Example] | None]:
        return [[self._encode_row(row)] for row in rows]

    def format_example(self, example: Example) -> str:
        prompt, completion = (shorten_text(self.tokenizer.decode(example[key])) for key in ("input_ids", "labels"))
        return f"{prompt} ⟦{completion}⟧"

    def _encode_row(self, row: Row) -> Example:
        if "text" in row.values:
            raise ValueError(f"{row.location} has only a text. An encoder-decoder needs a prompt and a completion.")
        if (messages := row.values.get("messages")) and messages[-1]["role"] != "assistant":
            raise ValueError(f"{row.location} does not end with an assistant's turn.")
        prompt = _join_messages(messages[:-1] if messages else row.values["prompt"])
        completion = messages[-1]["content"] if messages else row.values["completion"]
        if not completion or row.values.get("tools") or any("tool_calls" in turn for turn in messages or ()):
            raise ValueError(f"{row.location} has an empty completion or tools, which an encoder-decoder cannot learn.")
        tokens = self.tokenizer(prompt, text_target=completion, verbose=False)
        length = max(len(tokens["input_ids"]), len(tokens["labels"]))
        self.check_length(length, row.location)
        if length > self.max_length:
            tokens = self.tokenizer(prompt, text_target=completion, truncation=True, max_length=self.max_length)
        return {"input_ids": tokens["input_ids"], "labels": tokens["labels"], "length": length}


def _join_messages(prompt: str | list[Message]) -> str:
    """An encoder-decoder has no chat template."""
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
