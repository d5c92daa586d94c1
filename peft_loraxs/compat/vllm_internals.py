"""Every place where the vLLM engine uses vLLM's internals."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any, Protocol

from packaging.specifiers import SpecifierSet
from torch import Tensor, nn

SUPPORTED_VERSIONS = SpecifierSet(">=0.32,<0.37")


class Logprob(Protocol):
    logprob: float


def require_supported_version() -> None:
    if not SUPPORTED_VERSIONS.contains(installed := version("vllm"), prereleases=True):
        raise ImportError(f"`engine='vllm'` works with vLLM {SUPPORTED_VERSIONS}, and this is {installed}.")


def replace_lora_manager(create_manager: Callable[[nn.Module, Any, Any], Any]) -> None:
    """vLLM then schedules our adapters as it does LoRAs, and asks this manager to put them into slots."""
    from vllm.model_executor.models import supports_lora
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    def load_lora_model(runner: Any, model: nn.Module, vllm_config: Any, device: Any) -> nn.Module:
        if not supports_lora(model):
            raise ValueError(f"vLLM cannot adapt {type(model).__name__}. Use `engine='transformers'`.")
        runner.lora_manager = create_manager(model, vllm_config, device)
        return model

    LoRAModelRunnerMixin.load_lora_model = load_lora_model


def list_linear_layers(model: nn.Module) -> dict[str, list[str]]:
    """Return each of vLLM's linear layers, under each of its names, with the checkpoint's layers that it fuses."""
    from vllm.model_executor.layers.linear import LinearBase

    fused = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LinearBase):
            parent, _, suffix = name.rpartition(".")
            fused[name] = [f"{parent}.{part}" for part in _get_packed_names(model, suffix) or [suffix]]
    return fused


def list_attention_layers(model: nn.Module) -> list[nn.Module]:
    """Each is called with a query and two tensors that it writes to the KV cache."""
    return [module for module in model.modules() if type(module).__name__ in ("Attention", "MLAAttention")]


def get_output_sizes(model: nn.Module, name: str) -> list[int]:
    """Return the widths of the slices into which vLLM divides a fused layer."""
    return list(getattr(model.get_submodule(name), "output_sizes", ()))


def _get_packed_names(model: Any, suffix: str) -> list[str]:
    from vllm.model_executor.utils import get_packed_modules_mapping

    return get_packed_modules_mapping(model).get(suffix, [])


def get_vllm_name(model: Any, name: str) -> str:
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    renamed = [f"{name}.weight"] if mapper is None else mapper.get_rename_mapper().apply_list([f"{name}.weight"])
    return renamed[0].removesuffix(".weight") if renamed else name


def is_on_another_rank(model: Any, name: str) -> bool:
    from vllm.model_executor.models.utils import is_pp_missing_parameter

    return is_pp_missing_parameter(f"{name}.weight", model)


def wrap_layer(
    model: Any,
    name: str,
    vllm_config: Any,
    factors: Sequence[tuple[Tensor, Tensor] | None],
    create_update: Callable[..., Any],
) -> None:
    """Put vLLM's own LoRA layer in place, with room for one LoRA, and load Vᵀ and UΣ as that LoRA.

    So vLLM itself cuts them for tensor parallelism. `create_update` gets this rank's parts, and its result takes the
    place of vLLM's kernels.
    """
    from vllm.lora.layers import BaseLayerWithLoRA
    from vllm.lora.utils import from_layer

    packed = _get_packed_names(model, name.rpartition(".")[2])
    original = model.get_submodule(name)
    layer = from_layer(original, 1, vllm_config.lora_config, packed, model.config)
    if not isinstance(layer, BaseLayerWithLoRA) or layer.n_slices != len(factors):
        raise ValueError(f"vLLM splits or fuses {name} in a way that cannot be adapted. Use `engine='transformers'`.")
    downs, ups = ([None if pair is None else pair[side] for pair in factors] for side in (0, 1))
    layer.set_lora(0, *((downs, ups) if len(factors) > 1 else (downs[0], ups[0])))
    layer.set_mapping(create_update([a[0, 0] for a in layer.lora_a_stacked], [b[0, 0] for b in layer.lora_b_stacked]))
    # A layer may be reachable under several names, as in DeepSeek's attention and Qwen3-Next's gate.
    for alias in [alias for alias, module in model.named_modules(remove_duplicate=False) if module is original]:
        model.set_submodule(alias, layer)


def build_lora_request(key: str, number: int, payload: str) -> Any:
    """vLLM keys cached prefixes by the name and the path. The vector travels in a field that it passes on unread."""
    from vllm.lora.request import LoRARequest

    return LoRARequest(lora_name=key, lora_int_id=number, lora_path=key, base_model_name=payload)


def get_payload(request: Any) -> str | None:
    return request.base_model_name


def parse_engine_arguments(arguments: list[str]) -> dict[str, object]:
    """Return the engine arguments that differ from their defaults."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="loraxs serve `engine='vllm'`"))
    defaults = vars(parser.parse_args([]))
    values = vars(parser.parse_args(arguments))
    return {name: value for name, value in values.items() if value != defaults[name]}


def create_engine(arguments: Mapping[str, object]) -> Any:
    from vllm.config import StructuredOutputsConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # torch's threads do not survive a fork
    engine_arguments = AsyncEngineArgs(
        **arguments, structured_outputs_config=StructuredOutputsConfig(backend="guidance")
    )
    return AsyncLLM.from_engine_args(engine_arguments, usage_context=UsageContext.OPENAI_API_SERVER)


def build_sampling_parameters(settings: Mapping[str, object], grammar: str | None) -> object:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    constraint = None if grammar is None else StructuredOutputsParams(grammar=grammar)
    return SamplingParams(
        **settings, structured_outputs=constraint, detokenize=False, output_kind=RequestOutputKind.DELTA
    )
