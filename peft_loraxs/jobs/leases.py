"""How workers share the queue. A worker holds a job while it sends heartbeats, and only the holder can finish it."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, cast

from ..bank import AdapterBank, BankError
from ..bank.job_records import Job, JobRecords, Turn
from ..bank.records import Snapshot

logger = logging.getLogger(__name__)
MAX_ATTEMPTS = 5
_HEARTBEATS_PER_LEASE = 4


class Lease(NamedTuple):
    job: Job
    attempt: int
    contents: dict[str, bytes]  # of each of the job's inputs

    def read_turn(self, records: JobRecords) -> Turn | None:
        """Return None if the job was cancelled or deleted, or if another worker has taken it over."""
        turn = records.read_value(Turn, self.job.turn_id or "")
        return turn if turn is not None and turn.attempt == self.attempt else None


class LeaseManager:
    """It measures a heartbeat's age on its own clock, so the machines' clocks need not agree."""

    def __init__(self, bank: AdapterBank, lease_seconds: float) -> None:
        self.store = bank.store
        self.lease_seconds = lease_seconds
        self._observations: dict[str, tuple[Turn, float]] = {}  # each running turn, and since when it is unchanged

    def forget_observations(self) -> None:
        """While the database is down, no worker can send a heartbeat."""
        self._observations = {}

    def claim_job(self) -> Lease | None:
        if self.store.run_read(self._find_free_turn) is None:  # an idle worker takes no lock
            return None
        with self.store.begin_write() as transaction:
            records = JobRecords(transaction)
            if (turn := self._find_free_turn(transaction)) is None:
                return None
            job = cast(Job, records.read_value(Job, turn.job_id))
            if turn.attempt >= MAX_ATTEMPTS:
                fail_job(
                    records, job, "worker_crashed", f"The job's worker stopped in each of {MAX_ATTEMPTS} attempts."
                )
                return None
            job.status = "running"
            records.save_job(job, f"Attempt {turn.attempt + 1} has started.")
            records.write_value(Turn(job.id, turn.attempt + 1), job.turn_id or "")
            contents = {source: records.read_rows(f"{job.id}/{source}") for source in job.inputs}
        return Lease(job, turn.attempt + 1, contents)

    @contextmanager
    def send_heartbeats(self, lease: Lease) -> Iterator[threading.Event]:
        """The event is set when the lease is lost."""
        has_ended = threading.Event()

        def renew_lease() -> None:
            while not has_ended.wait(self.lease_seconds / _HEARTBEATS_PER_LEASE):
                with suppress(BankError), self.store.begin_write() as transaction:
                    records = JobRecords(transaction)
                    if (turn := lease.read_turn(records)) is None:
                        has_ended.set()
                    else:
                        records.write_value(
                            Turn(turn.job_id, turn.attempt, turn.heartbeat + 1), lease.job.turn_id or ""
                        )

        threading.Thread(target=renew_lease, daemon=True).start()
        try:
            yield has_ended
        finally:
            has_ended.set()

    def _find_free_turn(self, snapshot: Snapshot) -> Turn | None:
        """Return the first turn that no worker has claimed, or whose worker has stopped."""
        records = JobRecords(snapshot)
        earlier = self._observations
        self._observations = {}
        for turn_id in records.iter_ids("Turn"):
            turn = cast(Turn, records.read_value(Turn, turn_id))
            observed, since = earlier.get(turn_id, (None, 0.0))
            since = since if turn == observed else time.monotonic()
            self._observations[turn_id] = (turn, since)
            if turn.attempt == 0 or time.monotonic() - since > self.lease_seconds:
                self._observations |= {key: value for key, value in earlier.items() if key > turn_id}
                return turn
        return None


def fail_job(records: JobRecords, job: Job, code: str, message: str) -> None:
    job.error = {"code": code, "message": message}
    records.finish_job(job, "failed", message)
    logger.warning(f"{job.id} failed with {code}.")
