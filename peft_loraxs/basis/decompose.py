"""Decompose many weights within a memory budget, using the cache, every core and the other ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.utils.logging import tqdm

from ..compat.torch_internals import get_default_store
from .arithmetic import use_full_precision
from .cache import BasisCache, ContentKey, compute_content_key, pack_triplets, unpack_triplets
from .svd import Triplets, compute_top_triplets, estimate_workspace_bytes

_SMALLEST_BUDGET = {"cpu": 64 << 20, "accelerator": 256 << 20}
_PART_BYTES = 4 << 20  # the TCP store rejects values above 8 MB
_requests: Counter[str] = Counter()


@dataclass(frozen=True)
class Matrix:
    """A frozen weight of shape (out, in), read only when its turn comes, and the rank wanted of it."""

    name: str
    shape: tuple[int, int]
    rank: int
    read: Callable[[], Tensor]
    exact: bool = False


def decompose_matrices(matrices: Sequence[Matrix], extra: Callable[[int], int]) -> list[Triplets]:
    """The top `rank + extra(rank)` triplets of each matrix, or as many as it has."""
    groups = defaultdict(list)
    for index, matrix in enumerate(matrices):
        groups[matrix.shape, min(matrix.rank + extra(matrix.rank), *matrix.shape), matrix.exact].append(index)
    largest = max((4 * rows * columns for (rows, columns), _, _ in groups), default=0)
    cache = BasisCache()
    results = {}
    with use_full_precision(), tqdm(total=len(matrices), desc="LoRA-XS bases", unit="matrix", delay=2) as progress:
        for (_, k, exact), indices in groups.items():
            job = _Job(k, exact, largest, cache)
            for chunk in job.iter_chunks({index: matrices[index] for index in indices}):
                results.update(job.run(chunk))
                progress.update(len(chunk))
                chunk.clear()
    cache.evict_entries()
    return [results[index] for index in range(len(matrices))]


@dataclass
class _Job:
    """The work on matrices of one shape."""

    k: int
    exact: bool
    largest: int
    cache: BasisCache

    def iter_chunks(self, matrices: dict[int, Matrix]) -> Iterator[dict[int, tuple[ContentKey, Tensor]]]:
        """Keys and weights, as many at a time as fit the budget, and at least one for each rank."""
        chunk: dict[int, tuple[ContentKey, Tensor]] = {}
        for index, matrix in matrices.items():
            weight = matrix.read()
            if weight.device.type == "mps":  # it has no float64
                weight = weight.cpu()
            key = compute_content_key(weight, self.k, self.exact)
            if key is None:
                raise ValueError(f"The base weight of {matrix.name} holds NaN or infinite values.")
            chunk[index] = key, weight
            is_full = len(chunk) >= self._get_capacity(weight) * get_world_size()
            del weight
            if is_full:
                yield chunk
                chunk = {}
        if chunk:
            yield chunk

    def run(self, chunk: dict[int, tuple[ContentKey, Tensor]]) -> dict[int, Triplets]:
        weights = dict(chunk.values())
        cached = {key: self.cache.load_entry(key, weight, self.k) for key, weight in weights.items()}
        missing = {key: weights[key] for key, triplets in cached.items() if triplets is None}
        solved = self._solve_batch(missing) if get_world_size() == 1 else self._solve_with_other_ranks(missing)
        return {index: cached[key] or solved[key] for index, (key, _) in chunk.items()}

    def _get_capacity(self, weight: Tensor) -> int:
        budget = max(self.largest, _SMALLEST_BUDGET["cpu" if weight.is_cpu else "accelerator"])
        return max(1, budget // estimate_workspace_bytes((weight.shape[0], weight.shape[1]), self.k))

    def _solve_batch(self, weights: dict[ContentKey, Tensor]) -> dict[ContentKey, Triplets]:
        alike: dict[tuple[torch.device, torch.dtype], dict[ContentKey, Tensor]] = defaultdict(dict)
        for key, weight in weights.items():
            alike[weight.device, weight.dtype][key] = weight
        solved: dict[ContentKey, Triplets] = {}
        for (device, _), group in alike.items():
            batch = list(group.values())
            results = (
                self._solve_on_cores(batch) if device.type == "cpu" else compute_top_triplets(batch, self.k, self.exact)
            )
            solved.update(zip(group, results, strict=True))
        for key, triplets in solved.items():
            self.cache.store_entry(key, triplets)
        return solved

    def _solve_on_cores(self, weights: list[Tensor]) -> list[Triplets]:
        """One weight a core: thin products and small eigenproblems gain little from a second thread."""
        threads = torch.get_num_threads()
        workers = min(threads, self._get_capacity(weights[0]))
        try:
            with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,)) as pool:
                return list(
                    chain(*pool.map(lambda weight: compute_top_triplets([weight], self.k, self.exact), weights))
                )
        finally:
            torch.set_num_threads(threads)

    def _solve_with_other_ranks(self, weights: dict[ContentKey, Tensor]) -> dict[ContentKey, Triplets]:
        solved: dict[ContentKey, Triplets] = {}
        claims: dict[ContentKey, SvdClaim] = {}
        share = -(-len(weights) // get_world_size())
        while len(claims) < len(weights):
            claimed: dict[ContentKey, Tensor] = {}
            for key in weights:
                if key not in claims and len(claimed) < share:
                    claims[key] = SvdClaim(key.digest)
                    if claims[key].is_owner:
                        claimed[key] = weights[key]
            try:
                solved |= self._solve_batch(claimed)
            finally:
                for key in claimed:
                    claims[key].publish_result(pack_triplets(solved[key]) if key in solved else b"")
        for key, weight in weights.items():
            if key not in solved:
                data = claims[key].collect_result()
                solved |= {key: unpack_triplets(data, weight, self.k)} if data else self._solve_batch({key: weight})
        return solved


class SvdClaim:
    """One rank's request for one decomposition. The first rank to ask computes it."""

    def __init__(self, key: str) -> None:
        _requests[key] += 1  # a later request must not find the half-deleted keys of this one
        self.store = dist.PrefixStore(f"loraxs/{key}/{_requests[key]}", get_default_store())
        self.is_owner = self.store.add("claims", 1) == 1

    def publish_result(self, data: bytes) -> None:
        """Empty data tells the others to compute it themselves."""
        starts = range(0, len(data), _PART_BYTES)
        for index, start in enumerate(starts):
            self.store.set(str(index), data[start : start + _PART_BYTES])  # type: ignore[arg-type]
        self.store.set("parts", str(len(starts)))

    def collect_result(self) -> bytes:
        parts = [str(index) for index in range(int(self.store.get("parts")))]
        data = b"".join(self.store.get(part) for part in parts)
        if self.store.add("readers", 1) == dist.get_world_size() - 1:
            for key in [*parts, "parts", "claims", "readers"]:
                self.store.delete_key(key)
        return data


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
