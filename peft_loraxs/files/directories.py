"""PEFT adapter directories, without a model."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from peft import PeftConfig
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from torch import Tensor

from ..config import LoraXSConfig
from ..passwords import reject_password
from .atomic import stage_files
from .saved import SavedAdapter

ADAPTER_FILES = (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME)


def read_adapter_files(directory: str | os.PathLike[str]) -> tuple[PeftConfig, dict[str, Tensor]]:
    """Only safetensors: a pickle is never opened."""
    reject_password(directory)
    for name in ADAPTER_FILES:
        if not Path(directory, name).is_file():
            raise FileNotFoundError(
                f"{directory} has no {name}. Pickled (.bin) weights are not read: convert them first."
            )
    path = Path(directory, SAFETENSORS_WEIGHTS_NAME)
    try:
        return PeftConfig.from_pretrained(str(directory)), safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def read_loraxs_adapter(directory: str | os.PathLike[str]) -> tuple[LoraXSConfig, SavedAdapter]:
    config, tensors = read_adapter_files(directory)
    saved = SavedAdapter.from_tensors(tensors)
    if not isinstance(config, LoraXSConfig) or not saved.matrices:
        raise ValueError(f"{directory} is no LoRA-XS adapter.")
    saved.check_complete()
    config.check_patterns(saved.matrices)
    return config, saved


def write_adapter_files(directory: Path, config: PeftConfig, tensors: Mapping[str, Tensor]) -> None:
    """Write both files of an adapter. An existing adapter in `directory` is an error."""
    if any((directory.expanduser() / name).exists() for name in ADAPTER_FILES):
        raise FileExistsError(f"{directory} already holds an adapter. Remove it, or choose another directory.")
    config = copy.copy(config)
    config.inference_mode = True
    with stage_files(directory) as staging:
        config.save_pretrained(str(staging))
        copies = {key: tensor.detach().cpu().clone().contiguous() for key, tensor in tensors.items()}
        safetensors.torch.save_file(copies, staging / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
