"""Values in 8, 4 or 2 bits. Each R, or row of a head, has a step size, and a value is (integer + 0.5) · step.

Values that were rounded once round to themselves, so reading an adapter and writing it back changes nothing.
"""

import re
import zlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

BITS = (8, 4, 2)
# Cutting off the few largest values gives all the others finer steps. The share with the least error wins.
_RANGE_SHARES = {8: (1.0,), 4: (1.0, 0.85, 0.72, 0.6), 2: (1.0, 0.65, 0.5, 0.4, 0.3, 0.2)}
_HEAD_BITS = 8
_STEPS_KEY = ".loraxs_steps"  # after the key of a rounded matrix
_ADAPTER_INFIX = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")  # while loading, PEFT puts it into the keys it knows


def get_packed_size(sizes: Sequence[int], bits: int) -> int:
    return 4 * len(sizes) + -(-sum(sizes) * bits // 8)


def pack_vector(vector: Tensor, sizes: Sequence[int], bits: int, earlier: Tensor | None = None) -> bytes:
    """The float32 step of each matrix, then all codes.

    `sizes` says how many values each matrix has, and `earlier` holds the rounded values that these will replace.
    """
    values, changes = _get_values_and_changes(vector, earlier)
    steps = np.empty(len(sizes), "<f4")
    codes = np.empty(len(values), np.uint8)
    for matrices, indices in _group_by_size(sizes):
        rows, moved = (part[indices].reshape(len(matrices), -1) for part in (values, changes))
        steps[matrices], rounded = _quantize_rows(rows, moved.mean(1), bits)
        codes[indices] = rounded.ravel()
    per_byte = 8 // bits
    grouped = np.pad(codes, (0, -len(codes) % per_byte)).reshape(-1, per_byte)
    return steps.tobytes() + sum(grouped[:, index] << bits * index for index in range(per_byte)).tobytes()  # type: ignore[union-attr]


def unpack_vector(data: bytes, sizes: Sequence[int], bits: int) -> Tensor:
    steps = np.frombuffer(data, "<f4", len(sizes))
    packed = np.frombuffer(data, np.uint8, offset=4 * len(sizes))
    values_of_byte = (np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1) - _get_max_level(bits)
    levels = values_of_byte.astype(np.float32).take(packed, axis=0).ravel()[: sum(sizes)]
    return torch.from_numpy(levels * np.repeat(steps, sizes))


def round_rows(matrix: Tensor, bits: int, earlier: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The float32 step of each row, and a uint8 code for each value."""
    values, changes = _get_values_and_changes(matrix, earlier)
    steps, codes = _quantize_rows(values, changes.mean(1), bits)
    return torch.from_numpy(steps), torch.from_numpy(codes.astype(np.uint8))


def dequantize_rows(steps: Tensor, codes: Tensor, bits: int) -> Tensor:
    levels = codes.cpu().numpy() - np.float32(_get_max_level(bits))
    return torch.from_numpy(levels * steps.cpu().float().numpy()[:, None])


def _get_values_and_changes(tensor: Tensor, earlier: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    values = tensor.detach().cpu().float().numpy()
    return values, np.full_like(values, np.inf) if earlier is None else np.abs(values - earlier.float().numpy())


def _get_max_level(bits: int) -> float:
    return (2**bits - 1) / 2


def _group_by_size(sizes: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray | slice]]:
    """For each size, the matrices that have it and their places in the vector."""
    all_sizes = np.asarray(sizes)
    if len(distinct := set(sizes)) == 1:
        return [(np.arange(len(sizes)), slice(None))]
    return [(np.flatnonzero(all_sizes == size), np.repeat(all_sizes == size, all_sizes)) for size in distinct]


def _quantize_rows(rows: np.ndarray, moved: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    top = _get_max_level(bits)
    widest = np.abs(rows).max(1, keepdims=True) / np.float32(top)
    # A step keeps 16 significant bits, so that its multiples are exact in float32 and give the same step back.
    shares = np.array(_RANGE_SHARES[bits], np.float32)[:, None, None]
    steps = ((widest * shares).view(np.uint32) + np.uint32(0x80) & np.uint32(0xFFFFFF00)).view(np.float32)
    positions = rows / np.where(steps > 0, steps, np.float32(1)) + np.float32(top)
    codes = positions.round().clip(0, 2 * top)
    errors = np.square(codes - positions).mean(2)
    best = (errors * np.square(shares[:, 0])).argmin(0)
    if (is_small_change := moved < widest[:, 0]).any():
        # Rounding to the nearest step would undo a little training every time. Rounding by chance keeps it on average.
        chance = np.random.default_rng(zlib.crc32(rows.tobytes())).random(rows.shape)
        codes[0, is_small_change] = np.floor(positions[0] + chance).clip(0, 2 * top)[is_small_change]
        best[is_small_change] = 0
    return steps[best, np.arange(len(rows)), 0], codes[best, np.arange(len(rows))]


def remove_adapter_infix(key: str) -> str:
    return _ADAPTER_INFIX.sub("", key)


def should_quantize(shape: Sequence[int]) -> bool:
    """A head for one score or two classes is small as it is."""
    return len(shape) == 2 and min(shape) > 2


def compress_tensors(
    tensors: Mapping[str, Tensor], classifier_keys: Collection[str], earlier: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """`earlier` holds the tensors that these will replace, so that a small change is not rounded away."""
    small = {}
    for key, tensor in tensors.items():
        if key in classifier_keys and tensor.is_floating_point() and should_quantize(tensor.shape):
            before = earlier[key] if earlier and earlier[key].shape == tensor.shape else None
            small[key + _STEPS_KEY], small[key] = round_rows(tensor, _HEAD_BITS, before)
        else:
            small[key] = _cast_to_float16(tensor)
    return small


def decompress_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With float32 values in place of each rounded matrix and its steps."""
    result = dict(tensors)
    for key, codes in tensors.items():
        if (steps := result.pop(remove_adapter_infix(key) + _STEPS_KEY, None)) is not None:
            if codes.dtype != torch.uint8 or codes.ndim != 2 or steps.shape != codes.shape[:1]:
                raise ValueError(f"The adapter's {key} is damaged: it does not fit the steps that it was rounded to.")
            result[key] = dequantize_rows(steps, codes, _HEAD_BITS)
    return result


def _cast_to_float16(tensor: Tensor) -> Tensor:
    is_wide = tensor.is_floating_point() and tensor.dtype.itemsize > 2
    return tensor.half() if is_wide and tensor.half().isfinite().all() else tensor
