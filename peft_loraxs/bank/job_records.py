"""The records of uploaded files and training jobs. docs/format.md specifies them.

They are in the bank, so that one transaction can write an entry and finish its job, or delete a user with their rows.
"""

import json
import secrets
import time
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, cast

from .records import Snapshot, Transaction, decode_name, encode_name, hash_name

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
_MAX_FINISHED_JOBS = 2000  # for each user
_TOMBSTONE_SECONDS = 24 * 3600
_PAGE_SIZE = 100
# SQLite keeps the start of a record in a page of its tree, and can leave copies of that start behind. The rest is in
# overflow pages, which a deletion clears. This is the largest page size.
_PADDING = bytes(1 << 16)


@dataclass
class File:
    id: str
    filename: str
    size: int
    created_at: int
    expires_at: int
    name: str | None  # of its user. An operator's file has none until a job uses it.
    key_id: str | None  # of the customer's key that uploaded it


@dataclass
class Job:
    id: str
    name: str
    model: str  # as requested: the name, or the base model's id for a signup
    created_at: float
    options: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # the suffix of each kind of rows, such as training_file
    request_fields: dict[str, Any] = field(default_factory=dict)  # returned to the client unchanged
    status: Status = "queued"
    turn_id: str | None = None
    events: list[tuple[int, str]] = field(default_factory=list)  # each has its time and its message
    result: dict[str, Any] = field(default_factory=dict)
    error: dict[str, str] | None = None
    finished_at: int | None = None
    is_from_retry: bool = False


@dataclass
class Turn:
    """A user's position in the queue. It holds their oldest unfinished job, so their jobs run in order."""

    job_id: str
    attempt: int = 0  # 0 until a worker claims it. Only the worker of the latest attempt may finish the job.
    heartbeat: int = 0


@dataclass
class User:
    unfinished: dict[str, str] = field(default_factory=dict)  # each job's request digest, oldest first
    finished: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # of each file, and of each unfinished job's rows


@dataclass
class Totals:
    last_number: int = 0
    unfinished: int = 0
    failed: int = 0


class JobRecords:
    """The records as one transaction sees them. A key is a kind, a slash and an id."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def read_data(self, kind: str, record_id: str) -> bytes | None:
        records = self.snapshot.read_records([("jobs", _encode_key(kind, record_id))])
        return next((record.data for record in records.values()), None)

    def write_data(self, kind: str, record_id: str, data: bytes) -> None:
        cast(Transaction, self.snapshot).put_data("jobs", {_encode_key(kind, record_id): data})

    def read_rows(self, record_id: str) -> bytes:
        return cast(bytes, self.read_data("rows", record_id))[len(_PADDING) :]

    def write_rows(self, record_id: str, content: bytes) -> None:
        self.write_data("rows", record_id, _PADDING + content)

    def delete_records(self, kind: str, record_ids: Collection[str]) -> None:
        cast(Transaction, self.snapshot).writer.delete_records("jobs", [_encode_key(kind, x) for x in record_ids])

    def read_value[Value](self, kind: type[Value], record_id: str = "") -> Value | None:
        data = self.read_data(kind.__name__, record_id)
        return None if data is None else kind(**json.loads(data))

    def write_value(self, value: File | Job | Turn | User | Totals, record_id: str = "") -> None:
        self.write_data(type(value).__name__, record_id, json.dumps(asdict(value)).encode())

    def iter_ids(self, kind: str, after: str = "") -> Iterator[str]:
        prefix = _encode_key(kind, "")
        last = _encode_key(kind, after)
        while page := [x for x in self.snapshot.reader.list_keys("jobs", last, _PAGE_SIZE) if x.startswith(prefix)]:
            yield from (decode_name(key.removeprefix(prefix)) for key in page)
            last = page[-1]

    def read_user(self, name: str | None) -> User:
        """None stands for the operator's files that no job has used."""
        return self.read_value(User, _get_user_id(name)) or User()

    def write_user(self, name: str | None, user: User) -> None:
        if user == User():
            self.delete_records("User", [_get_user_id(name)])
        else:
            self.write_value(user, _get_user_id(name))

    def update_totals(self, unfinished: int = 0, failed: int = 0) -> int:
        """Add to the counts, and return a new number, which is higher than all earlier ones."""
        old = self.read_value(Totals) or Totals()
        self.write_value(Totals(old.last_number + 1, old.unfinished + unfinished, old.failed + failed))
        return old.last_number + 1

    def create_id(self, prefix: str) -> str:
        """A newer id sorts before an older one."""
        return f"{prefix}-{(1 << 48) - self.update_totals():012x}{secrets.token_hex(6)}"

    def schedule_expiry(self, record_id: str, expires_at: int) -> None:
        self.write_data("expiry", f"{expires_at:012}/{record_id}", b"")

    def save_job(self, job: Job, event: str) -> None:
        job.events.append((int(time.time()), event))
        self.write_value(job, job.id)

    def start_turn(self, job: Job) -> None:
        """The job goes behind those of all other users. The caller saves it."""
        job.turn_id = f"{self.update_totals():016}"
        self.write_value(Turn(job.id), job.turn_id)

    def finish_job(self, job: Job, status: Status, event: str) -> None:
        """Erase the job's rows, and queue its user's next job."""
        job.status = status
        job.finished_at = int(time.time())
        self.save_job(job, event)
        self._release_job(job)
        user = self.read_user(job.name)
        del user.sizes[job.id]
        user.finished[job.id] = user.unfinished.pop(job.id)
        if len(user.finished) > _MAX_FINISHED_JOBS:
            self.delete_records("Job", [oldest := next(iter(user.finished))])
            del user.finished[oldest]
        self.write_user(job.name, user)
        if job.turn_id and user.unfinished:
            following = cast(Job, self.read_value(Job, next(iter(user.unfinished))))
            self.start_turn(following)
            self.write_value(following, following.id)

    def erase_file(self, file: File) -> None:
        for kind in ("File", "rows"):
            self.delete_records(kind, [file.id])
        self.delete_records("expiry", [f"{file.expires_at:012}/{file.id}"])
        user = self.read_user(file.name)
        del user.sizes[file.id]
        self.write_user(file.name, user)

    def erase_users(self, names: Collection[str]) -> set[str]:
        """Erase their files and jobs, and return those who had any. A cancelled job stays for a day, without a name."""
        keys = {_encode_key("User", _get_user_id(name)): name for name in names}
        erased = {keys[key] for _, key in self.snapshot.read_records([("jobs", key) for key in keys])}
        now = int(time.time())
        for name in erased:
            user = self.read_user(name)
            for file_id in user.sizes.keys() - user.unfinished.keys():
                self.erase_file(cast(File, self.read_value(File, file_id)))
            for job_id in user.unfinished:
                self._release_job(job := cast(Job, self.read_value(Job, job_id)))
                tombstone = Job(job_id, "", "", job.created_at, status="cancelled", finished_at=now)
                self.save_job(tombstone, "The job's user was deleted.")
                self.schedule_expiry(job_id, now + _TOMBSTONE_SECONDS)
            self.delete_records("Job", user.finished)
            self.write_user(name, User())
        return erased

    def _release_job(self, job: Job) -> None:
        self.delete_records("rows", [f"{job.id}/{source}" for source in job.inputs])
        self.delete_records("Turn", [job.turn_id] if job.turn_id else [])
        self.update_totals(unfinished=-1, failed=job.status == "failed")


def _encode_key(kind: str, record_id: str) -> bytes:
    return encode_name(f"{kind}/{record_id}")


def _get_user_id(name: str | None) -> str:
    return "" if name is None else hash_name(name).hex()
