"""From a validated request to the progress of its choices, on any engine."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from ..data.conversations import parse_messages, parse_tools
from ..tasks.generation import GenerationTask
from .admission import RequestContext
from .catalog import ServerMetrics
from .detokenizer import Detokenizer, Vocabulary
from .engines import Engine, Sampling, SequenceRequest, Token
from .fairness import FairExecutor, FairSlots
from .schemas import MAX_RESULTS, ChatRequest, CompletionRequest, GenerationRequest, RequestError, to_list
from .structured_output import (
    REASONING_START,
    JsonCallParser,
    MessageDelta,
    OutputParser,
    PlainParser,
    ReasoningParser,
    TemplateParser,
    build_grammar,
    build_reasoning_prefix,
    check_json_completion,
    find_response_template,
    select_tools,
)

_DEFAULT_MAX_TOKENS = 2048
_MAX_LOGPROBS = 1_000_000
_PREPARING_THREADS = 4
_INLINE_CHARACTERS = 10_000  # a larger request is prepared on a thread, so that it delays no other


@dataclass
class Progress(MessageDelta):
    """What one choice has gained since its last progress."""

    index: int = 0
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Choice:
    request: SequenceRequest
    parser: OutputParser
    stops: Sequence[str]
    echo: str = ""
    is_empty: bool = False  # `max_tokens` is 0
    max_tool_calls: int | None = None
    has_reasoning: bool = False  # the prompt ends within a reasoning block
    token_count: int = 0

    def count_logprobs(self) -> int:
        request = self.request
        token_count = request.max_tokens + len(request.prompt) * request.scores_prompt
        return 0 if request.top_logprobs is None else token_count * (1 + request.top_logprobs)


@dataclass
class Generation:
    choices: list[Choice]
    prompt_token_count: int

    @property
    def completion_token_count(self) -> int:
        return sum(choice.token_count for choice in self.choices)


class GenerationService:
    def __init__(self, task: GenerationTask, engine: Engine, batch_size: int, metrics: ServerMetrics) -> None:
        self.task = task
        self.engine = engine
        self.metrics = metrics
        self.slots = FairSlots(batch_size)
        self.executor = FairExecutor(_PREPARING_THREADS)
        self.vocabulary = Vocabulary(task.tokenizer)
        self.defaults = task.root.generation_config
        self.vocabulary_size = task.root.get_input_embeddings().weight.shape[0]
        self.stop_token_ids = {is_chat: task.get_stop_token_ids(is_chat) for is_chat in (False, True)}
        self.response_template = find_response_template(task.tokenizer)
        self.json_prefix = "" if task.is_causal else '" "?'  # SentencePiece starts a text with a space
        self.suppressed_tokens = dict.fromkeys(self.defaults.suppress_tokens or (), -math.inf)
        metrics.queued.set_function(self.slots.count_waiters)

    async def prepare_generation(self, request: CompletionRequest | ChatRequest, context: RequestContext) -> Generation:
        def prepare_request() -> Generation:
            if isinstance(request, ChatRequest):
                generation = self._prepare_chat(request, context)
            else:
                generation = self._prepare_completion(request, context)
            if (count := sum(choice.count_logprobs() for choice in generation.choices)) > _MAX_LOGPROBS:
                raise RequestError(
                    400, f"A response may have {_MAX_LOGPROBS:,} log-probabilities, and this could have {count:,}."
                )
            return generation

        is_slow = len(str(context.body)) > _INLINE_CHARACTERS or request.response_format or context.body.get("tools")
        return await self.executor.run_function(context.user, prepare_request) if is_slow else prepare_request()

    async def stream_progress(self, generation: Generation, context: RequestContext) -> AsyncGenerator[Progress]:
        """Yield the progress of all choices as it happens. Closing the generator cancels them."""
        updates = asyncio.Queue[Progress | Exception]()

        async def run_choice(index: int, choice: Choice) -> None:
            try:
                async with self.slots.hold_slot(context.user):
                    await self._run_choice(choice, context, lambda x: updates.put_nowait(replace(x, index=index)))
            except Exception as error:
                updates.put_nowait(error)

        tasks = [asyncio.create_task(run_choice(*pair)) for pair in enumerate(generation.choices)]
        remaining = len(tasks)
        self.metrics.tokens.labels("prompt").inc(generation.prompt_token_count)
        try:
            while remaining:
                if isinstance(progress := await updates.get(), Exception):
                    raise RequestError.from_exception(progress)
                remaining -= progress.finish_reason is not None
                yield progress
        finally:
            for task in tasks:
                task.cancel()
            self.metrics.tokens.labels("completion").inc(generation.completion_token_count)

    async def _run_choice(self, choice: Choice, context: RequestContext, report: Callable[[Progress], None]) -> None:
        request = choice.request
        call_count = 0
        texts = []
        detokenizer = Detokenizer(self.vocabulary, choice.stops, self.task.is_causal)
        async with aclosing(self.engine.generate_tokens(request)) as outputs:
            async for output in outputs:
                if not choice.token_count:
                    self.metrics.first_token.observe(time.perf_counter() - context.arrival_time)
                    if choice.echo or choice.is_empty or output.prompt_tokens:
                        reason = "length" if choice.is_empty else None
                        report(Progress(choice.echo, tokens=list(output.prompt_tokens), finish_reason=reason))
                    if choice.is_empty:
                        return
                for token in output.tokens:
                    choice.token_count += 1
                    is_stop = token.id in request.stop_token_ids
                    text = "" if is_stop else detokenizer.decode_token(token.id)
                    if is_final := is_stop or detokenizer.has_stopped or choice.token_count >= request.max_tokens:
                        text += detokenizer.flush_text()
                    texts.append(text)
                    if is_stop and request.grammar:
                        check_json_completion("".join(texts), choice.has_reasoning)
                    delta = choice.parser.parse_text(text, is_final)
                    calls = delta.tool_calls[: choice.max_tool_calls]
                    call_count += len(calls)
                    is_complete = is_stop or detokenizer.has_stopped or call_count == choice.max_tool_calls
                    reason = ("tool_calls" if call_count else "stop") if is_complete else "length" if is_final else None
                    report(Progress(delta.content, delta.reasoning, calls, tokens=[token], finish_reason=reason))
                    if reason:
                        return
        raise RuntimeError("The engine ended a sequence early.")

    def _prepare_completion(self, request: CompletionRequest, context: RequestContext) -> Generation:
        is_single = isinstance(request.prompt, str) or not request.prompt or isinstance(request.prompt[0], int)
        given: list = [request.prompt] if is_single else request.prompt  # type: ignore[assignment]
        if len(given) * request.n > MAX_RESULTS:
            raise RequestError(400, f"A request may ask for {MAX_RESULTS} results, counting each prompt `n` times.")
        if (scores_prompt := request.echo and request.logprobs is not None) and not self.engine.can_score_prompt:
            raise RequestError(400, "This model's architecture cannot give a prompt's log-probabilities here.")
        prompts = [self.task.encode_prompt(prompt) if isinstance(prompt, str) else prompt for prompt in given]
        choices = []
        grammar = build_grammar(request.response_format, [], False, self.json_prefix)
        echo = ""
        for prompt, copy_index in product(prompts, range(request.n)):
            sequence = self._build_sequence(request, context, prompt, request.max_tokens, copy_index, bool(grammar))
            sequence = replace(sequence, top_logprobs=request.logprobs, scores_prompt=scores_prompt, grammar=grammar)
            if request.echo and copy_index == 0:
                echo = str(self.task.tokenizer.decode(prompt, skip_special_tokens=True))
            choices.append(Choice(sequence, PlainParser(), to_list(request.stop), echo, request.max_tokens == 0))
        return Generation(choices, sum(map(len, prompts)))

    def _prepare_chat(self, request: ChatRequest, context: RequestContext) -> Generation:
        try:
            messages = parse_messages(request.messages)
            all_tools = parse_tools(request.tools) or []
            tools, is_call_required = select_tools(all_tools, request.tool_choice)
            prompt = self.task.encode_prompt(messages, all_tools if tools else None)
        except ValueError as error:
            raise RequestError(400, f"The request {error}") from None
        has_reasoning = str(self.task.tokenizer.decode(prompt[-16:])).rstrip().endswith(REASONING_START)
        prefix = build_reasoning_prefix(self.task.tokenizer) if has_reasoning else self.json_prefix
        choices = []
        grammar = build_grammar(request.response_format, tools, is_call_required, prefix)
        max_tokens = request.max_completion_tokens or request.max_tokens
        for copy_index in range(request.n):
            sequence = self._build_sequence(request, context, prompt, max_tokens, copy_index, True)
            sequence = replace(
                sequence, top_logprobs=request.top_logprobs if request.logprobs else None, grammar=grammar
            )
            parser: OutputParser = JsonCallParser(tools) if grammar and tools else PlainParser()
            if grammar and has_reasoning:
                parser = ReasoningParser(parser)
            if self.response_template is not None and not grammar:
                parser = TemplateParser(self.task.tokenizer, self.response_template, prompt, tools)
            max_calls = None if request.parallel_tool_calls else 1
            choices.append(
                Choice(sequence, parser, to_list(request.stop), "", max_tokens == 0, max_calls, has_reasoning)
            )
        return Generation(choices, len(prompt))

    def _build_sequence(
        self,
        request: GenerationRequest,
        context: RequestContext,
        prompt: list[int],
        max_tokens: int | None,
        copy_index: int,
        is_chat: bool,
    ) -> SequenceRequest:
        token_ids = (*prompt, *request.logit_bias, *request.stop_token_ids)
        if not prompt or min(token_ids) < 0 or max(token_ids) >= self.vocabulary_size:
            raise RequestError(400, "A prompt is empty, or a token id is not in the vocabulary.")
        limit = self.engine.context_length
        token_budget = limit - len(prompt) * self.task.is_causal
        if len(prompt) > limit or token_budget < (max_tokens or 1):
            message = f"The model's maximum context length is {limit:,} tokens, and the prompt has {len(prompt):,}"
            raise RequestError(400, f"{message} before `max_tokens`.", "context_length_exceeded")
        if max_tokens is None:
            max_tokens = min(token_budget, self.defaults.max_new_tokens or _DEFAULT_MAX_TOKENS)
        settings = dict[str, Any]()
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            default = (
                0.0 if name == "temperature" and self.defaults.do_sample is False else getattr(self.defaults, name)
            )
            if (value := default if getattr(request, name) is None else getattr(request, name)) is not None:
                settings[name] = max(value, 0)
        sampling = Sampling(
            **settings,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=request.logit_bias | self.suppressed_tokens,
            seed=None if request.seed is None else (request.seed + copy_index) % 2**63,
        )
        stops = self.stop_token_ids[is_chat] + request.stop_token_ids
        return SequenceRequest(
            adapter=context.adapter,
            prompt=prompt,
            sampling=sampling,
            max_tokens=max(1, max_tokens),
            stop_token_ids=stops,
            user=context.user,
        )


async def collect_progress(stream: AsyncGenerator[Progress], choice_count: int) -> list[Progress]:
    """Return the complete result of each choice."""
    totals = [Progress(index=index) for index in range(choice_count)]
    async with aclosing(stream):
        async for progress in stream:
            total = totals[progress.index]
            total.content += progress.content
            total.reasoning += progress.reasoning
            total.tool_calls += progress.tool_calls
            total.tokens += progress.tokens
            total.finish_reason = progress.finish_reason
    return totals
