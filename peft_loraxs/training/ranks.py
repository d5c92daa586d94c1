"""The processes of a launcher, which train different users and exchange no tensor."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from unittest.mock import patch
from zlib import crc32

import torch
import torch.distributed as dist

from ..compat.trainer import reset_accelerate_state

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_BARRIER_TIMEOUT = timedelta(days=30)  # another rank may still be training
_barrier_numbers = itertools.count()


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    is_one_machine: bool = True
    store: dist.Store | None = None

    def is_assigned(self, name: str) -> bool:
        return crc32(name.encode(errors="surrogatepass")) % self.count == self.index

    def wait_for_all(self, has_failed: bool = False) -> bool:
        """Return True if any rank has failed."""
        if self.store is None:
            return has_failed
        number = next(_barrier_numbers)
        keys = [f"{number}/{index}" for index in range(self.count)]
        self.store.set(keys[self.index], "failed" if has_failed else "ok")
        self.store.wait(keys, _BARRIER_TIMEOUT)
        results = self.store.multi_get(keys)
        self.store.set(f"{keys[self.index]}/left", "")
        if self.index == 0:  # it may host the store, and so must not exit before the others have read it
            self.store.wait([f"{key}/left" for key in keys], _BARRIER_TIMEOUT)
        return b"failed" in results


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Within this context, Trainer runs as a single process on this rank's device."""
    if "LOCAL_RANK" not in os.environ and "RANK" not in os.environ:
        yield Ranks()
        return
    count = int(os.environ.get("WORLD_SIZE", 1))
    is_one_machine = int(os.environ.get("LOCAL_WORLD_SIZE", count)) == count
    ranks = Ranks(int(os.environ.get("RANK", 0)), count, is_one_machine, _connect_store() if count > 1 else None)
    with patch.dict(os.environ):  # accelerate has no other way to stay out of a launcher's process group
        if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
            device_index = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
            torch.accelerator.set_device_index(device_index)
            os.environ["ACCELERATE_TORCH_DEVICE"] = f"{accelerator.type}:{device_index}"
        for name in _LAUNCHER_VARIABLES:
            os.environ.pop(name, None)
        try:
            yield ranks
        finally:
            reset_accelerate_state()


@functools.cache
def _connect_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=_BARRIER_TIMEOUT))
    return dist.PrefixStore(f"loraxs/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
