"""The default engine: one thread that runs a transformers model, with continuous batching where it allows that."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import cast

import llguidance
import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LogitsProcessorList, StoppingCriteriaList

from ...checkpoint.vectors import AdapterVector
from ...compat.patches import AttentionLayout, supports_attention_layout, use_attention_layout
from ...inference.predictor import Predictor
from ...layers import LoraXSLayer, get_adapted_layers
from ...layers.route import AdapterRoute, set_call_state
from ...mixed_batch.architectures import supports_one_pass
from ...mixed_batch.planning import Plan
from ...tasks.generation import GenerationTask, get_inference_arguments
from ..detokenizer import create_grammar_tokenizer
from . import EngineOutput, GrammarError, NonFiniteOutputError, SequenceRequest, Token, find_unsupported_settings
from .kv_cache import KVCache, PrefillLayout, PromptChunk
from .sampling import SamplerState, sample_tokens, score_tokens
from .scheduling import Scheduler

logger = logging.getLogger(__name__)

# A longer prompt is read in chunks of this size.
_CPU_CHUNK_TOKENS = 128
_ACCELERATOR_CHUNK_TOKENS = 1024
_CHUNKS_PER_PASS = 4
_LONG_PROMPT_SHARE = 0.2  # of the time spent on requests with short prompts, while there are any
_GATHERING_SECONDS = 0.003
_CACHE_SHARE = 0.5  # of the free memory
# Not cuDNN's, which compiles a kernel for each shape. The width changes with every token.
_ATTENTION_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


class _Sequence(SamplerState):
    report: Callable[[EngineOutput | Exception], object]
    user: Hashable
    arrival_time: float
    adapter: str | AdapterVector  # on the model's device, once it is admitted
    required_bytes = 0
    is_admitted = False
    is_done = False  # also set when the client disconnects
    buffer: Tensor | None = None  # the prompt's keys and values, until it is read
    prompt_position = 0
    prompt_tokens: Sequence[Token] = ()

    def emit_token(self, token: Token | None) -> None:
        with _fail_sequences_on_error([self]):
            if token is None:
                raise NonFiniteOutputError
            self.accept_token(token.id)
            self.report(EngineOutput([token], self.prompt_tokens))
            self.is_done = self.is_done or self.is_finished
            self.prompt_tokens = ()


class TransformersEngine:
    def __init__(self, predictor: Predictor, kv_cache_bytes: int | None = None) -> None:
        self.predictor = predictor
        self.root = predictor.task.root
        self.context_length = predictor.task.context_length
        is_on_one_device = len(set((getattr(self.root, "hf_device_map", None) or {}).values())) <= 1
        self.can_score_prompt = self.is_continuous = (
            supports_one_pass(self.root)
            and supports_attention_layout(self.root)
            and not find_unsupported_settings(self.root.generation_config)
            and is_on_one_device
        )
        self._chunk_tokens = _CPU_CHUNK_TOKENS if self.root.device.type == "cpu" else _ACCELERATOR_CHUNK_TOKENS
        self._arrivals: queue.SimpleQueue[_Sequence | None] = queue.SimpleQueue()
        self._waiting: list[_Sequence] = []
        self._running: list[_Sequence] = []
        self._decode_state: tuple[list[_Sequence], AdapterRoute, dict] | None = None
        self._long_prompt_credit = 0.0  # seconds
        self._scheduler = Scheduler(kv_cache_bytes or int(_CACHE_SHARE * _measure_free_memory(self.root.device)))
        self._startup = Future[None]()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)

    async def start(self) -> None:
        """Raise if the model cannot run, since every request would otherwise wait for ever."""
        self._thread.start()
        await asyncio.wrap_future(self._startup)

    async def stop(self) -> None:
        self._arrivals.put(None)
        await asyncio.to_thread(self._thread.join)

    def is_healthy(self) -> bool:
        return self._thread.is_alive()

    async def generate_tokens(self, request: SequenceRequest) -> AsyncGenerator[EngineOutput]:
        loop = asyncio.get_running_loop()
        outputs = asyncio.Queue[EngineOutput | Exception]()
        sequence = _Sequence(
            request, await asyncio.to_thread(self._create_matcher, request.grammar) if request.grammar else None
        )
        sequence.report = lambda output: loop.call_soon_threadsafe(outputs.put_nowait, output)
        sequence.user = request.user
        sequence.arrival_time = time.monotonic()
        sequence.adapter = request.adapter.get_name_or_vector()
        self._arrivals.put(sequence)
        try:
            for _ in range(request.max_tokens):
                if isinstance(output := await outputs.get(), Exception):
                    raise output
                yield output
                if output.tokens[-1].id in request.stop_token_ids:
                    return
        finally:
            sequence.is_done = True

    @cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        size = self.root.get_output_embeddings().weight.shape[0]
        tokenizer = self.predictor.tokenizer
        stops = cast(GenerationTask, self.predictor.task).get_stop_token_ids(is_chat=True)
        return create_grammar_tokenizer(tokenizer, max(size, len(tokenizer)), list(dict.fromkeys(stops)))

    def _create_matcher(self, grammar: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(
            self._grammar_tokenizer, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0
        )

    @torch.inference_mode()
    def _run_loop(self) -> None:
        with use_attention_layout(self.root) if self.is_continuous else nullcontext(), sdpa_kernel(_ATTENTION_KERNELS):
            try:
                cache = self._create_cache() if self.is_continuous else None
            except Exception as error:
                self._startup.set_exception(error)
                return
            self._startup.set_result(None)
            while self._receive_arrivals():
                if cache is not None:
                    self._run_step(cache)
                elif self._waiting:
                    sequence = self._scheduler.sort_by_turn(self._waiting)[0]
                    self._scheduler.record_turn([sequence], self._waiting)
                    self._waiting.remove(sequence)
                    with _fail_sequences_on_error([sequence]):
                        self._generate_alone(sequence)

    def _create_cache(self) -> KVCache:
        """A request that could never fit in the budget is then too long for `context_length`."""
        cache = KVCache(self.root)
        self.context_length = min(self.context_length, cache.count_fitting_tokens(self._scheduler.budget_bytes))
        if self.context_length < 2:
            raise ValueError(f"`kv_cache_bytes=` must be at least {cache.estimate_bytes(3):,} for this model.")
        return cache

    def _receive_arrivals(self) -> bool:
        """When idle, wait for a request, and briefly for those that come with it. Return False to stop."""
        arrivals = []
        if not (self._running or self._waiting):
            arrivals.append(self._arrivals.get())
            time.sleep(_GATHERING_SECONDS)
        arrivals += [self._arrivals.get() for _ in range(self._arrivals.qsize())]
        self._waiting = [sequence for sequence in (*self._waiting, *arrivals) if sequence and not sequence.is_done]
        return None not in arrivals

    def _run_step(self, cache: KVCache) -> None:
        """Read short prompts at once. Long ones get a limited share of the time while requests with short ones run."""
        start = time.perf_counter()
        for sequence in self._waiting:
            sequence.required_bytes = cache.estimate_bytes(len(sequence.request.prompt) + sequence.request.max_tokens)
        self._scheduler.admit_sequences(self._waiting, self._running)
        admitted = self._scheduler.sort_by_turn([x for x in self._waiting if x.is_admitted])
        if short := [x for x in admitted if self._is_short(x)]:
            self._prefill_chunks(cache, short)
        self._decode_tokens(cache)
        has_short = any(self._is_short(x) and x.is_admitted for x in self._running + self._waiting)
        self._long_prompt_credit = (
            min(0, self._long_prompt_credit + _LONG_PROMPT_SHARE * (time.perf_counter() - start)) if has_short else 0
        )
        if (long := [x for x in admitted if not self._is_short(x)]) and self._long_prompt_credit >= 0:
            start = time.perf_counter()
            self._prefill_chunks(cache, long[:1] if has_short else long)
            self._long_prompt_credit -= time.perf_counter() - start

    def _is_short(self, sequence: _Sequence) -> bool:
        return len(sequence.request.prompt) <= self._chunk_tokens

    def _prefill_chunks(self, cache: KVCache, candidates: list[_Sequence]) -> None:
        """Run the next chunk of the first prompt, and those of others that fit beside it with little padding.

        One user has at most a chunk's tokens in a pass, so that nobody else waits for more.
        """

        def count_tokens(sequence: _Sequence) -> int:
            return min(self._chunk_tokens, len(sequence.request.prompt) - sequence.prompt_position)

        batch = candidates[:1]
        width = count_tokens(candidates[0])
        for sequence in candidates[1:]:
            new_width = max(width, count_tokens(sequence))
            size = new_width * (len(batch) + 1)
            used = sum(map(count_tokens, (*batch, sequence)))
            own = sum(count_tokens(x) for x in (*batch, sequence) if x.user == sequence.user)
            fits_pass = size <= min(_CHUNKS_PER_PASS * self._chunk_tokens, used + self._chunk_tokens // 2)
            if fits_pass and own <= self._chunk_tokens:
                batch = [*batch, sequence]
                width = new_width
        self._scheduler.record_turn(batch, self._waiting + self._running)
        with _fail_sequences_on_error(batch):
            chunks = []
            token_ids = []
            positions = []
            for sequence in batch:
                prompt = sequence.request.prompt
                start = sequence.prompt_position
                if isinstance(sequence.adapter, AdapterVector):
                    sequence.adapter = cast(AdapterVector, sequence.adapter.to(self.root.device))
                sequence.buffer = cache.allocate_buffer(len(prompt)) if sequence.buffer is None else sequence.buffer
                sequence.prompt_position = stop = start + count_tokens(sequence)
                chunks.append(PromptChunk(sequence.buffer, start, stop))
                token_ids.append([0] * (width - stop + start) + prompt[start:stop])
                positions.append([0] * (width - stop + start) + list(range(start, stop)))
            keep = 0 if any(sequence.request.scores_prompt for sequence in batch) else 1
            with self._build_route(batch).activate():
                logits = self._run_model(token_ids, positions, PrefillLayout(chunks, cache.windows), keep)
            for sequence, (buffer, start, stop), row in zip(batch, chunks, logits, strict=True):
                prompt = sequence.request.prompt
                if sequence.request.scores_prompt:
                    scores = score_tokens(
                        row[start - stop :][: len(prompt) - start - 1],
                        prompt[start + 1 : stop + 1],
                        sequence.request.top_logprobs or 0,
                    )
                    sequence.prompt_tokens = [*(sequence.prompt_tokens or [Token(prompt[0])]), *scores]
                if stop == len(prompt):
                    cache.insert_sequence(sequence, buffer)
                    self._running.append(sequence)
                    self._waiting.remove(sequence)
                    sequence.buffer = None
            rows = [row for row, sequence in enumerate(batch) if sequence.buffer is None]
            self._emit_tokens([batch[row] for row in rows], logits[rows, -1])

    def _decode_tokens(self, cache: KVCache) -> None:
        """After an error, such as a lack of memory, only the longest sequence fails. The others try again."""
        finished = [sequence for sequence in self._running if sequence.is_done]
        unfinished = [sequence for sequence in self._running if sequence not in finished]
        longest = sorted(unfinished, key=lambda x: len(x.request.prompt) + len(x.tokens))[-1:]
        with _fail_sequences_on_error(longest):
            cache.remove_sequences(finished)
            self._running = unfinished
            if not self._running:
                self._decode_state = None
                return
            positions, layout = cache.prepare_decoding()
            batch = cast(list[_Sequence], list(positions))
            if self._decode_state is None or self._decode_state[0] != batch:
                self._decode_state = batch, self._build_route(batch), {}
            with set_call_state(route=self._decode_state[1], prepared=self._decode_state[2]):
                logits = self._run_model([x.tokens[-1:] for x in batch], [[x] for x in positions.values()], layout, 1)
            tokens = sample_tokens(logits[:, -1], batch)
            cache.finish_decoding()
            for sequence, token in zip(batch, tokens, strict=True):
                sequence.emit_token(token)

    def _emit_tokens(self, batch: list[_Sequence], logits: Tensor) -> None:
        for sequence, token in zip(batch, sample_tokens(logits, batch) if batch else (), strict=True):
            sequence.emit_token(token)

    def _build_route(self, batch: list[_Sequence]) -> AdapterRoute:
        adapters = [sequence.adapter for sequence in batch]
        plan = Plan(self.root, adapters, self.predictor.model.base_model.adapter_source, self._layers)
        return plan.build_route(adapters[:1] if len(set(adapters)) == 1 else adapters)

    @cached_property
    def _layers(self) -> list[LoraXSLayer]:
        return get_adapted_layers(self.root)

    def _run_model(
        self, token_ids: list[list[int]], positions: list[list[int]], layout: AttentionLayout, logits_to_keep: int
    ) -> Tensor:
        input_ids, position_ids = torch.tensor([token_ids, positions], device=self.root.device)
        options = {"attention_layout": layout, "logits_to_keep": logits_to_keep, "use_cache": False}
        return self.root(
            input_ids=input_ids, position_ids=position_ids, **options | get_inference_arguments(self.root)
        ).logits

    def _generate_alone(self, sequence: _Sequence) -> None:
        """For any other model, its own `generate` does the steps, and our sampler chooses each token."""

        def force_token(_: Tensor, logits: Tensor) -> Tensor:
            self._emit_tokens([sequence], logits[:1].clone())
            forced = torch.full_like(logits, -torch.inf)
            forced[0, sequence.tokens[-1:] or 0] = 0
            return forced

        def is_done(input_ids: Tensor, *_: object, **__: object) -> Tensor:
            return torch.tensor([sequence.is_done], device=input_ids.device)

        request = sequence.request
        input_ids = torch.tensor([request.prompt], device=self.root.device)
        neutral = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        if request.grammar:  # JSON repeats itself, and may be short
            neutral |= {"no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0}
        with self.predictor.route_adapters([request.adapter.get_name_or_vector()]):
            self.predictor.model.generate(
                input_ids=input_ids,
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=request.max_tokens + 1,
                logits_processor=LogitsProcessorList([force_token]),
                stopping_criteria=StoppingCriteriaList([is_done]),
                **neutral | get_inference_arguments(self.root),
            )
        if not sequence.is_done:
            raise RuntimeError("The model's own generation config ended the completion early.")


def _measure_free_memory(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).mem_get_info(device)[0]
    return psutil.virtual_memory().available


@contextmanager
def _fail_sequences_on_error(sequences: Sequence[_Sequence]) -> Iterator[None]:
    """An error, such as a lack of memory, ends these sequences and not the server."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, NonFiniteOutputError | GrammarError):
            logger.exception("A step of the model failed.")
        for sequence in sequences:
            if not sequence.is_done:
                sequence.is_done = True
                sequence.report(error)
