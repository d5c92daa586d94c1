"""What the HTTP layer asks of an engine."""

from collections.abc import AsyncGenerator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from transformers import GenerationConfig

from ...checkpoint.vectors import AdapterVector
from ...mixed_batch.planning import BASE

_GENERATE_ONLY_SETTINGS = {  # with the value that has no effect
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": None,
    "watermarking_config": None,
}


class ServedAdapter(NamedTuple):
    """What a request's `model` meant when it arrived."""

    name: str
    vector: AdapterVector | None  # None for the base model
    revision: int | None  # None outside a bank

    def get_name_or_vector(self) -> str | AdapterVector:
        """Return it as a mixed batch takes it."""
        return BASE if self.vector is None else self.vector


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class SequenceRequest:
    adapter: ServedAdapter
    prompt: list[int]
    sampling: Sampling
    max_tokens: int  # at least 1
    stop_token_ids: list[int]
    top_logprobs: int | None = None  # None for no log-probabilities
    scores_prompt: bool = False
    grammar: str | None = None  # in llguidance's Lark syntax
    user: Hashable = None  # users take turns


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


class EngineOutput(NamedTuple):
    tokens: Sequence[Token]
    prompt_tokens: Sequence[Token] = ()  # in the first output, if the request scores its prompt


class Engine(Protocol):
    can_score_prompt: bool
    context_length: int

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    def is_healthy(self) -> bool: ...

    def generate_tokens(self, request: SequenceRequest) -> AsyncGenerator[EngineOutput]:
        """Yield up to and including a stop token, or `max_tokens`. Closing the generator cancels the request."""


class GrammarError(ValueError):
    def __init__(self) -> None:
        super().__init__("The JSON schema cannot be enforced: this model's tokens cannot complete a value of it.")


class NonFiniteOutputError(ArithmeticError):
    def __init__(self) -> None:
        super().__init__("The model's output is NaN or infinite with this adapter.")


def find_unsupported_settings(config: GenerationConfig) -> list[str]:
    """Return the settings that change the logits in `generate`, and that `Sampling` cannot express."""
    return [name for name, neutral in _GENERATE_ONLY_SETTINGS.items() if (getattr(config, name) or neutral) != neutral]
