"""What a `Trainer` does with a LoRA-XS model when its user has chosen no optimizer. See docs/training.md."""

import logging
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from accelerate.utils import broadcast_object_list
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from ..compat.trainer_patch import TrainerTraits, scale_deepspeed_schedule
from ..layers.heads import find_new_head_parameters
from .optimizer import create_optimizer_from_groups, disable_base_dropout
from .rates import ADAMW_RATE_FACTOR, PREFERENCE_RATE_FACTOR, derive_head_rates, derive_rates, get_trainable_adapters

if TYPE_CHECKING:
    from transformers import Trainer

logger = logging.getLogger(__name__)
_MAX_LORA_RATE = 1e-3  # a `learning_rate` up to this was chosen for LoRA


def configure_trainer(trainer: Trainer, default: Optimizer, traits: TrainerTraits) -> Optimizer:
    """Return the optimizer to use in place of `default`, and turn the base model's dropout off."""
    args = trainer.args
    adapters = get_trainable_adapters(trainer.model)
    if not adapters or not all(adapter.config.configure_trainer for adapter in adapters):
        return default
    disable_base_dropout(trainer.model)
    rate = args.learning_rate
    head_rates = {}
    if 0 < rate <= _MAX_LORA_RATE:
        rate = derive_rates(adapters)[0]
        rate *= PREFERENCE_RATE_FACTOR if traits.learns_preferences else 1
        rate *= ADAMW_RATE_FACTOR if traits.flattens_parameters else 1
        head_rates = _derive_new_head_rates(trainer.model)
    groups = [{"params": [adapter.weight for adapter in adapters], "lr": rate, "weight_decay": args.weight_decay}]
    groups += _regroup_other_parameters(default, set(groups[0]["params"]), head_rates)
    # A derived rate depends on each rank's arithmetic, and replicas with different rates would diverge.
    for group, first_rank_rate in zip(groups, broadcast_object_list([x["lr"] for x in groups]), strict=True):
        group["lr"] = first_rank_rate
    if traits.flattens_parameters:
        optimizer = default
        optimizer.param_groups.clear()
        for group in groups:
            optimizer.add_param_group(group)
        scale_deepspeed_schedule(trainer, optimizer)
    else:
        optimizer = create_optimizer_from_groups(trainer.model, groups)
        optimizer.defaults["lr"] = args.learning_rate  # a schedule's `min_lr` or `lr_end` is relative to it
    if args.process_index == 0:
        logger.warning(
            f"LoRA-XS trains R with {'AdamW' if traits.flattens_parameters else 'SOAP'} at a rate of {rate:.2g}"
            + (f", and the new head at up to {max(head_rates.values()):.2g}" if head_rates else "")
            + f", without the base model's dropout. A learning_rate above {_MAX_LORA_RATE:g} is used as given, and "
            "LoraXSConfig(configure_trainer=False) turns all this off."
        )
    return optimizer


def _derive_new_head_rates(model: nn.Module) -> dict[nn.Parameter, float]:
    """The adapted model may be part of another, such as a `CrossEncoder`."""
    rates: dict[nn.Parameter, float] = {}
    for root in model.modules():
        is_adapted = isinstance(root, PreTrainedModel) and "peft_config" in vars(root)
        if is_adapted and (parameters := find_new_head_parameters(root)):
            rates |= {key: rate for key, rate in derive_head_rates(root).items() if key in parameters}
    return rates


def _regroup_other_parameters(
    default: Optimizer, matrices: set[nn.Parameter], head_rates: dict[nn.Parameter, float]
) -> list[dict[str, Any]]:
    """Trainer's groups have the user's AdamW settings, and include the parameters of a loss."""
    groups = []
    for group in default.param_groups:
        parameters_by_rate = defaultdict(list)
        for parameter in group["params"]:
            if parameter not in matrices:
                parameters_by_rate[head_rates.get(parameter, group["lr"])].append(parameter)
        settings = {name: group[name] for name in ("weight_decay", "betas", "eps")}
        groups += [settings | {"params": params, "lr": rate} for rate, params in parameters_by_rate.items()]
    return groups
