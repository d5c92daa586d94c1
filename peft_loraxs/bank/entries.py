"""An entry as bytes: its vector in the bank's precision, its head's differences, and a classifier's statistics."""

import json
from collections import Counter
from pathlib import Path
from typing import cast

import safetensors.torch
import torch
from torch import Tensor

from ..basis import get_working_dtype
from ..basis.arithmetic import from_bytes, to_bytes
from ..checkpoint.vectors import (
    AdapterVector,
    ClassStatistics,
    Head,
    attach_metadata,
    check_same_pooling,
    get_vector_metadata,
    replace_head,
    rescale_vector,
    validate_vector,
)
from ..files import check_finite, rounding
from .revisions import StoredEntry
from .schema import DTYPES, BankSchema

_BITS = {"int8": 8, "int4": 4}
_SETTINGS_KEY = "settings"
_STATISTICS_KEYS = {f"class_{name}": name for name in ClassStatistics.__annotations__}
_SINGLE_THREAD_VALUES = 32_000  # torch splits anything larger among threads
_SMALL_CHANGE = 0.5  # relative to the vector's norm. Rounding to 4 bits adds an error of about 0.1.
STATISTICS_FILE = "class_statistics.safetensors"


class EntryCodec:
    def __init__(self, schema: BankSchema) -> None:
        self.schema = schema
        self.size = sum(schema.sizes)
        self.bits = _BITS.get(schema.dtype_name)
        self.float_dtype = torch.float32 if self.bits else DTYPES[schema.dtype_name]
        self.vector_bytes = self.size * self.float_dtype.itemsize
        if self.bits:
            self.vector_bytes = rounding.get_packed_size(schema.sizes, self.bits)

    def encode_entry(self, vector: Tensor, previous: StoredEntry | None = None) -> StoredEntry:
        """`previous` is the entry that this one replaces, which matters only in an int8 or int4 bank."""
        if (metadata := get_vector_metadata(vector)) is None:
            return StoredEntry(self._encode_values(vector, previous))
        values = validate_vector(vector, self.size, get_working_dtype(self.float_dtype))
        values = rescale_vector(values, metadata, self.schema.metadata, self.schema.sizes)
        labels = metadata["head"] and metadata["head"]["labels"]
        if labels and len(set(labels)) < len(labels) and labels != self.schema.build_config().labels:
            raise ValueError(f"it has the class name {Counter(labels).most_common(1)[0][0]!r} more than once.")
        head = None if metadata["head"] is None else self.encode_head(metadata["head"], previous)
        return StoredEntry(self._encode_values(values, previous), head)

    def decode_entry(self, entry: StoredEntry) -> AdapterVector:
        return attach_metadata(self._decode_values(entry), {**self.schema.metadata, "head": self.decode_head(entry)})

    def decode_head(self, entry: StoredEntry) -> Head | None:
        default = self.schema.metadata["head"]
        if not (entry.head and default):
            return default
        tensors = rounding.decompress_tensors(safetensors.torch.load(entry.head))
        labels, problem_type = json.loads(to_bytes(tensors.pop(_SETTINGS_KEY)))
        statistics = {name: tensors.pop(key) for key, name in _STATISTICS_KEYS.items() if key in tensors} or None
        settings = {"labels": labels, "problem_type": problem_type, "statistics": statistics}
        return default | {"tensors": default["tensors"] | tensors} | settings  # type: ignore[return-value]

    def encode_head(self, head: Head, previous: StoredEntry | None = None, is_exact: bool = False) -> bytes | None:
        default = _check_head(head, self.schema.metadata["head"])
        if _is_same_head(head, default):
            return b""
        before = self.decode_head(previous) if previous else None
        if previous and before and _is_same_head(head, before):  # format 2 has it in more bits, which it may keep
            return previous.head
        tensors = {key: tensor.detach().cpu() for key, tensor in _find_differences(head, default).items()}
        tensors |= _get_statistics_tensors(head)
        check_finite(tensors)
        if not is_exact and (self.bits or self.float_dtype.itemsize == 2):
            classifier_keys = tensors.keys() if self.bits and head["labels"] else ()
            earlier = tensors | before["tensors"] | _get_statistics_tensors(before) if before else None
            tensors = rounding.compress_tensors(tensors, classifier_keys, earlier)
        settings = from_bytes(json.dumps([head["labels"], head["problem_type"]]).encode(), torch.uint8)
        stored = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        return safetensors.torch.save(stored | {_SETTINGS_KEY: settings})

    def _decode_values(self, entry: StoredEntry) -> Tensor:
        if not entry.vector:
            return torch.zeros(self.size, dtype=get_working_dtype(self.float_dtype))
        if self.bits:
            bits = self.bits if len(entry.vector) == self.vector_bytes else 8
            return rounding.unpack_vector(entry.vector, self.schema.sizes, bits)
        return _widen_values(from_bytes(entry.vector, self.float_dtype))

    def _encode_values(self, vector: Tensor, previous: StoredEntry | None) -> bytes:
        values = validate_vector(vector, self.size, self.float_dtype)
        if not (values[0] or values.any()):  # a classifier's R often stays zero
            return b""
        if not self.bits:
            return to_bytes(values)
        values = values.cpu()
        if previous is not None and torch.equal(values, before := self._decode_values(previous)):
            return previous.vector
        if previous is not None and torch.dist(values, before) < _SMALL_CHANGE * values.norm():
            # In 4 bits, repeated small updates would either vanish or accumulate rounding noise.
            return rounding.pack_vector(values, self.schema.sizes, 8, before)
        return rounding.pack_vector(values, self.schema.sizes, self.bits)


