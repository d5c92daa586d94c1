"""What R needs to train well: SOAP for every R in one batch with AdamW for the rest, and no dropout in the base."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from ..compat.patches import override_config_until_saved
from ..layers import LayerAdapter
from . import steps
from .rates import derive_head_rates, derive_rates, get_trainable_adapters


def create_optimizer(
    model: PeftModel | PreTrainedModel, lr: float | None = None, head_lr: float | None = None, weight_decay: float = 0.0
) -> torch.optim.Optimizer:
    """An optimizer for the model's trainable parameters. Trainer uses it by default.

    Args:
        lr: The rate for R, as a mean over the layers. None derives one from r, alpha and Σ.
        head_lr: The rate for everything else. None derives one for a classifier's last layer, and otherwise means
            1e-3, or 1e-4 for embeddings and the language-model head.
        weight_decay: Decoupled, on every parameter but vectors such as biases.
    """
    return create_optimizer_from_groups(model, build_parameter_groups(model, lr, head_lr, weight_decay))


def create_optimizer_from_groups(model: nn.Module, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """`groups` is the result of `build_parameter_groups`."""
    first, *others = groups
    defaults = {"lr": first["lr"], "betas": steps.ADAM_BETAS, "weight_decay": first["weight_decay"], "shares": None}
    shares = derive_rates(get_trainable_adapters(model))[1]
    return LoraXSOptimizer([first | {"betas": steps.BETAS, "shares": shares}, *others], defaults)


def build_parameter_groups(
    model: PeftModel | PreTrainedModel,
    lr: float | None,
    head_lr: float | None,
    weight_decay: float,
    head_input_size: float | None = None,
) -> list[dict[str, Any]]:
    """For any optimizer: every R in the first group, and the other trainable parameters by their rate."""
    for name, value in {"lr": lr, "head_lr": head_lr, "weight_decay": weight_decay}.items():
        if value is not None and not (math.isfinite(value) and value >= 0):
            raise ValueError(f"{name} must be a number of at least 0, not {value!r}.")
    adapters = get_trainable_adapters(model)
    if not adapters:
        raise ValueError("The model has no trainable LoRA-XS adapter. A saved one needs is_trainable=True.")
    matrices = [adapter.weight for adapter in adapters]
    rates = derive_head_rates(model, head_input_size) if head_lr is None else {}
    matrix_set = set(matrices)
    others: dict[tuple[float | None, float], list[nn.Parameter]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter not in matrix_set:
            others[rates.get(parameter, head_lr), weight_decay if parameter.ndim != 1 else 0.0].append(parameter)
    first = {"params": matrices, "lr": derive_rates(adapters)[0] if lr is None else lr, "weight_decay": weight_decay}
    return [first, *({"params": params, "lr": rate, "weight_decay": decay} for (rate, decay), params in others.items())]


class LoraXSOptimizer(torch.optim.Optimizer):
    """The group of R has `shares`, which multiply its rate for each layer, so that a scheduler moves all together."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if group["shares"] and group["params"][0].ndim < 2:
                raise ValueError(
                    "create_optimizer needs each R as a matrix, but DeepSpeed and FSDP1 flatten it. Use AdamW."
                )
            groups = defaultdict(list)
            for parameter, share in zip(group["params"], group["shares"] or [1.0] * len(group["params"]), strict=True):
                if parameter.grad is not None:
                    update = steps.ParameterUpdate(
                        parameter, parameter.grad, self.state[parameter], float(group["lr"]) * share
                    )
                    groups[parameter.device, parameter.dtype].append(update)
            for updates in groups.values():
                if group["shares"]:
                    steps.apply_soap_step(updates, group["betas"], group["weight_decay"])
                else:
                    steps.apply_adam_step(updates, group["betas"], group["weight_decay"], group.get("eps", 1e-8))
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state is copied here, since torch would round it to each parameter's dtype."""
        if any("shares" not in group for group in state_dict["param_groups"]):
            raise ValueError(
                "The checkpoint has the state of another optimizer, such as AdamW. To resume with that optimizer, set "
                "configure_trainer=False in the adapter's LoraXSConfig, and do not call create_optimizer."
            )
        super().load_state_dict(state_dict | {"state": {}})
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        for key, parameter in zip(keys, (p for group in self.param_groups for p in group["params"]), strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                is_moved = isinstance(value, torch.Tensor) and name != "step"
                self.state[parameter][name] = value.to(parameter.device, copy=True) if is_moved else copy.copy(value)


def disable_base_dropout(model: nn.Module) -> None:
    """Set every dropout rate of the base model and its head to 0, in place. `lora_dropout` is unchanged.

    R has too few values to compensate for the noise. A model that is saved later has its original rates.
    """
    if isinstance(model, LayerAdapter):
        return
    if isinstance(model, nn.Dropout):
        model.p = 0.0
    for name in _find_dropout_rates(model):  # some layers keep a bare rate
        setattr(model, name, 0.0)
    for name in _find_dropout_rates(config := vars(model).get("config")):  # and some read it from the config
        override_config_until_saved(model, config, name, 0.0)
    for child in model.children():
        disable_base_dropout(child)


def _find_dropout_rates(owner: object) -> list[str]:
    attributes = getattr(owner, "__dict__", {}).items()
    return [name for name, value in attributes if "dropout" in name and isinstance(value, float) and value]
