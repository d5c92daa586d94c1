"""Adapter files and directories, without a model. docs/format.md specifies them."""

from .directories import ADAPTER_FILES, read_adapter_files, read_loraxs_adapter, stage_files, write_adapter_files
from .saved import MATRIX_KEY, PEFT_PREFIX, SavedAdapter, check_finite

__all__ = [
    "ADAPTER_FILES",
    "MATRIX_KEY",
    "PEFT_PREFIX",
    "SavedAdapter",
    "check_finite",
    "read_adapter_files",
    "read_loraxs_adapter",
    "stage_files",
    "write_adapter_files",
]
