"""The patch of `Trainer.create_optimizer`, which the trainers of TRL and sentence-transformers also call.

Importing `Trainer` takes seconds, so the patch waits for an `Accelerator`, which every `Trainer` creates first.
"""

import functools
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from .patches import PREFIX, wrap_method

if TYPE_CHECKING:
    from transformers import Trainer

_PREFERENCE_TRAINER = re.compile(r"trl\..*(PO|KTO|BCO|RLOO|NashMD)Trainer")


class TrainerTraits(NamedTuple):
    learns_preferences: bool  # also by reinforcement learning
    flattens_parameters: bool  # DeepSpeed and FSDP1 do


type Configure = Callable[[Trainer, Optimizer, TrainerTraits], Optimizer]


def install_trainer_patch(configure: Configure) -> None:
    """`configure` gets Trainer's default optimizer, and returns the one to use."""

    @functools.cache
    def patch_trainer(trainer_class: type) -> None:
        wrap_method(trainer_class, "create_optimizer", partial(_create_optimizer, configure))
        wrap_method(sys.modules[trainer_class.__module__], "deepspeed_load_checkpoint", _load_deepspeed_checkpoint)

    def create_accelerator(original: Callable, *args: object, **kwargs: object) -> None:
        if trainer_class := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):
            patch_trainer(trainer_class)
        original(*args, **kwargs)

    wrap_method(Accelerator, "__init__", create_accelerator)


def _create_optimizer(
    configure: Configure, original: Callable, trainer: Trainer, *args: object, **kwargs: object
) -> Optimizer:
    is_chosen = _has_chosen_optimizer(trainer)
    optimizer = original(trainer, *args, **kwargs)
    if is_chosen:
        return optimizer
    class_names = (f"{each.__module__}.{each.__name__}" for each in type(trainer).__mro__)
    is_fsdp1 = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1
    traits = TrainerTraits(
        learns_preferences=any(map(_PREFERENCE_TRAINER.fullmatch, class_names)),
        flattens_parameters=trainer.is_deepspeed_enabled or trainer.is_fsdp_xla_enabled or is_fsdp1,
    )
    trainer.optimizer = configure(trainer, optimizer, traits)
    return trainer.optimizer


def _load_deepspeed_checkpoint(original: Callable, engine: nn.Module, *args: object, **kwargs: object) -> None:
    """DeepSpeed's errors for other parameter groups do not say what to do."""
    try:
        original(engine, *args, **kwargs)
    except Exception as error:
        if any(f".{PREFIX}" in name for name, _ in engine.named_parameters()):
            error.add_note(
                "If the checkpoint has Trainer's own AdamW, resume with LoraXSConfig(configure_trainer=False)."
            )
        raise


def _has_chosen_optimizer(trainer: Trainer) -> bool:
    """sentence-transformers keeps `optimizer_cls_and_kwargs` under a private name."""
    names = ("optimizer", "optimizer_cls_and_kwargs", "_optimizer_cls_and_kwargs")
    is_given = any(getattr(trainer, name, None) is not None for name in names)
    args = trainer.args
    return is_given or args.optim != type(args).optim or bool(getattr(args, "learning_rate_mapping", None))


def scale_deepspeed_schedule(trainer: Trainer, optimizer: Optimizer) -> None:
    """DeepSpeed's own warm-up would give every parameter group the rate `args.learning_rate`."""
    if not (trainer.is_deepspeed_enabled and trainer.args.learning_rate):
        return
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    parameters = config.get("scheduler", {}).get("params", {})
    if isinstance(peak := parameters.get("warmup_max_lr"), float):
        factor = peak / trainer.args.learning_rate
        parameters["warmup_max_lr"] = [factor * group["lr"] for group in optimizer.param_groups]
