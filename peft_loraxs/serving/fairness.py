"""Shares a fixed number of slots so that no owner can take them all."""

import asyncio
import itertools
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

_SLOTS_PER_FREE_SLOT = 2  # one owner gets up to two thirds of the slots, the next two thirds of the rest, and so on


class FairSlots:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.used_count = capacity, 0
        self._held = Counter[Hashable]()
        # Each owner's waiters with their arrival numbers. One request can add thousands, so no release scans them all.
        self._queues: dict[Hashable, OrderedDict[asyncio.Future[None], int]] = {}
        self._arrivals = itertools.count()

    def try_acquire(self, owner: Hashable) -> bool:
        if is_allowed := self._held[owner] < _SLOTS_PER_FREE_SLOT * (self.capacity - self.used_count):
            self._held[owner] += 1
            self.used_count += 1
        return is_allowed

    def release_slot(self, owner: Hashable) -> None:
        """The slot goes to the waiting owner that holds the fewest, and among those to the earliest waiter."""
        self._held -= {owner: 1}
        self.used_count -= 1
        while self._queues:
            next_owner = min(self._queues, key=lambda x: (self._held[x], next(iter(self._queues[x].values()))))
            future = next(iter(self._queues[next_owner]))
            if not future.cancelled():
                if not self.try_acquire(next_owner):
                    return
                future.set_result(None)
            self._remove_waiter(next_owner, future)

    @asynccontextmanager
    async def hold_slot(self, owner: Hashable) -> AsyncIterator[None]:
        future = asyncio.get_running_loop().create_future()
        if self.try_acquire(owner):
            future.set_result(None)
        else:
            self._queues.setdefault(owner, OrderedDict())[future] = next(self._arrivals)
        try:
            await future
            yield
        finally:
            if future.cancelled():
                self._remove_waiter(owner, future)
            else:
                self.release_slot(owner)

    def count_waiters(self) -> int:
        return sum(map(len, list(self._queues.values())))

    def _remove_waiter(self, owner: Hashable, future: asyncio.Future[None]) -> None:
        if future in self._queues.get(owner, ()):
            del self._queues[owner][future]
            if not self._queues[owner]:
                del self._queues[owner]
