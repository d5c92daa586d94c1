"""Which waiting sequences the default engine starts: users take turns, within the KV cache's budget."""

import itertools
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

_USER_SHARE = 2 / 3  # of the budget
_STARVATION_SECONDS = 10


class Scheduled(Protocol):
    user: Hashable
    arrival_time: float
    required_bytes: int
    is_admitted: bool  # whether its bytes are reserved


class Scheduler:
    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._turns: dict[Hashable, int] = {}
        self._counter = itertools.count()

    def sort_by_turn[Item: Scheduled](self, waiting: Sequence[Item]) -> list[Item]:
        """The user who was served longest ago comes first. Each user's sequences keep their order."""
        return sorted(waiting, key=lambda sequence: self._turns.get(sequence.user, -1))

    def record_turn(self, served: Iterable[Scheduled], present: Iterable[Scheduled]) -> None:
        """Users who have no sequence in `present` are forgotten."""
        users = {sequence.user for sequence in present}
        self._turns = {user: turn for user, turn in self._turns.items() if user in users}
        self._turns |= dict.fromkeys((sequence.user for sequence in served), next(self._counter))

    def admit_sequences(self, waiting: Sequence[Scheduled], running: Sequence[Scheduled]) -> None:
        """Reserve the memory that each sequence can ever need, so that none fails later for lack of it."""
        reserved = Counter[Hashable]()
        for sequence in (*waiting, *running):
            reserved[sequence.user] += sequence.required_bytes * sequence.is_admitted
        free_bytes = self.budget_bytes - reserved.total()
        for sequence in self.sort_by_turn([x for x in waiting if not x.is_admitted]):
            own_bytes = reserved[sequence.user]
            if own_bytes and own_bytes + sequence.required_bytes > _USER_SHARE * self.budget_bytes:
                continue
            if sequence.required_bytes <= free_bytes:
                sequence.is_admitted = True
                reserved[sequence.user] += sequence.required_bytes
                free_bytes -= sequence.required_bytes
            elif not own_bytes and time.monotonic() - sequence.arrival_time > _STARVATION_SECONDS:
                return  # smaller sequences would otherwise pass it for ever
