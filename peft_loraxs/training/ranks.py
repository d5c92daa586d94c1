"""The processes that a launcher has started for one run on a bank. Each trains its own users, on its own device."""

import atexit
import functools
import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from unittest.mock import patch
from zlib import crc32

import torch
import torch.distributed as dist

from ..compat.trainer import reset_accelerate_state

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_CONNECT_TIMEOUT = timedelta(days=1)  # another rank may still be reading the dataset
_HEARTBEAT_SECONDS = 2
_HEARTBEAT_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.05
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
        _wait_for_keys(self.store, keys)
        results = self.store.multi_get(keys)
        self.store.set(f"{keys[self.index]}/left", "")
        if self.index == 0:  # it may host the store, and so must not exit before the others have read it
            _wait_for_keys(self.store, [f"{key}/left" for key in keys])
        return b"failed" in results


def _wait_for_keys(store: dist.Store, keys: list[str]) -> None:
    """`keys` has one for each rank. A launcher does not end the other machines' ranks when one rank is killed."""
    for index, key in enumerate(keys):
        last_count = 0
        last_change = time.monotonic()
        while not store.check([key]):
            count = store.add(f"heartbeat/{index}", 0)
            if count != last_count or count == 0:
                last_count = count
                last_change = time.monotonic()
            if time.monotonic() - last_change > _HEARTBEAT_TIMEOUT_SECONDS:
                raise ConnectionError(f"Rank {index} has stopped. The same command trains only the users who are left.")
            time.sleep(_POLL_SECONDS)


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
    connection, index, _ = next(dist.rendezvous("env://", timeout=_CONNECT_TIMEOUT))
    store = dist.PrefixStore(f"loraxs/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", connection)
    has_ended = threading.Event()

    def send_heartbeats() -> None:
        with suppress(dist.DistError):  # the store's host has ended
            while not has_ended.wait(_HEARTBEAT_SECONDS):
                store.add(f"heartbeat/{index}", 1)

    store.add(f"heartbeat/{index}", 1)
    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    atexit.register(thread.join)  # a thread that is inside torch while Python exits would abort the process
    atexit.register(has_ended.set)
    return store
