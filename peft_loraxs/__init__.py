"""LoRA-XS for Hugging Face PEFT. Importing the package registers it."""

from typing import TYPE_CHECKING

from .bank import AdapterBank, BankError
from .checkpoint.base_check import allow_other_base
from .checkpoint.loading import load_tensors, track_load, validate_reload
from .checkpoint.vectors import AdapterVector, get_adapter_vector, set_adapter_vector
from .compat import patches
from .compat.patches import register_method
from .compat.trainer_patch import install_trainer_patch
from .config import LoraXSConfig
from .interop import export_compact, export_gguf, export_lora, export_merged, import_checkpoint, push_adapter
from .interop.hub import create_repository, write_card
from .layers import LoraXSLayer
from .optim import create_optimizer, disable_base_dropout
from .optim.trainer_defaults import configure_trainer
from .tuner import LoraXSModel

if TYPE_CHECKING:
    from .training.bank_trainer import BankTrainer

if register_method(LoraXSConfig, LoraXSModel):
    patches.install_patches(patches.Handlers(track_load, validate_reload, load_tensors, write_card, create_repository))
    install_trainer_patch(configure_trainer)

__all__ = [
    "AdapterBank",
    "AdapterVector",
    "BankError",
    "BankTrainer",
    "LoraXSConfig",
    "LoraXSLayer",
    "LoraXSModel",
    "allow_other_base",
    "create_optimizer",
    "disable_base_dropout",
    "export_compact",
    "export_gguf",
    "export_lora",
    "export_merged",
    "get_adapter_vector",
    "import_checkpoint",
    "push_adapter",
    "set_adapter_vector",
]


def __getattr__(name: str) -> type[BankTrainer]:
    if name == "BankTrainer":  # importing Trainer takes seconds that a server should not pay
        from .training.bank_trainer import BankTrainer

        return BankTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
