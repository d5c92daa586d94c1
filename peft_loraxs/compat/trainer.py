"""The private methods of `Trainer` that have no public hook, behind public names."""

import functools
from importlib.metadata import version
from pathlib import Path
from typing import cast

import torch
from accelerate.state import AcceleratorState, PartialState
from torch import nn
from transformers import Trainer, TrainingArguments

_PRIVATE_METHODS = (
    *("_save", "_load_from_checkpoint", "_load_best_model"),
    *("_get_grad_norm", "_prepare_inputs", "_set_signature_columns_if_needed"),
)


class ExternalStateTrainer(Trainer):
    """A `Trainer` for values that are not parameters of its model, with one extra column in its dataset."""

    extra_column: str

    def __init__(self, **arguments: object) -> None:
        if missing := [name for name in _PRIVATE_METHODS if not hasattr(Trainer, name)]:
            raise ImportError(
                f"BankTrainer relies on Trainer.{missing[0]}, which transformers {version('transformers')} does not "
                "have. Upgrade peft_loraxs."
            )
        super().__init__(**arguments)

    def save_values(self, directory: Path) -> None:
        raise NotImplementedError

    def load_values(self, directory: Path) -> None:
        raise NotImplementedError

    def move_to_device(self, inputs: dict) -> dict:
        return self._prepare_inputs(inputs)

    def _save(self, output_dir: str | None = None, state_dict: object = None) -> None:
        self.save_values(Path(output_dir or self.args.output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.load_values(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self.load_values(Path(self.state.best_model_checkpoint))

    def _get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> None:
        """The model has no gradients, so there is no norm to log."""

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        if self.extra_column not in self._signature_columns:
            self._signature_columns.append(self.extra_column)


@functools.cache
def restrict_to_one_device[Arguments: type](arguments_class: Arguments) -> Arguments:
    """Return a subclass whose device is accelerate's. Outside DDP, Trainer would start at GPU 0 and use all GPUs."""

    def set_up_device(args: TrainingArguments) -> torch.device:
        reset_accelerate_state()
        args.distributed_state = PartialState(cpu=args.use_cpu)
        device = args.distributed_state.device
        args._n_gpu = int(device.type != "cpu")
        return device

    members = {"_setup_devices": functools.cached_property(set_up_device)}
    return cast(Arguments, type(arguments_class.__name__, (arguments_class,), members))


def reset_accelerate_state() -> None:
    AcceleratorState._reset_state(reset_partial_state=True)
