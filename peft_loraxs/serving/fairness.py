"""Shares a fixed number of slots so that no user can take them all."""

import asyncio
import itertools
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

_SLOTS_PER_FREE_SLOT = 2  # one user gets up to two thirds of the slots, the next two thirds of the rest, and so on


class FairSlots:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used_count = 0
        self._held = Counter[Hashable]()
        # Each user's waiters with their arrival numbers. One request can add thousands, so no release scans them all.
        self._queues: dict[Hashable, OrderedDict[asyncio.Future[None], int]] = {}
        self._arrivals = itertools.count()

    def try_acquire(self, user: Hashable) -> bool:
        if is_allowed := self._held[user] < _SLOTS_PER_FREE_SLOT * (self.capacity - self.used_count):
            self._held[user] += 1
            self.used_count += 1
        return is_allowed

    def release_slot(self, user: Hashable) -> None:
        """The slot goes to the waiting user that holds the fewest, and among those to the earliest waiter."""
        self._held -= {user: 1}
        self.used_count -= 1
        while self._queues:
            next_user = min(self._queues, key=lambda x: (self._held[x], next(iter(self._queues[x].values()))))
            future = next(iter(self._queues[next_user]))
            if not future.cancelled():
                if not self.try_acquire(next_user):
                    return
                future.set_result(None)
            self._remove_waiter(next_user, future)

    @asynccontextmanager
    async def hold_slot(self, user: Hashable) -> AsyncIterator[None]:
        future = asyncio.get_running_loop().create_future()
        if self.try_acquire(user):
            future.set_result(None)
        else:
            self._queues.setdefault(user, OrderedDict())[future] = next(self._arrivals)
        try:
            await future
            yield
        finally:
            if future.cancelled():
                self._remove_waiter(user, future)
            else:
                self.release_slot(user)

    def count_waiters(self) -> int:
        return sum(map(len, list(self._queues.values())))

    def _remove_waiter(self, user: Hashable, future: asyncio.Future[None]) -> None:
        if future in self._queues.get(user, ()):
            del self._queues[user][future]
            if not self._queues[user]:
                del self._queues[user]