def _check_head(head: Head, default: Head | None) -> Head:
    """`head` must be like the bank's `default`, which is returned. Only the number of classes may differ."""
    actual = head["tensors"]
    expected = {} if default is None else default["tensors"]
    if default is None or actual.keys() != expected.keys():
        key = min(actual.keys() ^ expected.keys())
        raise ValueError(f"only one of the adapter and the bank has {key} in its modules_to_save.")
    check_same_pooling(head, default.get("pooling"))
    for key, tensor in actual.items():
        shape = expected[key].shape
        if tensor.shape not in (shape, (len(head["labels"] or ()), *shape[1:])):
            raise ValueError(f"its {key} has shape {tuple(tensor.shape)}, and the bank's {tuple(shape)}.")
        if tensor.is_floating_point() != expected[key].is_floating_point():
            raise ValueError(f"its {key} is {tensor.dtype}, and the bank's {expected[key].dtype}.")
    return default


def _get_statistics_tensors(head: Head) -> dict[str, Tensor]:
    return {f"class_{name}": cast(Tensor, tensor) for name, tensor in (head.get("statistics") or {}).items()}


def _find_differences(head: Head, other: Head) -> dict[str, Tensor]:
    pairs = ((key, tensor, other["tensors"][key]) for key, tensor in head["tensors"].items())
    return {
        key: first for key, first, second in pairs if first is not second and not torch.equal(first.to(second), second)
    }


def _is_same_head(head: Head, other: Head) -> bool:
    counts = [_get_statistics_tensors(x).get("class_counts", torch.empty(0)).tolist() for x in (head, other)]
    is_same_task = head["labels"] == other["labels"] and head["problem_type"] == other["problem_type"]
    return is_same_task and counts[0] == counts[1] and not _find_differences(head, other)


def _widen_values(values: Tensor) -> Tensor:
    """In slices, or each thread that reads the bank would start its own thread pool and slow the model's down."""
    dtype = get_working_dtype(values.dtype)
    if values.dtype == dtype or len(values) <= _SINGLE_THREAD_VALUES:
        return values.to(dtype)
    result = torch.empty_like(values, dtype=dtype)
    for start in range(0, len(values), _SINGLE_THREAD_VALUES):
        result[start : start + _SINGLE_THREAD_VALUES] = values[start : start + _SINGLE_THREAD_VALUES]
    return result


def write_class_statistics(directory: Path, head: Head | None) -> None:
    if head and (statistics := head.get("statistics")):
        tensors = {name: cast(Tensor, tensor).clone() for name, tensor in statistics.items()}
        safetensors.torch.save_file(tensors, directory / STATISTICS_FILE)


def read_statistics_file(directory: Path) -> ClassStatistics | None:
    path = directory / STATISTICS_FILE
    return cast(ClassStatistics, safetensors.torch.load_file(path)) if path.exists() else None


def read_class_statistics(directory: Path, vector: AdapterVector) -> AdapterVector:
    """Return `vector` with the statistics in `directory`, if it has any for these classes."""
    statistics = read_statistics_file(directory)
    if vector.head is None or statistics is None or len(statistics["counts"]) != len(vector.labels or ()):
        return vector
    return replace_head(vector, {**vector.head, "statistics": statistics})
