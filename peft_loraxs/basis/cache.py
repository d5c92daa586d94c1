"""Decompositions on disk, keyed by the weight's content. Any trouble here costs time and changes no result."""

import hashlib
import os
import re
import uuid
import zlib
from collections.abc import Buffer
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HOME
from torch import Tensor

from .arithmetic import draw_seeded_normal, from_bytes, get_working_dtype, multiply_rows, to_bytes
from .svd import Triplets

_SOLVER_VERSION = 1  # raise it whenever the solver's output changes
_DEFAULT_MEGABYTES = 4096
_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.(basis|partial)")


@dataclass(frozen=True)
class ContentKey:
    digest: str
    probe: Tensor = field(compare=False)  # a fixed random vector
    image: Tensor = field(compare=False)  # the weight's product with it


def compute_content_key(weight: Tensor, k: int, exact: bool) -> ContentKey | None:
    """Hash the weight's product with a fixed vector. Return None if the weight holds NaN or infinity.

    The product runs at memory speed on the weight's device; hashing the bytes would take longer than a load.
    """
    probe = draw_seeded_normal(weight.shape[1], like=weight)
    image = multiply_rows(weight, probe).cpu()
    if not image.isfinite().all():
        return None
    request = f"{_SOLVER_VERSION} {tuple(weight.shape)} {weight.dtype} {weight.device.type} {k} {exact}"
    return ContentKey(hashlib.sha256(request.encode() + to_bytes(image)).hexdigest()[:32], probe.cpu(), image)


def pack_triplets(triplets: Triplets) -> bytes:
    return to_bytes(triplets.right) + to_bytes(triplets.left)


def unpack_triplets(data: Buffer, weight: Tensor, k: int) -> Triplets:
    values = from_bytes(data, get_working_dtype(weight.dtype)).to(weight.device)
    split = k * weight.shape[1]
    return Triplets(values[:split].view(k, -1), values[split:].view(k, -1))


class BasisCache:
    """One file an entry: a checksum, Vᵀ and (UΣ)ᵀ. The least recently used go first."""

    def __init__(self) -> None:
        setting = os.environ.get("LORAXS_CACHE") or str(Path(HF_HOME, "loraxs"))
        self.directory = None if setting.lower() == "off" else Path(setting).expanduser()
        megabytes = os.environ.get("LORAXS_CACHE_MB") or _DEFAULT_MEGABYTES
        try:
            self.limit = float(megabytes) * 2**20
        except ValueError:
            raise ValueError(f"LORAXS_CACHE_MB must be a number of megabytes, not {megabytes!r}.") from None
        self.has_grown = False

    def load_entry(self, key: ContentKey, weight: Tensor, k: int) -> Triplets | None:
        if self.directory is None:
            return None
        path = self.directory / f"{key.digest}.basis"
        try:
            entry = memoryview(path.read_bytes())
        except OSError:
            return None
        if entry[:4] != _compute_checksum(key, entry[4:]):
            return None
        triplets = unpack_triplets(entry[4:], weight, k)
        if not _is_solution(triplets, key):
            return None
        with suppress(OSError):
            os.utime(path)
        return triplets

    def store_entry(self, key: ContentKey, triplets: Triplets) -> None:
        if self.directory is None:
            return
        data = pack_triplets(triplets)
        partial = self.directory / f"{uuid.uuid4().hex}.partial"
        self.has_grown = True
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(_compute_checksum(key, data) + data)
                partial.replace(self.directory / f"{key.digest}.basis")
            finally:
                partial.unlink(missing_ok=True)

    def evict_entries(self) -> None:
        if self.directory is None or not self.has_grown:
            return
        entries = []
        total = 0
        with suppress(OSError):
            for path in self.directory.iterdir():
                if _CACHE_FILE.fullmatch(path.name):
                    with suppress(OSError):  # another process may be trimming too
                        entries.append((path.stat(), path))
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += status.st_size
            if total > self.limit:
                with suppress(OSError):
                    path.unlink()


def _compute_checksum(key: ContentKey, data: Buffer) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.digest.encode())).to_bytes(4, "little")


def _is_solution(triplets: Triplets, key: ContentKey) -> bool:
    """Test (UΣ)ᵀW = Σ²Vᵀ on the key's probe, which needs no second pass over the weight."""
    right, left = triplets
    squares = triplets.sigma.square()
    actual = left @ key.image.to(left)
    expected = squares * (right @ key.probe.to(right))
    return bool(torch.dist(actual, expected) <= 1e-3 * squares.norm())
