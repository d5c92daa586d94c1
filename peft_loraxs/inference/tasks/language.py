"""Tasks that generate text: causal language models and encoder-decoders."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from transformers import PreTrainedModel

from ...basis import get_working_dtype
from ...checkpoint.task_settings import to_token_list
from ...compat.attention import supports_attention_layout, use_attention_layout
from ...compat.torch_internals import get_plain_linear_parameters
from ...data.chat import ChatFormat
from ...data.conversations import Message, Tool
from ...data.rows import Row
from ...data.store import Example
from ...mixed_batch.architectures import ONE_PASS_MODEL_TYPES
from ..chunked_loss import compute_token_losses
from ..packed_rows import PackedRows
from ..padding import Batch
from .base import Metrics, Task, shorten_text

_TEXT_WINDOW = 1024
# These architectures transform their logits after the output layer.
_LOGIT_SETTINGS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


class GenerationTask(Task):
    table_kind = "generation"
    is_causal: bool

    @property
    def is_chat_adapter(self) -> bool:
        return bool(getattr(self.model.active_peft_config, "stop_token_ids", None))

    def encode_prompt(self, prompt: str | list[Message], tools: list[Tool] | None = None) -> list[int]:
        raise NotImplementedError

    def get_stop_token_ids(self, is_chat: bool) -> list[int]:
        return to_token_list(self.root.generation_config.eos_token_id) or to_token_list(self.tokenizer.eos_token_id)

    def get_targets(self, batch: Batch) -> Tensor:
        """Return the token that each position's logits predict, or -100."""
        return batch["labels"]

    def compute_scored_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the logits (targets, vocabulary), row by row."""
        inputs = {key: value for key, value in batch.items() if key != "labels" or not self.is_causal}
        logits = model(**inputs, use_cache=False).logits[self.get_targets(batch) != -100]
        return logits.to(get_working_dtype(logits.dtype))

    def compute_token_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        targets, smoothing = self.get_targets(batch), self.label_smoothing if model.training else 0.0
        logits = self.compute_scored_logits(model, batch)
        return cross_entropy(logits, targets[targets != -100], reduction="none", label_smoothing=smoothing)

    def count_targets(self, batch: Batch) -> Tensor:
        return (self.get_targets(batch) != -100).sum()

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if has_router_loss(self.root) and not self.label_smoothing:  # with smoothing, Trainer omits it too
            return model(**batch, use_cache=False).loss * self.count_targets(batch)
        return self.compute_token_losses(model, batch).sum()

    def score_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return each example's summed loss and its number of targets."""
        is_scored = self.get_targets(batch) != -100
        with self.prepare_step(batch):
            losses = self.compute_token_losses(model, batch)
        sums = losses.new_zeros(is_scored.shape).masked_scatter(is_scored, losses).sum(1)
        return torch.stack([sums, is_scored.sum(1)], dim=1)

    def compute_metrics(self, scores: Tensor) -> Metrics:
        total, count = scores.double().sum(0).tolist()
        return {"loss": total / count}


class Seq2SeqTask(GenerationTask):
    peft_task_type = "SEQ_2_SEQ_LM"
    is_causal = False

    def encode_prompt(self, prompt: str | list[Message], tools: list[Tool] | None = None) -> list[int]:
        if tools:
            raise ValueError("has `tools`, which an encoder-decoder cannot use.")
        return self.tokenizer(_join_messages(prompt), verbose=False).input_ids

    def encode_rows(self, rows: list[Row]) -> list[list[Example] | None]:
        return [[self._encode_row(row)] for row in rows]

    def format_example(self, example: Example) -> str:
        prompt, completion = (shorten_text(str(self.tokenizer.decode(example[key]))) for key in ("input_ids", "labels"))
        return f"{prompt} ⟦{completion}⟧"

    def _encode_row(self, row: Row) -> Example:
        if "text" in row.values:
            raise ValueError(f"{row.where} has only a text. An encoder-decoder needs a prompt and a completion.")
        if (messages := row.values.get("messages")) and messages[-1]["role"] != "assistant":
            raise ValueError(f"{row.where} does not end with an assistant's turn.")
        prompt = _join_messages(messages[:-1] if messages else row.values["prompt"])
        completion = messages[-1]["content"] if messages else row.values["completion"]
        if not completion or row.values.get("tools") or any("tool_calls" in turn for turn in messages or ()):
            raise ValueError(f"{row.where} has an empty completion or tools, which an encoder-decoder cannot learn.")
        tokens = self.tokenizer(prompt, text_target=completion, verbose=False)
        self.check_length(length := max(len(tokens["input_ids"]), len(tokens["labels"])), row.where)
        if length > self.max_length:
            tokens = self.tokenizer(prompt, text_target=completion, truncation=True, max_length=self.max_length)
        return {"input_ids": tokens["input_ids"], "labels": tokens["labels"], "length": length}


