"""Tensors in any dtype: full-precision products, whatever modes the caller has set, and their bytes."""

import threading
from collections.abc import Buffer, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from ..compat.torch_internals import without_autocast

_BLOCK_VALUES = 1 << 22
_PRECISION_LOCK = threading.RLock()


def get_working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@contextmanager
def use_full_precision() -> Iterator[None]:
    """No autograd, inference mode, autocast or TF32: a basis outlives all of them and must not depend on any."""
    backends: Any = torch.backends
    # Outermost first. An inner setting that only follows an outer one is then never written, and so keeps following it.
    settings = (backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul)
    with ExitStack() as stack:
        stack.enter_context(_PRECISION_LOCK)  # the flags are global, so overlapping threads would restore them wrongly
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(without_autocast())
        for setting in settings:
            if setting.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


def get_block_row_count(matrix: Tensor) -> int:
    """How many rows to convert at a time, so that no second copy of a large weight exists."""
    return max(1, _BLOCK_VALUES // matrix.shape[1])


def iter_row_blocks(matrix: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    if matrix.dtype == dtype:
        yield matrix
    else:
        yield from (block.to(dtype) for block in matrix.split(get_block_row_count(matrix)))


def multiply_rows(matrix: Tensor, vectors: Tensor) -> Tensor:
    """`matrix @ v` for each row v of `vectors`, in their dtype."""
    if matrix.dtype != vectors.dtype and matrix.stride(0) < matrix.stride(1):  # convert it in the order of its memory
        parts = zip(
            vectors.split(get_block_row_count(matrix.T), dim=-1), iter_row_blocks(matrix.T, vectors.dtype), strict=True
        )
        return reduce(torch.add, (part @ block for part, block in parts))
    return torch.cat([vectors @ block.T for block in iter_row_blocks(matrix, vectors.dtype)], dim=-1)


def add_product(matrix: Tensor, first: Tensor, second: Tensor) -> None:
    """`matrix += first @ second` in place, rounded once, with no temporary of the matrix's size."""
    if matrix.stride(0) < matrix.stride(1):
        matrix, first, second = matrix.T, second.T, first.T
    dtype = get_working_dtype(matrix.dtype)
    first = first.to(matrix.device, dtype)
    second = second.to(matrix.device, dtype)
    if matrix.dtype == dtype:
        matrix.addmm_(first, second)
        return
    step = get_block_row_count(matrix)
    for block, rows in zip(matrix.split(step), first.split(step), strict=True):
        block.copy_(block.to(dtype).addmm_(rows, second))


def draw_seeded_normal(*shape: int, like: Tensor) -> Tensor:
    """The same values on every call, drawn without touching the global random state."""
    return _draw_seeded_normal(shape).to(like.device, get_working_dtype(like.dtype), copy=True)


@lru_cache(maxsize=16)
def _draw_seeded_normal(shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def to_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def from_bytes(data: Buffer, dtype: torch.dtype) -> Tensor:
    if not data:  # frombuffer rejects an empty buffer
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype)
