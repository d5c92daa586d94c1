"""Learning rates that suit R and a task head, and a warning for one that does not. See docs/training.md."""

import re
import statistics
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from ..compat.patches import is_first_rank_loading
from ..compat.torch_internals import register_first_step_callback
from ..layers import LayerAdapter, get_adapted_layers
from ..layers.heads import get_class_layer

_STEP = 0.45
_RANK_OFFSET = 5  # the best rate falls as 1/r, but levels off at the smallest ranks
_HEAD_TASK_RATE_FACTOR = 0.4  # a classifier's gradients are noisier, and its head learns too
_HEAD_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
# The best rate halves between these numbers of blocks, and holds at 30.
_SHALLOW = 12
_DEEP = 24
ADAMW_RATE_FACTOR = 0.7  # AdamW's best rate, over that of create_optimizer
REFINING_RATE_FACTOR = 0.25  # full-size steps on a few examples would undo the pooled adapter
PREFERENCE_RATE_FACTOR = 0.25  # such a loss is a sum over a response's tokens, and larger steps damage fluency
_LOW_RATE_RATIO = 8
DEFAULT_HEAD_RATE = 1e-3
_EMBEDDING_RATE = 1e-4
_LOGIT_STEP = 0.3
_HIGHEST_RATE = 0.1


def derive_rates(adapters: Sequence[LayerAdapter]) -> tuple[float, list[float]]:
    """One rate for a scheduler to move, and each layer's own as a multiple of it."""
    layer_rates = [_derive_layer_rate(adapter) for adapter in adapters]
    mean = statistics.geometric_mean(layer_rates)
    return mean * _compute_depth_factor(adapters), [rate / mean for rate in layer_rates]


def _derive_layer_rate(adapter: LayerAdapter) -> float:
    """A step of R changes W by about `rate · scaling · r · rms(σ)`. The rate makes that a fixed share of σᵣ.

    So it does not depend on the scale of the weights, and falls where a few singular values dominate.
    """
    spectra = (basis.anchor.sigma for basis in adapter.bases)
    flatness = statistics.geometric_mean(
        float((sigma.min() / sigma.square().mean().sqrt()).nan_to_num(1).clamp_min(0.1)) for sigma in spectra
    )
    step = _STEP * (_HEAD_TASK_RATE_FACTOR if adapter.config.task_type in _HEAD_TASKS or adapter.config.labels else 1)
    return step * flatness / (adapter.configured_scaling * (adapter.rank + _RANK_OFFSET))


def _compute_depth_factor(adapters: Sequence[LayerAdapter]) -> float:
    """The blocks' changes add up, so a deep model takes smaller steps. A block is a name up to its first index."""
    blocks = {match[0] for adapter in adapters if (match := re.match(r"(.*?\.)??\d+(\.|$)", adapter.layer_name))}
    return _SHALLOW / min(max(len(blocks), _SHALLOW), _DEEP)


def get_trainable_adapters(model: nn.Module) -> list[LayerAdapter]:
    return [
        layer.get_ready_adapter(name)
        for layer in get_adapted_layers(model)
        for name, adapter in layer.adapters.items()
        if adapter.weight.requires_grad
    ]


def register_learning_rate_check(model: nn.Module) -> None:
    register_first_step_callback(model, _warn_about_low_rate)


def _warn_about_low_rate(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if "adam" not in type(optimizer).__name__.lower():
        return
    # During warm-up `lr` is small on purpose; schedulers keep the peak in `initial_lr`.
    rates = {id(p): group.get("initial_lr", group["lr"]) for group in optimizer.param_groups for p in group["params"]}
    all_adapters = (adapter for layer in get_adapted_layers(model) for adapter in layer.adapters.values())
    if not (adapters := [adapter for adapter in all_adapters if id(adapter.weight) in rates and adapter.bases]):
        return
    rate = max(rates[id(adapter.weight)] for adapter in adapters)
    derived_rate = ADAMW_RATE_FACTOR * derive_rates(adapters)[0]
    if rate * _LOW_RATE_RATIO < derived_rate:
        warnings.warn(
            f"A learning rate of {float(rate):g} is far too low for LoRA-XS: R will barely train. Use "
            f"learning_rate={derived_rate:.1g}, or peft_loraxs.create_optimizer(model) as the optimizer.",
            stacklevel=3,
        )


def derive_head_rates(model: PeftModel | PreTrainedModel, input_size: float | None = None) -> dict[nn.Parameter, float]:
    """A rate for each parameter that is not an R. Only a classifier's last layer gets a derived one.

    `input_size` is that layer's Σ|input| on real rows, where the caller has some.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    rates = dict.fromkeys(base.parameters(), DEFAULT_HEAD_RATE)
    embeddings = [module for module in base.modules() if isinstance(module, nn.Embedding)]
    if hasattr(base, "get_output_embeddings") and base.get_output_embeddings() is not None:
        embeddings.append(base.get_output_embeddings())
    rates |= {parameter: _EMBEDDING_RATE for module in embeddings for parameter in module.parameters()}
    for name in getattr(base, "peft_config", ()):
        if (found := get_class_layer(base, name)) and found[1].weight.requires_grad:
            size = measure_input_size(base, found[1]) if input_size is None else input_size
            rates |= dict.fromkeys(found[1].parameters(), derive_classifier_rate(size, found[1].out_features))
    return rates


def derive_classifier_rate(input_size: float, classes: int) -> float:
    """A step of Adam moves a logit by up to `rate · Σ|input|`. More classes need logits that lie further apart."""
    return min(_HIGHEST_RATE, _LOGIT_STEP * classes**0.5 / max(input_size, 1e-6))


@torch.no_grad()
def measure_input_size(model: PeftModel | PreTrainedModel, layer: nn.Linear) -> float:
    """Σ|input| of a layer, measured on arbitrary tokens. Between text encoders it differs by a factor of 30."""
    is_unsharded = all(type(parameter) is nn.Parameter and parameter.numel() for parameter in layer.parameters())
    has_weights = is_unsharded and not is_first_rank_loading()
    if model.main_input_name != "input_ids" or not has_weights:  # no made-up input, or one that every rank must run
        return 0.8 * layer.in_features  # as after a layer norm
    config = model.config.get_text_config()
    tokens = torch.linspace(0.1, 0.9, 32).mul(config.vocab_size).long()[None]
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        tokens[0, -1] = end  # BART and T5 classify there
    sizes: list[float] = []
    modes = {module: module.training for module in model.modules()}
    with layer.register_forward_pre_hook(lambda _, inputs: sizes.append(float(inputs[0].float().abs().sum(-1).mean()))):
        try:
            # A float32 head on a 16-bit body runs only under autocast, which Trainer turns on later.
            with torch.autocast(model.device.type, model.dtype) if model.dtype.itemsize == 2 else nullcontext():
                model.eval()(input_ids=tokens.to(model.device))
        finally:
            for module, mode in modes.items():
                module.training = mode
    return sizes[-1]
