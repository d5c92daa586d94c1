"""Causal language models."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import groupby

import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..checkpoint.model_state import apply_settings, to_token_list
from ..compat.patches import supports_attention_layout, use_attention_layout
from ..compat.torch_internals import get_plain_linear_parameters
from ..config import LoraXSConfig
from ..data.chat import ChatFormat
from ..data.columns import FEEDBACK_COLUMNS
from ..data.conversations import Message, Tool
from ..data.rows import Example, Row, locate_errors
from ..layers.route import current, set_call_state
from ..mixed_batch.architectures import ONE_PASS_MODEL_TYPES
from .base import shorten_text
from .batching import Batch
from .generation import GenerationTask, compute_cross_entropies, get_targets, has_router_loss, sum_by_example
from .packed_rows import PackedBatch, compute_token_losses

_TEXT_WINDOW = 1024
# These architectures transform their logits after the output layer.
_MIN_BLOCK_SIZE = 8
_LOGIT_SETTINGS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


class CausalTask(GenerationTask):
    peft_task_type = "CAUSAL_LM"
    auto_class = transformers.AutoModelForCausalLM
    columns = GenerationTask.columns + FEEDBACK_COLUMNS
    is_causal = True

    @classmethod
    def accepts_config(cls, config: PreTrainedConfig) -> bool:
        """A masked language model would see the next token."""
        return not config.is_encoder_decoder and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING

    @classmethod
    def get_model_class(cls, config: PreTrainedConfig) -> type:
        is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if is_multimodal and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForImageTextToText
        return cls.auto_class

    @classmethod
    def configure_adapter(cls, base: PreTrainedModel, config: LoraXSConfig, pooling: str) -> None:
        """Exclude the modules beside a multimodal model's language model, which text never reaches."""
        if base.config.get_text_config() is base.config:
            return
        text_modules = (base.get_decoder(), base.get_output_embeddings())
        parent = next(name for name, module in base.named_modules() if module is text_modules[0]).rpartition(".")[0]
        siblings = base.get_submodule(parent).named_children()
        others = [f"{parent}.{name}".lstrip(".") for name, module in siblings if module not in text_modules]
        config.exclude_modules = "|".join(rf"{re.escape(name)}\b.*" for name in others) or None

    def record_stop_tokens(self) -> None:
        self.model.active_peft_config.stop_token_ids = self.chat.stop_token_ids
        apply_settings(self.root, self.model.active_peft_config)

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
        encoders = {
            "response": self._encode_responses,
            "messages": self._encode_chats,
            "text": self._encode_texts,
            "completion": self._encode_completions,
        }
        encode = next(encoder for role, encoder in encoders.items() if role in rows[0].values)
        return [
            [self._truncate_example(x, row) for x in examples] for row, examples in zip(rows, encode(rows), strict=True)
        ]

    def format_example(self, example: Example) -> str:
        runs = groupby(zip(example["input_ids"], example["labels"], strict=True), lambda pair: pair[1] != -100)
        parts = ((is_scored, shorten_text(self.tokenizer.decode([x for x, _ in run]))) for is_scored, run in runs)
        return "".join(f"⟦{text}⟧" if is_scored else text for is_scored, text in parts)

    def _truncate_example(self, example: Example, row: Row) -> Example:
        token_ids = example["input_ids"]
        limit = self.max_length
        ranges = [(0, len(token_ids))] if self.options.score_everything else example["scored"]
        scored = [(start, min(end, limit)) for start, end in ranges if max(start, 1) < min(end, limit)]
        if scored:
            self.check_length(len(token_ids), row.location)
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
        rendered = []
        for row in rows:
            with locate_errors(row.location):
                rendered.append(self.chat.build_examples(row.values["messages"], row.values["tools"]))
        texts = [example.text for examples in rendered for example in examples]
        tokens = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        encoded = zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
        for examples in rendered:
            yield [_map_ranges_to_tokens(example.scored_ranges, *next(encoded)) for example in examples]

    def _encode_responses(self, rows: list[Row]) -> Iterator[list[Example]]:
        """One response to a conversation, after exactly the tokens with which the server would prompt for it."""
        for row in rows:
            messages = row.values["messages"]
            tools = row.values["tools"]
            with locate_errors(row.location):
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
        bos = self.tokenizer.bos_token_id
        sequences = self.tokenizer(texts, return_attention_mask=False, verbose=False).input_ids
        return [token_ids[1:] if token_ids[:2] == [bos, bos] else token_ids for token_ids in sequences]

    def _append_stop(self, token_ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        stops = self._base_stops
        stop = stops[0] if stops and eos not in stops else eos
        return token_ids if stop is None or token_ids[-1:] == [stop] else [*token_ids, stop]

    # Loss

    def prepare_step(self, batch: Batch) -> AbstractContextManager[None]:
        return use_attention_layout(self.root) if self._can_pack(batch) else nullcontext()

    def compute_scored_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self._can_pack(batch):
            return super().compute_scored_logits(model, batch)
        return self._run_packed(model, batch, skips_head=False)

    def compute_example_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self._can_pack(batch):
            return super().compute_example_losses(model, batch)
        targets = get_targets(self.root, batch)
        smoothing = self.label_smoothing if model.training else 0.0
        has_plain_logits = not any(getattr(self.root.config, name, None) for name in _LOGIT_SETTINGS)
        head = get_plain_linear_parameters(self.root.get_output_embeddings())
        if head is None or smoothing or not has_plain_logits:
            losses = compute_cross_entropies(self.compute_scored_logits(model, batch), targets, smoothing)
        else:
            losses = compute_token_losses(
                self._run_packed(model, batch, skips_head=True), *head, targets[targets != -100]
            )
        return sum_by_example(losses, targets)

    def _can_pack(self, batch: Batch) -> bool:
        config = self.root.config
        is_within_window = batch["input_ids"].shape[1] <= (
            getattr(config, "sliding_window", None) or self.context_length
        )
        is_tested = config.model_type in ONE_PASS_MODEL_TYPES and type(self.root).__module__.startswith("transformers.")
        is_plain = is_tested and supports_attention_layout(self.root) and not has_router_loss(self.root)
        return self.allows_packing and is_within_window and is_plain

    def _run_packed(self, model: nn.Module, batch: Batch, skips_head: bool) -> Tensor:
        """Return the logits at each position that has a target or, with `skips_head`, the output layer's input."""
        block_size = max(_MIN_BLOCK_SIZE, getattr(self.model.active_peft_config, "r", 0))  # each block has a copy of R
        rows = PackedBatch(batch["input_ids"], batch["attention_mask"], self.user_count, block_size)
        route = current.route
        if route is not None and self.user_count > 1:
            route = route.select_samples(rows.block_users)
        indices = rows.token_indices[get_targets(self.root, batch) != -100]
        states = []

        def select_states(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            states.append(arguments[0].flatten(0, 1)[indices])
            return states[0][None, :1] if skips_head else states[0][None]

        with self.root.get_output_embeddings().register_forward_pre_hook(select_states), set_call_state(route=route):
            output = model(
                input_ids=rows.input_ids, position_ids=rows.position_ids, attention_layout=rows, use_cache=False
            )
        return states[0] if skips_head else output.logits[0]


def _map_ranges_to_tokens(
    ranges: list[tuple[int, int]], token_ids: list[int], offsets: list[tuple[int, int]]
) -> Example:
    starts, ends = zip(*offsets, strict=True)
    return {"input_ids": token_ids, "scored": [(bisect_right(ends, a), bisect_left(starts, b)) for a, b in ranges]}
