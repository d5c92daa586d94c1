"""Locations: adapter directories, writes that leave no partial file, and URLs whose password must not be shown."""

import copy
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from peft import PeftConfig
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from torch import Tensor

from ..config import LoraXSConfig
from .saved import SavedAdapter

_USER_PASSWORD = re.compile(r"\b((?:postgres[\w+]*:/+|https?:/+|[a-z][\w+]{1,20}://)[^:/@\s]*):.*@", re.IGNORECASE)
_PASSWORD_PARAMETER = re.compile(r"(password\s*=\s*)('[^']*'|[^&\s]*)", re.IGNORECASE)
ADAPTER_FILES = (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME)


def redact_passwords(text: str) -> str:
    return _PASSWORD_PARAMETER.sub(r"\1***", _USER_PASSWORD.sub(r"\1:***@", text))


def reject_password(value: object) -> None:
    """Call this on each location that is not a bank's URL, since any other is logged or saved as it is."""
    if not isinstance(value, str | os.PathLike):
        return
    redacted = redact_passwords(os.fspath(value))
    if redacted != os.fspath(value):
        raise ValueError(f"{redacted} contains a password. Only the postgresql:// URL of a bank may have one.")


@contextmanager
def stage_files(directory: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty directory. On success, its content moves into `directory`, which is created if necessary."""
    reject_password(directory)
    directory = directory.expanduser().resolve()
    nearest = next(path for path in (directory, *directory.parents) if path.exists())  # on the same file system
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".loraxs-") as staging:
        yield Path(staging)
        files = [path for path in Path(staging).rglob("*") if path.is_file()]
        targets = {path: directory / path.relative_to(staging) for path in files}
        if not overwrite and (existing := [target for target in targets.values() if os.path.lexists(target)]):
            raise FileExistsError(f"{existing[0]} exists. Remove it, or choose another path.")
        for path, target in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)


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
        raise ValueError(f"{directory} is not a LoRA-XS adapter.")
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
