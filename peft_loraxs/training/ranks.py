"""The processes of a launcher, which train different users and exchange no tensor."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Self
from zlib import crc32

import torch
import torch.distributed as dist

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_BARRIER_TIMEOUT = timedelta(days=1)  # the first rank may be training the pooled adapter


@dataclass
class Ranks:
    rank: int = 0
    count: int = 1
    is_one_machine: bool = True
    store: dist.Store | None = None

    @classmethod
    def from_launcher(cls) -> Self:
        """Take this rank's device, and clear the launcher's variables, so that Trainer runs as a single process."""
        rank, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        ranks = cls(rank, count, int(os.environ.get("LOCAL_WORLD_SIZE", count)) == count)
        devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(
            ","
        )
        if count > 1 or len(devices) > 1:
            os.environ["CUDA_VISIBLE_DEVICES"] = devices[int(os.environ.get("LOCAL_RANK", 0)) % len(devices)]
        if count > 1:
            store, _, _ = next(dist.rendezvous("env://", timeout=_BARRIER_TIMEOUT))
            ranks.store = dist.PrefixStore(f"loraxs/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        for name in _LAUNCHER_VARIABLES:
            os.environ.pop(name, None)
        return ranks

    def is_assigned(self, name: str) -> bool:
        return crc32(name.encode(errors="surrogatepass")) % self.count == self.rank

    def wait_for_all(self, barrier_name: str) -> None:
        if self.store is not None:
            self.store.set(f"{barrier_name}/{self.rank}", "")
            self.store.wait([f"{barrier_name}/{rank}" for rank in range(self.count)], _BARRIER_TIMEOUT)