class CausalTask(GenerationTask):
    peft_task_type = "CAUSAL_LM"
    is_causal = True
    has_encoded_chat = False

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self._base_stops, self.options.drop_reasoning)

    @cached_property
    def _base_stops(self) -> list[int]:
        added = getattr(self.model.active_peft_config, "stop_token_ids", None) or []
        stops = to_token_list(self.root.generation_config.eos_token_id)
        return [token for token in stops if token not in added] or stops

    def get_stop_token_ids(self, is_chat: bool) -> list[int]:
        return super().get_stop_token_ids(is_chat) + (self.chat.stop_token_ids if is_chat else [])

    # Encoding

    def encode_prompt(self, prompt: str | list[Message], tools: list[Tool] | None = None) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenize_texts([prompt])[0]
        return self.tokenizer(self.chat.render_prompt(prompt, tools), add_special_tokens=False, verbose=False).input_ids

    def encode_rows(self, rows: list[Row]) -> list[list[Example] | None]:
        roles = rows[0].values.keys()
        encode = (
            self._encode_responses
            if "response" in roles
            else self._encode_chats
            if "messages" in roles
            else self._encode_texts
            if "text" in roles
            else self._encode_completions
        )
        return [
            [self._truncate_example(x, row) for x in examples] for row, examples in zip(rows, encode(rows), strict=True)
        ]

    def format_example(self, example: Example) -> str:
        runs = groupby(zip(example["input_ids"], example["labels"], strict=True), lambda pair: pair[1] != -100)
        parts = ((is_scored, shorten_text(str(self.tokenizer.decode([x for x, _ in run])))) for is_scored, run in runs)
        return "".join(f"⟦{text}⟧" if is_scored else text for is_scored, text in parts)

    def _truncate_example(self, example: Example, row: Row) -> Example:
        token_ids, limit = example["input_ids"], self.max_length
        ranges = [(0, len(token_ids))] if self.options.score_everything else example["scored"]
        scored = [(start, min(end, limit)) for start, end in ranges if max(start, 1) < min(end, limit)]
        if scored:
            self.check_length(len(token_ids), row.where)
        return {"input_ids": token_ids[: scored[-1][1] if scored else 0], "scored": scored, "length": len(token_ids)}

    def _encode_texts(self, rows: list[Row]) -> Iterator[list[Example]]:
        """A long text is split into windows that overlap by one token, so that every token is predicted."""
        size = self.max_length if self.options.max_length else min(self.max_length, _TEXT_WINDOW)
        for token_ids in map(self._append_stop, self._tokenize_texts([row.values["text"] for row in rows])):
            windows = (
                token_ids[start : start + size] for start in range(0, max(1, len(token_ids) - 1), max(1, size - 1))
            )
            yield [{"input_ids": window, "scored": [(0, len(window))]} for window in windows]

    def _encode_completions(self, rows: list[Row]) -> Iterator[list[Example]]:
        prompts = self._tokenize_texts([row.values["prompt"] for row in rows])
        joined = self._tokenize_texts([row.values["prompt"] + row.values["completion"] for row in rows])
        for row, prompt, token_ids in zip(rows, prompts, joined, strict=True):
            prompt = prompt[:-1] if prompt[-1:] == [self.tokenizer.eos_token_id] else prompt
            if token_ids[: len(prompt)] != prompt:  # a token spans the boundary, which it cannot at inference
                token_ids = prompt + self.tokenizer(row.values["completion"], add_special_tokens=False).input_ids
            token_ids = self._append_stop(token_ids)
            yield [{"input_ids": token_ids, "scored": [(len(prompt), len(token_ids))]}]

    def _encode_chats(self, rows: list[Row]) -> Iterator[list[Example]]:
        self.has_encoded_chat, rendered = True, []
        for row in rows:
            with locate_errors(row.where):
                rendered.append(self.chat.build_examples(row.values["messages"], row.values["tools"]))
        texts = [example.text for examples in rendered for example in examples]
        tokens = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        encoded = zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
        for examples in rendered:
            yield [_map_ranges_to_tokens(example.scored_ranges, *next(encoded)) for example in examples]

    def _encode_responses(self, rows: list[Row]) -> Iterator[list[Example]]:
        """One response to a conversation, after exactly the tokens with which the server would prompt for it."""
        for row in rows:
            messages, tools = row.values["messages"], row.values["tools"]
            with locate_errors(row.where):
                prompt = self.encode_prompt(messages, tools)
                text, start = self.chat.render_turn([*messages, row.values["response"]], tools)
            token_ids, response = self.tokenizer(
                [text, text[start:]], add_special_tokens=False, verbose=False
            ).input_ids
            if token_ids[: len(prompt)] != prompt:
                token_ids = prompt + response
            yield [{"input_ids": token_ids, "scored": [(len(prompt), len(token_ids))]}]

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        """A text that starts with BOS gets no second one."""
        bos, sequences = (
            self.tokenizer.bos_token_id,
            self.tokenizer(texts, return_attention_mask=False, verbose=False).input_ids,
        )
        return [token_ids[1:] if token_ids[:2] == [bos, bos] else token_ids for token_ids in sequences]

    def _append_stop(self, token_ids: list[int]) -> list[int]:
        eos, stops = self.tokenizer.eos_token_id, self._base_stops
        stop = stops[0] if stops and eos not in stops else eos
        return token_ids if stop is None or token_ids[-1:] == [stop] else [*token_ids, stop]

    # Loss

    def get_targets(self, batch: Batch) -> Tensor:
        return shift_labels(batch["labels"])

    def prepare_step(self, batch: Batch) -> AbstractContextManager[None]:
        return use_attention_layout(self.root) if self._can_pack(batch) else nullcontext()

    def compute_scored_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self._can_pack(batch):
            return super().compute_scored_logits(model, batch)
        inputs, indices = self._pack_batch(batch)
        logits = model(**inputs, logits_to_keep=indices).logits[0]
        return logits.to(get_working_dtype(logits.dtype))

    def compute_token_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        config, head = self.root.config, self.root.get_output_embeddings()
        is_plain = not self.label_smoothing and all(
            getattr(config, name, None) in (None, False) for name in _LOGIT_SETTINGS
        )
        if not (is_plain and self._can_pack(batch) and (parameters := get_plain_linear_parameters(head))):
            return super().compute_token_losses(model, batch)
        (inputs, indices), targets, states = self._pack_batch(batch), self.get_targets(batch), list[Tensor]()

        def intercept_states(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            states.append(arguments[0][0])
            return arguments[0][:, :1]

        with head.register_forward_pre_hook(intercept_states):
            model(**inputs, logits_to_keep=indices)
        return compute_token_losses(states[0], *parameters, targets[targets != -100])

    def _can_pack(self, batch: Batch) -> bool:
        config = self.root.config
        is_within_window = batch["input_ids"].shape[1] <= (
            getattr(config, "sliding_window", None) or self.context_length
        )
        is_tested = config.model_type in ONE_PASS_MODEL_TYPES and type(self.root).__module__.startswith("transformers.")
        is_plain = is_tested and supports_attention_layout(self.root) and not has_router_loss(self.root)
        return self.allows_packing and is_within_window and is_plain

    def _pack_batch(self, batch: Batch) -> tuple[dict[str, object], Tensor]:
        """Return the model's inputs, and the index in the packed sequence of each position that has a target."""
        rows = PackedRows(batch["input_ids"], batch["attention_mask"])
        inputs = {"input_ids": rows.input_ids, "position_ids": rows.position_ids, "attention_layout": rows}
        return inputs | {"use_cache": False}, rows.token_indices[self.get_targets(batch) != -100]


def has_router_loss(root: PreTrainedModel) -> bool:
    """Return True if the model adds a term that balances its experts over the entire batch to its loss."""
    return bool(getattr(root.config.get_text_config(), "output_router_logits", False))


def shift_labels(labels: Tensor) -> Tensor:
    """Return the token that a causal model's logits predict at each position."""
    return pad(labels[:, 1:], (0, 1), value=-100)


@contextmanager
def locate_errors(where: str) -> Iterator[None]:
    """Start the message of a `ValueError` with the location of its row."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where} {error}") from None


def _map_ranges_to_tokens(
    ranges: list[tuple[int, int]], token_ids: list[int], offsets: list[tuple[int, int]]
) -> Example:
    starts, ends = zip(*offsets, strict=True)
    return {"input_ids": token_ids, "scored": [(bisect_right(ends, a), bisect_left(starts, b)) for a, b in ranges]}


def _join_messages(prompt: str | list[Message]) -> str:
    """An encoder-decoder has no chat template."""
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
