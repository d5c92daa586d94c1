"""The vLLM engine: unmodified vLLM, to which each request brings its vector."""

import asyncio
import base64
import hashlib
import itertools
import json
import math
import os
import tempfile
import uuid
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch

from ...basis.arithmetic import to_bytes
from ...checkpoint.vectors import AdapterVector, to_plain_tensor
from ...compat import vllm_internals
from ...compat.patches import get_checkpoint_name
from ...files.directories import reject_password
from ...inference.predictor import Predictor
from ...interop.exports import is_multimodal_checkpoint
from ...tasks.language import CausalTask
from . import (
    EngineOutput,
    NonFiniteOutputError,
    Sampling,
    SequenceRequest,
    ServedAdapter,
    Token,
    find_unsupported_settings,
)
from .vllm_worker import BASES_VARIABLE

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_REMEMBERED_ADAPTERS = 100_000
_MAX_ADAPTER_NUMBER = 2**31 - 1
_PROBE_PROMPT = list(range(10, 18))
_REJECTED_ARGUMENTS = {
    "would change the weights that were checked": (
        "model",
        "revision",
        "load_format",
        "hf_overrides",
        "hf_config_path",
        "model_weights",
    ),
    "is set through `batch_size=`": ("max_num_seqs",),
    "is for vLLM's own LoRA serving": (
        "enable_lora",
        "max_loras",
        "max_lora_rank",
        "max_cpu_loras",
        "fully_sharded_loras",
        "lora_target_modules",
    ),
    "is set by loraxs": ("additional_config", "tokenizer", "skip_tokenizer_init", "structured_outputs_config"),
}


def parse_vllm_arguments(arguments: list[str]) -> dict[str, object]:
    """Return those of vLLM's engine arguments that differ from their defaults, however they were spelled."""
    vllm_internals.require_supported_version()
    for argument in arguments:
        reject_password(argument)
    given = vllm_internals.parse_engine_arguments(arguments)
    for reason, names in _REJECTED_ARGUMENTS.items():
        if rejected := given.keys() & set(names):
            raise ValueError(f"--{min(rejected).replace('_', '-')} {reason}. Leave it out.")
    if "ray" in (given.get("distributed_executor_backend"), given.get("data_parallel_backend")):
        raise ValueError("Ray's workers would not get the bases. Run `loraxs serve` on each machine instead.")
    if "loraxs" not in os.environ.get("VLLM_PLUGINS", "loraxs").split(","):
        raise ValueError("VLLM_PLUGINS is set, and must then include loraxs.")
    return given


