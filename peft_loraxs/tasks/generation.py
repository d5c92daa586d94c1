"""What causal language models and encoder-decoders share: the loss on tokens, and `generate`."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from transformers import PreTrainedModel

from ..basis.arithmetic import get_working_dtype
from ..checkpoint.model_state import to_token_list
from ..data.conversations import Message, Tool
from ..data.rows import Example, Row, locate_errors
from .base import Metrics, PredictionOptions, Task
from .batching import Batch


class GenerationTask(Task[str]):
    purpose = "generation"
    columns = [{"messages"}, {"prompt", "completion"}, {"instruction", "completion"}, {"text"}]
    inputs_for = "generation"
    routes = ("/v1/completions", "/v1/chat/completions", "/v1/responses")
    option_names = ("score_everything",)
    min_step_count = 24  # a reply's format is not learned in fewer
    is_causal: ClassVar[bool]

    @classmethod
    def accepts_model(cls, root: PreTrainedModel) -> bool:
        return root.can_generate() and root.config.is_encoder_decoder != cls.is_causal

    @property
    def pass_cost(self) -> float:
        """Each new token would take one more pass for each part of a batch."""
        return math.inf

    @abstractmethod
    def encode_prompt(self, prompt: str | list[Message], tools: list[Tool] | None = None) -> list[int]: ...

    def get_stop_token_ids(self, is_chat: bool) -> list[int]:
        return to_token_list(self.root.generation_config.eos_token_id) or to_token_list(self.tokenizer.eos_token_id)

    def get_prompt(self, row: Row, chat: bool | None) -> str | list[Message]:
        """Return the row as plain text, or as a conversation that awaits the assistant."""
        if (messages := row.values.get("messages")) is not None:
            return messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages
        text = row.values["prompt" if "prompt" in row.values else "text"]
        is_chat = self.is_chat_adapter if chat is None else chat
        return [{"role": "user", "content": text}] if is_chat else text

    def encode_inputs(self, rows: Sequence[Row], options: PredictionOptions) -> list[Example]:
        if options.max_new_tokens < 1:
            raise ValueError(f"`max_new_tokens=` must be at least 1, not {options.max_new_tokens}.")
        token_budget = self.context_length - options.max_new_tokens if self.is_causal else self.context_length
        limit = min(token_budget, self.options.max_length or token_budget)
        examples = []
        for row in rows:
            prompt = self.get_prompt(row, options.chat)
            with locate_errors(row.location):
                token_ids = self.encode_prompt(prompt, row.values.get("tools"))
                if not 0 < len(token_ids) <= limit:
                    raise ValueError(
                        f"has {len(token_ids):,} tokens. "
                        f"With `max_new_tokens={options.max_new_tokens}`, it may have 1 to {limit:,}."
                    )
            examples.append({"input_ids": token_ids, "is_chat": not isinstance(prompt, str)})
        return examples

    def predict_batch(self, examples: list[Example], options: PredictionOptions) -> list[str]:
        stops = self.get_stop_token_ids(any(example["is_chat"] for example in examples))
        settings = {"do_sample": options.do_sample, "eos_token_id": stops, "pad_token_id": self.tokenizer.pad_token_id}
        if options.do_sample:
            settings |= {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
        batch = self.build_batch(examples, pad_left=self.is_causal)
        tokens = self.model.generate(
            **batch, **settings, **get_inference_arguments(self.root), max_new_tokens=options.max_new_tokens
        )
        prompt_length = batch["input_ids"].shape[1] if self.is_causal else 1
        completions = (
            list(takewhile(lambda token: token not in stops, ids)) for ids in tokens[:, prompt_length:].tolist()
        )
        return [str(self.tokenizer.decode(ids, skip_special_tokens=True)) for ids in completions]

    def format_prediction(self, prediction: str) -> dict[str, object]:
        return {"answer": prediction}

    def count_targets(self, batch: Batch) -> Tensor:
        return (get_targets(self.root, batch) != -100).sum(1)

    def compute_scored_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the logits (targets, vocabulary), row by row."""
        inputs = {key: value for key, value in batch.items() if key != "labels" or not self.is_causal}
        return model(**inputs, use_cache=False).logits[get_targets(self.root, batch) != -100]

    def compute_example_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        return compute_label_losses(model, self.root, batch, self.label_smoothing if model.training else 0.0)[0]

    def score_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return each example's summed loss and its number of targets."""
        with self.prepare_step(batch):
            return torch.stack([self.compute_example_losses(model, batch), self.count_targets(batch)], dim=1)

    def compute_metrics(self, scores: Tensor) -> Metrics:
        total, count = scores.double().sum(0).tolist()
        return {"loss": total / count}


def has_router_loss(root: PreTrainedModel) -> bool:
    """Return True if the model adds a term that balances its experts over the entire batch to its loss."""
    return bool(getattr(root.config.get_text_config(), "output_router_logits", False))


def get_inference_arguments(root: PreTrainedModel) -> dict[str, bool]:
    """With a cache, transformers fails to compute the router loss."""
    return {"output_router_logits": False} if has_router_loss(root) else {}


def get_targets(root: PreTrainedModel, batch: Batch) -> Tensor:
    """Return the class that the logits predict at each position, or -100. A causal model predicts the next token."""
    is_causal = root.can_generate() and not root.config.is_encoder_decoder
    return pad(batch["labels"][:, 1:], (0, 1), value=-100) if is_causal else batch["labels"]


def compute_label_losses(
    model: nn.Module, root: PreTrainedModel, batch: Batch, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return each example's summed cross-entropy, and the logits, for any model with integer labels."""
    adds_router_loss = has_router_loss(root) and model.training and not label_smoothing  # as in Trainer
    needs_labels = adds_router_loss or (root.can_generate() and root.config.is_encoder_decoder)
    inputs = {key: value for key, value in batch.items() if key != "labels" or needs_labels}
    output = model(**inputs, **{"use_cache": False} if root.can_generate() else {})
    targets = get_targets(root, batch)
    logits = output.logits[targets != -100]
    losses = compute_cross_entropies(logits, targets, label_smoothing)
    if adds_router_loss:
        losses = losses + (output.loss - losses.mean())
    return sum_by_example(losses, targets), output.logits


def compute_cross_entropies(scored_logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
    logits = scored_logits.to(get_working_dtype(scored_logits.dtype))
    return cross_entropy(logits, targets[targets != -100], reduction="none", label_smoothing=label_smoothing)


def sum_by_example(losses: Tensor, targets: Tensor) -> Tensor:
    """`losses` has one value for each of `targets` that is not -100."""
    return losses.new_zeros(targets.shape).masked_scatter(targets != -100, losses).view(len(targets), -1).sum(1)
