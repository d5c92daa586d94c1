"""Shares a fixed number of slots so that no user can take them all."""

import asyncio
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

_SLOTS_PER_FREE_SLOT = 2  # one user gets up to two thirds of the slots, the next two thirds of the rest, and so on


class FairSlots:
    def __init__(self, capacity: int, user_limit: float = math.inf) -> None:
        self.capacity = capacity
        self.user_limit = user_limit
        self.used_count = 0
        self._held = Counter[Hashable]()
        self._last_grants: dict[Hashable, int] = {}  # of the users who hold a slot or wait for one
        # Each user's waiters with their arrival numbers. One request can add thousands, so no release scans them all.
        self._queues: dict[Hashable, OrderedDict[asyncio.Future[None], int]] = {}
        self._arrivals = itertools.count()

    def try_acquire(self, user: Hashable) -> bool:
        if is_allowed := self._held[user] < min(
            self.user_limit, _SLOTS_PER_FREE_SLOT * (self.capacity - self.used_count)
        ):
            self._last_grants[user] = next(self._arrivals)
            self._held[user] += 1
            self.used_count += 1
        return is_allowed

    def release_slot(self, user: Hashable) -> None:
        """The slot goes to the waiting user that holds the fewest, and then to the one served longest ago."""
        self._held -= {user: 1}
        self.used_count -= 1
        self._forget_idle_user(user)
        while self._queues:
            next_user = min(
                self._queues,
                key=lambda x: (self._held[x], self._last_grants.get(x, -1), next(iter(self._queues[x].values()))),
            )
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
                self._forget_idle_user(user)

    def _forget_idle_user(self, user: Hashable) -> None:
        if user not in self._held and user not in self._queues:
            self._last_grants.pop(user, None)


class FairExecutor:
    """Threads for work whose cost a request chooses, such as tokenizing. Each user has at most one of them."""

    def __init__(self, thread_count: int) -> None:
        self._slots = FairSlots(thread_count, user_limit=1)
        self._executor = ThreadPoolExecutor(thread_count)

    async def run_function[Result](self, user: Hashable, function: Callable[[], Result]) -> Result:
        async with self._slots.hold_slot(user):
            future = asyncio.wrap_future(self._executor.submit(function))
            try:
                return await asyncio.shield(future)
            finally:
                await asyncio.wait([future])  # the thread runs on after a client disconnects