class VllmEngine:
    can_score_prompt = True

    def __init__(
        self, predictor: Predictor, batch_size: int, arguments: Mapping[str, object], reload: Callable[[], Predictor]
    ) -> None:
        """Takes the bases, which were found and checked on the checkpoint itself, and keeps no weight of the model."""
        attachment = predictor.model.base_model.adapter_source
        task = predictor.task
        if not isinstance(task, CausalTask) or attachment.schema.shared.others:
            raise ValueError(
                "`engine='vllm'` serves causal language models with no modules_to_save. Use `engine='transformers'`."
            )
        if settings := find_unsupported_settings(task.root.generation_config):
            raise ValueError(f"vLLM would ignore {settings[0]} of the generation config. Use `engine='transformers'`.")
        if (rank := max(adapter.rank for adapter in attachment.adapters)) > _VLLM_RANKS[-1]:
            raise ValueError(f"vLLM takes ranks up to {_VLLM_RANKS[-1]}, and this bank has {rank}.")
        is_renamed = is_multimodal_checkpoint(task.root)
        self._bases = dict[str, torch.Tensor]()
        self._names = [
            get_checkpoint_name(task.root, x.layer_name) if is_renamed else x.layer_name for x in attachment.adapters
        ]
        for name, adapter in zip(self._names, attachment.adapters, strict=True):
            right, left = (part.float().cpu() for part in adapter.bases[0].triplets)
            self._bases |= {f"{name}.down": right.contiguous(), f"{name}.up": (adapter.scaling * left.T).contiguous()}
        self._schema = attachment.schema
        self._reload = reload
        self.context_length = task.context_length
        self._arguments = dict(arguments) | {
            "model": task.root.name_or_path,
            "revision": attachment.config.revision,
            "enable_lora": True,
            "max_loras": batch_size,
            "max_num_seqs": batch_size,
            "max_lora_rank": next(allowed for allowed in _VLLM_RANKS if allowed >= rank),
            "lora_target_modules": ["loraxs"],  # no layer, so that experts keep their kernels that know no LoRA
            "additional_config": {"loraxs": hashlib.sha256(json.dumps(self._schema.layers).encode()).hexdigest()},
            "disable_log_stats": True,  # its statistics keep a series for each set of adapters
        }
        self._numbers = OrderedDict[str, int]()
        self._counter = itertools.count()

    async def start(self) -> None:
        with tempfile.TemporaryDirectory(prefix="loraxs-") as directory:  # the workers read it while they start
            os.environ[BASES_VARIABLE] = path = str(Path(directory, "bases.safetensors"))
            safetensors.torch.save_file(self._bases, path, {"layers": json.dumps(self._names)})
            self._bases.clear()
            self._engine = vllm_internals.create_engine(self._arguments)
        self.context_length = min(self.context_length, self._engine.model_config.max_model_len)
        try:
            await self._verify_layers()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        self._engine.shutdown()

    def is_healthy(self) -> bool:
        return not self._engine.errored

    async def generate_tokens(self, request: SequenceRequest) -> AsyncGenerator[EngineOutput]:
        settings = asdict(request.sampling) | {
            "top_p": max(request.sampling.top_p, 1e-9),
            "logit_bias": request.sampling.logit_bias or None,
            "max_tokens": request.max_tokens,
            "stop_token_ids": request.stop_token_ids,
            "logprobs": request.top_logprobs or 0,  # also when not requested: a NaN shows only there
            "prompt_logprobs": request.top_logprobs if request.scores_prompt else None,
        }
        parameters = vllm_internals.build_sampling_parameters(settings, request.grammar)
        prompt = {"prompt_token_ids": request.prompt}
        adapter = self._build_lora_request(request.adapter)
        async with aclosing(
            self._engine.generate(prompt, parameters, uuid.uuid4().hex, lora_request=adapter)
        ) as outputs:
            async for output in outputs:
                completion = output.outputs[0]
                count = request.top_logprobs or 0
                tokens = [
                    _convert_token(*pair, count)
                    for pair in zip(completion.token_ids, completion.logprobs or (), strict=True)
                ]
                scores = zip(request.prompt, output.prompt_logprobs or (), strict=False)
                yield EngineOutput(tokens, [_convert_token(*pair, count) for pair in scores])

    def _build_lora_request(self, adapter: ServedAdapter) -> object:
        if adapter.vector is None:
            return None
        data = to_bytes(to_plain_tensor(adapter.vector).float())
        # Another user, or another revision, has another key, and so shares no cached prefix.
        key = hashlib.sha256(json.dumps([adapter.name, adapter.revision]).encode() + data).hexdigest()
        # vLLM takes two requests with one key for the same adapter, so they must have one number too.
        if key not in self._numbers:
            self._numbers[key] = 1 + next(self._counter) % _MAX_ADAPTER_NUMBER
        self._numbers.move_to_end(key)
        if len(self._numbers) > _REMEMBERED_ADAPTERS:
            self._numbers.popitem(last=False)
        return vllm_internals.build_lora_request(key, self._numbers[key], base64.b64encode(data).decode())

    async def _verify_layers(self) -> None:
        """An adapter that changes only one layer must change vLLM's output. One request at a time is deterministic."""

        def build_probe(index: int | None) -> AdapterVector:
            vector = self._schema.build_zero_vector()
            if index is not None:
                to_plain_tensor(vector).split(self._schema.sizes)[index].fill_(0.5)
            return vector

        async def run_probe(index: int | None) -> list[EngineOutput]:
            adapter = ServedAdapter("", build_probe(index), None)
            sampling = Sampling(temperature=0)
            request = SequenceRequest(
                adapter=adapter,
                prompt=_PROBE_PROMPT,
                sampling=sampling,
                max_tokens=1,
                stop_token_ids=[],
                top_logprobs=5,
            )
            try:
                return [output async for output in self.generate_tokens(request)]
            except NonFiniteOutputError:
                return []

        baseline = await run_probe(None)
        if not (suspects := [index for index in range(len(self._names)) if await run_probe(index) == baseline]):
            return
        predictor = await asyncio.to_thread(self._reload)

        @torch.no_grad()
        def compute_logits(index: int | None) -> torch.Tensor:
            with predictor.route_adapters([build_probe(index)]):
                return predictor.model(input_ids=torch.tensor([_PROBE_PROMPT])).logits[0, -1].float()

        for index in suspects:  # a layer may have no effect in transformers either
            if not torch.allclose(compute_logits(index), compute_logits(None), atol=0.05):
                raise ValueError(
                    f"vLLM does not apply the adapter to {self._names[index]}. Use `engine='transformers'`."
                )


def _convert_token(token_id: int, logprobs: Mapping[int, vllm_internals.Logprob] | None, top_count: int) -> Token:
    if logprobs is None:
        return Token(token_id)
    if math.isnan(logprobs[token_id].logprob):
        raise NonFiniteOutputError
    values = {key: max(entry.logprob, -9999.0) for key, entry in logprobs.items()}
    return Token(token_id, values[token_id], dict(sorted(values.items(), key=lambda item: -item[1])[:top_count]))
