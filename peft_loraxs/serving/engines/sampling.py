"""Chooses the next token of every sequence in a batch, on the model's device and without sorting the vocabulary."""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import islice

import llguidance
import torch
from torch import Tensor

from . import GrammarError, SequenceRequest, Token

_MIN_TEMPERATURE = 1e-5
_MIN_LOGPROB = -9999.0


class SamplerState:
    """One sequence's tokens so far, its random generator, and its place in a grammar."""

    def __init__(self, request: SequenceRequest, matcher: llguidance.LLMatcher | None = None) -> None:
        self.request = request
        self.settings = request.sampling
        self.matcher = matcher
        self.generator = random.Random(request.sampling.seed)
        self.tokens = list[int]()

    @property
    def is_finished(self) -> bool:
        return len(self.tokens) >= self.request.max_tokens or any(
            x in self.request.stop_token_ids for x in self.tokens[-1:]
        )

    def get_logit_changes(self) -> dict[int, float]:
        settings = self.settings
        changes = dict(settings.logit_bias)
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in Counter(self.tokens).items():
                changes[token] = changes.get(token, 0) - settings.presence_penalty - settings.frequency_penalty * count
        return changes

    def accept_token(self, token: int) -> None:
        self.tokens.append(token)
        if self.matcher is not None and not self.matcher.consume_token(token):
            raise GrammarError


def adjust_logits(logits: Tensor, states: Sequence[SamplerState]) -> None:
    """Apply each row's penalties, bias and grammar. Each of those takes one copy to the device for all rows."""
    if seen := [
        (row, token, state.settings.repetition_penalty)
        for row, state in enumerate(states)
        if state.settings.repetition_penalty != 1
        for token in {*state.request.prompt, *state.tokens}
    ]:
        index, penalties = _upload_entries(seen, logits)
        values = logits[index]
        logits[index] = torch.where(values > 0, values / penalties, values * penalties)
    if changes := [(row, *item) for row, state in enumerate(states) for item in state.get_logit_changes().items()]:
        index, values = _upload_entries(changes, logits)
        logits[index] += values
    if masks := {
        row: x.matcher.compute_logit_bias()[: logits.shape[1]] for row, x in enumerate(states) if x.matcher is not None
    }:
        is_allowed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8).view(len(masks), -1) > 0
        logits[list(masks)] = logits[list(masks)].masked_fill_(~is_allowed.to(logits.device), -torch.inf)


def _upload_entries(entries: Sequence[tuple[int, int, float]], logits: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """Each entry has a row, a token and a value. Return their index into `logits`, and the values."""
    rows, tokens, values = zip(*entries, strict=True)
    return torch.tensor([rows, tokens], device=logits.device).unbind(), logits.new_tensor(values)


def sample_tokens(logits: Tensor, states: Sequence[SamplerState]) -> list[Token | None]:
    """Return each row's token, or None if its logits are not finite. `logits` may be overwritten."""
    logits = logits.float()
    is_finite = logits.amax(1).isfinite().tolist()
    scored = [row for row, state in enumerate(states) if state.request.top_logprobs is not None and is_finite[row]]
    raw_logits = logits[scored]
    adjust_logits(logits, states)
    sampled = [
        row for row, state in enumerate(states) if state.settings.temperature >= _MIN_TEMPERATURE and is_finite[row]
    ]
    token_ids = [0] * len(states) if len(sampled) == len(states) else logits.argmax(1).tolist()
    if sampled:
        rows = logits if len(sampled) == len(states) else logits[sampled]
        for row, token in zip(sampled, _draw_tokens(rows, [states[row] for row in sampled]), strict=True):
            token_ids[row] = token
    tokens: list[Token | None] = [Token(token) if is_finite[row] else None for row, token in enumerate(token_ids)]
    if scored:
        counts = [states[row].request.top_logprobs or 0 for row in scored]
        results = score_tokens(raw_logits, [token_ids[row] for row in scored], max(counts))
        for row, count, result in zip(scored, counts, results, strict=True):
            tokens[row] = result._replace(top_logprobs=dict(islice((result.top_logprobs or {}).items(), count)))
    return tokens


def score_tokens(logits: Tensor, token_ids: list[int], top_count: int) -> list[Token]:
    logprobs = logits.float().log_softmax(1).clamp_min(_MIN_LOGPROB)
    selected = logprobs[range(len(token_ids)), token_ids].tolist()
    values, indices = (part.tolist() for part in logprobs.topk(min(top_count, logprobs.shape[1])))
    return list(
        map(Token, token_ids, selected, (dict(zip(*pair, strict=True)) for pair in zip(indices, values, strict=True)))
    )


def _draw_tokens(logits: Tensor, states: Sequence[SamplerState]) -> list[int]:
    """Rejection sampling gives `top_p`: a token is drawn again, among the more probable ones, if those exceed it."""

    def build_column(values: list[float]) -> Tensor:
        return logits.new_tensor(values)[:, None]

    settings = [state.settings for state in states]
    probabilities = logits.div_(build_column([x.temperature for x in settings])).softmax(1)
    if any(x.top_k or x.min_p for x in settings):
        counts = [min(x.top_k, logits.shape[1]) for x in settings]
        largest = probabilities.topk(max(1, *counts)).values
        kth = largest[range(len(counts)), [max(0, count - 1) for count in counts]][:, None] * build_column(
            [count > 0 for count in counts]
        )
        probabilities *= probabilities >= kth.maximum(largest[:, :1] * build_column([x.min_p for x in settings]))
    tokens = [0] * len(states)
    pending = list(range(len(states)))
    limits = None
    while pending:
        cumulative = probabilities.cumsum(1)
        totals = cumulative[:, -1:]
        limits = totals * build_column([x.top_p for x in settings]) if limits is None else limits
        # Strictly between 0 and the total, so that a token with no probability is never drawn.
        fractions = build_column([max(1e-7, states[row].generator.random()) for row in pending])
        drawn = torch.searchsorted(cumulative, fractions * totals).clamp_max(logits.shape[1] - 1)
        for row, token in zip(pending, drawn[:, 0].tolist(), strict=True):
            tokens[row] = token
        if all(x.top_p >= 1 for x in settings):
            break
        probabilities *= probabilities > probabilities.gather(1, drawn)
        rejected = (probabilities.sum(1, keepdim=True) > limits)[:, 0].nonzero()[:, 0]
        probabilities = probabilities[rejected]
        limits = limits[rejected]
        pending = [pending[i] for i in rejected.tolist()]
    return tokens
