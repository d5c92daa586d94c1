"""Runs the texts of concurrent requests to an encoder in common batches, in which users take turns."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from ..checkpoint.vectors import AdapterVector
from ..data.rows import Example
from ..inference.predictor import Predictor
from ..tasks.base import PredictionOptions

# The most tokens of one user in a pass, so that nobody else waits for more.
_CPU_USER_TOKENS = 512
_ACCELERATOR_USER_TOKENS = 8192
_USERS_PER_FULL_PASS = 2
_MAX_GATHERING_SECONDS = 0.08
_GATHERING_SECONDS_PER_REQUEST = 0.0007


@dataclass
class _Request:
    adapter: str | AdapterVector
    results: list
    remaining: int
    future: asyncio.Future[None]


class _Item(NamedTuple):
    request: _Request
    position: int
    example: Example


class FairBatcher:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._user_tokens = _CPU_USER_TOKENS if predictor.task.root.device.type == "cpu" else _ACCELERATOR_USER_TOKENS
        self._queues: dict[Hashable, deque[_Item]] = {}  # the user who is next comes first
        self._quiet_seconds = 0.0
        self._executor = ThreadPoolExecutor(1)
        self._worker: asyncio.Task[None] | None = None

    def count_waiting(self) -> int:
        return sum(map(len, list(self._queues.values())))

    async def predict_examples(self, examples: Sequence[Example], adapter: str | AdapterVector, user: Hashable) -> list:
        request = _Request(adapter, [None] * len(examples), len(examples), asyncio.get_running_loop().create_future())
        items = (_Item(request, position, example) for position, example in enumerate(examples))
        self._queues.setdefault(user, deque()).extend(sorted(items, key=_count_tokens))  # similar lengths share a pass
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._run_passes())
        await request.future
        return request.results

    async def _run_passes(self) -> None:
        while self._queues:
            await self._gather_arrivals()
            if not (batch := self._take_batch()):
                continue
            arguments = [item.example for item in batch], [item.request.adapter for item in batch], PredictionOptions()
            work = asyncio.wrap_future(self._executor.submit(self.predictor.predict_examples, *arguments))
            await asyncio.wait([work])
            # The clients of this pass take about this long to send their next requests.
            self._quiet_seconds = _GATHERING_SECONDS_PER_REQUEST * (len({id(item.request) for item in batch}) - 1)
            for row, (request, position, _) in enumerate(batch):
                if request.future.done():
                    continue
                if error := work.exception():
                    request.future.set_exception(error)
                    continue
                request.results[position] = work.result()[row]
                request.remaining -= 1
                if not request.remaining:
                    request.future.set_result(None)

    async def _gather_arrivals(self) -> None:
        """Wait while requests keep arriving. A larger pass is more efficient, and they would compete for the GIL."""
        deadline = time.monotonic() + _MAX_GATHERING_SECONDS
        count = 0
        while count < self.count_waiting() < self.predictor.batch_size and time.monotonic() < deadline:
            count = self.count_waiting()
            await asyncio.sleep(self._quiet_seconds)

    def _take_batch(self) -> list[_Item]:
        batch: list[_Item] = []
        total_tokens = 0
        for user in list(self._queues):
            if total_tokens >= _USERS_PER_FULL_PASS * self._user_tokens or len(batch) >= self.predictor.batch_size:
                break
            queue = self._queues.pop(user)
            user_tokens = 0
            while queue and user_tokens < self._user_tokens and len(batch) < self.predictor.batch_size:
                if not (item := queue.popleft()).request.future.done():  # or else its client has disconnected
                    batch.append(item)
                    user_tokens += _count_tokens(item)
            total_tokens += user_tokens
            if queue:
                self._queues[user] = queue
        return batch


def _count_tokens(item: _Item) -> int:
    return len(item.example["input_ids"])
